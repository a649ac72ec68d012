"""Long delimited files, by Arrow's reader, whose numbers are exactly Python's."""

import io
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv

from phalanx._data import files, formats, records
from phalanx._data.bundle import Entry
from phalanx._data.cells import MISSING, Column
from phalanx._data.decoding import decode
from phalanx._data.delimited import sheet_of
from phalanx._data.raw import Options, strings
from phalanx._data.table import Sheet
from phalanx.errors import PhalanxError

HEAD = 1 << 20
"""The bytes that show a file's form. A file of over four times as many is long."""


def read(entry: Entry, options: Options) -> Sheet | bytes:
    """The file's content, unless it is long, and regular below its start. The reader of short
    files takes the rest, and names their faults."""
    if entry.path is not None:
        with files.reading(entry.path), entry.path.open("rb") as file:
            files.check_size(entry.path, size := entry.path.stat().st_size)
            if not files.unpacking(file):
                return (size > 4 * HEAD and _long(entry.source, file, options)) or entry.read()
    content = entry.read()
    return (
        len(content) > 4 * HEAD and _long(entry.source, io.BytesIO(content), options)
    ) or content


def _long(source: str, file: IO[bytes], options: Options) -> Sheet | None:
    trial = replace(options, notes=[])
    try:
        written, encoding = decode(source, file.read(HEAD).rpartition(b"\n")[0], options.encoding)
        found, delimiter = records.split(source, written)
        head = sheet_of(
            source, found, formats.described(encoding, delimiter), delimiter == ";", trial
        )
        assert head.lines is not None
        body = [record.cells for record in found if record.line >= head.lines[0]]
        if len(body) < 20 or delimiter == " " or (delimiter == "\t" and '"' in written):
            return None
        plain = [not Column.of(cells).words.any() for cells in strings(body).T]
        file.seek(0)
        columns = _columns(file, plain, int(head.lines[0]) - 1, delimiter, encoding)
    except (PhalanxError, pyarrow.ArrowException, UnicodeError, IndexError):
        return None
    for k in (k for k, numbers in enumerate(plain) if not numbers):
        columns[k] = formats.column(source, "", pd.Series(columns[k]), delimiter == ";")
        if head.names and (columns[k] == head.names[k]).any():  # The header may come again.
            return None
    options.notes.extend(trial.notes)
    return formats.without_blanks(head._replace(columns=columns, lines=None))


def _columns(
    file: IO[bytes], plain: list[bool], skipped: int, delimiter: str, encoding: str
) -> list[Any]:
    names = list(map(str, range(len(plain))))
    kinds = [pyarrow.float64() if numbers else pyarrow.string() for numbers in plain]
    blanks = {spelt for word in MISSING for spelt in (word, word.upper(), word.title())}
    reader = pyarrow.csv.open_csv(
        file,
        pyarrow.csv.ReadOptions(
            block_size=4 * HEAD, skip_rows=skipped, column_names=names, encoding=encoding
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, quote_char=delimiter != "\t" and '"', newlines_in_values=True
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict(zip(names, kinds, strict=True)), null_values=[*blanks, "NaN"]
        ),
    )
    columns, count = [np.empty(0, float if numbers else object) for numbers in plain], 0
    for batch in reader:
        for cells, part in zip(columns, batch.columns, strict=True):
            cells.resize(count + len(part), refcheck=False)  # In place: no second copy is held.
            cells[count:] = part.to_numpy(zero_copy_only=False)
        count += batch.num_rows
    return columns
