"""Attacks on the labels of the attackers' training data."""

from typing import Any, Self

from pydantic import NonNegativeInt, model_validator

from phalanx.attacks._base import Attack, Batch, check_class
from phalanx.errors import PhalanxError


class LabelFlip(Attack, name="label_flip"):
    """Train with label y replaced by C - 1 - y, for C classes; or with `source` replaced by
    `target` (Fang et al., 2020)."""

    source: NonNegativeInt | None = None
    target: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if (self.source is None) != (self.target is None):
            raise PhalanxError("label_flip needs both source and target, or neither.")
        return self

    def _check_classes(self, classes: int) -> None:
        check_class(self, self.source, classes)
        check_class(self, self.target, classes)

    def corrupt(self, batch: Batch) -> tuple[Any, Any]:
        if self.source is None:
            return batch.x, batch.classes - 1 - batch.y
        return batch.x, batch.y.masked_fill(batch.y == self.source, self.target)
