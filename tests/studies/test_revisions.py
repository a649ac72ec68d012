"""A stored run is never served for a built-in whose result or defaults have changed since."""

import json

import numpy as np
import pytest
from pydantic import Field

import phalanx
from phalanx._core import component
from phalanx._core.settings.config import Config
from phalanx.rules import Median, Rule
from support import pins

PINS = json.loads(pins.FILE.read_text())
RECORD = "Run make pins."
X = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
QUICK = {"data": (X, X[:, 0] > 0), "rounds": 2, "clients": 5, "attack": "none", "model": "linear"}
pytestmark = [
    pytest.mark.filterwarnings("ignore::phalanx.PhalanxWarning"),
    pytest.mark.usefixtures("undrawn"),
]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * n.endswith("resnet18")) for n in pins.names()],
)
def test_a_result_moves_only_with_its_revision(name):
    assert PINS.get(name, {}).get("revision") == pins.revision(name), RECORD
    moved = f"If {name} was corrected, raise its revision. {RECORD}"
    np.testing.assert_allclose(pins.result(name), PINS[name]["result"], rtol=5e-5, err_msg=moved)


def test_first_defaults_never_change():
    found = {name: pins.first_defaults(pins.class_of(name)) for name in pins.names()}
    assert found == {name: PINS[name]["first"] for name in found}, f"Give `first`. {RECORD}"
    assert pins.first_defaults(Config) == PINS["settings"], f"Give `first`. {RECORD}"


@pytest.mark.parametrize(
    ("model", "attack", "is_revised"),
    [
        ("mlp(hidden=2000)", "adaptive", True),
        ("mlp(hidden=2000)", "ipm", False),
        ("linear", "adaptive", False),
    ],
)
def test_only_runs_that_may_search_on_previews_have_that_revision(model, attack, is_revised):
    settings = QUICK | {"model": model, "attack": attack, "byzantine": 1, "rule": "median"}
    (run,) = phalanx.compare(**settings).runs
    assert ("previews" in run.revisions.get("attack", {})) == is_revised


def test_a_new_revision_is_computed_again_and_kept_apart(tmp_path, monkeypatch, cli):
    def computed(rule):
        return phalanx.compare(**QUICK, rule=rule, f=1, out=tmp_path).computed

    rules = ["median", "nnm+median", "trimmed_mean"]
    assert [computed(rules), computed(rules)] == [3, 0]
    monkeypatch.setattr(Median, "revision", Median.revision + 1)
    assert [computed(rules), computed(rules)] == [2, 0]
    assert len(cli("report", tmp_path, "--all", "--json").json["cells"]) == 5


def release(monkeypatch, field):
    """A built-in, as a release in which its parameter is this field."""
    component._REGISTRY["rule"].pop("shrunk", None)
    monkeypatch.setattr("phalanx.rules._api.joining.RESOLVED", {})

    class Shrunk(Rule, name="shrunk"):
        __module__ = "phalanx.rules"
        needs_f = False
        factor: float = field

        def reduce(self, stack, f):
            return stack.mean() * self.factor


def test_a_new_default_is_another_run_and_the_old_value_finds_the_old_one(tmp_path, monkeypatch):
    def study(rule):
        return phalanx.compare(**QUICK, rule=rule, out=tmp_path)

    try:
        release(monkeypatch, Field(default=1.0))
        old = study("shrunk")
        release(monkeypatch, Field(default=0.5, json_schema_extra={"first": 1.0}))
        new, again = study("shrunk"), study("shrunk(factor=1)")
        assert (old.computed, new.computed, again.computed) == (1, 1, 0)
        assert again.runs[0].loss == old.runs[0].loss != new.runs[0].loss
        labels = phalanx.load_results(tmp_path).rule
        assert sorted(labels) == ["shrunk(factor=0.5)", "shrunk(factor=1.0)"]
    finally:
        del component._REGISTRY["rule"]["shrunk"]


@pytest.mark.parametrize("name", ["median", "zeno"])
def test_a_plugin_cannot_take_a_built_ins_name(name):
    with pytest.raises(phalanx.PhalanxError, match="is a built-in"):

        class Mine(Median, name=name):
            pass
