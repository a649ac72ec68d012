"""Defences and the stages that go before them, and the base classes for your own."""

from phalanx.rules._base import Round, Rule, Selection, Stage, Step
from phalanx.rules._chain import Chain, chain
from phalanx.rules._clipping import ARC, AdaptiveClip, AdaptiveZero, Clip
from phalanx.rules._coding import Hadamard, Quantize
from phalanx.rules._coordinate import MeaMed, Mean, Median, Phocas, Sum, TrimmedMean
from phalanx.rules._cosine import FLAME, FLTrust, FoolsGold
from phalanx.rules._fldetector import FLDetector
from phalanx.rules._geometric import CenteredClipping, GeometricMedian
from phalanx.rules._krum import Bulyan, Krum, MultiKrum
from phalanx.rules._mixing import NNM, Bucketing
from phalanx.rules._signs import RLR, SignGuard, SignVote
from phalanx.rules._spectral import CAF, DnC
from phalanx.rules._subsets import CGE, MDA, SMEA, MoNNA

__all__ = [
    "ARC",
    "CAF",
    "CGE",
    "FLAME",
    "MDA",
    "NNM",
    "RLR",
    "SMEA",
    "AdaptiveClip",
    "AdaptiveZero",
    "Bucketing",
    "Bulyan",
    "CenteredClipping",
    "Chain",
    "Clip",
    "DnC",
    "FLDetector",
    "FLTrust",
    "FoolsGold",
    "GeometricMedian",
    "Hadamard",
    "Krum",
    "MeaMed",
    "Mean",
    "Median",
    "MoNNA",
    "MultiKrum",
    "Phocas",
    "Quantize",
    "Round",
    "Rule",
    "Selection",
    "SignGuard",
    "SignVote",
    "Stage",
    "Step",
    "Sum",
    "TrimmedMean",
    "chain",
]
