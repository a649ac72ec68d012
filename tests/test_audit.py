import numpy as np
import pytest

import phalanx
from phalanx._studies.audit import contract, kappa
from phalanx.rules import Rule, Step

QUICK = {"model": "linear", "rounds": 5, "clients": 10, "budget": 2}
ROBUST = [
    entry["name"]
    for entry in phalanx.components("rules")["rules"]
    if entry["promise"] in ("proven bound", "bounded shift")
]


class PicksNaN(Rule):
    """Krum by a float32 Gram matrix: inf - inf is NaN, and argmin takes it."""

    def reduce(self, stack, f):
        x = np.asarray(stack, np.float32)
        squares = (x * x).sum(axis=1)
        distances = squares[:, None] + squares - 2 * x @ x.T
        return x[np.sort(distances, axis=1)[:, 1 : len(x) - f - 1].sum(axis=1).argmin()]


class TrustsFirst(Rule):
    def reduce(self, stack, f):
        return stack.take(np.argsort(stack.distances(stack[0]))[: len(stack) - f]).mean()


class SumsFirst(Rule):
    def reduce(self, stack, f):
        x = np.sort(stack.values(), axis=0)
        return (x.sum(axis=0) - x[:f].sum(axis=0) - x[len(x) - f :].sum(axis=0)) / (len(x) - 2 * f)


class Unseeded(Rule):
    def reduce(self, stack, f):
        return stack.median() + np.random.default_rng().normal(0, 1e-3, stack.shape[1])


class Scribbles(Rule):
    def step(self, stack, state, round):
        state = state or {"total": np.zeros(1)}
        state["total"] += 1
        return Step(stack.median(), state)


class Boasts(phalanx.rules.Median):
    def kappa(self, n, f):
        return 0.1


@pytest.mark.parametrize(
    ("rule", "check"),
    [
        (PicksNaN, "hostile_rows"),
        (TrustsFirst, "order_of_clients"),
        (SumsFirst, "hostile_rows"),
        (Unseeded, "repeatability"),
        (Scribbles, "unchanged_input"),
        (Boasts, "proven_bound"),
    ],
)
def test_bad_rules_are_exposed(rule, check):
    found = phalanx.audit(rule=rule(), **QUICK)
    assert not found.checks[check] and found.faults[check]


@pytest.mark.parametrize("spec", [*ROBUST, "bucketing+median", "arc+nnm+trimmed_mean"])
def test_sound_rules_pass_the_checks(spec):
    assert not any(contract.faults(contract.Subject(phalanx.chain(spec), 15, 3, 0)).values())


@pytest.mark.parametrize(
    "spec", ["median", "trimmed_mean", "geometric_median", "krum('n-f-1')", "nnm+trimmed_mean"]
)
def test_kappa_lies_between_the_lower_bound_and_the_proven_one(spec):
    """No rule can do better than f / (n - 2f) (Allouah et al., 2023)."""
    chain = phalanx.chain(spec)
    reached = kappa.worst_input(contract.Subject(chain, 11, 3, 0)).kappa
    assert 3 / 5 * 0.99 <= reached <= chain.kappa(11, 3)


def test_the_findings_can_be_repeated(cli, tmp_path):
    flags = ["--rule", "median", "--model", "linear", "--rounds", 15, "--partition", "dirichlet"]
    found = cli("audit", *flags, "--budget", 4, "--out", tmp_path, "--json").json
    assert found["computed"] == 4 and "adaptive" in [cell["attack"] for cell in found["cells"]]
    assert found["worst_accuracy"] < found["clean_accuracy"] and all(found["checks"].values())
    again = cli("run", *flags, "--byzantine", 4, "--attack", found["worst_attack"], "--json").json
    assert again["accuracy"] == found["worst_accuracy"]
    saved = np.load(found["worst_input_file"])
    honest = np.delete(saved["updates"], saved["byzantine"], axis=0)
    shift = ((np.median(saved["updates"], axis=0) - honest.mean(axis=0)) ** 2).sum()
    assert shift / honest.var(axis=0).sum() == pytest.approx(found["kappa"])
    assert "proves nothing" in (tmp_path / "report.html").read_text()
    assert "proves nothing" in cli("audit", *flags, "--budget", 2).out


def test_the_default_budget_covers_every_attack():
    found = phalanx.audit(rule="median", model="linear", rounds=1, clients=10)
    tried = {cell["attack"] for cell in found.comparison.cells}
    assert tried >= {entry["name"] for entry in phalanx.components("attacks")["attacks"]}


def test_mistakes(cli):
    for flags, message in [
        ([], "needs the rule"),
        (["--rule", "median", "--budget", 1], "2 or more"),
        (["--rule", "median", "--byzantine", 0], "needs attackers"),
    ]:
        outcome = cli("audit", *flags)
        assert outcome.status == 2 and message in outcome.err
