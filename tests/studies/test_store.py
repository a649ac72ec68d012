"""A study survives whatever happens to its process and its folder."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import phalanx
from phalanx._simulation.simulation import Simulation
from phalanx._studies import report
from support import STORED
from support.signals import hear_ctrl_c

pytestmark = pytest.mark.usefixtures("undrawn")

QUICK = {"model": "linear", "rounds": 4, "clients": 5, "rule": "median", "attack": "ipm"}
STUDY = QUICK | {"rounds": 150, "seed": [0, 1, 2, 3], "momentum": 0.5}
COMMAND = [sys.executable, "-m", "phalanx", "compare", "--json"]
COMMAND += [
    f"--{key}={value}"
    for key, values in STUDY.items()
    for value in (values if isinstance(values, list) else [values])
]
PLUGIN = """
import os, pathlib, signal
from phalanx.rules import Rule

class Mine(Rule, name="mine"):
    def reduce(self, stack, f):
        {}
        return stack.median()
"""


@pytest.fixture(autouse=True)
def _no_reports(monkeypatch):
    monkeypatch.setattr(report, "conclude", lambda *_: None)


def start(folder):
    environment = os.environ | {"PHALANX_CHECKPOINT_SECONDS": "0"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    line = [*COMMAND, "--out", folder]
    return subprocess.Popen(line, env=environment, text=True, preexec_fn=hear_ctrl_c, **pipes)


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_study_goes_on_to_the_same_table(tmp_path, sent):
    process = start(tmp_path)
    while not (any(tmp_path.glob("runs/[!.]*")) and any(tmp_path.glob("checkpoints/[!.]*"))):
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(sent)
    _, err = process.communicate()
    if sent == signal.SIGINT:
        assert process.returncode == 130
        assert "same command again" in err
        assert "Traceback" not in err
    resumed = phalanx.compare(**STUDY, out=tmp_path)
    assert resumed.reused
    assert resumed.computed
    assert resumed.cells == phalanx.compare(**STUDY).cells


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["gossip(complete)", "fedbuff(3)", "fedasync", "basgd"])
def test_a_killed_run_of_each_protocol_goes_on_to_the_same_bits(tmp_path, protocol, monkeypatch):
    setting = QUICK | {"protocol": protocol, "rounds": 40, "byzantine": 1, "momentum": 0.5}
    setting["rule"] = "aflguard" if protocol == "fedasync" else "median"
    killed = f"""if 1:
        import os, phalanx
        from phalanx._simulation.simulation import Simulation
        step = Simulation.step
        Simulation.step = lambda it: os.kill(os.getpid(), 9) if it.state.index == 25 else step(it)
        phalanx.run(**{setting}, out={str(tmp_path)!r})"""
    environment = os.environ | {"PHALANX_CHECKPOINT_SECONDS": "0"}
    assert subprocess.run([sys.executable, "-c", killed], env=environment).returncode == -9
    expected, step, steps = phalanx.run(**setting), Simulation.step, []
    monkeypatch.setattr(Simulation, "step", lambda own: steps.append(0) or step(own))
    resumed = phalanx.run(**setting, out=tmp_path)
    assert len(steps) == 15
    assert resumed.history == expected.history
    assert resumed.model[1].weight.equal(expected.model[1].weight)


@pytest.mark.slow
def test_two_processes_share_the_work(tmp_path):
    found = [json.loads(p.communicate()[0]) for p in [start(tmp_path), start(tmp_path)]]
    assert found[0]["cells"] == found[1]["cells"]
    assert found[0]["computed"] + found[1]["computed"] == 4


@pytest.mark.parametrize(
    "extra",
    [
        {"rule": "fldetector(start=4)+centered_clipping", "attack": "adaptive", "momentum": 0.9},
        {"rule": "fltrust", "attack": "neurotoxin+poisonedfl", "momentum": 0.9, "per_round": 3},
        {"tasks": "classes(5)", "continual": "ewc(1, 9)", "rounds": 4, "server_optimizer": "adam"},
        {"optimizer": "scaffold", "local_steps": 2, "rule": "centered_clipping", "per_round": 3},
        {"optimizer": "feddyn", "rule": "median(weighted=True)", "partition": "unequal"},
        {"privacy": "local_noise(epsilon=50, momentum=0.5)", "per_round": 3},
        {"privacy": "gaussian(noise=0.1)", "rule": "median", "attack": "adaptive"},
        {"compression": "top_k", "server_optimizer": "yogi", "attack": "alie"},
        {"model": lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10), nn.BatchNorm1d(10))},
        {"protocol": "gossip(complete)", "rule": "centered_clipping", "attack": "mimic"},
        {"protocol": "gossip(scatter=0.1)", "rule": "gts", "attack": "spectral", "momentum": 0.9},
        {"protocol": "fedbuff(3, slowness=1)", "attack": "adaptive", "server_optimizer": "adam"},
        {"protocol": "fedasync(speed=3)", "rule": "aflguard(every=4)", "momentum": 0.9},
        {"protocol": "basgd(patience=0.5)", "attack": "alie", "local_epochs": 1},
        {"rule": "label_balance+momentum+caf", "attack": "false_counts+rare_class"},
        {"rule": "wola+momentum+median", "protocol": "fedbuff(3)"},
    ],
)
def test_a_run_resumes_from_its_checkpoint_to_the_same_bits(tmp_path, monkeypatch, extra):
    setting, step, steps = QUICK | {"rounds": 8, "byzantine": 1} | extra, Simulation.step, []
    setting["clean_run"] = False  # Its steps would be counted too.

    def interrupted(self):
        steps.append(self.state.index)
        if len(steps) == 6:
            raise KeyboardInterrupt
        return step(self)

    expected = phalanx.run(**setting)
    monkeypatch.setenv("PHALANX_CHECKPOINT_SECONDS", "0")
    monkeypatch.setattr(Simulation, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        phalanx.run(**setting, out=tmp_path)
    resumed = phalanx.run(**setting, out=tmp_path)
    assert steps == [0, 1, 2, 3, 4, 5, 5, 6, 7]
    assert not any(tmp_path.glob("checkpoints/*"))
    assert (resumed.history, resumed.detection) == (expected.history, expected.detection)


def test_a_truncated_file_costs_only_its_run(tmp_path):
    first = phalanx.compare(**QUICK, seed=[0, 1], out=tmp_path)
    path = next(tmp_path.glob("runs/*"))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.warns(phalanx.PhalanxWarning, match="cut short"):
        second = phalanx.compare(**QUICK, seed=[0, 1], out=tmp_path)
    assert (second.computed, second.reused, second.cells) == (1, 1, first.cells)


def test_a_full_disk_loses_no_run(tmp_path, monkeypatch):
    write, calls = Path.write_bytes, []

    def sometimes_full(path, content):
        calls.append(path)
        if len(calls) in (3, 4, 8):
            write(path, content[:9])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", sometimes_full)
    with pytest.warns(phalanx.PhalanxWarning, match="No space left"):
        result = phalanx.compare(**QUICK, seed=range(5), out=tmp_path)
    assert (len(result.runs), result.unsaved, len(os.listdir(tmp_path / "runs"))) == (5, 1, 4)
    assert phalanx.compare(**QUICK, seed=range(5), out=tmp_path).computed == 1


def test_no_setting_takes_anothers_result(tmp_path):
    def widths(width):
        return lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.Linear(width, 10))

    changes = [{}, {"rounds": 5}, {"attack": "ipm(2.001)"}, {"f": 2}, {"eval_every": 2}, {"pad": 1}]
    changes += [{"attack": "ipm(stop=9)"}, {"model": widths(3)}, {"model": widths(4)}, {"seed": 1}]
    for expected in (1, 0):
        for change in changes:
            assert phalanx.compare(**QUICK | change, out=tmp_path).computed == expected, change
    assert len(phalanx.load_results(tmp_path)) == len(changes)


def test_data_and_plugins_count_by_their_content(tmp_path):
    def computed(name, last_row, line):
        (tmp_path / name).write_text("1,2,a\n3,5,b\n" * 9 + last_row)
        (tmp_path / "mine.py").write_text(PLUGIN.format(line))
        given = {"data": tmp_path / name, "plugin": tmp_path / "mine.py", "rule": "mine"}
        return phalanx.compare(**QUICK | given, out=tmp_path / "out").computed

    assert computed("a.csv", "1,1,a", "pass") == 1
    assert computed("b.csv", "1,1,a", "pass") == 0
    assert computed("a.csv", "1,9,a", "pass") == 1
    assert computed("a.csv", "1,1,a", "f = 0") == 1


def test_a_grid_over_any_setting(tmp_path):
    (tmp_path / "a.toml").write_text(
        'model = "linear"\nrounds = 2\nrule = "median"\nlr = [0.1, 0.2]\nbyzantine = [1, 2]\n'
        'attack = ["none", {name = "alie", z = [1, 2]}]\n'
    )
    table = phalanx.compare(tmp_path / "a.toml").to_pandas()
    assert table.groupby(["lr", "byzantine", "attack"]).accuracy.count().tolist() == [1] * 12


def test_a_failing_run_is_recorded_and_the_rest_finish(cli, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN.format("raise ValueError('no luck')"))
    flags = [
        "--plugin",
        tmp_path / "mine.py",
        "--rule",
        "mine",
        "--rule",
        "mean",
        "--out",
        tmp_path,
    ]
    outcome = cli("compare", *flags, "--attack", "none", "--rounds", 2, "--json")
    found = json.loads(outcome.out)
    assert (outcome.status, found["computed"]) == (1, 1)
    assert found["failed"][0]["error"] == "ValueError: no luck"
    assert "no luck" in next(tmp_path.glob("failed/*")).read_text()


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_same_table(tmp_path):
    distributed = pytest.importorskip("distributed")
    from phalanx._studies.runner.cluster import connected

    class Local(phalanx.rules.Rule):
        def reduce(self, stack, f):
            return stack.mean()

    marker = tmp_path / "killed"
    kill = f"""if os.getpid() != {os.getpid()} and not os.path.exists({str(marker)!r}):
            pathlib.Path({str(marker)!r}).touch()
            os.kill(os.getpid(), signal.SIGKILL)"""
    (tmp_path / "mine.py").write_text(PLUGIN.format(kill))
    phalanx.load_plugin(tmp_path / "mine.py")
    (tmp_path / "mine.py").unlink()  # Workers need no shared disk.
    setting = QUICK | {"rule": ["median", "mine", Local()], "seed": [0, 1], "model": "mlp"}
    with connected(2, None) as client:
        assert isinstance(client, distributed.Client)
        assert all("//127.0.0.1:" in address for address in client.nthreads())
        spread = phalanx.compare(**setting, scheduler=client.scheduler.address)
        others = QUICK | {"protocol": ["gossip(complete)", "fedbuff(3)", "basgd"]}
        there, here = phalanx.compare(**others, scheduler=client), phalanx.compare(**others)
    assert len(here.runs) == 3
    assert [r.history for r in there.runs] == [r.history for r in here.runs]
    assert marker.exists()
    assert not spread.failed
    assert [r.history for r in spread.runs] == [r.history for r in phalanx.compare(**setting).runs]


@pytest.mark.slow
def test_a_run_that_kills_its_worker_fails_alone_and_the_workers_know_their_devices():
    pytest.importorskip("distributed")
    import dask

    from phalanx._studies.runner.cluster import connected

    class Crash(phalanx.rules.Rule):
        def reduce(self, stack, f):
            os.kill(os.getpid(), signal.SIGKILL)

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        connected(1, None) as client,
    ):
        with pytest.raises(phalanx.PhalanxError, match="No worker of the cluster"):
            phalanx.compare(**QUICK, device="cuda:99", scheduler=client)
        found = phalanx.compare(**QUICK | {"rule": [Crash(), "mean"], "seed": 0}, scheduler=client)
        assert {failure["config"]["rule"] for failure in found.failed} == {"crash"}
        assert len(found.runs) == len(found.failed)


def test_the_first_format_still_opens(tmp_path):
    folder = shutil.copytree(STORED / "store-v1", tmp_path / "store")
    table = phalanx.load_results(folder)
    stored = [json.loads(path.read_text()) for path in sorted(folder.glob("runs/*"))]
    assert table.accuracy.tolist() == [run["accuracy"] for run in stored]
    assert len(table) == 2
    assert phalanx.compare(folder / "reproduce.toml", out=folder).reused == 2
    assert "median" in report.rewrite(folder, False)[1].read_text()


def test_a_later_format_is_refused_not_replaced(tmp_path):
    phalanx.compare(**QUICK, out=tmp_path)
    path = next(tmp_path.glob("runs/*"))
    path.write_text(path.read_text().replace('"version": 2', '"version": 99'))
    with pytest.raises(phalanx.PhalanxError, match="Upgrade"):
        phalanx.compare(**QUICK, out=tmp_path)


def test_what_goes_by_one_name_is_never_averaged_as_seeds(tmp_path):
    def scaled(factor):
        class Mine(phalanx.rules.Rule):
            def reduce(self, stack, f):
                return factor * stack.median()

        return Mine()

    data = np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) % 2
    setting = QUICK | {"data": data, "seed": [0, 1], "lr": np.array([0.1]), "out": tmp_path}
    (cell,) = phalanx.compare(**setting | {"rule": scaled(1)}).cells
    assert (cell["rule"], cell["seeds"]) == ("mine", [0, 1])
    both = phalanx.compare(**setting | {"rule": [scaled(-1), scaled(2)]})
    assert [cell["seeds"] for cell in both.cells] == [[0, 1]] * 2
    assert phalanx.load_results(tmp_path).groupby("rule").size().tolist() == [2] * 3


def test_a_rule_with_a_missing_run_has_no_worst_case():
    class Frail(phalanx.rules.Rule):
        def reduce(self, stack, f):
            assert stack.norms().max() < 100
            return stack.median()

    result = phalanx.compare(**QUICK | {"rule": Frail(), "attack": ["none", "ipm(1e6)"]})
    assert str(result).splitlines()[4].split()[2:] == ["?", "?"]
    assert "test_store.py, line" in result.failed[0]["where"]
