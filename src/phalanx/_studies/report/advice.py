"""The page of `advise`, and the files that go with it."""

import csv
import io
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from phalanx._io import plotting
from phalanx._io.outputs import OutputFolder
from phalanx._studies.report import formats, templates
from phalanx._studies.report.shareable import PathCutter
from phalanx._studies.store.folder import OPTIONAL, REPORT
from phalanx._studies.tables.advice import Advice, answer, footnotes, rankings
from phalanx._studies.tables.advice_figure import score_against_share


def write(folder: OutputFolder, advice: Advice, plugins: Sequence[str]) -> Path:
    """Write the page, its figure, its table and its TOML file, and return the page's path."""
    toml = _toml(advice, plugins)
    advice = Advice._from_dict(PathCutter([advice.config])(advice.to_dict()))
    with plotting.style():
        figure = score_against_share(asdict(advice))
        pdf = plotting.rendered(figure, "pdf")
        image = templates.embedded(figure)
    html = templates.render(
        "advice.html.j2",
        advice=advice,
        answer=answer(advice),
        rankings=rankings(advice),
        footnotes=footnotes(advice),
        image=image,
        toml=_toml(advice, plugins),
    )
    files: dict[str, bytes | str] = {
        "table.csv": _csv(advice),
        "reproduce.toml": toml,
        "figures/against-attackers.pdf": pdf,
        "report.html": html,
    }
    folder.publish(files, [*REPORT, "figures/*", "paper/*"], OPTIONAL)
    return folder.path / "report.html"


def _csv(advice: Advice) -> str:
    """One row for each defence and count of attackers."""
    text = io.StringIO()
    writer = csv.writer(text)
    of_count = ["attack", "byzantine", advice.headline, "interval", "lr"]
    writer.writerow(["rule", *of_count, "needs", "withstands", "in_doubt"])
    for entry in advice.ranking:
        rows: list[list[Any]] = [["none", 0, entry["clean"], None, entry["lr"]]]
        for k, score in entry["attacked"].items():
            rows.append(
                [entry["worst_attacks"][k], k, score, entry["intervals"][k], entry["rates"][k]]
            )
        for attack, count, *figures in rows:
            verdict = entry["withstands"], count in advice.in_doubt[entry["rule"]]
            cells = [entry["rule"], attack, count, *figures, entry["needs"], *verdict]
            writer.writerow(map(formats.inert, cells))
    return text.getvalue()


def _toml(advice: Advice, plugins: Sequence[str]) -> str:
    flags = formats.as_flags(advice.options | {"plugin": list(plugins)})
    command = shlex.join(["phalanx", "advise", "reproduce.toml", *flags])
    return formats.as_toml([advice.request], (), command)
