"""Which studies gain from running side by side, and can do so unnoticed.

A round of a small model is about half Python, which threads cannot share. Only Phalanx's own code
is run in a fork, since a user's may count on changing this process.
"""

from collections.abc import Collection

from phalanx._compute import threads
from phalanx._simulation.plan import Plan
from phalanx._studies.runner.forks import can_fork
from phalanx._studies.store.keys import has_only_builtins

_MOST_PROCESSES = 8
_MOST_VALUES = 1 << 22
"""Clients × weights. Threads share larger rounds well, and each fork would hold one in memory."""
_LEAST_SECONDS = 2.0
"""A fork loads its kernels anew, which a shorter study does not win back."""
_ROUND_SECONDS, _VALUE_SECONDS, _PROBING = 1.5e-3, 5e-9, 4
"""A low guess at a round: so long, and so much for each value of each step; and so many times that
under an attack that probes the defence."""


def processes_for(plans: Collection[Plan]) -> int:
    """How many processes should share these plans; 1 if they are best run in this one."""
    if not (can_fork() and all(map(_suits_a_fork, plans))):
        return 1
    if sum(map(_guessed_seconds, plans)) < _LEAST_SECONDS:
        return 1
    return min(threads.count(), len(plans), _MOST_PROCESSES)


def _suits_a_fork(plan: Plan) -> bool:
    is_small = plan.clients * plan.update_size <= _MOST_VALUES
    return is_small and plan.device.type == "cpu" and has_only_builtins(plan)


def _guessed_seconds(plan: Plan) -> float:
    values = plan.cohort_size * plan.update_size * (plan.config.local_steps or 1)
    clean = plan.rounds * (_ROUND_SECONDS + _VALUE_SECONDS * values)
    return clean * _PROBING if plan.attack.probes_defence else clean
