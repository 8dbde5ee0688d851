"""A batch of rows in the form that the client writes and reads: one column of bytes for each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transfer_queue.codec.column import Column


@dataclass
class Batch:
    """`size` rows. Each column has a cell for every row, and so have `keys` and `tags` if they are given."""

    size: int
    columns: dict[str, Column]
    keys: Sequence[str | None] | None = None
    tags: Sequence[dict[Any, Any]] | None = None

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    @classmethod
    def concat(cls, batches: Sequence["Batch"]) -> "Batch":
        """The rows of all these batches, in order. The batches need not have the same fields."""
        if len(batches) == 1:
            return batches[0]
        size = sum(batch.size for batch in batches)
        return cls(size, _concat_columns(batches), _concat_keys(batches), _concat_tags(batches))


def _concat_columns(batches: Sequence[Batch]) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for batch in batches:
        for field in batch.columns:
            if field not in columns:
                columns[field] = Column.concat([_column_or_absent(each, field) for each in batches])
    return columns


def _column_or_absent(batch: Batch, field: str) -> Column:
    if field in batch.columns:
        return batch.columns[field]
    return Column.absent(batch.size)


def _concat_keys(batches: Sequence[Batch]) -> list[str | None] | None:
    if all(batch.keys is None for batch in batches):
        return None
    keys: list[str | None] = []
    for batch in batches:
        keys.extend(batch.keys or [None] * batch.size)
    return keys


def _concat_tags(batches: Sequence[Batch]) -> list[dict[Any, Any]] | None:
    if all(batch.tags is None for batch in batches):
        return None
    tags: list[dict[Any, Any]] = []
    for batch in batches:
        tags.extend(batch.tags or [{}] * batch.size)
    return tags
