"""Carrying out a plan."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from phalanx._core.state import NewerFormatError, load_state, save_state
from phalanx._learning.threads import single_threaded_libraries
from phalanx._protocols.plan import Plan
from phalanx._protocols.simulation import Simulation
from phalanx._studies import curves
from phalanx._studies.results import Run
from phalanx._studies.summary import summarise
from phalanx.errors import PhalanxError, warn


def execute(
    plan: Plan,
    advance: Callable[[int], None],
    checkpoint: Path | None = None,
    board: Path | None = None,
    *,
    keep_model: bool = False,
) -> Run:
    started, pause = time.perf_counter(), _checkpoint_seconds()
    due = started + pause
    with single_threaded_libraries(), curves.following(board) as draw:
        simulation = Simulation(plan)
        if checkpoint is not None and checkpoint.is_file():
            started -= _resume(simulation, checkpoint)
            advance(simulation.state.index)
        while not simulation.done:
            simulation.step()
            advance(1)
            draw(simulation.log.history)
            if checkpoint is not None and (now := time.perf_counter()) >= due:
                try:
                    save_state(simulation.checkpoint() | {"seconds": now - started}, checkpoint)
                except PhalanxError as error:
                    warn(f"This run goes on without checkpoints. {error}")
                    checkpoint = None
                # However large the model, saving takes at most a twentieth of the time.
                due = now + (pause and max(pause, 20 * (time.perf_counter() - now)))
        held_out = simulation.held_out() if plan.judged else None
    advance(plan.rounds - simulation.state.index)
    run = summarise(simulation, time.perf_counter() - started, keep_model)
    return replace(run, held_out=held_out)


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
    simulation.resume(saved)
    logging.getLogger("phalanx").info(f"Resuming a run after round {simulation.state.index}.")
    return float(saved["seconds"])
