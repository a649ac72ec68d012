"""Jobs side by side, each core in a forked copy of this process.

A fork starts at once, and already holds the jobs and their data. Whatever a fork does not finish is
left for the caller to run itself.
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
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from phalanx._compute import threads

T = TypeVar("T")
Advance = Callable[[int], None]
Job = Callable[[Advance], T]
Claim = Callable[[str], AbstractContextManager[bool]]

_REPORT_SECONDS = 0.2
_shown: dict[Any, Any] = {}
"""The registry in which Python notes the warnings that it has shown."""


def can_fork() -> bool:
    """Whether a fork is safe. Another's thread may hold a lock that the fork could never get."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    is_alone = all(each.name.startswith(threads.NAME) for each in others)
    return sys.platform == "linux" and is_alone and not multiprocessing.current_process().daemon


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
                if kind == "rounds":
                    advance(content)
                elif kind == "log":
                    logging.getLogger("phalanx").handle(content)
                else:
                    key, held = busy.pop(pipe)
                    if kind != "dead":
                        idle.append(pipe)
                    with held:
                        if kind == "result":
                            yield key, _after_its_warnings(*content)


def _after_its_warnings(result: T, caught: list[tuple[Any, ...]]) -> T:
    for message, category, filename, line in caught:
        warnings.warn_explicit(message, category, filename, line, registry=_shown)
    return result


def _send(pipe: Connection, message: Any) -> None:
    """With plain pickle: multiprocessing's would put tensors in shared memory, a file for each."""
    pipe.send_bytes(pickle.dumps(message))


def _message(pipe: Any) -> tuple[str, Any]:
    """A fork's next word: "rounds", "log", a "result", or that it "failed" or is "dead"."""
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
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # See `can_fork`.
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
    sys.stdout = sys.stderr = None  # Or it would print again what the parent has yet to flush.
    gc.freeze()  # A collection would write to the parent's pages, and so copy them.
    torch.set_num_threads(1)  # The threads of its OpenMP did not come along.
    reporter = _Reporter(pipe)
    logger = logging.getLogger("phalanx")
    logger.handlers = [logging.handlers.QueueHandler(reporter)]  # type: ignore[arg-type]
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
