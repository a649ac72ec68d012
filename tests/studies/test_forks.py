"""Runs in forked processes: the same results, and nothing lost when one goes wrong."""

import contextlib
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import phalanx
from phalanx._studies.runner import study
from phalanx._studies.runner.forks import side_by_side
from phalanx._studies.runner.when_to_fork import processes_for
from phalanx.errors import PhalanxWarning, warn
from support.methods import images
from support.signals import hear_ctrl_c

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
GRID = {"data": images(200), "model": "mlp(hidden=8)", "clients": 7, "byzantine": 2, "rounds": 6}
GRID |= {"rule": ["median", "krum"], "attack": ["ipm", "lookahead"], "lr": 0.1, "progress": False}


def results(comparison):
    return [(run.fingerprint, run.metrics, run.history) for run in comparison.runs]


@pytest.fixture
def forking(monkeypatch):
    """Make every study fork. The list holds the runs that this process computes nonetheless."""
    here = []
    execute = study.execute

    def watched(plan, *more, **options):
        here.append(plan)
        return execute(plan, *more, **options)

    monkeypatch.setattr(study, "execute", watched)
    monkeypatch.setattr(study, "processes_for", lambda plans: 2)
    return here


@pytest.mark.parametrize("more", [{}, {"attack": ["ipm", "badnets"], "attack_start": 3}])
def test_forks_give_the_results_of_one_process(more, request, tmp_path, undrawn):
    alone = phalanx.compare(**GRID | more)
    here = request.getfixturevalue("forking")
    together = phalanx.compare(**GRID | more, out=tmp_path)
    assert not here
    assert results(together) == results(alone)
    assert phalanx.compare(**GRID | more, out=tmp_path).reused == together.computed == 4
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("fault", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: 1 / 0])
def test_what_a_fork_does_not_finish_is_computed_here(fault, request, monkeypatch):
    alone = phalanx.compare(**GRID)
    here = request.getfixturevalue("forking")
    execute, parent = study.execute, os.getpid()

    def faulty(plan, *more, **options):
        if os.getpid() != parent and plan.defence.rule.name == "krum":
            fault()
        return execute(plan, *more, **options)

    monkeypatch.setattr(study, "execute", faulty)
    assert results(phalanx.compare(**GRID)) == results(alone)
    assert sum(plan.defence.rule.name == "krum" for plan in here) == 2


def test_progress_logs_warnings_and_tensors_reach_the_caller(caplog):
    def job(advance):
        for _ in range(50):
            advance(1)
        logging.getLogger("phalanx").warning("A long %s.", "wait")
        warn("Mind this.")
        return os.getpid(), torch.arange(3)

    rounds = []
    with pytest.warns(PhalanxWarning, match="Mind this"):
        done = dict(side_by_side({"a": job, "b": job}, 2, rounds.append))
    assert len({os.getpid(), done["a"][0], done["b"][0]}) == 3
    assert done["a"][1].tolist() == [0, 1, 2]
    assert sum(rounds) == 100
    assert caplog.messages == ["A long wait."] * 2


def test_what_waits_in_a_buffer_behind_a_progress_bar_is_printed_once(tmp_path, monkeypatch):
    with open(tmp_path / "out", "w") as out:
        monkeypatch.setattr(sys, "__stdout__", out)
        out.write("once")
        assert dict(side_by_side({"a": lambda advance: 1}, 1, int)) == {"a": 1}
    assert (tmp_path / "out").read_text() == "once"


def test_a_job_runs_only_under_its_claim():
    held = set()

    @contextlib.contextmanager
    def claim(key):
        held.add(key)
        yield key != "b"
        held.remove(key)

    jobs = dict.fromkeys("abcd", lambda advance: None)
    done = {key: key in held for key, _ in side_by_side(jobs, 2, int, claim)}
    assert done == dict.fromkeys("acd", True)
    assert not held


def test_only_long_studies_of_small_builtin_runs_fork(monkeypatch):
    class Counted(Exception):
        pass

    def count(plans):
        raise Counted(processes_for(plans))

    def processes(**more):
        with pytest.raises(Counted) as caught:
            phalanx.compare(**GRID | {"rounds": 1000} | more)
        return caught.value.args[0]

    class Own(phalanx.rules.Rule):
        def reduce(self, stack, f):
            return stack.mean()

    threads = [threading.current_thread()]
    monkeypatch.setattr(threading, "enumerate", lambda: threads)
    monkeypatch.setattr(study, "processes_for", count)
    monkeypatch.setenv("PHALANX_NUM_THREADS", "3")
    assert processes() == 3
    assert processes(rule="median") == 2
    assert processes(rounds=3) == 1
    assert processes(model="mlp(hidden=20000)") == 1
    assert processes(rule=["median", Own()]) == 1
    threads.append(threading.Thread())
    assert processes() == 1


def children_of(process):
    with open(f"/proc/{process.pid}/task/{process.pid}/children") as listing:
        return listing.read().split()


def is_running(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["Ctrl-C", "kill"])
def test_the_command_forks_unasked_and_its_forks_end_with_it(ending):
    line = [sys.executable, "-m", "phalanx", "compare", "--model=linear", "--lr=0.1"]
    process = subprocess.Popen(
        [*line, "--rounds=100000"],
        env=os.environ | {"PHALANX_NUM_THREADS": "2"},
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=hear_ctrl_c,
    )
    deadline = time.monotonic() + 180
    try:
        while len(children := children_of(process)) < 2:
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
        time.sleep(1)
        if ending == "kill":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=120)[1]
        assert process.returncode == (-signal.SIGKILL if ending == "kill" else 130)
        while any(map(is_running, children)):
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
