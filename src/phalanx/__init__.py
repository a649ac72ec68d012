"""Byzantine-robust federated learning: attack, defend and describe a stack of updates."""

import importlib
from typing import TYPE_CHECKING, Any

from phalanx.errors import PhalanxError, PhalanxWarning, TooFewUpdatesError

__version__ = "0.1.0"

if TYPE_CHECKING:
    from phalanx import attacks, models, rules, stats
    from phalanx import flower as flower
    from phalanx._aggregate import Aggregation, aggregate
    from phalanx._catalogue import components
    from phalanx._checkpoints.merge import aggregate_files
    from phalanx._data.partitions import partition
    from phalanx._experiments.audit import audit
    from phalanx._experiments.compare import compare
    from phalanx._experiments.results import Audit, Comparison, Run
    from phalanx._experiments.run import run
    from phalanx._experiments.store import load_results
    from phalanx._layout import Layout
    from phalanx._plugins import load_plugin
    from phalanx._stack import Stack
    from phalanx._state import load_state, save_state
    from phalanx.attacks._poison import Poisoning, poison
    from phalanx.rules import chain

# Names load on first use, so that `import phalanx` needs neither torch nor numba.
_MODULES = ("attacks", "flower", "models", "rules", "stats")
_HOMES = {
    "Aggregation": "_aggregate",
    "aggregate": "_aggregate",
    "aggregate_files": "_checkpoints.merge",
    "Layout": "_layout",
    "Stack": "_stack",
    "load_state": "_state",
    "save_state": "_state",
    "load_plugin": "_plugins",
    "Poisoning": "attacks._poison",
    "poison": "attacks._poison",
    "partition": "_data.partitions",
    "Comparison": "_experiments.results",
    "compare": "_experiments.compare",
    "Run": "_experiments.results",
    "run": "_experiments.run",
    "Audit": "_experiments.results",
    "audit": "_experiments.audit",
    "load_results": "_experiments.store",
    "components": "_catalogue",
    "chain": "rules",
}
__all__ = [
    "Aggregation",
    "Audit",
    "Comparison",
    "Layout",
    "PhalanxError",
    "PhalanxWarning",
    "Poisoning",
    "Run",
    "Stack",
    "TooFewUpdatesError",
    "aggregate",
    "aggregate_files",
    "attacks",
    "audit",
    "chain",
    "compare",
    "components",
    "load_plugin",
    "load_results",
    "load_state",
    "models",
    "partition",
    "poison",
    "rules",
    "run",
    "save_state",
    "stats",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"phalanx.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'phalanx' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"phalanx.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
