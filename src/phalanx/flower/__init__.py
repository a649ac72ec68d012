"""Any Phalanx defence as a Flower strategy. It needs the `flower` extra."""

from phalanx.errors import import_extra

import_extra("flwr", "flower")

from phalanx.flower._legacy import LegacyRobustStrategy
from phalanx.flower._messages import RobustStrategy
from phalanx.flower._report import RoundReport

__all__ = ["LegacyRobustStrategy", "RobustStrategy", "RoundReport"]
