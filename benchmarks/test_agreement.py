"""Phalanx agrees with ByzFL and Flower wherever their definitions are the same.

`make agreement` runs this in the peers' environment.
"""

import byzfl
import numpy as np
import pytest
from flwr.server.strategy import aggregate as flower

import phalanx

N, F = 15, 3


def replies(x):
    return [([row], 1) for row in x]


PEERS = {
    "mean": byzfl.Average(),
    "median": byzfl.Median(),
    "trimmed_mean": byzfl.TrMean(F),
    "meamed": byzfl.Meamed(F),
    "krum(neighbors='n-f-1')": byzfl.Krum(F),
    "multi_krum(neighbors='n-f-1')": byzfl.MultiKrum(F),
    "mda": byzfl.MDA(F),
    "monna(trusted=0)": byzfl.MoNNA(F, 0),
    "geometric_median(tolerance=1e-12)": byzfl.GeometricMedian(nu=1e-6, T=200),
    "centered_clipping(tau=2, steps=3)": lambda x: byzfl.CenteredClipping(L=3, tau=2.0)(x),
    "nnm+median": lambda x: byzfl.Median()(byzfl.NNM(F)(x)),
    "arc+mean": lambda x: np.mean(byzfl.ARC(F)(x), axis=0),
    "clip(norm=2)+mean": lambda x: np.mean(byzfl.Clipping(2.0)(x), axis=0),
    "krum": lambda x: flower.aggregate_krum(replies(x), F, 0)[0],
    "multi_krum": lambda x: flower.aggregate_krum(replies(x), F, N - F)[0],
    "bulyan": lambda x: flower.aggregate_bulyan(replies(x), F, flower.aggregate_krum, to_keep=0)[0],
}


@pytest.mark.parametrize("spec", PEERS)
@pytest.mark.parametrize("seed", range(5))
def test_same_result(spec, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(N, 30)) * rng.uniform(0.5, 2, (N, 1))
    np.testing.assert_allclose(
        phalanx.aggregate(x, spec, f=F).value, PEERS[spec](x.copy()), atol=1e-8
    )


def test_trace_statistics_agree_with_scalib():
    """SCALib's first order divides by n, and its CPA takes the classes to be equally large, and is
    √(n / (n - 1)) times Pearson's."""
    from traces import contests

    rng = np.random.default_rng(0)
    texts = rng.permuted(np.tile(np.arange(256, dtype=np.uint16), (16, 12)), axis=1).T.copy()
    x = (rng.gamma(2, 50, (len(texts), 70)) + texts[:, :1]).astype(np.int16)
    for name, (ours, theirs) in contests(x, texts).items():
        found, expected = ours(), theirs()[-1] if "t-test" in name else theirs()
        factor = (1 - 2 / len(x)) ** 0.5 if name.endswith("order 1") else 1
        factor = (1 - 1 / len(x)) ** 0.5 if "CPA" in name else factor
        np.testing.assert_allclose(found, expected * factor, rtol=1e-6, atol=1e-9, err_msg=name)
