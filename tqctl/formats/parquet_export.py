"""Writes Parquet, each field in the most ordinary form that gives all of its values back exactly."""

import json
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tqctl.formats.common import KEY
from tqctl.formats.layout import PARTS, SHAPES, VERSION, Layout, Manifest, pack
from tqctl.formats.spool import Spool
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.columns import Column, numpy_dtype
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.values import encode

_MAX_RANK = 16  # readers limit the depth of a schema
_TRIAL_VALUES = 16


def write(spool: Spool, path: Path) -> None:
    layouts, types = _plan(spool)
    if not (types and spool.rows):  # a file without columns has no rows, and no keys tell their type
        types[KEY] = pa.string()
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
        types[name] = native[name] if name in native else arrow_type(layouts[name])
    return layouts, types | {SHAPES + name: pa.large_list(pa.int64()) for name in sorted(shaped)}


def _values(column: Column) -> list[Any]:
    return list(compress(column.tolist(), column.present))


def _native_type(values: list[Any], so_far: Any) -> Any:
    """The Arrow type that holds these values and the earlier ones exactly, if there is one."""
    if not values:
        return so_far
    # A few are tried first: dicts whose keys vary make a struct with a member for every key of every row.
    if _exact_type(values[:_TRIAL_VALUES]) is None:
        return None
    kind = _exact_type(values)
    if kind is None or so_far not in (pa.null(), kind):
        return None
    return kind


def _exact_type(values: list[Any]) -> Any:
    with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        array = pa.array(values)
        pq.ParquetWriter(pa.BufferOutputStream(), pa.schema({"": array.type})).close()  # refuses empty structs
        if not array.null_count and encode(array.to_pylist()) == encode(values):
            return array.type
    return None


def _survives_json(values: list[Any]) -> bool:
    with suppress(TypeError, ValueError):
        return encode(json.loads(json.dumps(values, allow_nan=False))) == encode(values)
    return False


def _number_type(dtype: str) -> np.dtype[Any]:
    return numpy_dtype("float32" if dtype == "bfloat16" else PARTS.get(dtype, dtype))


def arrow_type(layout: Layout) -> Any:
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
