"""Playing a protocol round after round: its evaluations, its log and its checkpoints."""

import functools
import time
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx._core import arrays, seeds
from phalanx._core.arrays import Indices
from phalanx._core.state import NewerFormatError
from phalanx._data.dataset import Split
from phalanx._learning.evaluation import Evaluation
from phalanx._protocols.central import Central
from phalanx._protocols.plan import Plan
from phalanx._protocols.setting import Setting
from phalanx._protocols.state import Record

FORMAT, VERSION = "phalanx-checkpoint", 2
_ROWS = ("cohorts", "shares", "seconds")
_HELD_OUT = 10_000


@dataclass
class Log:
    """What is kept of the records. No round reads it."""

    diverged: bool = False
    skipped: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    cohorts: list[Indices] = field(default_factory=list)
    shares: list[Any] = field(default_factory=list)


class Simulation:
    """Make and step it inside `single_threaded_libraries`."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.config, self.setting = plan, plan.config, Setting(plan)
        self.protocol = Central(self.setting)
        self.state, self.log = self.protocol.init(), Log()
        parts = self.setting.feed, self.setting.clients.training.engine
        self.test = Evaluation(plan.data.test, *parts)
        self.validation = plan.data.validation and Evaluation(plan.data.validation, *parts)

    @property
    def done(self) -> bool:
        return self.log.diverged or self.state.index == self.plan.rounds

    def step(self) -> Record:
        """Play one round, and evaluate if it is due. The record's updates last until the next."""
        config, started = self.config, time.perf_counter()
        with np.errstate(over="ignore", invalid="ignore"):
            self.state, record = self.protocol.round(self.state)
        played = not record.diverged
        finite = played and bool(self.state.weights.sum().isfinite())
        self.log.seconds.append(time.perf_counter() - started)
        within, metrics = (record.round - 1) % config.rounds + 1, {}
        if not finite or within == config.rounds or within % (config.eval_every or 1) == 0:
            chance = self.plan.objective._at_chance(self.plan.data)
            metrics = (finite and self._evaluate()) or chance | {"loss": None, "diverged": True}
        export = functools.partial(self.setting.network.export, self.state.model)
        record = replace(record, metrics=metrics, diverged="diverged" in metrics, _export=export)
        self._note(record, played)
        return record

    def _note(self, record: Record, played: bool) -> None:
        log = self.log
        log.diverged = record.diverged
        log.skipped += played and record.aggregate is None
        if self.config.explain and record.influence is not None:
            log.cohorts.append(np.array(list(record.influence)))
            log.shares.append(np.array(list(record.influence.values()), np.float32))
        if record.metrics:
            found = {"rejected": len(record.rejected), **record.measurements} if played else {}
            plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in found.items()}
            kept = {
                k: v for k, v in plain.items() if isinstance(v, int | float) and abs(v) < np.inf
            }
            log.history.append({"round": record.round, **record.metrics, **kept})

    def _evaluate(self) -> dict[str, Any] | None:
        """None if the model's loss is not finite."""
        model = self.state.model
        outputs = self.test.outputs(model)
        if (found := self.test.metrics(outputs)) is None:
            return None
        if self.config.tasks is not None:
            correct = arrays.to_host(outputs.argmax(1) == self.test.y)
            found["task"] = (self.state.index - 1) // self.config.rounds + 1
            found["task_accuracies"] = [
                float(correct[task.test].mean()) for task in self.setting.clients.tasks
            ]
        if self.validation:
            own = self.validation.metrics(self.validation.outputs(model)) or {}
            shown = (name for name in own if name != "loss" or self.plan.objective.headline == name)
            found |= {f"validation_{name}": own[name] for name in shown}
        success = self._backdoor_success(self.test)
        return found if success is None else found | {"backdoor_success": success}

    def held_out(self) -> dict[str, Any]:
        """The model's figures on the validation rows, or else on training rows that no attacker
        holds. Choosing by them leaves the test set's figures unbiased."""
        plan, own = self.plan, self.validation
        if not own:
            tasks, rng = self.setting.clients.tasks, seeds.stream(self.config.seed, "held out")
            known = np.concatenate([task.parts[k] for task in tasks for k in plan.attackers])
            rest = np.setdiff1d(np.arange(len(plan.data.train)), known)
            rows = np.sort(rng.permutation(rest if len(rest) else known)[:_HELD_OUT])
            split = Split(plan.data.train.x[rows], plan.data.train.y[rows])
            own = Evaluation(split, self.setting.feed, self.test.engine)
        found = None if self.log.diverged else own.metrics(own.outputs(self.state.model))
        if found is None:
            return plan.objective._at_chance(plan.data)
        return found | {"backdoor_success": self._backdoor_success(own)}

    def _backdoor_success(self, rows: Evaluation) -> float | None:
        attackers = self.protocol.attackers
        if (backdoor := attackers.campaign.backdoor) is None or backdoor.target is None:
            return None
        state = attackers.states(self.state).get(backdoor.name)

        def stamp(x: Tensor, y: Tensor) -> tuple[Any, Any]:
            with torch.enable_grad():
                return backdoor.stamp(x, y, state, len(self.plan.data.classes))

        return rows.success(self.state.model, stamp, backdoor.target)

    def checkpoint(self) -> dict[str, Any]:
        """A tree of arrays, from which the run goes on to the same bits."""
        state, log = (
            {f.name: getattr(p, f.name) for f in fields(p)} for p in (self.state, self.log)
        )
        log |= {name: np.array(log[name]) for name in _ROWS}
        return {"format": FORMAT, "version": VERSION, "state": state, "log": log}

    def resume(self, saved: dict[str, Any]) -> None:
        if saved.get("version", 1) > VERSION:
            raise NewerFormatError("A checkpoint comes from a later release. Upgrade Phalanx.")
        saved = saved if "version" in saved else _from_version_1(saved)
        self.state = type(self.state)(**_placed(saved["state"], self.plan.device))
        self.log = Log(**saved["log"] | {name: list(saved["log"][name]) for name in _ROWS})


def _placed(tree: Any, device: torch.device) -> Any:
    if isinstance(tree, dict):
        return {key: _placed(value, device) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_placed(value, device) for value in tree)
    return tree.to(device, copy=True) if isinstance(tree, Tensor) else tree


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It held the log and most of the state together, as "progress"."""
    state = dict(saved["progress"])
    log = {name: state.pop(name) for name in ("diverged", "skipped", "history", *_ROWS)}
    state |= {
        "weights": saved["weights"],
        "counters": saved["counters"],
        "moments": saved["server"],
        "momenta": saved["momenta"][0],
        "root_momenta": saved["momenta"][1],
        "memory": {"continual": state["memory"]},
    }
    return {"state": state, "log": log}
