"""JSON Lines and JSON: an object per row."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqctl.formats import text
from tqctl.formats.common import KEY, FileError, Progress
from tqctl.formats.plain import json_fields
from tqctl.formats.sources import Row, TextSource
from tqctl.formats.spool import Spool

MAX_DOCUMENT_BYTES = 1 << 30
_CONTENT = re.compile(r"\S|\Z")
_HINT = "Write a list of objects in a .json file, or one object a line in a .jsonl file."

_Object = tuple[int, str, dict[str, Any]]  # its line, its text and its members


class Reader(TextSource):
    def rows(self, progress: Progress) -> Iterator[Row]:
        text_columns = [name for name, chosen in self.choices.types.items() if chosen == "text"]
        for line, source, values in self._objects(progress):
            numbers = [name for name in text_columns if type(values.get(name)) in (int, float)]
            if numbers:
                spelled = text.spelling_decoder.decode(source)
                values.update({name: spelled[name] for name in numbers})
            if values:
                yield Row(line, len(source), values)

    def _objects(self, progress: Progress) -> Iterator[_Object]:
        if self.path.suffix.lower() != ".json":
            return _objects_on_lines(self.path, progress)
        if self.path.stat().st_size > MAX_DOCUMENT_BYTES:
            cause = "a .json file is held in memory, and may have 1 GiB at most"
            raise FileError(cause, "Save the rows as JSON Lines.")
        return _Document("".join(text.lines(self.path))).objects(progress)


def _row(source: str, start: int, line: int) -> tuple[dict[str, Any], int]:
    """The object that starts here, on this line of the file, and where it ends."""
    try:
        row, end = text.decoder.raw_decode(source, start)
    except json.JSONDecodeError as error:
        line += source.count("\n", start, error.pos)
        raise FileError(f"invalid JSON: {error.msg}: column {error.colno}", _HINT, f"line {line}") from error
    except (ValueError, RecursionError) as error:
        raise FileError(f"invalid JSON: {error}", "Correct that row.", f"line {line}") from error
    if type(row) is not dict:
        raise FileError(f"a row must be an object, not {source[start:end]:.40}", _HINT, f"line {line}")
    return row, end


def _objects_on_lines(path: Path, progress: Progress) -> Iterator[_Object]:
    for number, line in enumerate(text.lines(path, progress), 1):
        if line := line.lstrip("\ufeff").strip():  # files joined by `cat` keep their marks
            row, end = _row(line, 0, number)
            if end < len(line):
                raise FileError(f"{line[end:]!r:.40} follows the row", _HINT, f"line {number}")
            yield number, line, row


class _Document:
    """A list of objects, or objects one after the other, decoded one at a time so that each has a line."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.at = 0
        self.line = 1

    def objects(self, progress: Progress) -> Iterator[_Object]:
        listed = self._skip(0) == "["
        count = 0
        following = self._skip(self.at + listed)
        while following != ("]" if listed else ""):
            start = self.at
            line = self.line
            row, end = _row(self.source, start, line)
            following = self._skip(end)
            count += 1
            if listed and following not in (",", "]"):
                raise FileError("invalid JSON: a row is followed by neither ',' nor ']'", _HINT, f"line {self.line}")
            if listed and following == ",":
                following = self._skip(self.at + 1)
            if not listed and count == 1 and not following:
                raise FileError("one object could be a row, columns, or hold the rows", _HINT, f"line {line}")
            if count % 256 == 0:
                progress(end / len(self.source))
            yield line, self.source[start:end], row
        if listed and self._skip(self.at + 1):
            raise FileError("invalid JSON: there is more after the list", _HINT, f"line {self.line}")

    def _skip(self, start: int) -> str:
        """Moves to the first character from here that is not a space, and gives it."""
        content = next(_CONTENT.finditer(self.source, start))
        self.line += self.source.count("\n", self.at, content.start())
        self.at = content.start()
        return content[0]


def write(spool: Spool, path: Path) -> None:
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
            # An import skips an empty object, as it does an empty line.
            yield json.dumps(row or {KEY: None}, ensure_ascii=False)
