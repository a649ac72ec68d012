"""The `phalanx` command: parsing and printing only. Heavy imports wait until a command runs."""

import functools
import logging
import sys
import warnings
from typing import Annotated, Any

import typer

import phalanx
from phalanx._cli import columns, experiments, merging
from phalanx.errors import PhalanxError

app = typer.Typer(
    help="Byzantine-robust federated learning: attack, defend and describe a stack of updates.",
    epilog="Start with: phalanx compare",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
experiments.register(app)
merging.register(app)
columns.register(app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"phalanx {phalanx.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


@functools.cache
def _command() -> Any:
    """Typer would build every command anew at each call."""
    return typer.main.get_command(app)


def main(arguments: list[str] | None = None) -> None:
    """A user's mistake exits with status 2 and a message, without a traceback."""
    log, handler = logging.getLogger("phalanx"), logging.StreamHandler(sys.stderr)
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    typer.core.HAS_RICH = False  # Or typer 0.20 escapes the brackets in plain help.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _command()(arguments, prog_name="phalanx")
    except PhalanxError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
