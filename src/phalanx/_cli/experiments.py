"""The commands that train, and `list`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from phalanx._cli import printing
from phalanx._cli.options import (
    Json,
    Plugins,
    SettingsFile,
    examples,
    given,
    results_only,
    with_settings,
)
from phalanx._console import print_json

Out = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Save the results here.")]


def _request(file: Path | None, json: bool, **settings: Any) -> Any:
    from phalanx._experiments.settings import Request

    return Request.read(file, given(settings) | {"json": json or None})


@with_settings()
def compare(
    file: SettingsFile = None,
    out: Out = None,
    json: Json = False,
    plugin: Plugins = None,
    **settings: Any,
) -> None:
    """Print the table of attacks against defences.

    Repeat a flag to make it an axis of the grid. Without --rule or --attack, a few are chosen.
    """
    from phalanx._experiments.compare import compare_request

    with results_only():
        request = _request(file, json, out=out, plugin=plugin, **settings)
        result = compare_request(request)
    print_json(result.to_dict()) if request.json else printing.comparison(result)
    if result.failed:
        raise typer.Exit(1)


@with_settings()
def run(
    file: SettingsFile = None,
    out: Out = None,
    json: Json = False,
    plugin: Plugins = None,
    **settings: Any,
) -> None:
    """Train one model under one attack and one defence."""
    from phalanx._experiments.run import run_request

    with results_only():
        request = _request(file, json, out=out, plugin=plugin, **settings)
        result = run_request(request)
    print_json(result.to_dict()) if request.json else printing.run(result)


def list_components(
    kind: Annotated[str | None, typer.Argument(help="Only this kind, such as rules.")] = None,
    json: Json = False,
    plugin: Plugins = None,
) -> None:
    """List every component, with its parameters and requirements."""
    from phalanx import _catalogue, _plugins

    with results_only():
        for path in plugin or ():
            _plugins.load_plugin(path)
        found = _catalogue.components(kind)
    print_json(found) if json else printing.components(found)


def register(app: typer.Typer) -> None:
    app.command(
        epilog=examples(
            "compare",
            "compare --rule median --rule nnm+krum --attack none --attack alie --seed 0 --seed 1",
            "compare study.toml --out results",
        )
    )(compare)
    app.command(
        epilog=examples(
            "run --byzantine 4 --attack sign_flip --rule median",
            "run --data mnist --partition 'dirichlet(alpha=0.5)' --model lenet --json",
        )
    )(run)
    app.command("list", epilog=examples("list", "list attacks --json"))(list_components)
