"""The report of a run, a comparison or an audit: one HTML file, with its tables and figures."""

import logging
from pathlib import Path
from typing import Any

from phalanx._core.atomic import WriteError
from phalanx._studies.comparison import Comparison
from phalanx._studies.store import Store
from phalanx.errors import PhalanxError, warn


def write_if_possible(
    folder: Path, comparison: Comparison, audit: dict[str, Any] | None = None
) -> None:
    """After training, a full disk must not keep the results from the caller."""
    from phalanx._studies.report import page

    store = Store(folder)
    try:
        if audit is not None:
            store.add_audit(audit)
        if comparison.runs:
            path = page.write(folder, comparison, store.study())
            logging.getLogger("phalanx").info(f"Report: {path}")
    except WriteError as error:
        warn(f"{error} Once that is mended, run: phalanx report {folder}")


def rewrite(folder: Path, everything: bool) -> tuple[Comparison, Path]:
    """The report of the study last asked for, or of every run in the folder."""
    from phalanx._studies.report import page

    store = Store(folder)
    study = {} if everything else store.study()
    comparison = store.comparison(study)
    if not comparison.runs:
        raise PhalanxError(f"No run of the study in {folder} has finished yet.")
    return comparison, page.write(folder, comparison, study)
