"""A chunk is some rows as a file has them: keys and tags are columns like the fields, under reserved names."""

from collections.abc import Sequence
from typing import NamedTuple

from transfer_queue.admin import Column

RESERVED = "_tq_"  # No field in a file may have a name that starts with this.
KEY = "_tq_key"
TAG = "_tq_tag"

# Each chunk becomes one batch. These limits keep a load's memory small, however large its files are.
BATCH_BYTES = 8 << 20
BATCH_ROWS = 8192


class Chunk(NamedTuple):
    """Some consecutive rows of a file."""

    columns: dict[str, Column]
    numbers: Sequence[int]  # Where each row is in the file, counting from 1.
    counted_in: str = "row"  # What those numbers count: "row" or "line".

    def place(self, row: int) -> str:
        """Says where one of the chunk's rows is, for an error message: for example, "line 7"."""
        return f"{self.counted_in} {self.numbers[row]}"
