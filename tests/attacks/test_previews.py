"""Attackers' previews of a defence, against the defence itself."""

import numpy as np
import pytest

from phalanx import aggregate, poison
from phalanx._compute.sketch import image_of, sample_columns
from phalanx.attacks import Attack, Move, Steering
from phalanx.attacks._api import preview
from phalanx.rules import Rule

RNG = np.random.default_rng(0)
SCALES = np.exp(RNG.normal(size=12_000)) * (RNG.random(12_000) > 0.2)  # As uneven as gradients.
X = (RNG.normal(0.3, 1, (13, 12_000)) * SCALES * RNG.uniform(0.5, 2, (13, 1))).astype("f4")
COURSE = RNG.normal(size=12_000) * SCALES
BAD = [1, 6, 7]
MEAN = np.delete(X, BAD, 0).mean(0, dtype=float)
MOVES = [Move("course", 0.5, "together"), Move("course_sign", -2, "ladder")]
MOVES += [Move("course_deviation", 8, "opposed"), Move("course", 1, "decoy")]
EXACT = ["mean", "krum", "multi_krum", "cge", "geometric_median", "normalize+caf", "nnm+mean"]
SAMPLED = ["median", "trimmed_mean", "meamed", "nnm+trimmed_mean", "bulyan", "arc+median"]


def steered(rule, use, x=X, aimless=False):
    """What `use` makes of a `Steering` against the rule."""
    found = []

    class Using(Attack):
        sees = "defence"

        def craft(self, view):
            found.append(use(Steering(view, view.asarray(COURSE), aimless=aimless)))

    poison(x, Using(), byzantine=BAD, rule=rule, f=2)
    return found[0]


def true_harm(rule, vectors, aimless=False):
    """The harm and the shift's length, from `aggregate` on the whole stack."""
    x = X.copy()
    x[BAD] = vectors
    shift = aggregate(x, rule, f=2).value - MEAN
    length = np.linalg.norm(shift)
    return length if aimless else shift @ COURSE / np.linalg.norm(COURSE), length


@pytest.mark.parametrize("aimless", [False, True])
@pytest.mark.parametrize("rule", EXACT + SAMPLED)
def test_a_preview_gives_the_harm_of_the_whole_stack(rule, aimless):
    def previewed(steering):
        assert steering._previews is not None
        return [(steering._harm(move), steering.vectors(move)) for move in MOVES]

    for harm, vectors in steered(rule, previewed, aimless=aimless):
        expected, length = true_harm(rule, vectors, aimless)
        assert harm == pytest.approx(expected, abs=length * (1e-5 if rule in EXACT else 0.05))


def explored(steering):
    vectors = steering.vectors(steering.explore())
    return vectors, steering._previews is not None


@pytest.mark.parametrize("rule", ["krum", "normalize+caf", "median", "nnm+trimmed_mean"])
def test_the_search_does_as_much_harm_as_one_on_probes(rule, monkeypatch):
    vectors, has_previewed = steered(rule, explored)
    monkeypatch.setattr(preview, "FEWEST_COLUMNS", np.inf)
    probed, _ = steered(rule, explored)
    assert has_previewed
    assert true_harm(rule, vectors)[0] >= 0.99 * true_harm(rule, probed)[0] > 0


class Misleading(Rule):
    """Where it cannot read the rows, it trusts them all."""

    def reduce(self, stack, f):
        try:
            return np.median(stack.values(), axis=0)
        except Exception:
            return stack.combined(np.ones(len(stack)), len(stack))


@pytest.mark.parametrize("rule", ["sign_vote", "huber", "dnc", Misleading()])
def test_a_defence_that_no_preview_shows_is_searched_on_probes(rule, monkeypatch):
    vectors, has_previewed = steered(rule, explored)
    monkeypatch.setattr(preview, "FEWEST_COLUMNS", np.inf)
    assert not has_previewed
    np.testing.assert_array_equal(vectors, steered(rule, explored)[0])


@pytest.mark.parametrize("rule", ["krum", "median"])
@pytest.mark.parametrize("x", [0 * X, np.tile(X[0], (13, 1)), 1e30 * X, 1e-30 * X])
def test_updates_that_are_alike_huge_or_tiny_give_finite_vectors(rule, x):
    assert np.isfinite(steered(rule, explored, x)[0]).all()


def test_an_image_has_the_inner_products_of_rows_of_any_length():
    rows = RNG.normal(size=(6, 40)) * np.array([1e-20, 1, 1, 0, 1e20, 1])[:, None]
    rows[2] = rows[1]
    image = image_of(rows @ rows.T)
    lengths = np.linalg.norm(rows, axis=1)
    assert (abs(image @ image.T - rows @ rows.T) <= 1e-12 * np.outer(lengths, lengths)).all()


def test_a_sample_of_columns_estimates_a_sum():
    importance = SCALES**3
    columns, weights = sample_columns(importance, 500)
    terms = importance * RNG.uniform(0.5, 1.5, len(importance))
    assert len(columns) <= 500
    assert terms[columns] @ weights == pytest.approx(terms.sum(), rel=0.03)
    assert sample_columns(0 * importance, 500) is None
    assert sample_columns(np.nan * importance, 500) is None
