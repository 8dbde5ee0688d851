"""Rows as columns of bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transfer_queue.codec.columns import Column


@dataclass
class Batch:
    size: int
    columns: dict[str, Column]
    keys: Sequence[str | None] | None = None
    tags: Sequence[dict[Any, Any]] | None = None

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    @classmethod
    def concat(cls, batches: Sequence["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        names = dict.fromkeys(name for batch in batches for name in batch.columns)
        columns = {
            name: Column.concat([b.columns[name] if name in b.columns else Column.absent(b.size) for b in batches])
            for name in names
        }
        joined = cls(sum(batch.size for batch in batches), columns)
        if any(batch.keys is not None for batch in batches):
            joined.keys = [key for batch in batches for key in batch.keys or [None] * batch.size]
        if any(batch.tags is not None for batch in batches):
            joined.tags = [tag for batch in batches for tag in batch.tags or [{}] * batch.size]
        return joined
