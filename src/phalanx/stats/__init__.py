"""Column statistics of a stack, an array or a tensor.

Each takes one pass, sums in float64, and is stable under a large offset. Integers are read as they
are, and a stack that was opened from a file is read in pieces. Results are float64: tensors on the
input's device for a tensor, and NumPy arrays otherwise. `device` moves the work. NaN propagates as
it does in NumPy.
"""

from phalanx.stats._aes import aes_table
from phalanx.stats._classes import CPA, SNR, cpa, snr
from phalanx.stats._describe import (
    conditional_mean,
    group_means,
    mean,
    mean_var,
    pearson,
    std,
    subtract,
    sum,
    var,
)
from phalanx.stats._moments import Moments, TTest, welch_t
from phalanx.stats._ranks import key_ranks, rank_curve

__all__ = [
    "CPA",
    "SNR",
    "Moments",
    "TTest",
    "aes_table",
    "conditional_mean",
    "cpa",
    "group_means",
    "key_ranks",
    "mean",
    "mean_var",
    "pearson",
    "rank_curve",
    "snr",
    "std",
    "subtract",
    "sum",
    "var",
    "welch_t",
]
