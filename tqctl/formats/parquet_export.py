"""Exports Parquet files, with each field in the most ordinary form that gives all of its values back exactly.

Tensors of one dtype and rank become nested lists. Plain values become Parquet's own types if they can, and else JSON
text. Anything else is packed. The first pass over the spool chooses the forms, and the second writes the rows.
"""

import json
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import msgpack

from tqctl.formats.arrays import bfloat16_as_float32
from tqctl.formats.arrow_types import dtype_in_parquet, type_of_layout
from tqctl.formats.chunks import KEY
from tqctl.formats.manifest import COMPLEX_PARTS, SHAPES_PREFIX, VERSION, ExportManifest, FieldLayout
from tqctl.formats.packed_cells import pack
from tqctl.formats.spool import Spool
from transfer_queue.admin import Batch, CellType, Column

_DEEPEST_LISTS = 16  # Readers of Parquet limit the depth of a schema.
_TRIAL_VALUES = 16


def write_parquet(spool: Spool, path: Path) -> None:
    layouts, types = _choose_forms(spool)
    # A file without columns could have no rows, and a file without rows has no key that would tell the keys' type.
    if not types or not spool.rows:
        types[KEY] = pa.string()
    schema = pa.schema(types, ExportManifest(VERSION, spool.rows, layouts).as_metadata())
    with pq.ParquetWriter(path, schema, write_page_checksum=True) as writer:
        for batch in spool:
            arrays = [_array(batch, name, arrow_type, layouts) for name, arrow_type in types.items()]
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def _choose_forms(spool: Spool) -> tuple[dict[str, FieldLayout], dict[str, Any]]:
    """Returns the layout of each field, and the Arrow type of each column, among them any columns of shapes."""
    choosers = {name: _FormChooser(types) for name, types in spool.cell_types.items()}
    for batch in spool:
        for name, column in batch.columns.items():
            choosers[name].observe(column)

    layouts = {name: chooser.layout() for name, chooser in choosers.items()}
    types = {name: chooser.arrow_type() for name, chooser in choosers.items()}
    for name in sorted(choosers):
        if choosers[name].needs_shapes:
            types[SHAPES_PREFIX + name] = pa.large_list(pa.int64())
    return layouts, types


class _FormChooser:
    """Sees all the batches of one field, and rules out each form that would change one of its values."""

    def __init__(self, cell_types: set[CellType]) -> None:
        self.needs_shapes = False
        self._tensor_or_packed = FieldLayout.for_cells(cell_types)
        if self._tensor_or_packed.rank > _DEEPEST_LISTS:
            self._tensor_or_packed = FieldLayout("packed")
        has_no_tensors = all(cell_type.dtype is None for cell_type in cell_types)
        self._can_be_native = has_no_tensors
        self._can_be_json = has_no_tensors
        self._native_type = pa.null()  # It stays null until some value has been seen.

    def observe(self, column: Column) -> None:
        if self._tensor_or_packed.form == "tensor":
            # An empty list doesn't tell the lengths of the axes inside it, such as the 3 of the shape [0, 3].
            outer_lengths = column.shapes[column.present, :-1]
            if (outer_lengths == 0).any():
                self.needs_shapes = True
        elif self._can_be_native or self._can_be_json:
            self._observe_plain_values(_present_values(column))

    def _observe_plain_values(self, values: list[Any]) -> None:
        if values and self._can_be_native:
            found = _native_type(values)
            if found is not None and self._native_type in (pa.null(), found):
                self._native_type = found
            else:
                self._can_be_native = False
        if self._can_be_json:
            self._can_be_json = _survives_json(values)

    def layout(self) -> FieldLayout:
        if self._can_be_native:
            return FieldLayout("native")
        if self._can_be_json:
            return FieldLayout("json")
        return self._tensor_or_packed

    def arrow_type(self) -> Any:
        if self._can_be_native:
            return self._native_type
        return type_of_layout(self.layout())


def _present_values(column: Column) -> list[Any]:
    return list(compress(column.tolist(), column.present))


def _native_type(values: list[Any]) -> Any:
    """Returns the Arrow type that holds these values exactly, or None."""
    # A few are tried first, since dicts whose names vary make a struct with a member for every name in every row.
    if _exact_type(values[:_TRIAL_VALUES]) is None:
        return None
    return _exact_type(values)


def _exact_type(values: list[Any]) -> Any:
    """Returns the type that Arrow infers, or None unless Parquet can write it and it gives the same values back."""
    try:
        array = pa.array(values)
        # Making a writer raises an error for a type that Parquet lacks, such as a struct with no members.
        pq.ParquetWriter(pa.BufferOutputStream(), pa.schema({"": array.type})).close()
        # A value of None would come back as a field that the row lacks.
        if array.null_count == 0 and _are_identical(array.to_pylist(), values):
            return array.type
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return None
    return None


def _survives_json(values: list[Any]) -> bool:
    try:
        text = json.dumps(values, allow_nan=False)
        return _are_identical(json.loads(text), values)
    except (TypeError, ValueError):
        return False


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    """Compares plain values more strictly than `==`, which takes 1, 1.0 and True for the same."""
    return msgpack.encode(first) == msgpack.encode(second)


def _array(batch: Batch, name: str, arrow_type: Any, layouts: dict[str, FieldLayout]) -> Any:
    """Returns one of the file's columns for this batch, with a null for each row that lacks the field."""
    column = batch.columns.get(name.removeprefix(SHAPES_PREFIX))
    if column is None or not column.present.any():
        return pa.nulls(batch.size, arrow_type)
    present = column.present
    if name.startswith(SHAPES_PREFIX):
        array = pa.array(column.shapes[present].tolist(), arrow_type)
    else:
        array = _array_of_present_rows(column, layouts[name], arrow_type)
    if present.all():
        return array
    positions = pa.array(present.cumsum() - 1, mask=~present)
    return array.take(positions)


def _array_of_present_rows(column: Column, layout: FieldLayout, arrow_type: Any) -> Any:
    if layout.form == "tensor":
        return _nested_lists(column, layout.dtype)
    if layout.form == "packed":
        return pa.array(pack(column), arrow_type)
    values = _present_values(column)
    if layout.form == "json":
        values = [json.dumps(value, ensure_ascii=False) for value in values]
    return pa.array(values, arrow_type)


def _nested_lists(column: Column, dtype: str) -> Any:
    """Wraps the column's numbers in a level of lists for each axis, from the innermost outwards."""
    shapes = column.shapes[column.present]
    if dtype in COMPLEX_PARTS:
        shapes = np.column_stack([shapes, np.full(len(shapes), 2)])
    values = column.flat()
    if dtype == "bfloat16":
        values = bfloat16_as_float32(values)
    array = pa.array(values.view(dtype_in_parquet(dtype)))
    for axis in reversed(range(shapes.shape[1])):
        lists_per_row = shapes[:, :axis].prod(axis=1)
        lengths = shapes[:, axis].repeat(lists_per_row)
        offsets = np.append(0, lengths.cumsum())
        array = pa.LargeListArray.from_arrays(offsets, array)
    return array
