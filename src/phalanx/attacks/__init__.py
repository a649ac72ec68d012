"""Attacks, and the base class for your own."""

from phalanx.attacks._base import Attack, Batch
from phalanx.attacks._graph import GraphAttack, Siege
from phalanx.attacks._search import beats, best_scale, norm, unit
from phalanx.attacks._steering import Move, Steering
from phalanx.attacks._training import Training
from phalanx.attacks._view import Sight, View
from phalanx.rules import Step

# isort: split
# The methods import the names above from here, as a user's own would.
from phalanx.attacks._alie import ALIE
from phalanx.attacks._badnets import DBA, BackdoorAttack, BadNets, Neurotoxin

# isort: split
from phalanx.attacks._a3fl import A3FL
from phalanx.attacks._adaptive import Adaptive
from phalanx.attacks._altermin import AlterMin
from phalanx.attacks._blended import Blended
from phalanx.attacks._byzmean import ByzMean
from phalanx.attacks._cerberus import Cerberus
from phalanx.attacks._chameleon import Chameleon
from phalanx.attacks._constrain import Constrain
from phalanx.attacks._dissensus import Dissensus, Spectral
from phalanx.attacks._edge_case import EdgeCase
from phalanx.attacks._fang import FangKrum, FangTrim
from phalanx.attacks._free_rider import FreeRider
from phalanx.attacks._hidra import HIDRA
from phalanx.attacks._iba import IBA
from phalanx.attacks._ipm import IPM
from phalanx.attacks._label_flip import LabelFlip
from phalanx.attacks._layer_critical import LayerCritical
from phalanx.attacks._lookahead import Lookahead, LookaheadBackdoor
from phalanx.attacks._mimic import Mimic
from phalanx.attacks._mpaf import MPAF
from phalanx.attacks._one_coordinate import OneCoordinate
from phalanx.attacks._perturbed import MinMax, MinSum, Tailored
from phalanx.attacks._pgd import PGD
from phalanx.attacks._poisonedfl import PoisonedFL
from phalanx.attacks._rop import ROP
from phalanx.attacks._simple import (
    Gaussian,
    MeanReversal,
    NoAttack,
    Noise,
    NonFinite,
    Scaling,
    SignFlip,
)
from phalanx.attacks._sparse import Sparse
from phalanx.attacks._three_dfed import ThreeDFed

__all__ = [
    "A3FL",
    "ALIE",
    "DBA",
    "HIDRA",
    "IBA",
    "IPM",
    "MPAF",
    "PGD",
    "ROP",
    "Adaptive",
    "AlterMin",
    "Attack",
    "BackdoorAttack",
    "BadNets",
    "Batch",
    "Blended",
    "ByzMean",
    "Cerberus",
    "Chameleon",
    "Constrain",
    "Dissensus",
    "EdgeCase",
    "FangKrum",
    "FangTrim",
    "FreeRider",
    "Gaussian",
    "GraphAttack",
    "LabelFlip",
    "LayerCritical",
    "Lookahead",
    "LookaheadBackdoor",
    "MeanReversal",
    "Mimic",
    "MinMax",
    "MinSum",
    "Move",
    "Neurotoxin",
    "NoAttack",
    "Noise",
    "NonFinite",
    "OneCoordinate",
    "PoisonedFL",
    "Scaling",
    "Siege",
    "Sight",
    "SignFlip",
    "Sparse",
    "Spectral",
    "Steering",
    "Step",
    "Tailored",
    "ThreeDFed",
    "Training",
    "View",
    "beats",
    "best_scale",
    "norm",
    "unit",
]
