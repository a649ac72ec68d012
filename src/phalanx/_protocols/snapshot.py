"""A simulation between two rounds as a tree of arrays, from which it goes on to the same result.

Batches and random draws follow from the seed and the round, so no generator's state is needed.
"""

from typing import Any

import numpy as np

from phalanx._core import arrays
from phalanx._protocols.simulation import Simulation

_ROWS = ("cohorts", "shares", "seconds")


def take(simulation: Simulation) -> dict[str, Any]:
    progress = vars(simulation.progress)
    momenta = [each.velocities for each in (simulation.clients, simulation.root)]
    return {
        "progress": progress | {name: np.array(progress[name]) for name in _ROWS},
        "weights": simulation.network.flat,
        "counters": simulation.network.counters,
        "server": simulation.server.moments,
        "momenta": [each and each.snapshot() for each in momenta],
    }


def restore(simulation: Simulation, saved: dict[str, Any]) -> None:
    def placed(tree: Any) -> Any:
        if isinstance(tree, dict):
            return {key: placed(value) for key, value in tree.items()}
        if isinstance(tree, list):
            return list(map(placed, tree))
        return tree.to(simulation.plan.device) if arrays.is_tensor(tree) else tree

    saved = placed(saved)
    progress = saved["progress"]
    simulation.progress.memory.update(progress.pop("memory"))
    vars(simulation.progress).update(progress | {name: list(progress[name]) for name in _ROWS})
    simulation.network.flat.copy_(saved["weights"])
    for name, counter in saved["counters"].items():
        simulation.network.counters[name].copy_(counter)
    simulation.server.moments.update(saved["server"])
    for each, momentum in zip((simulation.clients, simulation.root), saved["momenta"], strict=True):
        if each.velocities is not None:
            each.velocities.restore(momentum)
