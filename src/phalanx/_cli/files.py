"""The commands that read files of numbers: `aggregate` and `stats`."""

import contextlib
import functools
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from phalanx._cli import printing, traces
from phalanx._cli.options import Json, Plugins, examples, results_only
from phalanx._core.console import print_json, progress_bar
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
    file: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help=".npy, .npz, .ets, .h5 or .trs files.")
    ],
    out: Annotated[Path | None, _file("The .npz file to write.")] = None,
    stat: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="mean, var, std, sum, welch_t, pearson, snr or cpa; repeats. Default: mean, var "
            "and std.",
        ),
    ] = None,
    group_by: Annotated[
        str | None, typer.Option(metavar="FIELD", help="A field, or one entry of it: plaintext[0].")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="FIELD", help="What pearson or cpa correlates with.")
    ] = None,
    order: Annotated[int, typer.Option(metavar="1|2|3", help="Of welch_t.")] = 1,
    key: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD|HEX", help="The true key, for cpa's ranks. Default: the file's."
        ),
    ] = None,
    leakage: Annotated[
        str,
        typer.Option(metavar="sbox|inverse_sbox", help="cpa's model: AES's first round, or last."),
    ] = "sbox",
    ddof: Annotated[int, typer.Option(metavar="N", help="Variances divide by n less this.")] = 0,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of a file's sets, as Attack_traces.")
    ] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut traces of different lengths to the shortest.")
    ] = False,
    plot: Annotated[Path | None, _file("A .png, .pdf or .svg file to draw them in.")] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Spread welch_t, snr and cpa over Dask.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Your own, whose workers see the files.")
    ] = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Compute column statistics of a trace set, which may be larger than memory."""
    from phalanx._updates.stack import Stack
    from phalanx.stats import _summary
    from phalanx.stats._reduction import Reduction

    _summary.check_targets(file, out, plot)
    names = _items(stat) or (["pearson"] if against else ["mean", "var", "std"])
    flags: Any = {"group_by": group_by, "against": against, "key": key, "leakage": leakage}
    asked = _summary.Asked(names=names, ddof=ddof, order=order, **flags)
    ragged: Any = "truncate" if truncate else "error"
    stack = Stack.open(file, ragged, group)
    reopen = functools.partial(Stack.open, [path.absolute() for path in file], ragged, group)
    with contextlib.ExitStack() as held:
        client = None
        if workers or scheduler:
            from phalanx._studies.cluster import connected

            client = held.enter_context(connected(workers, scheduler))
        bar = progress_bar("Reading", asked.passes * math.prod(stack.shape), None)
        source = Reduction(stack, reopen, held.enter_context(bar), device, client)
        found = _summary.summarise(source, asked)
    if out is not None:
        _summary.save(found, out)
    if plot is not None:
        from phalanx.stats._plot import draw

        title = file[0].name + f" and {len(file) - 1} more" * (len(file) > 1)
        draw(found, title + (f", by {group_by}" if group_by else ""), order, plot)
    facts = {"rows": len(stack), "columns": stack.shape[1], "fields": list(stack.fields)}
    if json:
        print_json(facts | found)
    else:
        traces.statistics(facts, found, names, [path for path in (out, plot) if path])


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
            "stats day1.ets day2.ets --stat snr,cpa --plot attack.png",
            "stats traces.ets --stat welch_t --order 2 --group-by fixed --plot t.png",
            "stats traces.trs --stat mean --group-by 'INPUT[0]' --out means.npz",
        )
    )(stats)
