"""Takes the keys and the tags out of a chunk's columns, and checks them, so that only fields are left."""

from typing import Any

from tqctl.formats.chunks import KEY, TAG, Chunk
from tqctl.formats.file_error import FileError
from transfer_queue.admin import Column
from transfer_queue.errors import some

MOST_NAMES_IN_HINT = 20


def pop_tags(chunk: Chunk) -> list[dict[Any, Any]] | None:
    """Removes the column of tags from the chunk, if it has one, and returns a tag for each row."""
    if TAG not in chunk.columns:
        return None
    tags = []
    for row, tag in enumerate(chunk.columns.pop(TAG).joined().tolist()):
        if tag is None:
            tag = {}
        if type(tag) is not dict:
            raise FileError(f"{TAG} is not an object", 'Write a tag as {"name": value}.', chunk.place(row))
        tags.append(tag)
    return tags


class KeyChecker:
    """Sees to it that no key repeats in the files of one put, and that with a key column every row has a key.

    Without a key column, keys come from an export, which gives them as the store had them: some rows may have none.
    """

    def __init__(self, key_column: str | None) -> None:
        self._key_column = key_column
        self._places: dict[str, tuple[str, int]] = {}  # Where each key was seen, such as ("a.csv, line", 7).

    def pop_keys(self, chunk: Chunk, file: str) -> list[str | None] | None:
        """Removes the column of keys from the chunk, if it has one, and returns each row's key."""
        column = self._pop_column(chunk)
        if column is None:
            return None
        keys = []
        where = f"{file}, {chunk.counted_in}"
        for row, key in enumerate(column.joined().tolist()):
            if type(key) is not str:
                key = _as_key(key)
            fault = self._fault_of(key)
            if fault is not None:
                hint = "Give every row a key of its own, or choose another --key-column."
                raise FileError(fault, hint, chunk.place(row))
            if key is not None:
                self._places[key] = (where, chunk.numbers[row])
            keys.append(key)
        return keys

    def _pop_column(self, chunk: Chunk) -> Column | None:
        column = chunk.columns.pop(KEY, None)  # An export's keys are never a field, even beside a key column.
        if self._key_column is None:
            if column is None or not column.present.any():
                return None
            return column
        if self._key_column != KEY:
            column = chunk.columns.pop(self._key_column, None)
        if column is None:
            hint = f"Choose one of {some(list(chunk.columns), MOST_NAMES_IN_HINT)}."
            raise FileError(f"there is no key column {self._key_column!r}", hint, chunk.place(0))
        return column

    def _fault_of(self, key: Any) -> str | None:
        if key is not None and type(key) is not str:
            return f"the key {key!r:.80} is neither text nor an integer"
        is_blank = key is None or not key.strip()
        if is_blank and self._key_column is not None:
            return f"the key in {self._key_column!r} is missing or empty"
        if key in self._places:
            where, number = self._places[key]
            return f"the key {key!r:.80} repeats that of {where} {number}"
        return None


def _as_key(value: Any) -> Any:
    """Turns an integer into text, also where a binary file gives it as an array with no axes."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if type(value) is int:
        return str(value)
    return value
