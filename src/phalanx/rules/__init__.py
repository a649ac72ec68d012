"""Defences and the stages that go before them, and the base classes for your own."""

from phalanx._compute.neighbors import krum_scores
from phalanx._core.arrays import Array, Floats
from phalanx._core.inputs import Inputs, Shapes
from phalanx._updates.screening import FirstRead
from phalanx._updates.stack import clip_factors
from phalanx.rules._base import Rule, Stage, Unconditional, Weighable
from phalanx.rules._chain import Chain
from phalanx.rules._clustering import hdbscan, k_means
from phalanx.rules._graph import GraphRule, Neighbours
from phalanx.rules._joining import chain
from phalanx.rules._round import Round
from phalanx.rules._step import Selection, State, Step
from phalanx.rules._tools import dropped, kth_magnitudes, last_layer, z_scores
from phalanx.rules._weights import heaviest, leading

# isort: split
# The methods import the names above from here, as a user's own would.
from phalanx.rules._aflguard import AFLGuard
from phalanx.rules._aksel import Aksel
from phalanx.rules._alignins import AlignIns
from phalanx.rules._arc import ARC
from phalanx.rules._auror import Auror
from phalanx.rules._balance import Balance, Ubar
from phalanx.rules._bridge import Bridge
from phalanx.rules._bucketing import Bucketing
from phalanx.rules._bulyan import Bulyan
from phalanx.rules._caf import CAF
from phalanx.rules._centered_clipping import CenteredClipping
from phalanx.rules._cge import CGE
from phalanx.rules._clip import Clip
from phalanx.rules._clipped_clustering import ClippedClustering
from phalanx.rules._clipped_gossip import ClippedGossip, CSPlus
from phalanx.rules._crfl import CRFL
from phalanx.rules._deepsight import DeepSight
from phalanx.rules._dnc import DnC
from phalanx.rules._fedseca import FedSECA
from phalanx.rules._flame import FLAME
from phalanx.rules._flare import FLARE
from phalanx.rules._fldetector import FLDetector
from phalanx.rules._flshield import FLShield
from phalanx.rules._fltrust import FLTrust
from phalanx.rules._foolsgold import FoolsGold
from phalanx.rules._foundation import Foundation
from phalanx.rules._gas import GAS
from phalanx.rules._geometric_median import GeometricMedian
from phalanx.rules._gts import GTS
from phalanx.rules._hadamard import Hadamard
from phalanx.rules._huber import Huber
from phalanx.rules._indicator import Indicator
from phalanx.rules._ios import IOS
from phalanx.rules._krum import Krum, MultiKrum
from phalanx.rules._lasa import LASA
from phalanx.rules._mars import MARS
from phalanx.rules._mean import Mean, Sum
from phalanx.rules._medoid import Medoid
from phalanx.rules._monna import MoNNA
from phalanx.rules._multi_metrics import MultiMetrics
from phalanx.rules._nna import NNA
from phalanx.rules._nnm import NNM
from phalanx.rules._normalize import Normalize
from phalanx.rules._quantile_tracking import AdaptiveClip, AdaptiveZero
from phalanx.rules._quantize import Quantize
from phalanx.rules._ranks import MeaMed, Median, Phocas, TrimmedMean
from phalanx.rules._rejection import ERR, LFR
from phalanx.rules._rflbat import RFLBAT
from phalanx.rules._rlr import RLR
from phalanx.rules._secure_buckets import SecureBuckets
from phalanx.rules._sequential_clipping import SequentialClipping
from phalanx.rules._sign_vote import SignVote
from phalanx.rules._signguard import SignGuard
from phalanx.rules._sparsefed import SparseFed
from phalanx.rules._subsets import MDA, SMEA
from phalanx.rules._task_merging import TIES, DareLinear, DareTies
from phalanx.rules._weak_dp import WeakDP
from phalanx.rules._zeno import Zeno

__all__ = [
    "ARC",
    "CAF",
    "CGE",
    "CRFL",
    "ERR",
    "FLAME",
    "FLARE",
    "GAS",
    "GTS",
    "IOS",
    "LASA",
    "LFR",
    "MARS",
    "MDA",
    "NNA",
    "NNM",
    "RFLBAT",
    "RLR",
    "SMEA",
    "TIES",
    "AFLGuard",
    "AdaptiveClip",
    "AdaptiveZero",
    "Aksel",
    "AlignIns",
    "Array",
    "Auror",
    "Balance",
    "Bridge",
    "Bucketing",
    "Bulyan",
    "CSPlus",
    "CenteredClipping",
    "Chain",
    "Clip",
    "ClippedClustering",
    "ClippedGossip",
    "DareLinear",
    "DareTies",
    "DeepSight",
    "DnC",
    "FLDetector",
    "FLShield",
    "FLTrust",
    "FedSECA",
    "FirstRead",
    "Floats",
    "FoolsGold",
    "Foundation",
    "GeometricMedian",
    "GraphRule",
    "Hadamard",
    "Huber",
    "Indicator",
    "Inputs",
    "Krum",
    "MeaMed",
    "Mean",
    "Median",
    "Medoid",
    "MoNNA",
    "MultiKrum",
    "MultiMetrics",
    "Neighbours",
    "Normalize",
    "Phocas",
    "Quantize",
    "Round",
    "Rule",
    "SecureBuckets",
    "Selection",
    "SequentialClipping",
    "Shapes",
    "SignGuard",
    "SignVote",
    "SparseFed",
    "Stage",
    "State",
    "Step",
    "Sum",
    "TrimmedMean",
    "Ubar",
    "Unconditional",
    "WeakDP",
    "Weighable",
    "Zeno",
    "chain",
    "clip_factors",
    "dropped",
    "hdbscan",
    "heaviest",
    "k_means",
    "krum_scores",
    "kth_magnitudes",
    "last_layer",
    "leading",
    "z_scores",
]
