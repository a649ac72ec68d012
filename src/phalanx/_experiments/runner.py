"""Carrying out a plan."""

import statistics
import time
from collections.abc import Callable

import numpy as np

from phalanx._experiments.results import Run
from phalanx._training.evaluation import detection, verdict
from phalanx._training.plan import Plan
from phalanx._training.simulation import Simulation
from phalanx._training.threads import single_threaded_libraries


def execute(plan: Plan, advance: Callable[[int], None], *, keep_model: bool = False) -> Run:
    started = time.perf_counter()
    with single_threaded_libraries():
        simulation = Simulation(plan)
        while not simulation.done:
            simulation.step()
            advance(1)
    advance(simulation.rounds - simulation.progress.index)
    return _summary(simulation, time.perf_counter() - started, keep_model)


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
    influence = detected = None
    if progress.shares:
        influence = {
            "clients": np.array(progress.cohorts, np.int32),
            "shares": np.array(progress.shares),
        }
        attacked = [bool(plan.campaign.active(k)) for k in range(len(progress.shares))]
        if plan.byzantine and not plan.campaign.idle and any(attacked):
            detected = detection(*(part[attacked] for part in influence.values()), plan.attackers)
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
        seconds_per_round=statistics.median(progress.seconds),
        seconds=seconds,
        config=plan.settings(),
        data=plan.data.summary(),
        parameters={"total": network.total, "trainable": network.size},
        attackers=plan.attackers.tolist(),
        notes=notes,
        detection=detected,
        influence=influence,
        labels=sum(
            np.array(
                [np.bincount(plan.data.train.y[rows], minlength=classes) for rows in task.parts]
            )
            for task in simulation.tasks
        ),
        model=network.export() if keep_model else None,
    )
