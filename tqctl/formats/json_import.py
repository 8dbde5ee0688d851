"""Loads JSON Lines and JSON files, in which each object is a row."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqctl.formats.file_error import FileError
from tqctl.formats.json_decoders import decoder, spelling_decoder
from tqctl.formats.progress import Progress
from tqctl.formats.text_lines import LINES_PER_REPORT, read_lines
from tqctl.formats.text_source import TextRow, TextSource

_MOST_DOCUMENT_BYTES = 1 << 30
_NOT_SPACE_OR_END = re.compile(r"\S|\Z")
_BYTE_ORDER_MARK = "\ufeff"
_HINT = "Write a list of objects in a .json file, or one object a line in a .jsonl file."

_Object = tuple[int, str, dict[str, Any]]  # Its line number, its text in the file, and its members.


class JsonSource(TextSource):
    def rows(self, progress: Progress) -> Iterator[TextRow]:
        text_columns = [name for name, chosen in self.choices.types.items() if chosen == "text"]
        for line, text, values in self._objects(progress):
            if text_columns:
                _restore_spelling(values, text, text_columns)
            if values:
                yield line, len(text), values

    def _objects(self, progress: Progress) -> Iterator[_Object]:
        if self.path.suffix.lower() != ".json":
            return _objects_on_lines(self.path, progress)
        if self.path.stat().st_size > _MOST_DOCUMENT_BYTES:
            cause = "a .json file is held in memory, and may have 1 GiB at most"
            raise FileError(cause, "Save the rows as JSON Lines.")
        text = "".join(read_lines(self.path))
        return _JsonDocument(text, progress).objects()


def _restore_spelling(values: dict[str, Any], text: str, text_columns: list[str]) -> None:
    """Replaces the numbers in columns of text with what the file has for them, so that 3.10 doesn't become "3.1"."""
    names = [name for name in text_columns if type(values.get(name)) in (int, float)]
    if names:
        spelled = spelling_decoder.decode(text)
        for name in names:
            values[name] = spelled[name]


def _decode_object(text: str, start: int, line: int) -> tuple[dict[str, Any], int]:
    """Returns the object at position `start` of the text, and the position where it ends. It starts on this `line`."""
    try:
        members, end = decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        line += text.count("\n", start, error.pos)
        raise FileError(f"invalid JSON: {error.msg}: column {error.colno}", _HINT, f"line {line}") from error
    except (ValueError, RecursionError) as error:
        raise FileError(f"invalid JSON: {error}", "Correct that row.", f"line {line}") from error
    if type(members) is not dict:
        raise FileError(f"a row must be an object, not {text[start:end]:.40}", _HINT, f"line {line}")
    return members, end


def _objects_on_lines(path: Path, progress: Progress) -> Iterator[_Object]:
    for number, line in enumerate(read_lines(path, progress), 1):
        # Files that were joined with `cat` have their byte order marks in the middle.
        text = line.lstrip(_BYTE_ORDER_MARK).strip()
        if not text:
            continue
        members, end = _decode_object(text, 0, number)
        if end < len(text):
            raise FileError(f"{text[end:]!r:.40} follows the row", _HINT, f"line {number}")
        yield number, text, members


class _JsonDocument:
    """The text of a .json file: a list of objects, or objects one after the other.

    The objects are decoded one at a time, so that an error can name its line.
    """

    def __init__(self, text: str, progress: Progress) -> None:
        self._text = text
        self._progress = progress
        self._objects_read = 0
        self._position = 0
        self._line = 1
        self._character = ""  # The character at the position. It is empty at the end of the text.

    def objects(self) -> Iterator[_Object]:
        self._move_to(0)
        if self._character == "[":
            return self._objects_in_list()
        return self._objects_in_sequence()

    def _objects_in_list(self) -> Iterator[_Object]:
        self._move_to(self._position + 1)
        while self._character != "]":
            found = self._read_object()
            if self._character == ",":
                self._move_to(self._position + 1)
            elif self._character != "]":
                raise FileError("invalid JSON: a row is followed by neither ',' nor ']'", _HINT, f"line {self._line}")
            yield found
        self._move_to(self._position + 1)
        if self._character:
            raise FileError("invalid JSON: there is more after the list", _HINT, f"line {self._line}")

    def _objects_in_sequence(self) -> Iterator[_Object]:
        while self._character:
            line = self._line
            found = self._read_object()
            is_alone = self._objects_read == 1 and not self._character
            if is_alone:
                raise FileError("one object could be a row, columns, or hold the rows", _HINT, f"line {line}")
            yield found

    def _read_object(self) -> _Object:
        """Decodes the object at the position, and moves past it."""
        start = self._position
        line = self._line
        members, end = _decode_object(self._text, start, line)
        self._move_to(end)
        self._objects_read += 1
        if self._objects_read % LINES_PER_REPORT == 0:
            self._progress(end / len(self._text))
        return line, self._text[start:end], members

    def _move_to(self, position: int) -> None:
        """Moves forward to this position, and on past any white space."""
        found = _NOT_SPACE_OR_END.search(self._text, position)
        assert found is not None
        self._line += self._text.count("\n", self._position, found.start())
        self._position = found.start()
        self._character = found.group()
