"""The work of `phalanx stats`: several statistics of a trace file in one pass, saved and drawn."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phalanx import stats
from phalanx._core import arrays, atomic
from phalanx._updates.stack import Stack
from phalanx.errors import PhalanxError, unknown

NAMES = ("mean", "var", "std", "sum", "welch_t", "pearson")
_PICTURES, _LINES = ("png", "pdf", "svg"), 7


def _field(stack: Stack, given: str) -> NDArray[Any]:
    """name, name[3] or name:3."""
    match = None if given in stack.fields else re.fullmatch(r"(.+?)(?:\[(\d+)\]|:(\d+))", given)
    name = match[1] if match else given
    if name not in stack.fields and name in stack.meta:
        raise PhalanxError(f"{name!r} does not have one entry for each of {len(stack):,} rows.")
    if name not in stack.fields:
        raise unknown("field", name, stack.fields)
    values = stack.fields[name]
    if not match:
        return values
    index = int(match[2] or match[3])
    if values.ndim != 2 or index >= values.shape[1]:
        raise PhalanxError(f"{given} does not exist: each {name} has shape {values.shape[1:]}.")
    return values[:, index]


def summarise(
    stack: Stack,
    names: Sequence[str],
    group_by: str | None,
    against: str | None,
    ddof: int,
    device: str | None,
) -> dict[str, NDArray[Any]]:
    """Each statistic has d values, or one row of them for each of `groups`."""
    for name in names:
        if name not in NAMES:
            raise unknown("statistic", name, NAMES)
    if ("pearson" in names) != (against is not None):
        raise PhalanxError("--stat pearson and --against FIELD go together.")
    if against is not None and group_by is not None:
        raise PhalanxError("pearson is over all rows: leave --group-by out.")
    columns = stats._Columns(stack, device)
    keys, codes = ([], None) if group_by is None else columns.groups(_field(stack, group_by))
    if "welch_t" in names and len(keys) != 2:
        raise PhalanxError(f"welch_t needs --group-by a field with 2 values, not {len(keys)}.")
    if len(keys) == len(stack) > 256:
        raise PhalanxError(f"Every row has its own {group_by}. Group by a part: {group_by}[0].")
    moments = columns.moments(codes, len(keys) or 1, totals="sum" in names)
    counts, mean, squares, total, _ = map(arrays.to_host, moments)
    if not 0 <= ddof < counts.max():
        raise PhalanxError(f"--ddof must be from 0 to below the {counts.max()} rows, not {ddof}.")
    with np.errstate(invalid="ignore", divide="ignore"):
        variance = squares / (counts - ddof).clip(min=0)[:, None]
        rows = {"mean": mean, "var": variance, "std": np.sqrt(variance), "sum": total}
        found = {name: rows[name] if keys else rows[name][0] for name in names if name in rows}
        if "welch_t" in names:
            found["welch_t"] = stats._welch(*zip(counts, mean, squares, strict=True))
    if against is not None:
        found["pearson"] = stats.pearson(stack, _field(stack, against), device=device)
    if not keys:
        return found | {"count": counts[0]}
    labels = np.array(keys if len({type(key) for key in keys}) == 1 else list(map(str, keys)))
    return found | {
        "groups": labels.astype(str) if labels.dtype == object else labels,
        "count": counts,
    }


def check_targets(source: Path, out: Path | None, plot: Path | None) -> None:
    if plot is not None and plot.suffix[1:].lower() not in _PICTURES:
        raise PhalanxError(f"--plot writes .png, .pdf or .svg, not {plot.name!r}.")
    for target in filter(None, (out, plot)):
        if target.exists() and source.exists() and os.path.samefile(target, source):
            raise PhalanxError(f"Writing {target} would replace the traces: choose another path.")
    if out is not None and out.suffix.lower() != ".npz":
        raise PhalanxError(f"--out writes a .npz file, not {out.name!r}.")


def save(found: Mapping[str, Any], out: Path) -> None:
    with atomic.replacing(out) as draft, draft.open("wb") as file:
        np.savez(file, **found)


def draw(found: Mapping[str, NDArray[Any]], title: str, plot: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    from phalanx._core import plotting

    names = [name for name in found if name in NAMES]
    with plotting.style():
        figure = Figure((9, 0.6 + 2.2 * len(names)), layout="constrained")
        every = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        for axes, name in zip(every, names, strict=True):
            rows = np.atleast_2d(found[name])
            shades = colormaps[plotting.SHADES](np.linspace(0, 1, len(rows)))
            axes.set_prop_cycle(color=plotting.COLOURS if len(rows) <= _LINES else shades)
            lines = axes.plot(rows.T, linewidth=0.8)
            axes.set(ylabel=name)
            if 1 < len(rows) <= _LINES:
                labels = range(len(rows)) if name == "pearson" else found["groups"]
                axes.legend(lines, map(str, labels), ncols=len(rows))
        every[0].set_title(title)
        every[-1].set_xlabel("sample")
        atomic.write(plot, plotting.rendered(figure, plot.suffix[1:].lower()))
