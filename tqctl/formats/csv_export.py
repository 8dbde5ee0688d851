"""Exports CSV and TSV. The first two columns are the key and the tag, by which an import knows an export."""

import csv
import json
from pathlib import Path
from typing import Any

from tqctl.formats.chunks import KEY, TAG
from tqctl.formats.csv_delimiter import usual_delimiter
from tqctl.formats.csv_formulas import escape_formula
from tqctl.formats.file_error import FileError
from tqctl.formats.plain_values import json_fields
from tqctl.formats.spool import Spool


def write_csv(spool: Spool, path: Path) -> None:
    fields = [name for name in spool.cell_types if name not in (KEY, TAG)]
    names = [KEY, TAG, *fields]
    # Excel reads a file as UTF-8 only if it starts with a byte order mark, which "utf-8-sig" writes.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=usual_delimiter(path))
        writer.writerow(_cell(name, name) for name in names)
        for batch in spool:
            for row in json_fields(batch.columns, batch.size):
                cells = [_cell(row.get(name), name) for name in names]
                if not any(cells):
                    cells[names.index(TAG)] = "{}"  # An import would skip a blank record.
                writer.writerow(cells)


def _cell(value: Any, column: str) -> str:
    if value is None:
        return ""
    if type(value) is not str:
        return json.dumps(value, ensure_ascii=False)
    if "\0" in value:
        raise FileError(f"{column!r} holds a NUL character, which CSV can't", "Write Parquet or JSON Lines.")
    return escape_formula(value)
