"""Handles to rows in the store: BatchMeta names them by id, KVBatchMeta by key. Neither holds a field's data."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from numbers import Number
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from transfer_queue.errors import StorageKeyNotFoundError
from transfer_queue.metadata.row_tags import RowTags, Tag, detached, same_value
from transfer_queue.metadata.schema import (
    ROW_SHAPES,
    FieldSchema,
    describe_column,
    joined_schema,
    row_shapes,
    schema_of_rows,
)

if TYPE_CHECKING:
    from tensordict import TensorDict

# NeMo-RL looks for this name. It says that a field of one scalar a row needs no patch of NeMo-RL's own.
_nrl_scalar_schema_patched = True


class Grants(NamedTuple):
    leases: frozenset[int] = frozenset()  # a put is refused once one of these has been lost
    receipts: frozenset[int] = frozenset()  # a get tells the controller what it has read of these


class BatchMeta:
    """Some rows and some of their fields, with each row's tag (`custom_meta`).

    `extra_info` belongs to the batch as a whole and is never sent to the store. `epoch` identifies the
    deployment that issued the ids; it is None on a meta built by hand. `grants` are the leases and
    receipts that its rows were handed out under, if any.
    """

    __slots__ = (
        "_tags",
        "epoch",
        "extra_info",
        "field_schema",
        "global_indexes",
        "grants",
        "partition_ids",
        "production_status",
    )

    def __init__(
        self,
        global_indexes: Iterable[int] | None = None,
        partition_ids: Iterable[str] | None = None,
        field_schema: Mapping[str, FieldSchema] | None = None,
        production_status: ArrayLike | None = None,
        extra_info: Mapping[str, Any] | None = None,
        custom_meta: Sequence[Mapping[Any, Any] | None] | None = None,
        *,
        epoch: int | None = None,
    ) -> None:
        self.global_indexes: list[int] = [] if global_indexes is None else list(global_indexes)
        self.partition_ids: list[str] = [] if partition_ids is None else list(partition_ids)
        size = len(self.global_indexes)
        if len(self.partition_ids) != size:
            raise ValueError(f"Length mismatch: global_indexes has {size}, partition_ids has {len(self.partition_ids)}")
        self.field_schema = _checked_schema(field_schema, size) if field_schema else {}
        self.production_status: NDArray[np.int8] = (
            np.zeros(size, np.int8) if production_status is None else np.asarray(production_status).astype(np.int8)
        )
        _check_length("production_status", self.production_status, size)
        self.extra_info: dict[str, Any] = dict(extra_info) if extra_info else {}
        if custom_meta:
            _check_length("custom_meta", custom_meta, size)
        self._tags = RowTags(size, [detached(tag) for tag in custom_meta] if custom_meta else None)
        self.epoch = epoch
        self.grants: Grants | None = None

    @classmethod
    def empty(cls, extra_info: Mapping[str, Any] | None = None) -> BatchMeta:
        return cls(extra_info=extra_info)

    @property
    def size(self) -> int:
        return len(self.global_indexes)

    def __len__(self) -> int:
        return len(self.global_indexes)

    @property
    def is_ready(self) -> bool:
        """Whether there are rows, and each had all these fields when the meta was fetched."""
        return bool(self.size and self.production_status.all())

    @property
    def samples(self) -> Samples:
        return Samples(self)

    def __repr__(self) -> str:
        return (
            f"BatchMeta(size={self.size}, field_names={self.field_names}, is_ready={self.is_ready}, "
            f"global_indexes={self.global_indexes}, extra_info={self.extra_info})"
        )

    # Fields

    @property
    def field_names(self) -> list[str]:
        return sorted(self.field_schema)

    def get_dtypes(self, field_name: str) -> list[Any]:
        """The field's dtype, once per row."""
        return [self._schema_of(field_name).get("dtype")] * self.size

    def get_shapes(self, field_name: str) -> list[Any]:
        """Each row's shape: (1,) for a scalar, None for a value that is no tensor."""
        return row_shapes(self._schema_of(field_name), self.size)

    def _schema_of(self, field_name: str) -> FieldSchema:
        if field_name not in self.field_schema:
            raise KeyError(f"Field {field_name!r} not found in field_schema")
        return self.field_schema[field_name]

    def add_fields(self, tensor_dict: TensorDict, set_all_ready: bool = True) -> BatchMeta:
        """Describes these columns in this meta, in place. It stores nothing."""
        rows = tensor_dict.batch_size[0] if tensor_dict.batch_size else None
        if rows != self.size:
            raise ValueError(f"add_fields batch size mismatch: self.size={self.size} vs tensor_dict={rows}")
        if rows:
            self.field_schema.update({name: describe_column(column) for name, column in tensor_dict.items()})
            if set_all_ready:
                self.production_status = np.ones(self.size, np.int8)
        return self

    def select_fields(self, field_names: Iterable[str]) -> BatchMeta:
        """The same rows with only these fields. Unknown names are ignored."""
        names = [field_names] if isinstance(field_names, str) else field_names
        schema = {name: self.field_schema[name] for name in names if name in self.field_schema}
        return self._with_fields(schema, self._tags.select(range(self.size)))

    def copy(self) -> BatchMeta:
        return self.select_fields(self.field_schema)

    def union(self, other: BatchMeta | None) -> BatchMeta:
        """The fields, tags and extra info of two metas of the same rows. `other` wins where both have a name."""
        if not other or not self:
            return (other or self).copy()
        epoch = _common_epoch([self, other])
        for name in ("global_indexes", "partition_ids"):
            if getattr(self, name) != getattr(other, name):
                raise ValueError(f"BatchMeta.union: {name} do not match; both must list the same rows in one order")
        merged = self._with_fields(self.field_schema | other.field_schema, self._tags.union(other._tags))
        merged.production_status &= other.production_status
        merged.extra_info.update(other.get_all_extra_info())
        merged.epoch = epoch
        merged.grants = _joined_grants([self, other])
        return merged

    def _with_fields(self, schema: Mapping[str, FieldSchema], tags: RowTags) -> BatchMeta:
        meta = BatchMeta(self.global_indexes, self.partition_ids, schema, self.production_status, epoch=self.epoch)
        meta.grants = self.grants
        meta.extra_info, meta._tags = self.get_all_extra_info(), tags
        return meta

    # Rows

    def select_samples(self, sample_indices: Iterable[SupportsIndex]) -> BatchMeta:
        """The rows at these positions, in this order."""
        rows = _positions(sample_indices, self.size, "Sample")
        meta = BatchMeta(extra_info=self.extra_info, epoch=self.epoch)
        meta.grants = self.grants
        meta._take_rows(self, rows)
        meta._tags = self._tags.select(rows)
        return meta

    def reorder(self, indices: Iterable[SupportsIndex]) -> None:
        """Permutes the rows in place."""
        rows = _positions(indices, self.size, "Reorder")
        if len(rows) != self.size:
            raise ValueError(f"Indices length {len(rows)} mismatch batch size {self.size}")
        if len(set(rows)) != self.size:
            raise ValueError("Indices contain duplicates")
        self._take_rows(self, rows)
        self._tags.reorder(rows)

    def _take_rows(self, source: BatchMeta, rows: list[int]) -> None:
        self.global_indexes = [source.global_indexes[row] for row in rows]
        self.partition_ids = [source.partition_ids[row] for row in rows]
        self.production_status = source.production_status[rows]
        self.field_schema = {name: schema_of_rows(schema, rows) for name, schema in source.field_schema.items()}

    def __getitem__(self, item: SupportsIndex | slice) -> BatchMeta:
        if isinstance(item, slice):
            return self.select_samples(range(self.size)[item])
        if not isinstance(item, SupportsIndex):
            raise TypeError(f"Indexing with {type(item)} is not supported.")
        if not -self.size <= operator.index(item) < self.size:
            raise IndexError("BatchMeta index out of range")
        return self.select_samples([operator.index(item) % self.size])

    def __iter__(self) -> Iterator[BatchMeta]:
        return (self[row] for row in range(self.size))

    def chunk(self, chunks: int) -> list[BatchMeta]:
        """Exactly `chunks` runs of rows, whose sizes differ by at most one."""
        return [self[part] for part in _even_slices(self.size, chunks)]

    def chunk_by_partition(self) -> list[BatchMeta]:
        rows: dict[str, list[int]] = {}
        for row, partition in enumerate(self.partition_ids):
            rows.setdefault(partition, []).append(row)
        return [self.select_samples(part) for part in rows.values()]

    @classmethod
    def concat(cls, data: Iterable[BatchMeta], validate: bool = True) -> BatchMeta:
        """All the rows, with the first meta's fields. `validate` requires the same fields and dtypes of each."""
        parts = [part for part in data if part]
        if not parts:
            return cls()
        epoch, names = _common_epoch(parts), parts[0].field_schema
        if validate:
            _check_same_fields(parts)
        joined = cls(
            chain.from_iterable(part.global_indexes for part in parts),
            chain.from_iterable(part.partition_ids for part in parts),
            {name: joined_schema([(part.field_schema.get(name, {}), part.size) for part in parts]) for name in names},
            np.concatenate([part.production_status for part in parts]),
            _joined_extra_info(parts),
            epoch=epoch,
        )
        joined.grants = _joined_grants(parts)
        joined._tags = RowTags.concat(part._tags for part in parts)
        return joined

    # Extra info

    def get_extra_info(self, key: str, default: Any = None) -> Any:
        return self.extra_info.get(key, default)

    def set_extra_info(self, key: str, value: Any) -> None:
        self.extra_info[key] = value

    def update_extra_info(self, info_dict: Mapping[str, Any]) -> None:
        self.extra_info.update(info_dict)

    def remove_extra_info(self, key: str) -> Any:
        return self.extra_info.pop(key, None)

    def has_extra_info(self, key: str) -> bool:
        return key in self.extra_info

    def clear_extra_info(self) -> None:
        self.extra_info.clear()

    def get_all_extra_info(self) -> dict[str, Any]:
        return detached(self.extra_info)

    # Tags

    @property
    def custom_meta(self) -> list[Tag]:
        """Each row's tag. Edits reach the store with the next `set_custom_meta` or put through this meta."""
        return self._tags.lend()

    @custom_meta.setter
    def custom_meta(self, tags: list[Tag]) -> None:
        _check_length("custom_meta", tags, self.size)
        self._tags.replace(tags)

    def get_all_custom_meta(self) -> list[Tag]:
        return self._tags.copies()

    def update_custom_meta(self, custom_meta: Sequence[Mapping[Any, Any]] | None) -> None:
        """Merges one dict into each row's tag."""
        if custom_meta is None:
            return
        if len(custom_meta) != self.size:
            raise ValueError(
                f"The length of custom_meta list {len(custom_meta)} must match the batch size: {self.size}"
            )
        self._tags.update(custom_meta)

    def clear_custom_meta(self) -> None:
        """Empties the tags in this meta. The store keeps its own."""
        self._tags = RowTags(self.size)

    def mark_tags_stored(self) -> None:
        """Records that the store has the tags as they are now."""
        self._tags.mark_stored()

    def changed_tags(self) -> list[Tag] | None:
        """Per row, the keys set or edited since `mark_tags_stored`; None if no row has any."""
        return self._tags.changes()

    def __getstate__(self) -> tuple[Any, ...]:
        partitions = self.partition_ids[:1] if len(set(self.partition_ids)) == 1 else self.partition_ids
        status = np.asarray(self.production_status, np.int8).tobytes()
        origin = self.epoch, self.grants
        return self.global_indexes, partitions, self.field_schema, status, self.extra_info, self._tags, origin

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.global_indexes, partitions, self.field_schema, status, self.extra_info, self._tags, origin = state
        self.epoch, self.grants = origin
        self.partition_ids = partitions * self.size if len(partitions) == 1 else partitions
        self.production_status = np.frombuffer(status, np.int8).copy()


class Sample:
    """A view of one row of a BatchMeta."""

    __slots__ = ("_meta", "_row")

    def __init__(self, meta: BatchMeta, row: int) -> None:
        self._meta, self._row = meta, row

    @property
    def global_index(self) -> int:
        return self._meta.global_indexes[self._row]

    @property
    def partition_id(self) -> str:
        return self._meta.partition_ids[self._row]

    @property
    def production_status(self) -> int:
        return int(self._meta.production_status[self._row])

    @property
    def custom_meta(self) -> Tag:
        return self._meta.custom_meta[self._row]

    @property
    def fields(self) -> Mapping[str, Mapping[str, Any]]:
        """Each field's `dtype`, `shape` in this row, `is_nested` and `is_non_tensor`."""
        return MappingProxyType({name: self._in_this_row(schema) for name, schema in self._meta.field_schema.items()})

    def _in_this_row(self, schema: FieldSchema) -> Mapping[str, Any]:
        described = dict(schema)
        if shapes := described.pop(ROW_SHAPES, None):
            described["shape"] = shapes[self._row]
        return MappingProxyType(described)

    def __repr__(self) -> str:
        return f"Sample(global_index={self.global_index}, partition_id={self.partition_id!r}, fields={[*self.fields]})"


class Samples(Sequence[Sample]):
    def __init__(self, meta: BatchMeta) -> None:
        self._meta = meta

    def __len__(self) -> int:
        return self._meta.size

    def __getitem__(self, item: Any) -> Any:
        rows = range(len(self))[item]
        return [Sample(self._meta, row) for row in rows] if isinstance(item, slice) else Sample(self._meta, rows)


@dataclass
class KVBatchMeta:
    """Some keys of one partition, with their tags. It holds its own copies of `tags` and `extra_info`."""

    keys: list[str] = field(default_factory=list)
    tags: list[Tag] = field(default_factory=list)
    partition_id: str | None = None
    fields: list[str] | None = None
    extra_info: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        size, fields = len(self.keys), self.fields
        if size != len(self.tags):
            raise ValueError(f"keys and tags must have same length, but got {size} and {len(self.tags)}")
        if size > 1 and len(set(self.keys)) != size:
            raise ValueError("Got duplicated keys.")
        if fields and len(set(fields)) != len(fields) and not isinstance(fields, str):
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

    def select_keys(self, keys_to_select: Iterable[str]) -> KVBatchMeta:
        keys, tags = list(keys_to_select), dict(zip(self.keys, self.tags))
        if len(set(keys)) != len(keys):
            raise ValueError("Contain duplicate keys.")
        if missing := [key for key in keys if key not in tags]:
            raise StorageKeyNotFoundError(f"Keys {missing} not found in current batch.")
        return self._with_rows(keys, [tags[key] for key in keys])

    def reorder(self, indexes: Iterable[SupportsIndex]) -> None:
        """Permutes the rows in place."""
        rows = [range(self.size)[index] for index in indexes]
        if len(rows) != self.size:
            raise ValueError(f"indexes length {len(rows)} does not match the batch size {self.size}.")
        if len(set(rows)) != self.size:
            raise ValueError("Contain duplicate indexes.")
        self.keys, self.tags = [self.keys[row] for row in rows], [self.tags[row] for row in rows]

    def chunk(self, chunks: int) -> list[KVBatchMeta]:
        """Exactly `chunks` runs of rows, whose sizes differ by at most one."""
        return [self._with_rows(self.keys[part], self.tags[part]) for part in _even_slices(self.size, chunks)]

    @classmethod
    def concat(cls, data: Iterable[KVBatchMeta]) -> KVBatchMeta:
        parts = [part for part in data if part]
        if not parts:
            return cls()
        first = parts[0]
        if any(part.partition_id != first.partition_id for part in parts):
            raise ValueError("Partition do not match for concatenation.")
        if any(part.fields is not None and set(part.fields) != set(first.fields or ()) for part in parts):
            raise ValueError("Field names do not match for concatenation.")
        keys, tags = [key for part in parts for key in part.keys], [tag for part in parts for tag in part.tags]
        return cls(keys, tags, first.partition_id, copy.copy(first.fields), _joined_extra_info(parts))

    def _with_rows(self, keys: list[str], tags: list[Tag]) -> KVBatchMeta:
        return KVBatchMeta(keys, tags, self.partition_id, copy.copy(self.fields), self.extra_info)


def _check_length(name: str, values: Any, size: int) -> None:
    if len(values) != size:
        raise ValueError(f"{name} length {len(values)} != batch_size {size}")


def _positions(indices: Iterable[SupportsIndex], size: int, purpose: str) -> list[int]:
    rows = list(map(operator.index, indices))
    if rows and not (min(rows) >= 0 and max(rows) < size):
        raise ValueError(f"{purpose} indices must be in range [0, {size})")
    return rows


def _even_slices(size: int, count: int) -> list[slice]:
    if count < 1:
        raise ValueError(f"chunks must be at least 1, got {count}")
    each, longer = divmod(size, count)
    starts = [part * each + min(part, longer) for part in range(count + 1)]
    return list(map(slice, starts, starts[1:]))


def _common_epoch(parts: Sequence[BatchMeta]) -> int | None:
    epochs = {part.epoch for part in parts} - {None}
    if len(epochs) > 1:
        raise ValueError("these metas come from different deployments, or from before and after a checkpoint load")
    return epochs.pop() if epochs else None


def _joined_grants(parts: Sequence[BatchMeta]) -> Grants | None:
    grants = [part.grants for part in parts if part.grants]
    if not grants:
        return None
    leases = frozenset(chain.from_iterable(its.leases for its in grants))
    receipts = frozenset(chain.from_iterable(its.receipts for its in grants))
    return Grants(leases, receipts)


def _joined_extra_info(parts: Sequence[BatchMeta] | Sequence[KVBatchMeta]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for part in parts:
        for key, value in (part.extra_info or {}).items():
            first = joined.setdefault(key, value)
            both_numbers = isinstance(first, Number) and isinstance(value, Number)
            if not (same_value(first, value) or (both_numbers and first == value)):
                raise ValueError(f"concat: extra_info key {key!r} has conflicting values across chunks")
    return joined


def _checked_schema(field_schema: Mapping[str, FieldSchema], size: int) -> dict[str, FieldSchema]:
    checked = {}
    for name, schema in field_schema.items():
        checked[name] = schema = dict(schema)
        if schema.get(ROW_SHAPES) is not None:
            _check_length(f"Field {name!r} {ROW_SHAPES}", schema[ROW_SHAPES], size)
            schema[ROW_SHAPES] = list(schema[ROW_SHAPES])
    return checked


def _check_same_fields(parts: Sequence[BatchMeta]) -> None:
    expected = parts[0].field_names
    for part in parts:
        if part.field_names != expected:
            raise ValueError(f"BatchMeta.concat: field_names mismatch. Expected {expected}, got {part.field_names}")
    for name in expected:
        dtypes = {part.field_schema[name].get("dtype") for part in parts} - {None}
        if len(dtypes) > 1:
            raise ValueError(f"Field {name!r} dtype mismatch in concat: {' and '.join(sorted(map(str, dtypes)))}")
