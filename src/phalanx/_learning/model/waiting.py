"""Saying that a loop will be long, as soon as its first steps show that."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
_LONG_SECONDS = 20.0
_MESSAGE = "A rule or an attack is %s. That can take %.0f seconds, and may recur in every round."
_said: set[str] = set()


def announced(steps: Sequence[T], work: str) -> Iterator[T]:
    """Yield steps of equal cost, and say once if they will take long.

    The second is timed, since the first may have to compile kernels.
    """
    yield from steps[:1]
    started = time.perf_counter()
    yield from steps[1:2]
    seconds = (time.perf_counter() - started) * len(steps)
    if len(steps) > 2 and seconds > _LONG_SECONDS and work not in _said:
        _said.add(work)
        logging.getLogger("phalanx").warning(_MESSAGE, work, seconds)
    yield from steps[2:]
