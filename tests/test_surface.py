"""What is public stays. Lines may join `surface.txt`, and a signature may gain optional arguments.

Write the file again with: python tests/test_surface.py > tests/surface.txt
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pydantic
import typer.main

import phalanx
from phalanx._cli import app
from phalanx._core.config import Config


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


MADE_ELSEWHERE = (phalanx.Layout, phalanx.attacks.View)
"""Users get these from `Layout.of` and from the simulator, so their constructors may change."""


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("phalanx")]
    if issubclass(cls, pydantic.BaseModel):
        yield from (f"{name}({key}={f.default!r})" for key, f in cls.model_fields.items())
        ours = [] if cls.name in component_names() else ours
    elif dataclasses.is_dataclass(cls):
        yield from (f"{name}.{f.name}" for f in dataclasses.fields(cls) if f.name[0] != "_")
    plain = not (dataclasses.is_dataclass(cls) or hasattr(cls, "model_fields"))
    for key, value in {k: v for base in reversed(ours) for k, v in vars(base).items()}.items():
        constructor = key == "__init__" and plain and cls not in MADE_ELSEWHERE
        if constructor or not key.startswith(("_", "model_")):
            value = getattr(value, "__func__", value)
            yield f"{name}.{key}" + (signature(value) if inspect.isfunction(value) else "")


def component_names():
    return {entry["name"] for entries in phalanx.components().values() for entry in entries}


def surface():
    for module in ("", ".rules", ".attacks", ".models", ".stats", ".flower"):
        module = importlib.import_module(f"phalanx{module}")
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield name + (signature(value) if inspect.isfunction(value) else "")
            if inspect.isclass(value):
                yield from members(name, value)
    for kind, entries in phalanx.components().items():
        yield from (f"{kind}: {entry['spec']}" for entry in entries)
    yield from (f"setting: {key}={field.default!r}" for key, field in Config.model_fields.items())
    for name, command in typer.main.get_command(app).commands.items():
        flags = [p.opts[0] for p in command.params if p.name not in Config.model_fields]
        yield from (f"command: {name} {flag}" for flag in flags)


def test_the_public_surface_is_the_pinned_one():
    pinned = Path(__file__).with_name("surface.txt").read_text("utf-8").splitlines()
    assert sorted(set(surface())) == pinned


if __name__ == "__main__":
    print("\n".join(sorted(set(surface()))))
