"""Small runs side by side, each core in a forked copy of this process.

A round of a small model is about half Python, which threads cannot share. A fork starts at once
and already holds the data. Only Phalanx's own code is run there, since a user's may count on
changing this process. Whatever a fork does not finish is left for the caller to run itself.
"""

import collections
import contextlib
import gc
import logging
import logging.handlers
import multiprocessing
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from phalanx._compute import threads
from phalanx._simulation.plan import Plan
from phalanx._studies.store.keys import has_only_builtins

T = TypeVar("T")
Advance = Callable[[int], None]
Job = Callable[[Advance], T]
Claim = Callable[[str], AbstractContextManager[bool]]

_MOST_PROCESSES = 8
_MOST_VALUES = 1 << 22
"""Clients × weights. Threads share larger rounds well, and each fork would hold one in memory."""
_LEAST_SECONDS = 2.0
"""A fork loads its kernels anew, which a shorter study does not win back."""
_ROUND_SECONDS, _VALUE_SECONDS, _PROBING = 1.5e-3, 5e-9, 4
"""A low guess at a round: so long, and so much for each value of each step; and so many times that
under an attack that probes the defence."""
_REPORT_SECONDS = 0.2


def processes_for(plans: Collection[Plan]) -> int:
    """How many processes should share these plans; 1 if they are best run in this one."""
    if not (_can_fork() and all(map(_suits_a_fork, plans))):
        return 1
    if sum(map(_guessed_seconds, plans)) < _LEAST_SECONDS:
        return 1
    return min(threads.count(), len(plans), _MOST_PROCESSES)


def _can_fork() -> bool:
    """Another's thread may hold a lock, which would stay shut for good in the fork."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    is_alone = all(each.name.startswith(threads.NAME) for each in others)
    return sys.platform == "linux" and is_alone and not multiprocessing.current_process().daemon


def _suits_a_fork(plan: Plan) -> bool:
    is_small = plan.clients * plan.update_size <= _MOST_VALUES
    return is_small and plan.device.type == "cpu" and has_only_builtins(plan)


def _guessed_seconds(plan: Plan) -> float:
    values = plan.cohort_size * plan.update_size * (plan.config.local_steps or 1)
    clean = plan.rounds * (_ROUND_SECONDS + _VALUE_SECONDS * values)
    return clean * _PROBING if plan.probes_defence else clean


def side_by_side(
    jobs: Mapping[str, Job[T]],
    processes: int,
    advance: Advance,
    claim: Claim = lambda key: contextlib.nullcontext(True),
) -> Generator[tuple[str, T]]:
    """Each job's key and result as they finish. Its progress, log and warnings are passed on.

    A job starts only if its `claim` is granted, which is then held until its result has been taken.
    One that raises, or whose process dies, is left out.
    """
    waiting = collections.deque(jobs)
    busy: dict[Any, tuple[str, contextlib.ExitStack]] = {}
    with contextlib.ExitStack() as cleanup:
        idle = cleanup.enter_context(_forks(jobs, min(processes, len(jobs))))
        while busy or (waiting and idle):
            if waiting and idle:
                key = waiting.popleft()
                held = cleanup.enter_context(contextlib.ExitStack())
                if held.enter_context(claim(key)):
                    busy[pipe := idle.pop()] = key, held
                    with contextlib.suppress(OSError):  # Reading then shows that it is dead.
                        _send(pipe, key)
                else:
                    held.close()
                continue
            for pipe in wait(list(busy)):
                kind, content = _message(pipe)
                if kind in ("rounds", "log"):
                    (advance if kind == "rounds" else logging.getLogger("phalanx").handle)(content)
                    continue
                key, held = busy.pop(pipe)
                idle += [] if kind == "dead" else [pipe]
                with held:
                    if kind == "result":
                        yield key, _after_its_warnings(*content)


_shown: dict[Any, Any] = {}
"""The registry in which Python notes the warnings that it has shown."""


def _after_its_warnings(result: T, caught: list[tuple[Any, ...]]) -> T:
    for warning in caught:
        warnings.warn_explicit(*warning, registry=_shown)  # type: ignore[call-overload,unused-ignore]
    return result


def _send(pipe: Connection, message: Any) -> None:
    """With plain pickle: multiprocessing's would put tensors in shared memory, a file for each."""
    pipe.send_bytes(pickle.dumps(message))


def _message(pipe: Any) -> tuple[str, Any]:
    try:
        kind, content = pickle.loads(pipe.recv_bytes())
    except (EOFError, OSError):
        return "dead", None
    return kind, content


@contextlib.contextmanager
def _forks(jobs: Mapping[str, Job[Any]], count: int) -> Iterator[list[Any]]:
    """Start up to `count` forks that serve the jobs, and yield a pipe to each."""
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    forks = []
    try:
        with warnings.catch_warnings(), contextlib.suppress(OSError):  # The system may allow fewer.
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # See `_can_fork`.
            for _ in range(count):
                ours, theirs = context.Pipe()
                arguments = jobs, theirs, [*pipes, ours], threads.count() // count
                fork = context.Process(target=_serve, args=arguments, daemon=True)
                with theirs:
                    fork.start()
                forks.append(fork)
                pipes.append(ours)
        yield list(pipes)
    finally:
        for pipe in pipes:
            pipe.close()
        for fork in forks:
            fork.join(timeout=1)  # It ends with its next report, and so leaves no file half made.
            fork.kill()
            fork.join()


class _Reporter:
    """Sends a fork's progress and log to its parent. If that is gone, the fork ends."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._rounds = 0
        self._due = 0.0
        self._lock = threading.Lock()

    def send(self, kind: str, content: Any = None) -> None:
        try:
            with self._lock:
                _send(self._pipe, (kind, content))
        except OSError:
            raise SystemExit from None

    def advance(self, rounds: int) -> None:
        self._rounds += rounds
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        self.send("rounds", self._rounds)
        self._rounds = 0
        self._due = time.monotonic() + _REPORT_SECONDS

    def put_nowait(self, record: logging.LogRecord) -> None:
        """What a `QueueHandler` calls."""
        self.send("log", record)


def _serve(
    jobs: Mapping[str, Job[Any]], pipe: Connection, parents_ends: list[Connection], cores: int
) -> None:
    """In a fork: do the job of each key that arrives, until the pipe is closed."""
    for end in parents_ends:
        end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C, and ends its forks.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # Not through its progress bar.
    gc.freeze()  # A collection would write to the parent's pages, and so copy them.
    torch.set_num_threads(1)  # The threads of its OpenMP did not come along.
    reporter = _Reporter(pipe)
    logger = logging.getLogger("phalanx")
    logger.handlers = [logging.handlers.QueueHandler(reporter)]  # type: ignore[arg-type,unused-ignore]
    logger.propagate = False
    with threads.limited(cores), contextlib.suppress(EOFError, OSError):
        while True:
            job = jobs[pickle.loads(pipe.recv_bytes())]
            try:
                with warnings.catch_warnings(record=True) as caught:
                    result = job(reporter.advance)
                reporter.flush()
                told = [(str(w.message), w.category, w.filename, w.lineno) for w in caught]
                reporter.send("result", (result, told))
            except Exception:
                reporter.send("failed")
