"""Checking every configuration before any training starts."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

from phalanx._config import Config
from phalanx._data.dataset import Data
from phalanx._data.load import load
from phalanx._training.feed import Feed
from phalanx._training.plan import Plan
from phalanx._training.setup import new_clients, new_network
from phalanx._training.threads import single_threaded_libraries

log = logging.getLogger("phalanx")
FIFTH = 0.2


def make_plans(configs: Sequence[Config], byzantine_share: float = 0.0) -> list[Plan]:
    """Each data set is read once, and each partition and model is tried once."""
    loaded: dict[Any, Data] = {}
    tried: set[Any] = set()
    plans = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for config in configs:
            key = _identity(config.data)
            if key not in loaded:
                loaded[key] = load(config.data, config.test_data)
                _announce(loaded[key])
            plan = Plan(config, loaded[key], byzantine_share)
            plans.append(plan)
            if (
                trial := (
                    key,
                    str(plan.scheme),
                    plan.clients,
                    plan.defence._needs_reference and config.root_size,
                )
            ) not in tried:
                tried.add(trial)
                plan.divide()
            if (fit := (key, _identity(config.model), str(plan.device))) not in tried:
                tried.add(fit)
                with single_threaded_libraries():
                    new_clients(plan, new_network(plan), Feed(plan.data, plan.device))
    for warning in {str(each.message): each for each in caught}.values():
        warnings.warn(warning.message, stacklevel=3)
    return plans


def _identity(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_identity, value))
    return value if isinstance(value, str | int | float | None) else id(value)


def _announce(data: Data) -> None:
    shape = " × ".join(map(str, data.shape))
    log.info(
        f"Data: {len(data.train):,} training and {len(data.test):,} test rows ({data.kind}, "
        f"{shape}), {len(data.classes)} classes."
    )
    for note in data.notes:
        log.info(f"  {note}")
