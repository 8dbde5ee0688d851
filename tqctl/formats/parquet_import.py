"""Loads Parquet files. Numbers go from Arrow's buffers to columns with no Python object for each row."""

import json
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from tqctl.formats import arrow_types, arrow_values
from tqctl.formats.arrays import Bools, Ints, float32_as_bfloat16, list_shapes, nested_axis_of_lists
from tqctl.formats.binary_source import BinarySource
from tqctl.formats.chunks import Chunk
from tqctl.formats.column_summary import STRUCTURE, TEXT, ColumnSummary, Summaries
from tqctl.formats.file_error import FileError, reading_as
from tqctl.formats.manifest import METADATA_KEY, SHAPES_PREFIX, ExportManifest, FieldLayout
from tqctl.formats.packed_cells import plain_column, unpack
from tqctl.formats.parquet_file import NanosecondReading, ParquetInput
from tqctl.formats.progress import Progress
from transfer_queue.admin import MAX_RANK, Column, tensor_column


class ParquetSource(BinarySource):
    _layouts: dict[str, FieldLayout]  # How each column is read. `declared_summaries` decides that.

    def declared_summaries(self) -> Summaries:
        with self._opened() as file:
            self._layouts = _choose_layouts(file, self.choices.types.keys())
            return {name: _summary(file, name, layout) for name, layout in self._layouts.items()}

    def stored_chunks(self, progress: Progress) -> Iterator[Chunk]:
        with self._opened() as file, closing(file.tables()) as tables, closing(NanosecondReading(file)) as finer:
            done = 0
            for table in tables:
                columns = self._columns(table, finer.next_rows(len(table)))
                yield Chunk(columns, range(done + 1, done + 1 + len(table)))
                done += len(table)
                progress(done / max(file.rows, done, 1))

    def _columns(self, table: Any, in_nanoseconds: dict[str, Any]) -> dict[str, Column]:
        columns = {}
        for name, layout in self._layouts.items():
            try:
                if layout.form == "tensor":
                    columns[name] = _column_of_tensors(table, name, layout)
                else:
                    columns[name] = _column_of_objects(table[name], layout, in_nanoseconds.get(name))
            except (ValueError, RecursionError, pa.ArrowException) as error:
                hint = "Correct that column, or save the file without it."
                raise FileError(f"the column {name!r} can't be stored: {error}", hint) from error
        return columns

    @contextmanager
    def _opened(self) -> Iterator[ParquetInput]:
        with reading_as("Parquet", pa.ArrowException), pa.OSFile(str(self.path)) as source:
            yield ParquetInput(source)


def _choose_layouts(file: ParquetInput, with_chosen_type: Collection[str]) -> dict[str, FieldLayout]:
    """Decides how to read each column: as an export recorded it, or else as its Arrow type suggests."""
    _refuse_repeated_names(file.schema)
    recorded = _recorded_layouts(file.schema)
    layouts = {}
    for field in file.schema:
        if recorded and field.name.startswith(SHAPES_PREFIX):
            continue
        layout = recorded.get(field.name)
        # A tool that changes a column of an export may keep the manifest, which is then out of date.
        if layout is None or not _describes(layout, field.type):
            layout = _layout_of_type(field.type)
        trust_footer = field.name not in with_chosen_type
        if layout.form == "tensor" and not _is_rectangular(file, field, trust_footer):
            layout = FieldLayout("native")
        layouts[field.name] = layout
    return layouts


def _refuse_repeated_names(schema: Any) -> None:
    for name in schema.names:
        if len(schema.get_all_field_indices(name)) > 1:
            raise FileError(f"two columns are named {name!r}", "Rename one of them.")


def _recorded_layouts(schema: Any) -> dict[str, FieldLayout]:
    metadata = schema.metadata or {}
    manifest = metadata.get(METADATA_KEY.encode())
    if not manifest:
        return {}
    return ExportManifest.parse(manifest).fields


def _describes(layout: FieldLayout, arrow_type: Any) -> bool:
    """Whether a column of this type can have been written in this layout."""
    if layout.form == "native":
        return True
    if layout.form == "json":
        return arrow_types.is_string(arrow_type)
    if layout.form == "packed":
        return arrow_types.is_bytes(arrow_type)
    written_type = arrow_types.type_of_layout(layout)
    return arrow_types.inside_lists(arrow_type) == arrow_types.inside_lists(written_type)


def _layout_of_type(arrow_type: Any) -> FieldLayout:
    inner, rank = arrow_types.inside_lists(arrow_type)
    if not arrow_types.is_number(inner) or rank > MAX_RANK:
        return FieldLayout("native")
    dtype = pa.array([], inner).to_numpy(zero_copy_only=False).dtype
    return FieldLayout("tensor", dtype.name, rank, nested_axis_of_lists(rank))


def _is_rectangular(file: ParquetInput, field: Any, trust_footer: bool) -> bool:
    """Whether every row of a column of numbers can be a tensor. Finding out may take a pass over the column."""
    inner, depth = arrow_types.inside_lists(field.type)
    if depth == 0:
        return True
    # Flat lists of integers are the bulk of most files. They are spared the pass if the footer counts no nulls.
    is_flat_integers = depth == 1 and pa.types.is_integer(inner)
    if is_flat_integers and trust_footer and not file.may_hold_nulls(field.name):
        return True
    with closing(file.tables([field.name])) as tables:
        for table in tables:
            _, shapes = _flatten(table[field.name].combine_chunks())
            if shapes is None:
                return False
    return True


def _summary(file: ParquetInput, name: str, layout: FieldLayout) -> ColumnSummary:
    arrow_type = file.schema.field(name).type
    if not file.rows or pa.types.is_null(arrow_type):
        return ColumnSummary()
    if layout.form != "native":
        return layout.summary()
    if arrow_types.loads_as_text(arrow_type):
        return ColumnSummary.of_plain(TEXT)
    inner, depth = arrow_types.inside_lists(arrow_type)
    if depth == 1 and pa.types.is_null(inner) and _holds_only_empty_lists(file, name):
        return ColumnSummary.of_values([[]])  # Empty lists suit the lists of numbers that another file may have.
    return ColumnSummary.of_plain(STRUCTURE)


def _holds_only_empty_lists(file: ParquetInput, name: str) -> bool:
    with closing(file.tables([name])) as tables:
        return all(len(table[name].combine_chunks().flatten()) == 0 for table in tables)


def _present(array: Any) -> Bools:
    present: Bools = array.is_valid().to_numpy(zero_copy_only=False)
    return present


def _flatten(array: Any) -> tuple[Any, Ints | None]:
    """Returns all the numbers of the rows that are not null, and the shapes of those rows.

    The shapes are None if some row can't be a tensor, because it is not rectangular or has a null inside it.
    """
    rows = int(_present(array).sum())
    _, depth = arrow_types.inside_lists(array.type)
    if depth == 0:
        array = array.drop_null()
    levels: list[Ints] = []
    for _ in range(depth):
        levels.append(array.value_lengths().drop_null().to_numpy())
        array = array.flatten()
        if array.null_count:
            return array, None
    return array, list_shapes(rows, levels)


def _column_of_tensors(table: Any, name: str, layout: FieldLayout) -> Column:
    array = table[name].combine_chunks()
    numbers, shapes = _flatten(array)
    if shapes is None:
        cause = f"a list in {name!r} holds a null, though the file's statistics count none"
        raise FileError(cause, f"Pass --type {name}=json to load the lists as they are.")
    if SHAPES_PREFIX + name in table.schema.names:
        recorded = table[SHAPES_PREFIX + name].combine_chunks().flatten()
        shapes = recorded.to_numpy().reshape(len(shapes), layout.rank)
    shapes = shapes[:, : layout.rank]  # This drops the extra axis on which an export writes complex numbers.

    values = numbers.to_numpy(zero_copy_only=False)
    if layout.dtype == "bfloat16":
        values = float32_as_bfloat16(values)
    column = tensor_column(values.view(np.uint8).data, layout.dtype, shapes, layout.nested_axis)
    return column.spread(_present(array))


def _column_of_objects(arrays: Any, layout: FieldLayout, in_nanoseconds: Any) -> Column:
    """`arrays` is a table's column. `in_nanoseconds` is its second reading if it has INT96 timestamps, else None."""
    if in_nanoseconds is None:
        values = []
        for array in arrays.chunks:
            values += arrow_values.plain_values(array)
    else:
        values = arrow_values.plain_values_with_int96(arrays.combine_chunks(), in_nanoseconds.combine_chunks())
    present = np.array([value is not None for value in values], bool)
    values = [value for value in values if value is not None]
    if layout.form == "packed":
        return unpack(values).spread(present)
    if layout.form == "json":
        values = list(map(json.loads, values))
    return plain_column(values).spread(present)
