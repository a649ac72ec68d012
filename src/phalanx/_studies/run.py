"""`run`: one experiment."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from phalanx._core import atomic
from phalanx._core.atomic import PathLike
from phalanx._core.console import print_json
from phalanx._learning.encoding import documents
from phalanx._learning.feed import Feed
from phalanx._protocols.plan import Plan
from phalanx._protocols.setting import new_network
from phalanx._studies import report
from phalanx._studies.plans import make_plans
from phalanx._studies.request import Request
from phalanx._studies.results import Run
from phalanx._studies.study import Study
from phalanx.errors import PhalanxError, warn
from phalanx.models import Model


def run(file: PathLike | None = None, /, *, progress: bool | None = None, **settings: Any) -> Run:
    """Train one model under one attack and one defence.

    Args:
        file: A TOML file of settings. Keyword arguments override it.
        progress: Whether to show a progress bar; by default, only on a terminal.
        settings: The flags of `phalanx run`. `data` may also be a torch `Dataset` or `(x, y)`
            arrays, `model` a module or a function that makes one, `partition` a list of index
            arrays, and any component an object.

    >>> run(model="linear", rounds=30, byzantine=4, attack="noise", rule="median").accuracy > 0.5
    True
    """
    request = Request.read(file, settings)
    result = run_request(request, progress)
    if request.json:
        print_json(result.to_dict())
    return result


def run_request(request: Request, progress: bool | None = None) -> Run:
    (plan,) = make_plans([request.one()])
    if request.workers or request.scheduler:
        raise PhalanxError("workers and scheduler spread many runs: use compare or audit.")
    study = Study([plan], request)
    (key,) = study.plans
    weights = None if study.store is None else study.store.path("models", key, ".safetensors")
    module = _stored_model(plan, weights) if weights and study.recall(key) else None
    if module is None:
        module = study.alone(key, progress).model
    study.draw(key)
    if request.out is not None and weights is not None:
        try:
            _save_model(plan, module, weights, request.out)
        except atomic.WriteError as error:
            warn(str(error))
        report.write_if_possible(request.out, study.result())
    return replace(study.runs[key], model=module)


def _stored_model(plan: Plan, path: Path) -> nn.Module | None:
    network = new_network(plan)[0]
    module = network.export(network.first)
    try:
        module.load_state_dict(safetensors.torch.load_file(path))
    except (OSError, RuntimeError, safetensors.SafetensorError):
        return None
    return module


def _save_model(plan: Plan, module: nn.Module, stored: Path, out: Path) -> None:
    """Under the run's key, and under plain names for the latest run."""
    tensors = {k: v.detach().cpu().contiguous().clone() for k, v in module.state_dict().items()}
    weights = safetensors.torch.save(tensors, {"format": "pt"})
    files = documents(Feed(plan.config, plan.data, plan.device, module))
    for path in (stored, out / "model.safetensors"):
        atomic.write(path, weights)
    if isinstance(plan.model, Model):
        plan.model._publish(module, out)
    for name, content in files.items():
        for path in (stored.with_suffix(f".{name}.json"), out / f"{name}.json"):
            atomic.write(path, json.dumps(content, ensure_ascii=False, indent=1))
