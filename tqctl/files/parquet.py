"""Parquet. Numbers go between Arrow's buffers and columns with no Python object per row."""

import json
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import chain, compress, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tqctl.files.common import (
    BATCH_BYTES,
    BATCH_ROWS,
    KEY,
    Chunk,
    FileError,
    Progress,
    jagged_axis,
    list_shapes,
    tensors,
)
from tqctl.files.layout import METADATA_KEY, PARTS, SHAPES, VERSION, Layout, Manifest, objects, pack, reading_as, unpack
from tqctl.files.spool import Spool
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.columns import Column, numpy_dtype
from transfer_queue.wire import cells as c
from transfer_queue.wire.cells import Ints
from transfer_queue.wire.values import encode

_BATCHES_AHEAD = 8  # of each of two threads
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_MAX_RANK = 16  # readers limit the depth of a schema


def read(path: Path, key_column: str | None, progress: Progress) -> Iterator[Chunk]:
    with reading_as("Parquet", pa.ArrowException), pa.OSFile(str(path)) as source:
        metadata, done = pq.read_metadata(source), 0
        layouts = _layouts(source, metadata)
        with closing(_decoded_ahead([_batches(source, metadata, *span) for span in _spans(metadata)])) as batches:
            for batch in batches:
                columns = {name: _column(batch, name, layout, done) for name, layout in layouts.items()}
                yield Chunk(columns, range(done + 1, done + 1 + len(batch)))
                done += len(batch)
                progress(done / metadata.num_rows)


def _spans(metadata: Any) -> Iterator[tuple[list[int], int]]:
    """Runs of row groups that are worth a thread, and how many of their rows make a batch."""
    groups, size, batch_rows = [], 0, BATCH_ROWS
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        if group.num_rows:
            decoded = sum(
                max(p.total_uncompressed_size, 8 * p.num_values) for p in map(group.column, range(group.num_columns))
            )
            groups.append(number)
            size += decoded
            batch_rows = min(batch_rows, 1 + BATCH_BYTES * group.num_rows // max(decoded, 1))
        if groups and (size >= 4 * BATCH_BYTES or number == metadata.num_row_groups - 1):
            yield groups, batch_rows
            groups, size, batch_rows = [], 0, BATCH_ROWS


def _batches(source: Any, metadata: Any, groups: list[int], rows: int, names: list[str] | None = None) -> Iterator[Any]:
    # Without a buffer size, or with pre-buffering, a whole row group is held in memory.
    file = pq.ParquetFile(
        source, metadata=metadata, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    yield from file.iter_batches(rows, groups, names)


def _decoded_ahead(spans: list[Iterator[Any]]) -> Generator[Any, None, None]:
    """The spans' batches in order, while two threads decode this span and the next."""
    with ExitStack() as stack:
        threads = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
        for thread in threads:
            stack.callback(thread.shutdown, cancel_futures=True)
        queues: list[deque[Future[Any]]] = [deque(), deque()]
        lanes = [chain.from_iterable(chain(span, [None]) for span in spans[lane::2]) for lane in range(2)]
        for lane in range(2):
            queues[lane].extend(threads[lane].submit(next, lanes[lane], None) for _ in range(_BATCHES_AHEAD))
        for lane in islice(cycle(range(2)), len(spans)):
            while True:
                queues[lane].append(threads[lane].submit(next, lanes[lane], None))
                if (batch := queues[lane].popleft().result()) is None:
                    break
                yield batch


def _layouts(source: Any, metadata: Any) -> dict[str, Layout]:
    schema = pq.ParquetFile(source, metadata=metadata).schema_arrow
    if repeated := [name for name in schema.names if len(schema.get_all_field_indices(name)) > 1]:
        raise FileError(f"two columns are named {repeated[0]!r}", "Rename one of them.")
    text = (schema.metadata or {}).get(METADATA_KEY.encode())
    recorded = Manifest.parse(text).fields if text else {}
    layouts = {}
    for field in schema:
        layout = recorded.get(field.name)
        # Tools that change a column of an export keep the manifest.
        if layout and (layout.form == "native" or _leaf(field.type) == _leaf(_arrow_type(layout))):
            layouts[field.name] = layout
        elif not (recorded and field.name.startswith(SHAPES)):
            layouts[field.name] = _infer(field, source, metadata)
    return layouts


def _leaf(kind: Any) -> tuple[Any, int]:
    """The type inside any lists, and their depth."""
    depth = 0
    while isinstance(kind, _LISTS):
        kind, depth = kind.value_type, depth + 1
    return kind, depth


def _infer(field: Any, source: Any, metadata: Any) -> Layout:
    leaf, rank = _leaf(field.type)
    if not (pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or pa.types.is_boolean(leaf)):
        return Layout("native")
    # Flat lists of integers are the bulk of most files, and are spared this extra pass.
    if rank > 1 or (rank and not pa.types.is_integer(leaf)):
        for span in _spans(metadata):
            for batch in _batches(source, metadata, *span, [field.name]):
                if _flatten(_without_nulls(batch[field.name]), rank)[1] is None:
                    return Layout("native")
    return Layout("tensor", np.dtype(leaf.to_pandas_dtype()).name, rank, jagged_axis(rank))


def _without_nulls(array: Any) -> Any:
    return array.drop_null() if array.null_count else array


def _flatten(array: Any, rank: int) -> tuple[Any, Ints | None]:
    """All numbers, and each row's shape if all rows are rectangular and hold no null."""
    rows, levels, nulls = len(array), [], 0
    for _ in range(rank):
        levels.append(array.value_lengths().fill_null(0).to_numpy())
        array = array.flatten()
        nulls += array.null_count
    return array, None if nulls else list_shapes(rows, levels)


def _column(batch: Any, name: str, layout: Layout, rows_before: int) -> Column:
    array = _without_nulls(batch[name])
    present = batch[name].is_valid().to_numpy(zero_copy_only=False)
    if layout.form == "packed":
        return unpack(array.to_pylist()).spread(present)
    if layout.form == "json":
        return objects(list(map(json.loads, array.to_pylist()))).spread(present)
    if layout.form == "native":
        return objects(_as_plain(array).to_pylist()).spread(present)
    numbers, shapes = _flatten(array, _leaf(array.type)[1])
    if shapes is None:
        depth = _leaf(array.type)[1]
        row = next(row for row in range(len(array)) if _flatten(array[row : row + 1], depth)[1] is None)
        place = f"row {rows_before + 1 + np.flatnonzero(present)[row]}"
        raise FileError(f"the list in {name!r} holds a null, or is not rectangular", "Fill in what is missing.", place)
    if SHAPES + name in batch.schema.names:
        shapes = batch[SHAPES + name].flatten().to_numpy().reshape(len(array), layout.rank)
    values = numbers.to_numpy(zero_copy_only=False)
    if layout.dtype == "bfloat16":
        values = (values.view(np.uint32) >> 16).astype(np.uint16)
    data = values.view(np.uint8).data
    return tensors(data, layout.dtype, shapes[:, : layout.rank], layout.nested_axis).spread(present)


def _as_plain(array: Any) -> Any:
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    return array.cast(_plain_type(array.type))


def _plain_type(kind: Any) -> Any:
    """Times and decimals become text, and maps lists of entries: as Python objects they would need pickling."""
    if isinstance(kind, pa.MapType):
        return pa.list_(_plain_type(pa.struct([kind.key_field, kind.item_field])))
    if isinstance(kind, pa.StructType):
        return pa.struct([field.with_type(_plain_type(field.type)) for field in kind])
    if isinstance(kind, _LISTS):
        inner = _plain_type(kind.value_type)
        return kind if inner == kind.value_type else pa.large_list(inner)
    return pa.string() if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) else kind


def write(spool: Spool, path: Path) -> None:
    layouts, types = _plan(spool)
    types = types or {KEY: pa.string()}  # a file without columns has no rows
    schema = pa.schema(types, Manifest(VERSION, spool.rows, layouts).metadata())
    with pq.ParquetWriter(path, schema, write_page_checksum=True) as writer:
        for batch in spool:
            arrays = [_array(batch, name, layouts.get(name), kind) for name, kind in types.items()]
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def _plan(spool: Spool) -> tuple[dict[str, Layout], dict[str, Any]]:
    """For each field, the most ordinary form that gives all of its values back exactly."""
    layouts, types = {}, {}
    for name, kinds in spool.kinds.items():
        layout = Layout.of(kinds)
        layouts[name] = Layout("packed") if layout.rank > _MAX_RANK else layout
    native = {name: pa.null() for name, kinds in spool.kinds.items() if not any(map(c.dtype_of, kinds))}
    as_json, shaped = set(native), set()
    for batch in spool:
        for name, column in batch.columns.items():
            if layouts[name].form == "tensor" and (column.shapes[column.present, :-1] == 0).any():
                shaped.add(name)  # an empty list doesn't tell the lengths of the axes inside it
            values = _values(column) if name in native or name in as_json else []
            if name in native and (kind := _native_type(values, native.pop(name))) is not None:
                native[name] = kind
            if not _survives_json(values):
                as_json.discard(name)
    for name in layouts:
        if name in native or name in as_json:
            layouts[name] = Layout("native" if name in native else "json")
        types[name] = native[name] if name in native else _arrow_type(layouts[name])
    return layouts, types | {SHAPES + name: pa.large_list(pa.int64()) for name in sorted(shaped)}


def _values(column: Column) -> list[Any]:
    return list(compress(column.tolist(), column.present))


def _native_type(values: list[Any], so_far: Any) -> Any:
    """The Arrow type that holds these values and the earlier ones exactly, if there is one."""
    with suppress(pa.ArrowException, OverflowError, TypeError):
        array = pa.array(values)
        pq.ParquetWriter(pa.BufferOutputStream(), pa.schema({"": array.type})).close()  # refuses empty structs
        if not array.null_count and encode(array.to_pylist()) == encode(values):
            return array.type if so_far in (pa.null(), array.type) else None if values else so_far
    return None


def _survives_json(values: list[Any]) -> bool:
    with suppress(TypeError, ValueError):
        return encode(json.loads(json.dumps(values, allow_nan=False))) == encode(values)
    return False


def _number_type(dtype: str) -> np.dtype[Any]:
    return numpy_dtype("float32" if dtype == "bfloat16" else PARTS.get(dtype, dtype))


def _arrow_type(layout: Layout) -> Any:
    if layout.form != "tensor":
        return pa.large_string() if layout.form == "json" else pa.large_binary()
    kind = pa.from_numpy_dtype(_number_type(layout.dtype))
    for _ in range(layout.rank + (layout.dtype in PARTS)):
        kind = pa.large_list(kind)
    return kind


def _array(batch: Batch, name: str, layout: Layout | None, kind: Any) -> Any:
    column = batch.columns.get(name.removeprefix(SHAPES))
    if column is None or not column.present.any():
        return pa.nulls(batch.size, kind)
    if layout is None:
        array = pa.array(column.shapes[column.present].tolist(), kind)
    elif layout.form == "tensor":
        array = _nested_lists(column, layout.dtype)
    elif layout.form == "json":
        array = pa.array([json.dumps(value, ensure_ascii=False) for value in _values(column)], kind)
    else:
        array = pa.array(pack(column) if layout.form == "packed" else _values(column), kind)
    return (
        array if len(array) == batch.size else array.take(pa.array(column.present.cumsum() - 1, mask=~column.present))
    )


def _nested_lists(column: Column, dtype: str) -> Any:
    shapes = column.shapes[column.present]
    if dtype in PARTS:
        shapes = np.column_stack([shapes, np.full(len(shapes), 2)])
    values = column.flat().astype(np.uint32) << 16 if dtype == "bfloat16" else column.flat()
    array = pa.array(values.view(_number_type(dtype)))
    for axis in reversed(range(shapes.shape[1])):
        lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
        array = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), array)
    return array
