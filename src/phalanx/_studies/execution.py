"""Carrying out a plan."""

import logging
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numpy as np
import torch

from phalanx._core.state import NewerFormatError, load_state, save_state
from phalanx._learning import continual
from phalanx._learning.evaluation import THRESHOLD, detection, verdict
from phalanx._learning.methods import CFeD
from phalanx._learning.threads import single_threaded_libraries
from phalanx._protocols import snapshot
from phalanx._protocols.plan import Plan
from phalanx._protocols.simulation import Simulation
from phalanx._studies.results import Run
from phalanx.errors import PhalanxError, warn


def execute(
    plan: Plan,
    advance: Callable[[int], None],
    checkpoint: Path | None = None,
    *,
    keep_model: bool = False,
) -> Run:
    started, pause = time.perf_counter(), _checkpoint_seconds()
    due = started + pause
    with single_threaded_libraries():
        simulation = Simulation(plan)
        if checkpoint is not None and checkpoint.is_file():
            started -= _resume(simulation, checkpoint)
            advance(simulation.progress.index)
        while not simulation.done:
            simulation.step()
            advance(1)
            if checkpoint is not None and (now := time.perf_counter()) >= due:
                try:
                    save_state(snapshot.take(simulation) | {"seconds": now - started}, checkpoint)
                except PhalanxError as error:
                    warn(f"This run goes on without checkpoints. {error}")
                    checkpoint = None
                # However large the model, saving takes at most a twentieth of the time.
                due = now + (pause and max(pause, 20 * (time.perf_counter() - now)))
    advance(simulation.rounds - simulation.progress.index)
    return _summary(simulation, time.perf_counter() - started, keep_model)


def _checkpoint_seconds() -> float:
    text = os.environ.get("PHALANX_CHECKPOINT_SECONDS", "15")
    try:
        return float(text)
    except ValueError:
        raise PhalanxError(f"PHALANX_CHECKPOINT_SECONDS must be a number, not {text!r}.") from None


def _resume(simulation: Simulation, checkpoint: Path) -> float:
    """The seconds already spent."""
    try:
        saved = load_state(checkpoint)
    except NewerFormatError:
        raise
    except PhalanxError as error:
        warn(f"The run starts anew. {error}")
        return 0.0
    snapshot.restore(simulation, saved)
    logging.getLogger("phalanx").info(f"Resuming a run after round {simulation.progress.index}.")
    return float(saved["seconds"])


def _environment(device: torch.device) -> dict[str, Any]:
    versions = {
        name: sys.modules[name].__version__ for name in ("phalanx", "numpy", "numba", "torch")
    }
    gpu = {"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}
    return {
        **{name: str(version) for name, version in versions.items()},
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": llvmlite.binding.get_host_cpu_name(),
        "cores": os.cpu_count(),
        **gpu,
    }


def _summary(simulation: Simulation, seconds: float, keep_model: bool) -> Run:
    plan, progress, network = simulation.plan, simulation.progress, simulation.network
    notes = list(simulation.notes)
    if progress.diverged:
        notes.append(
            f"The run diverged in round {progress.index}; its accuracy is given as chance."
        )
    if progress.skipped:
        notes.append(
            f"In {progress.skipped} rounds too few updates were left, so the model stayed."
        )
    if isinstance(plan.method, CFeD) and plan.data.surrogate is None:
        notes.append("A tenth of the training rows is held out, unlabelled, as surrogate data.")
    influence: dict[str, Any] | None = None
    detected = None
    if progress.shares:
        influence = {
            "clients": np.array(progress.cohorts, np.int32),
            "shares": np.array(progress.shares),
        }
        attacked = [bool(plan.campaign.active(k)) for k in range(len(progress.shares))]
        if plan.byzantine and not plan.campaign.idle and any(attacked):
            cohorts, shares = influence["clients"][attacked], influence["shares"][attacked]
            detected = detection(cohorts, shares, plan.attackers)
    if progress.flagged:
        notes.append(
            f"fldetector flagged clients {progress.flagged} in round {progress.flagged_in}."
        )
    if detected and any(stage.name == "fldetector" for stage in plan.defence.stages):
        detected["fldetector"] = verdict(np.arange(plan.clients), progress.flagged, plan.attackers)
    classes = len(plan.data.classes)
    return Run(
        accuracy=progress.history[-1]["accuracy"],
        diverged=progress.diverged,
        history=progress.history,
        seconds_per_round=float(statistics.median(progress.seconds)),
        seconds=seconds,
        config=plan.settings(),
        data=plan.data.summary(),
        parameters={"total": network.total, "trainable": network.size},
        attackers=plan.attackers.tolist(),
        notes=notes,
        environment=_environment(plan.device),
        detection=detected,
        backdoor_success=progress.history[-1].get("backdoor_success"),
        continual=None if plan.config.tasks is None else _continual(simulation),
        influence=influence,
        labels=sum(
            np.array(
                [np.bincount(plan.data.train.y[rows], minlength=classes) for rows in task.parts]
            )
            for task in simulation.tasks
        ),
        model=network.export() if keep_model else None,
    )


def _continual(simulation: Simulation) -> dict[str, Any]:
    """Tasks after a divergence count at chance."""
    plan, progress, count = simulation.plan, simulation.progress, len(simulation.tasks)
    ends = [record for record in progress.history if record["round"] % plan.config.rounds == 0]
    matrix = [record["task_accuracies"] for record in ends if "task_accuracies" in record]
    matrix += [[1 / len(plan.data.classes)] * count] * (count - len(matrix))
    found = continual.summary(matrix)
    found["classes"] = [[plan.data.classes[c] for c in task.classes] for task in simulation.tasks]
    reviewers = [
        share * len(cohort)
        for index, (cohort, shares) in enumerate(
            zip(progress.cohorts, progress.shares, strict=True)
        )
        for share in shares[
            simulation.curriculum.reviewers(cohort, index) & ~np.isin(cohort, plan.attackers)
        ].tolist()
    ]
    if reviewers:
        found["reviewer_share"] = statistics.fmean(reviewers)
        found["reviewers_distrusted"] = statistics.fmean(s < THRESHOLD for s in reviewers)
    return found
