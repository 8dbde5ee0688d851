"""Loads Parquet. Numbers go from Arrow's buffers to columns with no Python object per row."""

import json
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tqctl.formats import arrow_values, parquet_batches
from tqctl.formats.common import Chunk, FileError, Progress, jagged_axis, list_shapes, tensors
from tqctl.formats.contents import STRUCTURE, TEXT, Contents
from tqctl.formats.layout import METADATA_KEY, SHAPES, Layout, Manifest, objects, reading_as, unpack
from tqctl.formats.parquet_export import arrow_type, write
from tqctl.formats.sources import BinarySource
from transfer_queue.codec.columns import Column
from transfer_queue.protocol.cells import Bools, Ints
from transfer_queue.protocol.limits import MAX_RANK

__all__ = ["Reader", "write"]


class Reader(BinarySource):
    _layouts: dict[str, Layout]  # found by the survey

    def declared_contents(self) -> dict[str, Contents]:
        with self._opened() as file:
            self._layouts = _layouts(file, self.choices.types.keys())
            return {name: _contents(file, name, layout) for name, layout in self._layouts.items()}

    def stored_chunks(self, progress: Progress) -> Iterator[Chunk]:
        with self._opened() as file, closing(file.tables()) as tables, closing(_Nanoseconds(file)) as nanoseconds:
            done = 0
            for table in tables:
                finer = nanoseconds.take(len(table))
                chunk = Chunk({}, range(done + 1, done + 1 + len(table)))
                for name, layout in self._layouts.items():
                    try:
                        chunk.columns[name] = _column(table, name, layout, finer.get(name))
                    except (ValueError, RecursionError, pa.ArrowException) as error:
                        hint = "Correct that column, or save the file without it."
                        raise FileError(f"the column {name!r} can't be stored: {error}", hint) from error
                yield chunk
                done += len(table)
                progress(done / max(file.rows, done, 1))

    @contextmanager
    def _opened(self) -> "Iterator[_File]":
        with reading_as("Parquet", pa.ArrowException), pa.OSFile(str(self.path)) as source:
            yield _File(source)


class _File:
    def __init__(self, source: Any) -> None:
        self.source = source
        self.metadata = pq.read_metadata(source)
        self.groups = [self.metadata.row_group(number) for number in range(self.metadata.num_row_groups)]
        self.rows = sum(group.num_rows for group in self.groups)  # some writers leave the footer's own total wrong
        self._opened = parquet_batches.open_file(source, self.metadata)
        self.schema = self._opened.schema_arrow
        # Parquet stores each member of a struct as a column of its own, a leaf.
        self.leaves: dict[str, list[int]] = {}
        for number, path in enumerate(self._opened.reader.column_paths):
            self.leaves.setdefault(path[0], []).append(number)

    def tables(self, names: list[str] | None = None, int96_unit: str = "us") -> Generator[Any, None, None]:
        return parquet_batches.tables(self.source, self.metadata, names, int96_unit)

    def has_int96(self, name: str) -> bool:
        return any(self.metadata.schema.column(leaf).physical_type == "INT96" for leaf in self.leaves.get(name, []))

    def may_hold_nulls(self, name: str) -> bool:
        for number, group in enumerate(self.groups):
            if group.num_rows <= 0:
                continue
            # If a column's entry in the footer is damaged, reading a row raises, but `group.column` ends the process.
            next(self._opened.iter_batches(1, [number], [name], use_threads=False), None)
            for leaf in self.leaves[name]:
                statistics = group.column(leaf).statistics
                if statistics is None or not statistics.has_null_count or statistics.null_count:
                    return True
        return False


class _Nanoseconds:
    """A second reading of the columns that hold INT96 timestamps; see `arrow_values.plain_values`."""

    def __init__(self, file: _File) -> None:
        self._names = [name for name in file.schema.names if file.has_int96(name)]
        self._tables = file.tables(self._names, "ns")
        self._unused: list[Any] = []

    def take(self, rows: int) -> dict[str, Any]:
        if not self._names:
            return {}
        while sum(map(len, self._unused)) < rows:
            self._unused.append(next(self._tables))
        table = pa.concat_tables(self._unused)
        self._unused = [table.slice(rows)]
        return {name: table[name].slice(0, rows) for name in self._names}

    def close(self) -> None:
        self._tables.close()


def _layouts(file: _File, chosen: Collection[str]) -> dict[str, Layout]:
    """How to read each column. `chosen` are those for which the user gave a type."""
    for name in file.schema.names:
        if len(file.schema.get_all_field_indices(name)) > 1:
            raise FileError(f"two columns are named {name!r}", "Rename one of them.")
    manifest = (file.schema.metadata or {}).get(METADATA_KEY.encode())
    recorded = Manifest.parse(manifest).fields if manifest else {}
    layouts = {}
    for field in file.schema:
        if recorded and field.name.startswith(SHAPES):
            continue
        layout = recorded.get(field.name)
        if layout is None or not _describes(layout, field.type):  # tools that change an export keep its manifest
            layout = _layout_of_type(field.type)
        if layout.form == "tensor" and not _is_rectangular(file, field, field.name in chosen):
            layout = Layout("native")
        layouts[field.name] = layout
    return layouts


def _describes(layout: Layout, kind: Any) -> bool:
    if layout.form == "native":
        return True
    if layout.form == "json":
        return kind in (pa.string(), pa.large_string(), pa.string_view())
    if layout.form == "packed":
        return kind in (pa.binary(), pa.large_binary(), pa.binary_view())
    return _inside_lists(kind) == _inside_lists(arrow_type(layout))


def _inside_lists(kind: Any) -> tuple[Any, int]:
    """The type inside any lists, and their depth."""
    depth = 0
    while isinstance(kind, arrow_values.LISTS) and not pa.types.is_map(kind):
        kind = kind.value_type
        depth += 1
    return kind, depth


def _layout_of_type(kind: Any) -> Layout:
    inner, rank = _inside_lists(kind)
    is_number = pa.types.is_integer(inner) or pa.types.is_floating(inner) or pa.types.is_boolean(inner)
    if not is_number or rank > MAX_RANK:
        return Layout("native")
    dtype = pa.array([], inner).to_numpy(zero_copy_only=False).dtype
    return Layout("tensor", dtype.name, rank, jagged_axis(rank))


def _is_rectangular(file: _File, field: Any, must_look: bool) -> bool:
    """Whether every row of a column of numbers can be a tensor."""
    inner, depth = _inside_lists(field.type)
    if depth == 0:
        return True
    # Flat lists of integers are the bulk of most files. They are spared this pass if the footer vouches for them.
    if depth == 1 and pa.types.is_integer(inner) and not must_look and not file.may_hold_nulls(field.name):
        return True
    with closing(file.tables([field.name])) as tables:
        return all(_flatten(table[field.name].combine_chunks())[1] is not None for table in tables)


def _contents(file: _File, name: str, layout: Layout) -> Contents:
    kind = file.schema.field(name).type
    if not file.rows or pa.types.is_null(kind):
        return Contents()
    if layout.form != "native":
        return layout.contents()
    if arrow_values.is_text(kind):
        return Contents.of_plain(TEXT)
    inner, depth = _inside_lists(kind)
    if depth == 1 and pa.types.is_null(inner) and _holds_only_empty_lists(file, name):
        return Contents.of_values([[]])  # they suit the lists of numbers that another file may have
    return Contents.of_plain(STRUCTURE)


def _holds_only_empty_lists(file: _File, name: str) -> bool:
    with closing(file.tables([name])) as tables:
        return not any(len(table[name].combine_chunks().flatten()) for table in tables)


def _present(array: Any) -> Bools:
    present: Bools = array.is_valid().to_numpy(zero_copy_only=False)
    return present


def _flatten(array: Any) -> tuple[Any, Ints | None]:
    """All the numbers, and the shape of each row that is not null, if all are rectangular and hold no null."""
    present = _present(array)
    depth = _inside_lists(array.type)[1]
    if depth == 0:
        array = array.drop_null()
    levels: list[Ints] = []
    for _ in range(depth):
        levels.append(array.value_lengths().drop_null().to_numpy())
        array = array.flatten()
        if array.null_count:
            return array, None
    return array, list_shapes(int(present.sum()), levels)


def _column(table: Any, name: str, layout: Layout, in_nanoseconds: Any) -> Column:
    if layout.form == "tensor":
        return _tensor_column(table, name, layout)
    if in_nanoseconds is None:
        values = [value for array in table[name].chunks for value in arrow_values.plain_values(array)]
    else:
        values = arrow_values.plain_values(table[name].combine_chunks(), in_nanoseconds.combine_chunks())
    present = np.array([value is not None for value in values], bool)
    values = [value for value in values if value is not None]
    if layout.form == "packed":
        return unpack(values).spread(present)
    if layout.form == "json":
        values = list(map(json.loads, values))
    return objects(values).spread(present)


def _tensor_column(table: Any, name: str, layout: Layout) -> Column:
    array = table[name].combine_chunks()
    numbers, shapes = _flatten(array)
    if shapes is None:
        cause = f"a list in {name!r} holds a null, though the file's statistics count none"
        raise FileError(cause, f"Pass --type {name}=json to load the lists as they are.")
    if SHAPES + name in table.schema.names:
        recorded = table[SHAPES + name].combine_chunks().flatten()
        shapes = recorded.to_numpy().reshape(len(shapes), layout.rank)
    values = numbers.to_numpy(zero_copy_only=False)
    if layout.dtype == "bfloat16":
        if (values.view(np.uint32) & 0xFFFF).any():
            raise ValueError("it was exported as bfloat16, but has been changed to values that bfloat16 can't hold")
        values = (values.view(np.uint32) >> 16).astype(np.uint16)
    column = tensors(values.view(np.uint8).data, layout.dtype, shapes[:, : layout.rank], layout.nested_axis)
    return column.spread(_present(array))
