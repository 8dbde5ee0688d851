"""KVBatchMeta, the handle that the key-value calls return."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, SupportsIndex

from transfer_queue.errors import StorageKeyNotFoundError
from transfer_queue.metadata.batching import even_slices, joined_extra_info
from transfer_queue.metadata.row_tags import Tag, detached


@dataclass
class KVBatchMeta:
    """Some keys of one partition, with their tags. It has its own copies of `tags` and `extra_info`."""

    keys: list[str] = field(default_factory=list)
    tags: list[Tag] = field(default_factory=list)
    partition_id: str | None = None
    fields: list[str] | None = None
    extra_info: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        size = len(self.keys)
        if size != len(self.tags):
            raise ValueError(f"keys and tags must have same length, but got {size} and {len(self.tags)}")
        if size > 1 and len(set(self.keys)) != size:
            raise ValueError("Got duplicated keys.")
        fields = self.fields
        # A string is one field's name, which may well repeat a letter.
        if fields and not isinstance(fields, str) and len(set(fields)) != len(fields):
            raise ValueError("Got duplicated fields.")
        self.tags = list(map(detached, self.tags))
        self.extra_info = detached(self.extra_info)

    @property
    def size(self) -> int:
        return len(self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    def __str__(self) -> str:
        return f"KVBatchMeta(size={self.size}, field_names={self.fields}, extra_info={self.extra_info})"

    def select_keys(self, keys_to_select: Iterable[str]) -> "KVBatchMeta":
        """Returns the rows with these keys, in this order."""
        keys = list(keys_to_select)
        if len(set(keys)) != len(keys):
            raise ValueError("Contain duplicate keys.")
        tag_of = dict(zip(self.keys, self.tags))
        missing = [key for key in keys if key not in tag_of]
        if missing:
            raise StorageKeyNotFoundError(f"Keys {missing} not found in current batch.")
        return self._with_rows(keys, [tag_of[key] for key in keys])

    def reorder(self, indexes: Iterable[SupportsIndex]) -> None:
        """Permutes the rows in place."""
        positions = range(self.size)  # a range resolves negative positions, and raises IndexError
        rows = [positions[index] for index in indexes]
        if len(rows) != self.size:
            raise ValueError(f"indexes length {len(rows)} does not match the batch size {self.size}.")
        if len(set(rows)) != self.size:
            raise ValueError("Contain duplicate indexes.")
        self.keys = [self.keys[row] for row in rows]
        self.tags = [self.tags[row] for row in rows]

    def chunk(self, chunks: int) -> list["KVBatchMeta"]:
        """Returns exactly `chunks` runs of rows, whose sizes differ by at most one."""
        return [self._with_rows(self.keys[run], self.tags[run]) for run in even_slices(self.size, chunks)]

    @classmethod
    def concat(cls, data: Iterable["KVBatchMeta"]) -> "KVBatchMeta":
        """Returns the rows of all. They must be of one partition, and those that list fields must list the first's."""
        parts = [part for part in data if part]
        if not parts:
            return cls()
        _check_joinable(parts)
        first = parts[0]
        return cls(
            keys=list(chain.from_iterable(part.keys for part in parts)),
            tags=list(chain.from_iterable(part.tags for part in parts)),
            partition_id=first.partition_id,
            fields=copy.copy(first.fields),
            extra_info=joined_extra_info(part.extra_info for part in parts),
        )

    def _with_rows(self, keys: list[str], tags: list[Tag]) -> "KVBatchMeta":
        return KVBatchMeta(keys, tags, self.partition_id, copy.copy(self.fields), self.extra_info)


def _check_joinable(parts: list[KVBatchMeta]) -> None:
    first = parts[0]
    if any(part.partition_id != first.partition_id for part in parts):
        raise ValueError("Partition do not match for concatenation.")
    expected_fields = set(first.fields or ())
    for part in parts:
        if part.fields is not None and set(part.fields) != expected_fields:
            raise ValueError("Field names do not match for concatenation.")
