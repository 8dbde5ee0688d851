"""Exports JSON Lines and JSON, with one object on a line for each row."""

import json
from collections.abc import Iterator
from pathlib import Path

from tqctl.formats.chunks import KEY
from tqctl.formats.plain_values import json_fields
from tqctl.formats.spool import Spool


def write_json(spool: Spool, path: Path) -> None:
    rows = _encoded_rows(spool)
    with path.open("w", encoding="utf-8") as file:
        if path.suffix == ".json":
            file.write("[")
            separator = "\n"
            for row in rows:
                file.write(separator + row)
                separator = ",\n"
            file.write("\n]\n")
        else:
            file.writelines(f"{row}\n" for row in rows)


def _encoded_rows(spool: Spool) -> Iterator[str]:
    for batch in spool:
        for row in json_fields(batch.columns, batch.size):
            if not row:
                row = {KEY: None}  # An import would skip an empty object, as it does an empty line.
            yield json.dumps(row, ensure_ascii=False)
