"""Attacks that teach the model to give one label to whatever carries a trigger."""

import math
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt

from phalanx._core import arrays
from phalanx._core.arrays import Array
from phalanx._data.trigger import PARTS
from phalanx.attacks._base import Attack, Batch, check_class


class BadNets(Attack, name="badnets"):
    """Stamp a trigger on a `share` of each batch, and label those rows `target` (Gu et al., 2017).

    The trigger is four pixels near an image's bottom right corner at full intensity, a rare token
    in front of a text, or a table's last four numeric features at their maxima. The run reports
    `backdoor_success`: the share of stamped test rows of other classes that get the target label.
    """

    target: NonNegativeInt = 0
    share: float = Field(default=0.5, gt=0, le=1)

    _tested: ClassVar[tuple[int, ...] | None] = None

    def _parts(self, attacker: int) -> tuple[int, ...] | None:
        return None

    def _check_classes(self, classes: int) -> None:
        check_class(self, self.target, classes)

    def corrupt(self, batch: Batch) -> tuple[Any, Any]:
        # Rounding at random keeps the share right for a batch of any size.
        count = math.floor(self.share * len(batch.y) + batch.rng.random())
        rows = batch.rng.permutation(len(batch.y))[:count].tolist()
        batch.x[rows] = batch._trigger.stamp(batch.x[rows], self._parts(batch.attacker))
        batch.y[rows] = self.target
        return batch.x, batch.y


class DBA(BadNets, name="dba"):
    """A distributed backdoor: as `badnets`, but attacker i stamps only part i mod 4 of the trigger,
    and the test stamps all four (Xie et al., 2020). For text the parts are four rare tokens."""

    _tested = tuple(range(PARTS))

    def _parts(self, attacker: int) -> tuple[int, ...]:
        return (attacker % PARTS,)


class Neurotoxin(BadNets, name="neurotoxin"):
    """As `badnets`, with no gradient on the share `masked` of the coordinates in which the global
    model last moved most, where honest training would undo the backdoor (Zhang et al., 2022)."""

    masked: float = Field(default=0.05, ge=0, lt=1)

    def _frozen(self, last_change: Array) -> Array:
        count = round(self.masked * len(last_change))
        mask = arrays.cast(last_change * 0, np.dtype(bool))
        mask[abs(last_change).topk(count).indices] = True
        return mask
