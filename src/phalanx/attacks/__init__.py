"""Attacks, and the base class for your own."""

from phalanx.attacks._base import Attack, Batch, View
from phalanx.attacks._fang import FangKrum, FangTrim
from phalanx.attacks._labels import LabelFlip
from phalanx.attacks._shifts import ALIE, IPM
from phalanx.attacks._simple import (
    MPAF,
    Gaussian,
    MeanReversal,
    NoAttack,
    Noise,
    NonFinite,
    Scaling,
    SignFlip,
)
from phalanx.rules._base import Step

__all__ = [
    "ALIE",
    "IPM",
    "MPAF",
    "Attack",
    "Batch",
    "FangKrum",
    "FangTrim",
    "Gaussian",
    "LabelFlip",
    "MeanReversal",
    "NoAttack",
    "Noise",
    "NonFinite",
    "Scaling",
    "SignFlip",
    "Step",
    "View",
]
