"""What an earlier release computed is computed again, and what it stored opens whole.

Faster sums may move a figure's last bits, but no count, accuracy or decision. Another processor or
library version rounds differently throughout, so there the figures are held more loosely.
"""

import json
import shutil

import numpy as np
import pytest
import record
from record import RELEASE, RUNS, USUAL

import phalanx

RECORDED = json.loads((RELEASE / "results.json").read_text())
pytestmark = [
    pytest.mark.filterwarnings("ignore::phalanx.PhalanxWarning"),
    pytest.mark.usefixtures("undrawn"),
]


def to_rounding(value):
    if isinstance(value, dict):
        return {key: to_rounding(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(to_rounding, value))
    return pytest.approx(value, rel=1e-5, abs=0) if isinstance(value, float) else value


def assert_as_recorded(run, name):
    found, expected = record.outcome(run), RECORDED[name]
    if record.machine(run) == RECORDED["machine"]:
        del found["bits"]
        assert found == {key: to_rounding(expected[key]) for key in found}
        return
    assert [set(each) for each in run.history] == [set(each) for each in expected["history"]]
    for each, other in zip(run.history, expected["history"], strict=True):
        assert each["accuracy"] == pytest.approx(other["accuracy"], abs=0.06)
        assert each["loss"] == (other["loss"] and pytest.approx(other["loss"], rel=0.05))


@pytest.mark.parametrize("name", RUNS)
def test_histories_and_keys(name):
    run = phalanx.run(**USUAL | RUNS[name])
    assert_as_recorded(run, name)
    if name not in ("plugin", "batch_norm"):  # Keys of users' code are migrated.
        assert run.fingerprint == RECORDED[name]["key"]


@pytest.mark.parametrize("name", record.UNFINISHED)
def test_an_unfinished_run_resumes(name, tmp_path, caplog):
    folder = shutil.copytree(RELEASE / "unfinished", tmp_path / "store")
    with caplog.at_level("INFO", "phalanx"):
        run = phalanx.run(**USUAL | RUNS[name], out=folder)
    assert "Resuming a run after round 5." in caplog.messages
    assert len(list(folder.glob("checkpoints/*"))) == len(record.UNFINISHED) - 1
    assert_as_recorded(run, name)


def test_runs_of_users_code_are_not_computed_again(tmp_path):
    folder = shutil.copytree(RELEASE / "own", tmp_path / "store")
    stored = sorted(phalanx.load_results(folder).seconds)
    for _ in range(2):
        result = phalanx.compare(**record.own_study(), out=folder)
        assert (result.computed, result.reused) == (0, 8)
        assert phalanx.run(**USUAL | RUNS["plugin"], out=folder).seconds in stored
        assert sorted(phalanx.load_results(folder).seconds) == stored


@pytest.mark.parametrize(("number", "spec"), list(enumerate(record.STATEFUL + record.PERSISTENT)))
def test_a_saved_state_goes_on(number, spec):
    state = phalanx.load_state(RELEASE / f"states/{number}.safetensors")
    np.testing.assert_allclose(record.played(spec, 3, state).value, RECORDED[spec], rtol=1e-9)
