"""Users' code as the first release hashed it into run keys, so that its stores still open.

That hash held the names of Phalanx's private modules, which `first_keys.json` keeps: for each
public name its module, bases and fields. It also missed some changes, so it is trusted only where
it covers all that today's does.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import json
import pkgutil
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from phalanx._core import arrays
from phalanx._core.component import Component, builtins, is_builtin
from phalanx._core.plugins import MODULE_PREFIX
from phalanx._studies.own_code import MODULE_MACHINERY, SCRIPTS, Digest, codes, hashed, home

PYDANTIC = (None, "0d6f397ec88708558c29d5de236901d510a44acf5ff2738defe5205089b6d048")
"""The hash held the text of pydantic's main module: the installed one, or that of 2.14.4."""
_DEPTH = 12
_ONCE_IGNORED = {"select", "reduce", "transform", "finish", "corrupt"}


class _Released(NamedTuple):
    name: str


@functools.cache
def _names() -> dict[str, Any]:
    return dict(json.loads(Path(__file__).with_suffix(".json").read_bytes()))


def first_digest(value: Any, today: Digest, pydantic: str | None) -> str | None:
    """None where a run stored under it may be of other code, or was computed wrongly."""
    walk = _Walk(pydantic)
    with contextlib.suppress(LookupError, ValueError, OSError, SyntaxError):
        found = walk.describe(value)
        covered = all(
            id(part) in walk.read or getattr(part, "__module__", part.__name__) in walk.read
            for part in today.reached
        )
        by_text = [part for part in today.reached if id(part) not in walk.read]
        covered = covered and all(map(_follows_from_text, by_text))
        if covered and not today.doubt and not any(map(_corrected, today.reached)):
            return found
    return None


def _follows_from_text(part: Any) -> bool:
    """Whether its file imports none of the user's others, and spells out each value it names."""
    module = part if inspect.ismodule(part) else sys.modules[part.__module__]
    tree, plain = ast.parse(inspect.getsource(module)), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (
                [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            )
            if getattr(node, "level", 0) or any(home(name or "") == "own" for name in names):
                return False
            plain |= {alias.asname or alias.name for alias in node.names}
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            with contextlib.suppress(ValueError):
                if repr(ast.literal_eval(node.value)) == repr(vars(module).get(name)):
                    plain.add(name)
    named = (
        {n for c in codes(part.__code__) for n in c.co_names} if inspect.isfunction(part) else ()
    )
    values = [vars(module)[name] for name in named if name in vars(module).keys() - plain]
    return all(isinstance(v, type | types.FunctionType | types.ModuleType) for v in values)


def _corrected(cls: Any) -> bool:
    """Whether a class overrides a method that the first release ignored or scored wrongly."""
    if not (isinstance(cls, type) and issubclass(cls, Component)):
        return False
    extends = any(base in builtins() for base in cls.__mro__)
    return "trigger" in vars(cls) or (extends and not _ONCE_IGNORED.isdisjoint(vars(cls)))


class _Walk:
    """Raises a LookupError where it would leave something out."""

    def __init__(self, pydantic: str | None) -> None:
        self.pydantic = pydantic
        self.read: set[int | str] = set()
        """The ids of the functions and classes, and the names of the modules, that it has read."""

    def source(self, name: str) -> str | None:
        if name in SCRIPTS or name not in sys.modules:
            return None
        if name == "pydantic.main" and self.pydantic:
            return self.pydantic
        if name.startswith(MODULE_PREFIX) or name.split(".")[0] in ("torch", "numpy"):
            self.read.add(name)
            return name
        try:
            text = inspect.getsource(sys.modules[name])
        except (OSError, TypeError):
            return name
        self.read.add(name)
        return hashed(text)

    def describe(self, value: Any, seen: tuple[int, ...] = (), base: bool = False) -> str:
        """A class's `base` follows from its name and source, so nothing is lost with it."""
        if value is None or isinstance(value, str | bytes | int | float | complex):
            return repr(value)
        if id(value) in seen or (len(seen) > _DEPTH and base):
            return "..."
        if len(seen) > _DEPTH:
            raise LookupError

        def each(*items: Any, base: bool = False) -> str:
            return hashed([self.describe(item, (*seen, id(value)), base) for item in items])

        if isinstance(value, type | types.FunctionType) and value.__module__.startswith("phalanx."):
            return self.describe(_Released(value.__qualname__), seen, base)
        if isinstance(value, _Released):
            module, names, _ = _names()[value.name]
            bases = [pkgutil.resolve_name(b) if "." in b else _Released(b) for b in names]
            return each(module, value.name, *bases, base=True)
        if arrays.is_tensor(value) or (
            type(value).__module__ == "numpy" and hasattr(value, "shape")
        ):
            if nn.parameter.is_lazy(value):
                return "lazy"
            content = hashlib.sha256(arrays.to_host(value).tobytes()).hexdigest()
            return hashed(content, tuple(value.shape), getattr(value, "requires_grad", None))
        if isinstance(value, Mapping):
            return each(*value.items())
        if isinstance(value, list | tuple):
            return each(*value)
        if isinstance(value, set | frozenset):
            return hashed(sorted(map(each, value)))
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, functools.partial):
            return each(value.func, value.args, value.keywords)
        if isinstance(value, property | staticmethod | classmethod | types.MethodType):
            function = value.fget if isinstance(value, property) else value.__func__
            return each(function, getattr(value, "__self__", None))
        if isinstance(value, type | types.FunctionType):
            source = self.source(value.__module__)
            if source and "<" not in value.__qualname__:
                return each(source, value.__qualname__, *getattr(value, "__bases__", ()), base=True)
            self.read.add(id(value))
            return each(source, *_contents(value))
        if isinstance(value, Component):
            return each(type(value), _fields(value))
        if isinstance(value, nn.Module):
            own = _attributes(value)
            return each(type(value), own, value._parameters, value._buffers, value._modules)
        state = getattr(value, "__dict__", None) or repr(value).split(" at 0x")[0]
        return each(type(value), state)


def _fields(component: Component) -> dict[str, Any]:
    """Without those that a later release gave its bases."""
    cls = type(component)
    ours = [base for base in cls.__mro__ if is_builtin(base) and issubclass(base, Component)]
    known = [name for base in ours for name in _names().get(base.__qualname__, [()])[-1]]
    added = {name for base in ours for name in base.model_fields} - set(known)
    changed = any(getattr(component, name) != cls.model_fields[name].default for name in added)
    if changed or component.__pydantic_private__ or any(k[0] == "_" for k in vars(component)):
        raise LookupError
    return {k: getattr(component, k) for k in (*known, *cls.model_fields) if k not in added}


def _attributes(module: nn.Module) -> dict[str, Any]:
    private = {name for name in vars(module) if name.startswith("_")}
    hooked = any(getattr(module, name) for name in private if name.endswith("_hooks"))
    if hooked or (home(type(module).__module__) == "own" and private - MODULE_MACHINERY.keys()):
        raise LookupError
    return {name: value for name, value in vars(module).items() if name not in private}


def _contents(value: type | types.FunctionType) -> list[Any]:
    """A class's members, or a function's code with the outer values that it names."""
    if isinstance(value, type):
        skipped = ("__pydantic", "__class_", "__private", "__signature", "__firstlineno", "_abc")
        own = {k: v for k, v in vars(value).items() if not k.startswith(skipped)}
        return [value.__bases__, {k: v for k, v in own.items() if k != "__annotations__"}]
    every = list(codes(value.__code__))
    names = sorted({name for code in every for name in code.co_names} & value.__globals__.keys())
    return [
        [(c.co_code, c.co_names, [k for k in c.co_consts if not inspect.iscode(k)]) for c in every],
        [value.__globals__[name] for name in names],
        [cell.cell_contents for cell in value.__closure__ or ()],
        value.__defaults__,
        value.__kwdefaults__,
    ]
