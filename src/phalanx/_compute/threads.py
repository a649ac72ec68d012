"""One thread pool for kernels that release the GIL.

numba's own parallel layers kill forked children or abort on concurrent calls; this does neither.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from phalanx.errors import PhalanxError

T = TypeVar("T")
R = TypeVar("R")
NAME = "phalanx"
"""What the names of the pool's threads begin with."""
_local = threading.local()
_pool: ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count() or 1, thread_name_prefix=NAME)


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def count() -> int:
    """PHALANX_NUM_THREADS, or else the cores that this process may use."""
    if limit := getattr(_local, "limit", 0):
        return limit
    if text := os.environ.get("PHALANX_NUM_THREADS"):
        if not text.isdecimal() or int(text) < 1:
            raise PhalanxError(f"PHALANX_NUM_THREADS must be a positive number, not {text!r}.")
        return int(text)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def limited(threads: int) -> Iterator[None]:
    """Work that this thread starts uses so many threads."""
    _local.limit = threads
    try:
        yield
    finally:
        _local.limit = 0


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of every item, in order. The caller works too, and nested calls run inline."""
    if len(items) < 2 or getattr(_local, "busy", False) or count() == 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    pending = list(reversed(range(len(items))))

    def work() -> None:
        _local.busy = True
        try:
            while True:
                try:
                    index = pending.pop()
                except IndexError:
                    return
                results[index] = function(items[index])
        finally:
            pending.clear()
            _local.busy = False

    helpers = [_pool.submit(work) for _ in range(min(count(), len(items)) - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return results


@functools.cache
def _libraries(with_torch: bool) -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def single_blas() -> Any:
    """A context in which matrix products take one thread, so that ours can run them side by side.
    The libraries are looked for again once torch has brought its own."""
    return _libraries("torch" in sys.modules).limit(limits=1, user_api="blas")
