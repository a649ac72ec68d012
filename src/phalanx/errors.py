"""The errors and warnings that a user's input can cause."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class PhalanxError(Exception):
    """The base of every error that a user's input can cause."""


class TooFewUpdatesError(PhalanxError):
    """So many updates were rejected that the rule cannot run on the rest."""

    def __init__(self, message: str, rejected: dict[object, str] | None = None) -> None:
        super().__init__(message)
        self.rejected = rejected or {}


class PhalanxWarning(UserWarning):
    """A setting is legal, but unlikely to do what was meant."""


def warn(message: str) -> None:
    warnings.warn(message, PhalanxWarning, stacklevel=3)


def unknown(what: str, name: object, known: Iterable[str], where: str = "") -> PhalanxError:
    """The error for a misspelt name: it suggests the nearest one and lists the rest."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = ", ".join(choices[:60]) + (", ..." if len(choices) > 60 else "")
    ending = f" Choose from: {listed}." if choices else " There is none to choose from."
    return PhalanxError(f"Unknown {what} {name!r}{where}.{hint}{ending}")


def printable(text: object, most: int = 300) -> str:
    """A client's text, so that it can neither flood a log nor steer a terminal."""
    short = str(text)[:most] + "..." * (len(str(text)) > most)
    return short if short.isprintable() else repr(short)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PhalanxError(
            f"This needs the package {module!r}, which comes with the {extra!r} extra. "
            f'In a clone of Phalanx, run: pip install ".[{extra}]"'
        ) from error
