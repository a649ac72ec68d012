"""The places where an optimiser or a continual method enters a round."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from phalanx._core.arrays import Indices
from phalanx._core.component import Component
from phalanx._core.config import Config
from phalanx._data.dataset import Data
from phalanx._learning.network import Weights
from phalanx._learning.work import Work
from phalanx._updates.stack import Stack

if TYPE_CHECKING:
    from phalanx._learning.clients import Clients


@dataclass(frozen=True)
class Moment:
    """A round, as a hook sees it."""

    clients: "Clients"
    index: int
    weights: Weights
    memory: dict[str, Any]
    """The method's own part of the state: a tree of arrays, which it may change."""

    @property
    def task(self) -> int:
        return self.index // self.clients.config.rounds


class Hooks(Component):
    """Each hook does nothing unless it is overridden."""

    @property
    def needs_influence(self) -> bool:
        """Whether `after_aggregation` reads the clients' shares."""
        return False

    def check(self, config: Config, data: Data) -> None:
        """Raise, before any work, about settings that do not go with this method."""

    def held_out(self, config: Config, data: Data) -> Indices:
        """Training rows that no client gets."""
        return np.empty(0, np.int64)

    def notes(self, data: Data) -> list[str]:
        return []

    def before_training(self, work: Work, now: Moment) -> Work:
        return work

    def after_aggregation(
        self, sent: Stack, shares: dict[Any, float], change: Tensor, now: Moment
    ) -> tuple[Tensor, Tensor]:
        """The weights to go on from, and their change in this round. The server has applied
        `change` already. A client's share is 1 where all are equal."""
        return now.weights.flat, change

    def end_task(self, now: Moment) -> None:
        """After the last round of every task but the last."""
