"""Attacks, and the base class for your own."""

from phalanx.attacks._adaptive import Adaptive
from phalanx.attacks._backdoors import DBA, BadNets, Neurotoxin
from phalanx.attacks._base import Attack, Batch, View
from phalanx.attacks._fang import FangKrum, FangTrim
from phalanx.attacks._labels import LabelFlip
from phalanx.attacks._persistent import Mimic, PoisonedFL
from phalanx.attacks._shifts import ALIE, IPM, MinMax, MinSum, Tailored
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
    "DBA",
    "IPM",
    "MPAF",
    "Adaptive",
    "Attack",
    "BadNets",
    "Batch",
    "FangKrum",
    "FangTrim",
    "Gaussian",
    "LabelFlip",
    "MeanReversal",
    "Mimic",
    "MinMax",
    "MinSum",
    "Neurotoxin",
    "NoAttack",
    "Noise",
    "NonFinite",
    "PoisonedFL",
    "Scaling",
    "SignFlip",
    "Step",
    "Tailored",
    "View",
]
