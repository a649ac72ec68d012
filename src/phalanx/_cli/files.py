"""The commands that read files of numbers: `aggregate` and `stats`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from phalanx._cli import printing
from phalanx._cli.options import Json, Plugins, examples, results_only
from phalanx._core.console import print_json
from phalanx.errors import PhalanxError

Device = Annotated[
    str | None, typer.Option("--device", metavar="DEVICE", help="Compute on cuda or mps.")
]


def _file(text: str) -> Any:
    return typer.Option(metavar="FILE", help=text)


def _items(given: list[str] | None) -> list[str] | None:
    """A flag may repeat, or hold several values between commas."""
    return [item.strip() for each in given for item in each.split(",")] if given else None


def aggregate(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Files or model folders.")],
    rule: Annotated[str, typer.Option(metavar="SPEC", help="The defence.")],
    out: Annotated[Path, _file("Its ending sets the format. For model folders, a new folder.")],
    f: Annotated[
        float | None,
        typer.Option("--f", metavar="COUNT|FRACTION", help="Bad files to withstand."),
    ] = None,
    base: Annotated[Path | None, _file("The rule sees the files' changes from this model.")] = None,
    reference: Annotated[Path | None, _file("The server's own update, for fltrust.")] = None,
    state: Annotated[Path | None, _file("Carries the rule's state between calls.")] = None,
    weights: Annotated[
        list[str] | None, typer.Option(metavar="X,Y,...", help="One a file, for weighted rules.")
    ] = None,
    ids: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B,...", help="Lasting client names, for rules that remember them."),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Where torch files keep their weights, as state_dict."),
    ] = None,
    adapters: Annotated[
        str, typer.Option(metavar="products|factors", help="What rules see of LoRA adapters.")
    ] = "products",
    rank: Annotated[
        int | None, typer.Option(metavar="R", help="The merged adapter's. Default: the median.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For random stages.")] = 0,
    device: Device = None,
    json: Json = False,
    plugin: Plugins = None,
) -> None:
    """Merge checkpoint files with a defence.

    Reads .safetensors (streamed), .npz and torch files, and Hugging Face folders.
    """
    from phalanx._checkpoints.merge import aggregate_files
    from phalanx._core import plugins

    try:
        numbers = [float(item) for item in _items(weights) or ()] or None
    except ValueError:
        raise PhalanxError(f"--weights takes numbers, as in 10,20,5, not {weights}.") from None
    with results_only():
        plugins.load_plugins(plugin)
        result = aggregate_files(
            files,
            rule,
            out=out,
            f=int(f) if f is not None and f.is_integer() else f,
            adapters=adapters,  # type: ignore[arg-type]
            rank=rank,
            weights=numbers,
            base=base,
            reference=reference,
            state=state,
            ids=_items(ids),
            key=key,
            seed=seed,
            device=device,
        )
    document = {
        "out": str(out),
        "rejected": result.rejected,
        "influence": result.influence,
        "distance": dict(zip(result.accepted, result.measurements["distances"], strict=True)),
        "budget_exceeded": result.budget_exceeded,
        "weights_ignored": result.measurements.get("weights_ignored", False),
        "weight_cap": result.measurements.get("weight_cap"),
        **{k: v for k, v in result.measurements.items() if k.startswith("truncation_")},
    }
    print_json(document) if json else printing.merge(document)


def stats(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .npy, .ets, .h5 or .trs file.")],
    out: Annotated[Path | None, _file("The .npz file to write.")] = None,
    stat: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="mean, var, std, sum, welch_t or pearson; repeats. Default: mean, var and std.",
        ),
    ] = None,
    group_by: Annotated[
        str | None, typer.Option(metavar="FIELD", help="A field, or one entry of it: plaintext[0].")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="FIELD", help="What pearson correlates with.")
    ] = None,
    ddof: Annotated[int, typer.Option(metavar="N", help="Variances divide by n less this.")] = 0,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut traces of different lengths to the shortest.")
    ] = False,
    plot: Annotated[Path | None, _file("A .png, .pdf or .svg file to draw them in.")] = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Compute column statistics of a trace set, which may be larger than memory."""
    from phalanx._updates.stack import Stack
    from phalanx.stats import _summary

    _summary.check_targets(file, out, plot)
    stack = Stack.open(file, "truncate" if truncate else "error")
    names = _items(stat) or (["pearson"] if against else ["mean", "var", "std"])
    found = _summary.summarise(stack, names, group_by, against, ddof, device)
    if out is not None:
        _summary.save(found, out)
    if plot is not None:
        _summary.draw(found, file.name + (f", by {group_by}" if group_by else ""), plot)
    facts = {"rows": len(stack), "columns": stack.shape[1], "fields": list(stack.fields)}
    if json:
        print_json(facts | found)
    else:
        printing.statistics(facts, {k: found[k] for k in names}, [p for p in (out, plot) if p])


def register(app: typer.Typer) -> None:
    app.command(
        epilog=examples(
            "aggregate clients/*.safetensors --rule trimmed_mean --f 2 --out merged.safetensors",
            "aggregate site-a site-b site-c --base global --rule clip+median --out next",
        )
    )(aggregate)
    app.command(
        epilog=examples(
            "stats traces.ets --out moments.npz --plot moments.png",
            "stats traces.trs --stat mean --group-by 'INPUT[0]' --out means.npz",
        )
    )(stats)
