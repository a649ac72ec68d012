"""Checking every configuration before any training starts."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

from phalanx._core.config import Config
from phalanx._data.dataset import Data
from phalanx._data.load import Loader, identity
from phalanx._learning.feed import Feed
from phalanx._learning.setup import new_clients, new_network
from phalanx._learning.threads import single_threaded_libraries
from phalanx._protocols.plan import Plan

log = logging.getLogger("phalanx")
FIFTH = 0.2


def make_plans(configs: Sequence[Config], byzantine_share: float = 0.0) -> list[Plan]:
    """Each data set is read once, and each partition and model is tried once."""
    loader, plans = Loader(), []
    done: set[Any] = set()

    def first_time(*key: Any) -> bool:
        new = key not in done
        done.add(key)
        return new

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for config in configs:
            data = loader.load(config)
            if first_time("told", len(data.train), data.shape, data.notes[:1]):
                _announce(data)
            plans.append(plan := Plan(config, data, byzantine_share))
            held = plan.defence._needs_reference and config.root_size, plan.method.name
            tasks = plan.sequencing and (plan.sequencing, config.seed)
            if first_time(id(data), plan.scheme, plan.clients, held, tasks):
                plan.divide()
            if first_time(data.shape, identity(config.model), plan.init, plan.device):
                with single_threaded_libraries():
                    network = new_network(plan)
                    new_clients(plan, network, Feed(plan, network.module))
    for warning in {str(each.message): each for each in caught}.values():
        warnings.warn(warning.message, stacklevel=3)
    return plans


def _announce(data: Data) -> None:
    shape = " × ".join(map(str, data.shape))
    log.info(
        f"Data: {len(data.train):,} training and {len(data.test):,} test rows ({data.kind}, "
        f"{shape}), {len(data.classes)} classes."
    )
    for note in data.notes:
        log.info(f"  {note}")
