"""Each trick for speed, against the plain way to the same result."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import phalanx
from phalanx import PhalanxError, Stack, aggregate
from phalanx._compute import neighbors, passes
from phalanx._compute.cpu import CpuBackend, group_sums
from support import oracles


@pytest.fixture
def estimating(monkeypatch):
    """Small stacks too get their distances in float32 first."""
    monkeypatch.setattr(neighbors, "_FEWEST_TERMS", 0)


def exact(x):
    return cdist(x.astype(float), x.astype(float), "sqeuclidean")


def nudged(row, rng):
    """One value moves to the next float32, which no float32 sum can tell."""
    row, j = row.copy(), rng.integers(len(row))
    row[j] = np.nextafter(row[j], np.float32(rng.choice([-np.inf, np.inf])))
    return row


def awkward(kind, n, d, rng):
    x, bad = rng.normal(size=(n, d)).astype(np.float32), rng.permutation(n)[: n // 4]
    match kind:
        case "offset":
            x += 1e4
        case "copies":
            x[bad] = x.mean(axis=0) + rng.uniform(0, 2) * x.std(axis=0)
        case "near copies":
            x[bad] = [nudged(0.3 * x[bad[0]], rng) for _ in bad]
        case "twins":
            x[1::2] = [nudged(row, rng) for row in x[: n - 1 : 2]]
        case "huge":
            x[bad] *= 10.0 ** rng.uniform(15, 37, (len(bad), 1))
        case "all huge":
            x *= 3e18
        case "tiny":
            x[bad] *= 1e-25
        case "all tiny":
            x *= 10.0 ** rng.uniform(-24, -20)
        case "ties":
            x = rng.integers(-1, 2, x.shape).astype(np.float32)
    return x


KINDS = ["plain", "offset", "copies", "near copies", "twins", "huge", "all huge", "tiny"]
KINDS += ["all tiny", "ties"]


@pytest.mark.parametrize("kind", KINDS)
def test_estimates_decide_as_float64_differences_do(estimating, kind):
    rng = np.random.default_rng(0)
    for _ in range(25):
        n, d = int(rng.integers(5, 60)), int(rng.choice([3, 40, 700, 2500]))
        x, count, keep = awkward(kind, n, d, rng), *map(int, rng.integers(1, n - 1, 2))
        distances = Stack(x).squared_distances()
        np.testing.assert_allclose(distances, exact(x), rtol=1e-13)
        scores = phalanx.rules.krum_scores(distances, count)
        for settled in (1, keep):
            found = Stack(x).nearest_sums(count, settled)
            np.testing.assert_allclose(found, scores, rtol=1e-5)
            winners, expected = (each.argsort(kind="stable")[:settled] for each in (found, scores))
            np.testing.assert_array_equal(winners, expected)
        np.fill_diagonal(distances, -1)
        expected = np.sort(distances.argsort(kind="stable")[:, :count])
        np.testing.assert_array_equal(Stack(x).nearest(count), expected)


def test_those_cases_would_mislead_float32_alone():
    x = awkward("twins", 40, 700, np.random.default_rng(0))
    rough = passes.pairs(Stack(x)._source, rough=True)
    assert (rough.argsort(kind="stable") != exact(x).argsort(kind="stable")).any()


def test_the_error_bound_holds_where_every_rounding_goes_one_way():
    x = np.zeros((2, 1 << 14), np.float32)
    x[1] = np.sqrt(0.999 * 2.0**-24)  # Each square is just under half a unit of the first.
    x[1].reshape(-1, 512)[:, :16] = 1
    source = Stack(x)._source
    error = 1 - passes.pairs(source, rough=True)[0, 1] / exact(x)[0, 1]
    assert source.backend.rough_error / 3 < error < source.backend.rough_error


@pytest.mark.parametrize("spec", ["krum", "multi_krum", "nnm+trimmed_mean"])
@pytest.mark.parametrize("kind", ["plain", "copies", "twins", "huge"])
def test_rules_on_stacks_that_are_large_enough_for_estimates(spec, kind):
    x = awkward(kind, 130, 300, np.random.default_rng(1))
    assert neighbors.estimable(Stack(x)._source)
    expected = oracles.RULES[spec](x.astype(float), 40)
    np.testing.assert_allclose(aggregate(x, spec, f=40).value, expected, rtol=3e-7, atol=1e-12)
    base = np.ones(300, np.float32)
    np.testing.assert_allclose(
        aggregate(list(x), spec, f=40, base=base).value, expected, rtol=3e-7, atol=1e-12
    )


def test_neighbors_on_any_back_end_and_with_rows_that_are_not_finite(backend):
    x = np.array([[0.0], [5.0], [np.nan], [1.0], [1.0]], np.float32)
    assert Stack(x).nearest(2).tolist() == [[0, 3], [1, 3], [0, 2], [3, 4], [3, 4]]
    assert Stack(x).nearest(1).ravel().tolist() == [0, 1, 2, 3, 4]
    assert Stack(x).nearest_sums(2)[[0, 1, 3]].tolist() == [2, 32, 1]
    for call in (lambda s: s.nearest(0), lambda s: s.nearest(6), lambda s: s.nearest_sums(5)):
        with pytest.raises(PhalanxError, match="5 rows have no"):
            call(Stack(x))


@pytest.mark.parametrize("rough", [False, True])
def test_replaced_rows_get_the_same_distances_the_first_time_and_later(rough):
    rng, found = np.random.default_rng(2), []
    x, rows = rng.normal(size=(23, 3000)).astype(np.float32), [1, 7, 22]

    class Look(phalanx.rules.Rule):
        def reduce(self, stack, f):
            for vectors in (x[3], x[3], np.tile(x[3], (3, 1))):
                found.append(passes.pairs(stack.replaced(rows, vectors)._source, rough))
            return stack.mean()

    aggregate(x, Look(), f=1)
    x[rows] = x[3]
    assert all((each == passes.pairs(Stack(x)._source, rough)).all() for each in found)
    np.testing.assert_allclose(found[0], exact(x), rtol=1e-6 if rough else 1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_groups_that_share_sums_hold_their_own_rows_alone(dtype):
    rng = np.random.default_rng(3)
    for n, count, share in [(5, 9, 0.9), (12, 12, 0.8), (70, 200, 0.5), (700, 90, 0.8), (40, 9, 1)]:
        x = rng.normal(size=(n, int(rng.integers(1, 100)))).astype(dtype)
        masks = rng.random((count, n)) < share
        x[0], masks[:, 1], masks[:, 0] = 1e30, True, np.arange(count) > 0
        expected = [x[mask].mean(axis=0, dtype=float) for mask in masks]
        np.testing.assert_allclose(Stack(x).averaged(masks).values(), expected, 1e-12, 1e-14)
    twice = [[0, 0, 1, 2, 3]] * 5
    np.testing.assert_allclose(Stack(np.eye(4)).averaged(twice)[4], [0.4, 0.2, 0.2, 0.2])


@pytest.mark.parametrize(("n", "d"), [(7, 5003), (23, 1500), (150, 700)])
@pytest.mark.parametrize("rule", ["median", "trimmed_mean", "meamed"])
def test_means_ranked_strip_by_strip_equal_means_ranked_whole(n, d, rule, monkeypatch):
    x, f = np.random.default_rng(n).standard_normal((n, d), np.float32), n // 4
    x[:, ::5] = 0
    calls, in_strips = [], group_sums.window_of_means
    monkeypatch.setattr(group_sums, "window_of_means", lambda *a: calls.append(in_strips(*a)))
    fused = aggregate(x, f"nnm+{rule}", f=f, explain=True)
    assert calls
    means = x.astype(float)[np.argsort(exact(x), axis=1)[:, : n - f]].mean(axis=1)
    if rule != "meamed":  # There, rounding may decide between values that are equally near.
        cut = f if rule == "trimmed_mean" else (n - 1) // 2
        expected = np.sort(means, axis=0)[cut : n - cut].mean(axis=0)
        np.testing.assert_allclose(fused.value, expected, atol=1e-6)
    monkeypatch.setattr(CpuBackend, "ranks_as_it_mixes", lambda *_: False)
    whole = aggregate(x, f"nnm+{rule}", f=f, explain=True)
    assert fused.value.tobytes() == whole.value.tobytes()
    assert fused.influence == pytest.approx(whole.influence, rel=1e-9)


def test_every_window_of_ranks():
    rng = np.random.default_rng(4)
    for n in [17, 31, 33, 48, 65, 100, 257, 300, 1025]:
        x = rng.integers(n, size=(n, 70)).astype(np.float32)
        for low, high in np.sort([rng.choice(n + 1, 2, replace=False) for _ in range(8)]):
            expected = np.sort(x, axis=0)[low:high].mean(axis=0, dtype=float)
            np.testing.assert_array_equal(Stack(x).ranked(low, high)[0], expected)


@pytest.mark.parametrize(
    "spec", ["median", "trimmed_mean", "geometric_median", "krum", "nnm+median"]
)
def test_a_rules_first_read_finds_every_value_that_is_not_finite(estimating, spec):
    rng = np.random.default_rng(5)
    for _ in range(60):
        n, d = int(rng.integers(7, 70)), int(rng.choice([1, 64, 65, 1500]))
        x, row = rng.normal(size=(n, d)).astype(np.float32), int(rng.integers(n))
        x[row, rng.choice([0, d - 1, rng.integers(d)])] = rng.choice([np.nan, np.inf, -np.inf])
        out = aggregate(x, spec, f=2)
        assert list(out.rejected) == [row]
        np.testing.assert_array_equal(out.value, aggregate(np.delete(x, row, 0), spec, f=1).value)


@pytest.mark.parametrize("spec", ["median", "trimmed_mean", "geometric_median", "krum", "nnm+mean"])
def test_sound_updates_are_not_read_for_their_norms(estimating, monkeypatch, spec):
    monkeypatch.setattr(passes, "squares", None)
    aggregate(np.random.default_rng(6).normal(size=(9, 50)).astype(np.float32), spec, f=2)


@pytest.mark.parametrize("hint", ["nearest", (0, 1), (3, 99), "norms"])
def test_a_wrong_hint_changes_nothing(estimating, hint):
    class Misled(phalanx.rules.Median):
        def reads_first(self, n, f):
            return hint

    x = np.random.default_rng(7).normal(size=(9, 50)).astype(np.float32)
    np.testing.assert_array_equal(aggregate(x, Misled()).value, np.median(x, axis=0))


def test_nan_in_one_column_of_a_users_stack_stays_there():
    x = np.random.default_rng(8).normal(size=(21, 500)).astype(np.float32)
    expected, x[20, 3] = np.median(x, axis=0), np.nan
    np.testing.assert_array_equal(np.delete(Stack(x).median(), 3), np.delete(expected, 3))
