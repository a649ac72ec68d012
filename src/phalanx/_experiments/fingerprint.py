"""A run's key: a hash of everything that decides its result."""

import functools
import hashlib
import inspect
import json
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from phalanx._backends import arrays
from phalanx._component import Component
from phalanx._config import Config
from phalanx._plugins import MODULE_PREFIX
from phalanx._training.plan import Plan

_SOURCES = ("data", "test_data", "test_tasks", "surrogate", "vocabulary")
_DEPTH = 12


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def origins(plan: Plan) -> dict[str, str]:
    """Short hashes that tell apart what goes by one name: two versions of a file or of a rule."""
    parts = {"rule": plan.defence._links, "attack": plan.campaign.attacks, "model": [plan.model]}
    return {key: _hash(_own_code(own))[:6] for key, own in parts.items()} | {
        "data": plan.data.origin
    }


def _own_code(parts: Iterable[Any]) -> list[str]:
    return [_describe(part) for part in parts if not type(part).__module__.startswith("phalanx.")]


def fingerprint(plan: Plan) -> str:
    """Data counts by its content, not its path. Settings at their defaults are left out, so that
    keys stay the same when a release adds a setting."""
    fields, plain = Config.model_fields, plan.settings()
    kept = {k: v for k, v in plain.items() if k not in _SOURCES and v != fields[k].default}
    if plan.sequencing is None:
        kept.pop("tasks", None)
    if not isinstance(plan.config.validation, float):
        kept.pop("validation", None)
    code = _own_code((*plan.defence._links, *plan.campaign.attacks, plan.model))
    return _hash(json.dumps([kept, plan.data.digest, code], sort_keys=True))[:32]


@functools.cache
def _module_source(module: types.ModuleType) -> str | None:
    """A plugin's name holds its hash. A script or notebook has no source that counts as a whole,
    since it also holds the study, which may grow."""
    name = module.__name__
    if name.startswith(MODULE_PREFIX) or name.split(".")[0] in ("phalanx", "torch", "numpy"):
        return name
    try:
        return None if name in ("__main__", "__mp_main__") else _hash(inspect.getsource(module))
    except (OSError, TypeError):
        return name


def _code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code(constant)


def _describe(value: Any, seen: tuple[int, ...] = ()) -> str:
    """A hash of a user's object: its values, and the code behind it."""
    if value is None or isinstance(value, str | bytes | int | float | complex):
        return repr(value)
    if id(value) in seen or len(seen) > _DEPTH:
        return "..."

    def each(*items: Any) -> str:
        return _hash([_describe(item, (*seen, id(value))) for item in items])

    if arrays.is_tensor(value) or (type(value).__module__ == "numpy" and hasattr(value, "shape")):
        if nn.parameter.is_lazy(value):
            return "lazy"
        content = hashlib.sha256(arrays.to_host(value).tobytes()).hexdigest()
        return _hash(content, tuple(value.shape), getattr(value, "requires_grad", None))
    if isinstance(value, Mapping):
        return each(*value.items())
    if isinstance(value, list | tuple):
        return each(*value)
    if isinstance(value, set | frozenset):
        return _hash(sorted(map(each, value)))
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, functools.partial):
        return each(value.func, value.args, value.keywords)
    if isinstance(value, property | staticmethod | classmethod | types.MethodType):
        function = value.fget if isinstance(value, property) else value.__func__
        return each(function, getattr(value, "__self__", None))
    if isinstance(value, type | types.FunctionType):
        module = sys.modules.get(value.__module__)
        source = module and _module_source(module)
        if source and "<" not in value.__qualname__:
            bases = value.__bases__ if isinstance(value, type) else ()
            return each(source, value.__qualname__, *bases)
        return each(source, *_contents(value))
    if isinstance(value, Component):
        return each(type(value), dict(value))
    if isinstance(value, nn.Module):
        own = {key: item for key, item in vars(value).items() if not key.startswith("_")}
        return each(type(value), own, value._parameters, value._buffers, value._modules)
    return each(type(value), getattr(value, "__dict__", None) or repr(value).split(" at 0x")[0])


def _contents(value: type | types.FunctionType) -> list[Any]:
    """A class's members, or a function's code with the outer values that it names."""
    if isinstance(value, type):
        skipped = ("__pydantic", "__class_", "__private", "__signature", "__firstlineno", "_abc")
        own = {k: v for k, v in vars(value).items() if not k.startswith(skipped)}
        return [value.__bases__, {k: v for k, v in own.items() if k != "__annotations__"}]
    codes = list(_code(value.__code__))
    names = sorted({name for code in codes for name in code.co_names} & value.__globals__.keys())
    return [
        [(c.co_code, c.co_names, [k for k in c.co_consts if not inspect.iscode(k)]) for c in codes],
        [value.__globals__[name] for name in names],
        [cell.cell_contents for cell in value.__closure__ or ()],
        value.__defaults__,
        value.__kwdefaults__,
    ]
