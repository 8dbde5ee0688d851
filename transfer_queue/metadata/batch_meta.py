"""BatchMeta, the handle that a take or a put returns, and that a get or a later put is given."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from transfer_queue.metadata.batching import even_slices, joined_extra_info
from transfer_queue.metadata.grants import Grants, joined_grants
from transfer_queue.metadata.row_tags import RowTags, Tag, detached
from transfer_queue.metadata.samples import Samples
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


class BatchMeta:
    """Some rows and some of their fields, with each row's tag (`custom_meta`).

    `global_indexes` are the row ids. `production_status` is 1 for each row that had all these fields when the meta
    was fetched. `extra_info` belongs to the batch as a whole, and is never sent to the store. `epoch` identifies the
    deployment that issued the ids, and is None on a meta built by hand. `grants` are the leases and receipts that the
    rows were handed out under, if any.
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
        self.global_indexes: list[int] = _as_list(global_indexes)
        self.partition_ids: list[str] = _as_list(partition_ids)
        size = len(self.global_indexes)
        if len(self.partition_ids) != size:
            raise ValueError(f"Length mismatch: global_indexes has {size}, partition_ids has {len(self.partition_ids)}")
        self.field_schema = _checked_schema(field_schema or {}, size)

        self.production_status: NDArray[np.int8]
        if production_status is None:
            self.production_status = np.zeros(size, np.int8)
        else:
            self.production_status = np.asarray(production_status).astype(np.int8)
            _check_length("production_status", self.production_status, size)

        tags = None
        if custom_meta:
            _check_length("custom_meta", custom_meta, size)
            tags = [detached(tag) for tag in custom_meta]
        self._tags = RowTags(size, tags)

        self.extra_info: dict[str, Any] = dict(extra_info or ())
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
        """Returns the field's dtype, once for each row."""
        return [self._schema_of(field_name).get("dtype")] * self.size

    def get_shapes(self, field_name: str) -> list[Any]:
        """Returns each row's shape: (1,) for a scalar, None for a value that is no tensor."""
        return row_shapes(self._schema_of(field_name), self.size)

    def _schema_of(self, field_name: str) -> FieldSchema:
        if field_name not in self.field_schema:
            raise KeyError(f"Field {field_name!r} not found in field_schema")
        return self.field_schema[field_name]

    def add_fields(self, tensor_dict: TensorDict, set_all_ready: bool = True) -> BatchMeta:
        """Describes these columns in this meta, in place. It stores nothing."""
        rows = None
        if tensor_dict.batch_size:
            rows = tensor_dict.batch_size[0]
        if rows != self.size:
            raise ValueError(f"add_fields batch size mismatch: self.size={self.size} vs tensor_dict={rows}")
        if rows:
            self.field_schema.update({name: describe_column(column) for name, column in tensor_dict.items()})
            if set_all_ready:
                self.production_status = np.ones(self.size, np.int8)
        return self

    def select_fields(self, field_names: Iterable[str]) -> BatchMeta:
        """Returns the same rows with only these fields. Unknown names are ignored."""
        if isinstance(field_names, str):
            field_names = [field_names]
        schema = {name: self.field_schema[name] for name in field_names if name in self.field_schema}
        return self._with_fields(schema, self._tags.select(range(self.size)))

    def copy(self) -> BatchMeta:
        return self.select_fields(self.field_schema)

    def union(self, other: BatchMeta | None) -> BatchMeta:
        """Merges the fields, tags and extra info of two metas of the same rows. `other` wins where both have a name."""
        if not other:
            return self.copy()
        if not self:
            return other.copy()
        epoch = _common_epoch([self, other])
        for name in ("global_indexes", "partition_ids"):
            if getattr(self, name) != getattr(other, name):
                raise ValueError(f"BatchMeta.union: {name} do not match; both must list the same rows in one order")
        merged = self._with_fields(self.field_schema | other.field_schema, self._tags.union(other._tags))
        merged.production_status &= other.production_status
        merged.extra_info.update(other.get_all_extra_info())
        merged.epoch = epoch
        merged.grants = joined_grants([self.grants, other.grants])
        return merged

    def _with_fields(self, schema: Mapping[str, FieldSchema], tags: RowTags) -> BatchMeta:
        meta = BatchMeta(self.global_indexes, self.partition_ids, schema, self.production_status, epoch=self.epoch)
        meta.grants = self.grants
        meta.extra_info = self.get_all_extra_info()
        meta._tags = tags
        return meta

    # Rows

    def select_samples(self, sample_indices: Iterable[SupportsIndex]) -> BatchMeta:
        """Returns the rows at these positions, in this order."""
        rows = _positions(sample_indices, self.size, "Sample")
        meta = BatchMeta(extra_info=self.extra_info, epoch=self.epoch)
        meta.grants = self.grants
        meta._copy_rows_from(self, rows)
        meta._tags = self._tags.select(rows)
        return meta

    def reorder(self, indices: Iterable[SupportsIndex]) -> None:
        """Permutes the rows in place."""
        rows = _positions(indices, self.size, "Reorder")
        if len(rows) != self.size:
            raise ValueError(f"Indices length {len(rows)} mismatch batch size {self.size}")
        if len(set(rows)) != self.size:
            raise ValueError("Indices contain duplicates")
        self._copy_rows_from(self, rows)
        self._tags.reorder(rows)

    def _copy_rows_from(self, source: BatchMeta, rows: list[int]) -> None:
        """Makes this meta describe the source's rows at these positions, but for their tags."""
        self.global_indexes = [source.global_indexes[row] for row in rows]
        self.partition_ids = [source.partition_ids[row] for row in rows]
        self.production_status = source.production_status[rows]
        self.field_schema = {name: schema_of_rows(schema, rows) for name, schema in source.field_schema.items()}

    def __getitem__(self, item: SupportsIndex | slice) -> BatchMeta:
        if isinstance(item, slice):
            return self.select_samples(range(self.size)[item])
        if not isinstance(item, SupportsIndex):
            raise TypeError(f"Indexing with {type(item)} is not supported.")
        row = operator.index(item)
        if not -self.size <= row < self.size:
            raise IndexError("BatchMeta index out of range")
        return self.select_samples([row % self.size])

    def __iter__(self) -> Iterator[BatchMeta]:
        return (self[row] for row in range(self.size))

    def chunk(self, chunks: int) -> list[BatchMeta]:
        """Returns exactly `chunks` runs of rows, whose sizes differ by at most one."""
        return [self[run] for run in even_slices(self.size, chunks)]

    def chunk_by_partition(self) -> list[BatchMeta]:
        """Returns one meta for each partition, in the order in which the partitions first appear."""
        rows_by_partition: dict[str, list[int]] = {}
        for row, partition in enumerate(self.partition_ids):
            rows_by_partition.setdefault(partition, []).append(row)
        return [self.select_samples(rows) for rows in rows_by_partition.values()]

    @classmethod
    def concat(cls, data: Iterable[BatchMeta], validate: bool = True) -> BatchMeta:
        """Returns the rows of all, with the first's fields. With `validate`, their fields and dtypes must agree."""
        parts = [part for part in data if part]
        if not parts:
            return cls()
        epoch = _common_epoch(parts)
        if validate:
            _check_same_fields(parts)
        joined = cls(
            chain.from_iterable(part.global_indexes for part in parts),
            chain.from_iterable(part.partition_ids for part in parts),
            _joined_fields(parts),
            np.concatenate([part.production_status for part in parts]),
            joined_extra_info(part.extra_info for part in parts),
            epoch=epoch,
        )
        joined.grants = joined_grants(part.grants for part in parts)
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
        """Returns each row's entries that were set or edited since `mark_tags_stored`, or None if there are none."""
        return self._tags.changes()

    # Pickling. Users store these pickles, so the state keeps its form.

    def __getstate__(self) -> tuple[Any, ...]:
        partitions = self.partition_ids
        if len(set(partitions)) == 1:  # the usual case, in which the name is stored only once
            partitions = partitions[:1]
        status = np.asarray(self.production_status, np.int8).tobytes()
        origin = (self.epoch, self.grants)
        return self.global_indexes, partitions, self.field_schema, status, self.extra_info, self._tags, origin

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.global_indexes, partitions, self.field_schema, status, self.extra_info, self._tags, origin = state
        self.epoch, self.grants = origin
        if len(partitions) == 1:
            partitions = partitions * self.size
        self.partition_ids = partitions
        self.production_status = np.frombuffer(status, np.int8).copy()


def _as_list(values: Iterable[Any] | None) -> list[Any]:
    if values is None:
        return []
    return list(values)


def _check_length(name: str, values: Any, size: int) -> None:
    if len(values) != size:
        raise ValueError(f"{name} length {len(values)} != batch_size {size}")


def _positions(indices: Iterable[SupportsIndex], size: int, purpose: str) -> list[int]:
    """Returns the indices as plain ints. `purpose` begins the error's message if one is out of range."""
    rows = list(map(operator.index, indices))
    if rows and (min(rows) < 0 or max(rows) >= size):
        raise ValueError(f"{purpose} indices must be in range [0, {size})")
    return rows


def _common_epoch(parts: Sequence[BatchMeta]) -> int | None:
    epochs = {part.epoch for part in parts} - {None}
    if len(epochs) > 1:
        raise ValueError("these metas come from different deployments, or from before and after a checkpoint load")
    return next(iter(epochs), None)


def _joined_fields(parts: Sequence[BatchMeta]) -> dict[str, FieldSchema]:
    """Returns the schema of each of the first part's fields, over the rows of all the parts."""
    sizes = [part.size for part in parts]
    joined = {}
    for name in parts[0].field_schema:
        schemas = [part.field_schema.get(name, {}) for part in parts]
        joined[name] = joined_schema(schemas, sizes)
    return joined


def _checked_schema(field_schema: Mapping[str, FieldSchema], size: int) -> dict[str, FieldSchema]:
    """Returns a copy that the meta can keep as its own."""
    checked = {}
    for name, given in field_schema.items():
        schema = dict(given)
        shapes = schema.get(ROW_SHAPES)
        if shapes is not None:
            _check_length(f"Field {name!r} {ROW_SHAPES}", shapes, size)
            schema[ROW_SHAPES] = list(shapes)
        checked[name] = schema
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
