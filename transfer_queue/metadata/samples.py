"""What `BatchMeta.samples` returns: views of a meta's rows, one at a time. They copy nothing."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from transfer_queue.metadata.row_tags import Tag
from transfer_queue.metadata.schema import ROW_SHAPES, FieldSchema


class _ViewedMeta(Protocol):
    """What the views read of a BatchMeta."""

    global_indexes: list[int]
    partition_ids: list[str]
    production_status: NDArray[np.int8]
    field_schema: dict[str, FieldSchema]

    @property
    def custom_meta(self) -> list[Tag]: ...


class Sample:
    """A view of one row of a BatchMeta."""

    __slots__ = ("_meta", "_row")

    def __init__(self, meta: _ViewedMeta, row: int) -> None:
        self._meta = meta
        self._row = row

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
        shapes = described.pop(ROW_SHAPES, None)
        if shapes:
            described["shape"] = shapes[self._row]
        return MappingProxyType(described)

    def __repr__(self) -> str:
        return f"Sample(global_index={self.global_index}, partition_id={self.partition_id!r}, fields={[*self.fields]})"


class Samples(Sequence[Sample]):
    """The rows of a BatchMeta. It makes a Sample only when one is asked for."""

    def __init__(self, meta: _ViewedMeta) -> None:
        self._meta = meta

    def __len__(self) -> int:
        return len(self._meta.global_indexes)

    def __getitem__(self, item: Any) -> Any:
        rows = range(len(self))  # a range resolves negative positions, and raises IndexError
        if isinstance(item, slice):
            return [Sample(self._meta, row) for row in rows[item]]
        return Sample(self._meta, rows[item])
