"""Defences and the stages that go before them, and the base classes for your own."""

from phalanx.rules._base import Round, Rule, Selection, Stage, Step
from phalanx.rules._chain import Chain, chain
from phalanx.rules._clipping import Clip
from phalanx.rules._coordinate import Mean, Median, Sum, TrimmedMean
from phalanx.rules._geometric import CenteredClipping, GeometricMedian
from phalanx.rules._krum import Bulyan, Krum, MultiKrum
from phalanx.rules._mixing import NNM, Bucketing

__all__ = [
    "NNM",
    "Bucketing",
    "Bulyan",
    "CenteredClipping",
    "Chain",
    "Clip",
    "GeometricMedian",
    "Krum",
    "Mean",
    "Median",
    "MultiKrum",
    "Round",
    "Rule",
    "Selection",
    "Stage",
    "Step",
    "Sum",
    "TrimmedMean",
    "chain",
]
