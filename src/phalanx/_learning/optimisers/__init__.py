"""How clients step, and how the server applies an aggregate."""

from phalanx._learning.optimisers import adam, heavy_ball, sgd
from phalanx._learning.optimisers.base import Descent, Optimiser, ServerOptimiser

__all__ = ["Descent", "Optimiser", "ServerOptimiser", "adam", "heavy_ball", "sgd"]
