"""A source is one file that is being loaded. Each format has a subclass of `TextSource` or of `BinarySource`.

All the files of a put are first surveyed, to learn what each column holds, and only then read. So a column has one
type from the first row of the first file to the last row of the last.
"""

import abc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tqctl.formats.chunks import KEY, TAG, Chunk
from tqctl.formats.column_summary import ColumnSummary, Summaries
from tqctl.formats.file_error import FileError
from tqctl.formats.progress import Progress
from transfer_queue.admin import MAX_DEPTH, Column, is_plain

# A column's values in one chunk, by the row's position in the chunk. A row that lacks the field is left out.
ValuesByRow = dict[int, Any]


@dataclass
class ColumnChoices:
    """What the user said about the columns, with `--key-column` and `--type`."""

    key_column: str | None
    types: Mapping[str, str]

    def is_field(self, name: str) -> bool:
        """Whether the column holds a field, rather than keys or tags."""
        return name not in (KEY, TAG, self.key_column)

    def forbids_tensors(self, name: str) -> bool:
        """Whether the column's values stay Python values even if they are all numbers."""
        return not self.is_field(name) or self.types.get(name) in ("text", "json")


class Source(abc.ABC):
    """One file of a put. The loader calls `survey` on every file, then `agree_with`, and then `chunks`."""

    def __init__(self, path: Path, choices: ColumnChoices) -> None:
        self.path = path
        self.choices = choices
        self.summaries: Summaries = {}
        self.notes: dict[str, str] = {}  # By column: why its type may not be what the user expects.

    @abc.abstractmethod
    def survey(self, progress: Progress) -> None:
        """Fills in `summaries` with what each column of this file holds."""

    def agree_with(self, all_files: Summaries) -> None:  # noqa: B027
        """Lets a format that has no types of its own change `summaries`, knowing what the other files hold."""

    @abc.abstractmethod
    def chunks(self, all_files: Summaries, progress: Progress) -> Iterator[Chunk]:
        """Yields the rows, with each column in the type that suits all the files."""

    def _add_to_summary(self, name: str, values: ValuesByRow) -> None:
        summary = ColumnSummary.of_values(list(values.values()))
        if self.choices.forbids_tensors(name):
            summary.is_regular = False
        self.summaries.setdefault(name, ColumnSummary()).add(summary)


def column_of_values(chunk: Chunk, name: str, values: ValuesByRow, summary: ColumnSummary) -> Column:
    """Returns one of the chunk's columns, in the type that the summary gives it."""
    rows = len(chunk.numbers)
    if not values:
        return Column.absent(rows)
    if summary.dtype is None:
        _refuse_what_needs_pickling(chunk, name, values)
    present = np.zeros(rows, bool)
    present[list(values)] = True
    return summary.build_column(list(values.values())).spread(present)


def _refuse_what_needs_pickling(chunk: Chunk, name: str, values: ValuesByRow) -> None:
    for row, value in values.items():
        if not is_plain(value):
            faults = f"an integer beyond 64 bits, half a character, or over {MAX_DEPTH} levels of nesting"
            hint = "Write that value as valid text, in quotes."
            raise FileError(f"{name!r} holds {faults}", hint, chunk.place(row))
