"""Differential privacy for whole clients: the mechanisms, and their accountant."""

from phalanx.privacy._accountant import epsilon, noise_for
from phalanx.privacy._correlated import CorrelatedNoise
from phalanx.privacy._gaussian import Gaussian
from phalanx.privacy._local import LocalNoise

__all__ = ["CorrelatedNoise", "Gaussian", "LocalNoise", "epsilon", "noise_for"]
