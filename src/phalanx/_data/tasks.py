"""Sequences of tasks, for continual learning."""

import os
import re
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from phalanx._core import seeds
from phalanx._core.arrays import Indices
from phalanx._core.component import Component, resolve
from phalanx.errors import PhalanxError


class Sequencing(Component):
    _family = "task sequence"

    def groups(self, classes: int, seed: int) -> list[Indices]:
        """The classes of each task."""
        raise NotImplementedError


class Classes(Sequencing, name="classes"):
    """Cut one data set into tasks of `per_task` classes each, the last of them perhaps short, or
    of the given `sizes`. `order` is "seeded", "sorted", or a list of class numbers."""

    per_task: PositiveInt = 2
    sizes: tuple[PositiveInt, ...] | None = None
    order: Literal["seeded", "sorted"] | tuple[NonNegativeInt, ...] = "seeded"

    def groups(self, classes: int, seed: int) -> list[Indices]:
        order = np.arange(classes)
        if self.order == "seeded":
            order = seeds.stream(seed, "tasks").permutation(classes)
        elif self.order != "sorted":
            if sorted(self.order) != list(range(classes)):
                raise PhalanxError(f"order must list each class from 0 to {classes - 1} once.")
            order = np.array(self.order)
        if self.sizes is not None and sum(self.sizes) != classes:
            raise PhalanxError(f"The sizes add up to {sum(self.sizes)}, not {classes} classes.")
        ends = np.cumsum(self.sizes or [self.per_task] * classes)
        return np.split(order, ends[ends < classes])


def task_sources(given: Any) -> list[Any] | None:
    """The data of each task, or None if `given` is a spec or nothing."""
    if given is None or isinstance(given, Sequencing):
        return None
    if isinstance(given, list | tuple):
        return list(given)
    if isinstance(given, str) and not os.path.exists(given):
        return None if re.fullmatch(r"\s*\w+\s*(\(.*\))?\s*", given) else given.split(",")
    return [given]


def class_tasks(given: Any) -> Sequencing | None:
    if given is None or task_sources(given) is not None:
        return None
    return resolve(Sequencing, given)
