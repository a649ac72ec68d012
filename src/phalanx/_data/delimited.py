"""CSV, TSV and `text<TAB>label` files: finding the header, the label and the rows."""

import re
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phalanx._data import records
from phalanx._data.cells import Column, plain_numbers
from phalanx._data.decoding import decode
from phalanx._data.raw import Options, Raw, strings
from phalanx._data.records import Record
from phalanx.errors import PhalanxError, unknown

_INDEX = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_TITLES = {"label", "class", "target", "text", "category", "title", "sentence", "y"}
_SAMPLE, _MAX_TITLE = 5000, 20


def read_table(source: str, content: bytes, options: Options) -> Raw:
    found, delimiter = records.split(source, decode(source, content, options))
    found = _rectangle(source, found, options)
    cells, lines = strings([r.cells for r in found]), np.array([r.line for r in found])
    written = cells[0].tolist()
    for j in range(cells.shape[1]):
        cells[:, j] = plain_numbers(cells[:, j], delimiter == ";")
    headed = _has_header(source, cells, options)
    names = written if headed else [""] * len(written)
    if headed:
        body = (cells != cells[0]).any(axis=1) | (cells[0, 0] == "0")
        body[0] = False
        if repeats := int((~body).sum()) - 1:
            options.notes.append(f"{source}: left out {repeats} repeats of the header.")
        cells, lines = cells[body], lines[body]
    if not len(cells):
        raise PhalanxError(f"{source} has a header, but no rows.")
    kept = _data_columns(source, cells, names, headed, options)
    cells, names = cells[:, kept], [names[j] or str(k) for k, j in enumerate(kept)]
    if options.like is not None and options.like.columns and not headed:
        names = list(options.like.layout) if len(options.like.layout) == len(names) else names
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise PhalanxError(f"{source}, line {found[0].line} names the column {twice[0]!r} twice.")
    label = user = None
    if options.labelled:
        wanted = options.label_column
        if options.like is not None and options.like.label in names:
            wanted = options.like.label
        label = position(source, names, -1 if wanted is None else wanted)
    if options.user_column is not None and (options.like is None or options.user_column in names):
        user = position(source, names, options.user_column)
    features = [j for j in range(len(names)) if j not in (label, user)]
    if not features:
        raise PhalanxError(
            f"{source} has no column besides its label. Cells are divided by tabs, commas, "
            "semicolons or |."
        )
    options.notes.append(
        f"{source}: {len(cells):,} rows, {len(names)} columns, "
        + (f"a header on line {found[0].line}" if headed else "no header")
        + ("." if label is None else f"; the label is column {names[label]!r}.")
    )
    return Raw(
        source,
        cells[:, features],
        None if label is None else cells[:, label],
        tuple(names[j] for j in features),
        lines,
        users=None if user is None else cells[:, user].astype(str),
        layout=tuple(names),
        label=None if label is None else names[label],
    )


def position(source: str, names: list[str], wanted: str | int) -> int:
    """A name, or failing that a position counted from 0."""
    text = str(wanted).strip()
    for known, key in ((names, text), ([name.lower() for name in names], text.lower())):
        if key in known:
            return known.index(key)
    if not re.fullmatch(r"-?\d+", text):
        raise unknown("column", text, names, f" in {source}")
    if not -len(names) <= int(text) < len(names):
        raise PhalanxError(
            f"{source} has no column {text}: positions run from 0 to {len(names) - 1}, and do not "
            "count an index column."
        )
    return int(text) % len(names)


def _rectangle(source: str, found: list[Record], options: Options) -> list[Record]:
    """The records below any title, all of one width."""
    if not found:
        raise PhalanxError(f"{source} is empty.")
    widths = Counter(len(record.cells) for record in found)
    width = max(widths, key=lambda each: (widths[each], each))

    def filled(record: Record) -> int:
        return sum(map(bool, record.cells))

    usual = np.median([filled(record) for record in found[:_SAMPLE]])
    start = 0
    while start < min(_MAX_TITLE, len(found) - 1):
        cells = found[start].cells
        if (
            (cells[0].startswith("#") and len(cells) != width)
            or (filled(found[start]) == 1 < usual and cells[0])
            or 2 * len(cells) <= width > 2
        ):
            start += 1
        else:
            break
    if start:
        options.notes.append(
            f"{source}: left out the title above line {found[start].line} "
            f"({found[0].cells[0][:40]!r})."
        )
    first = found[start].cells
    if len(first) == width - 1:  # R leaves the index column unnamed; some end rows with a mark.
        body = found[start + 1 :]
        if not any(any(record.cells[width - 1 :]) for record in body):
            first.append("")
        elif all(record.cells[0] == str(k) for k, record in enumerate(body, 1)):
            first.insert(0, "")
    for record in found[start:]:
        if len(record.cells) < width or any(record.cells[width:]):
            raise PhalanxError(
                f"{source}, line {record.line} has {len(record.cells)} cells, but most lines have "
                f"{width}. Complete or remove it, and quote any cell that holds the delimiter."
            )
        del record.cells[width:]
    return found[start:]


def _has_header(source: str, cells: NDArray[Any], options: Options) -> bool:
    if options.header is not None:
        return options.header
    first = cells[0].tolist()
    columns = [Column.of(column) for column in cells[1:_SAMPLE].T]
    tops = [Column.of(strings([cell])) for cell in first]
    recurs = [cell in column.values for cell, column in zip(first, columns, strict=True)]
    named = [cell for cell in first if cell and not _INDEX.fullmatch(cell)]
    counting = [cell for k, cell in enumerate(named) if cell == str(k)]
    if len(counting) >= max(2, len(named) - 1) and not all(recurs):
        return True  # What pandas writes for unnamed columns.
    numeric = [top for top, column in zip(tops, columns, strict=True) if column.numeric]
    if any(top.words.any() for top in numeric):
        return True
    lone = [
        not again and bool(top.words.any())
        for again, top, column in zip(recurs, tops, columns, strict=True)
        if column.filled and column.repetitive and not column.numeric
    ]
    known = {
        *_TITLES,
        str(options.label_column).lower(),
        *(options.like.layout if options.like else ()),
    }
    titled = any(
        cell.lower() in known or cell in known
        for cell, top, again in zip(first, tops, recurs, strict=True)
        if top.words.any() and not again
    )
    if titled or (lone and all(lone) and not numeric):
        return True
    if numeric or any(recurs) or not options.labelled:
        return False
    raise PhalanxError(
        f"{source}: cannot tell whether its first row ({', '.join(first)[:60]}) names the columns. "
        "Give --header or --no-header."
    )


def _data_columns(
    source: str, cells: NDArray[Any], names: list[str], headed: bool, options: Options
) -> list[int]:
    """All but a leading index, and columns with neither a name nor a value."""
    kept = [j for j, name in enumerate(names) if name or (cells[:, j] != "").any()]
    while len(kept) > 2:
        numbers = Column.of(cells[:, kept[0]])
        steps = np.diff(numbers.numbers[numbers.codes])
        counts = len(steps) >= 4 and (steps == 1).all()
        if not (counts or (headed and _INDEX.fullmatch(names[kept[0]]))):
            break
        options.notes.append(f"{source}: left out its first column, which numbers the rows.")
        kept.pop(0)
    return kept
