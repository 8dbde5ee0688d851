"""Users' batches into columns. The argument is only ever read."""

import math
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    UnbatchedTensor,
    is_tensor_collection,
)

from transfer_queue.codec.batch import Batch
from transfer_queue.codec.columns import Column
from transfer_queue.codec.devices import as_tensor, raw_bytes
from transfer_queue.codec.internals import NestedTensor, jagged_parts, stack_values
from transfer_queue.errors import FieldError, InvalidRequest, some
from transfer_queue.wire import cells as c
from transfer_queue.wire.buffers import Buffer
from transfer_queue.wire.values import type_name

DataParser = Callable[[dict[str, Any]], Mapping[str, Any]]

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name, _ in c.TYPES[c.PICKLE + 1 :] if hasattr(torch, name)
}
_CODES = {dtype: c.CODES[name] for name, dtype in DTYPES.items()}
_NON_TENSORS = NonTensorData, NonTensorStack, MetaData


# Pickles in checkpoints name `NestedRow` and `build_tensor`: they must stay in this module.
class NestedRow(dict[str, Any]):
    """One row of a field that is itself a TensorDict."""


def build_tensor(data: Any, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return as_tensor(data, DTYPES[dtype]).view(shape)


def widened(data: memoryview, dtype: str, shape: tuple[int, ...]) -> Any:
    tensor = build_tensor(data, dtype, shape)
    return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32).numpy()


def _is_dense(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and tensor.layout is torch.strided and tensor.dtype in _CODES


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """How a tensor inside an object is pickled: its own values, not all of the storage that it views."""
    if type(tensor) not in (torch.Tensor, NestedTensor):
        return NotImplemented
    if not _is_dense(tensor):
        return tensor.detach().cpu().__reduce_ex__(5)
    data = raw_bytes(tensor.detach().cpu())
    assert isinstance(data, memoryview)
    return build_tensor, (pickle.PickleBuffer(data), c.TYPES[_CODES[tensor.dtype]][0], tuple(tensor.shape))


def tensor_cell(tensor: torch.Tensor) -> Column | None:
    """One row; None for a tensor that only a pickle can hold."""
    return Column.of_shape(raw_bytes(tensor), _CODES[tensor.dtype], (1, *tensor.shape)) if _is_dense(tensor) else None


class _Shared:
    def __init__(self, value: Any) -> None:
        self.data = value


def columns_of(data: Any, size: int | None = None) -> tuple[dict[str, Any], int | None]:
    """The columns of a TensorDict, a dict, or an object shaped like verl's DataProto; and its size, if it says."""
    if type(data) is TensorDict or (is_tensor_collection(data) and not isinstance(data, _NON_TENSORS)):
        if not data.batch_size:
            raise InvalidRequest("the TensorDict has no batch_size, so it has no rows")
        return _members(data), data.batch_size[0]
    if isinstance(data, Mapping) and not isinstance(data, _NON_TENSORS):
        return dict(data), size
    if all(hasattr(data, part) for part in ("batch", "non_tensor_batch", "meta_info")):
        return _proto_columns(data), size if data.batch is None else data.batch.batch_size[0]
    raise InvalidRequest(f"`fields` can only be dict or TensorDict, or a DataProto, not {type_name(data)}")


def encode_batch(data: Any, parser: DataParser | None = None, size: int | None = None) -> Batch:
    """`size` is for data that does not say how many rows it has."""
    columns, size = columns_of(data, size)
    if parser is not None:
        parsed = parser(columns)
        if not isinstance(parsed, Mapping):
            raise InvalidRequest(f"data_parser must return a dict of columns, not {type_name(parsed)}")
        columns = _members(parsed)
    if size is None:
        size = _count_rows(columns)
    batch = Batch(size, {})
    for field, value in columns.items():
        try:
            column = batch.columns[field] = encode_column(value, size)
        except FieldError as error:
            raise FieldError(f"field {field!r}: {error}") from error
        if len(column) != size:
            raise FieldError(f"field {field!r} has {len(column)} rows, but the batch has {size}")
    return batch


def row_as_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """One row's values as columns of one."""
    columns: dict[str, Any] = {}
    for field, value in row.items():
        if not isinstance(value, torch.Tensor):
            columns[field] = _stacked([value])
        elif value.is_nested:
            raise FieldError(f"field {field!r} is nested. Please use (async)kv_batch_put for batch operation")
        else:
            columns[field] = value.unsqueeze(0) if value.layout is torch.strided else [value]
    return columns


def _members(data: Any) -> dict[str, Any]:
    """A lazy stack is read row by row: its own `items` fails on ragged rows, and skips what only some rows have."""
    if type(data) is not LazyStackedTensorDict or data.stack_dim or not data.tensordicts:
        return dict(data.items())
    rows = [_members(row) for row in data.tensordicts]
    for number, row in enumerate(rows):
        if uneven := row.keys() ^ rows[0].keys():
            raise FieldError(f"field {min(uneven)!r} is in only one of rows 0 and {number} of a lazy stack")
    return {field: _stacked([row[field] for row in rows]) for field in rows[0]}


def _stacked(values: list[Any]) -> Any:
    if all(type(value) in (TensorDict, LazyStackedTensorDict) for value in values):
        return LazyStackedTensorDict(*values, stack_dim=0)
    return [_unwrapped(value) if type(value) in _NON_TENSORS else value for value in values]


def _unwrapped(value: Any) -> Any:
    return value.tolist() if isinstance(value, NonTensorStack) else value.data


def _count_rows(columns: Mapping[str, Any]) -> int:
    for value in columns.values():
        if isinstance(value, torch.Tensor):
            if value.dim() and not isinstance(value, UnbatchedTensor):
                return value.size(0)
        elif is_tensor_collection(value):
            if value.batch_size:
                return int(value.batch_size[0])
        elif isinstance(value, Mapping):
            return _count_rows(value)
        elif isinstance(value, list | tuple | Column) or (isinstance(value, np.ndarray) and value.ndim):
            return len(value)
    if columns:
        raise FieldError(f"none of fields {some(list(columns))} has a value per row, so the number of rows is unknown")
    return 0


def _proto_columns(proto: Any) -> dict[str, Any]:
    parts = [
        {} if proto.batch is None else _members(proto.batch),
        {field: list(values) for field, values in (proto.non_tensor_batch or {}).items()},
        {field: _Shared(value) for field, value in (proto.meta_info or {}).items()},
    ]
    columns = parts[0] | parts[1] | parts[2]
    if twice := [field for field in columns if sum(field in part for part in parts) > 1]:
        raise FieldError(f"field {twice[0]!r} is in more than one of batch, non_tensor_batch and meta_info")
    return columns


def encode_column(value: Any, rows: int) -> Column:
    if isinstance(value, NestedTensor):
        return _jagged(value)
    if type(value) is not torch.Tensor and _is_shared(value, rows):
        return Column.shared(value.data, rows)
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return _strided_nested(value)
        if not value.dim():
            raise FieldError("a tensor with no axes has no rows")
        if value.layout is torch.strided:
            return Column.of_shape(raw_bytes(value), _code(value), value.shape)
    if type(value) in (np.ndarray, np.memmap) and value.ndim and value.dtype.name in c.CODES:
        return Column.dense(value)
    return value if isinstance(value, Column) else Column.objects(_row_values(value, rows))


def _is_shared(value: Any, rows: int) -> bool:
    """Whether `value.data` is every row's value."""
    if type(value) is list:
        return False
    if not isinstance(value, NonTensorData):
        return isinstance(value, _Shared | MetaData | UnbatchedTensor)
    data = value.data
    return not ((isinstance(data, list) or (isinstance(data, np.ndarray) and data.ndim > 0)) and len(data) == rows)


def _row_values(value: Any, rows: int) -> list[Any]:
    if type(value) is list:
        return value
    if isinstance(value, NonTensorStack):
        return stack_values(value)
    if _is_shared(value, rows):
        return [value.data] * rows
    if isinstance(value, NonTensorData):
        return list(value.data)
    if isinstance(value, torch.Tensor):
        return list(value.unbind()) if value.is_nested or value.layout is torch.strided else _sparse_rows(value)
    if is_tensor_collection(value) or isinstance(value, Mapping):
        return _nested_rows(value, rows)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return list(value)
    raise FieldError(f"a {type_name(value)} is not a column; use a tensor, a list or a NonTensorData")


def _nested_rows(value: Any, rows: int) -> list[Any]:
    inner = {name: _row_values(column, rows) for name, column in _members(value).items()}
    for name, values in inner.items():
        if not isinstance(name, str):
            raise FieldError(f"a dict of columns has strings for keys, not {name!r:.80}")
        if len(values) != rows:
            raise FieldError(f"its {name!r} has {len(values)} rows, but the batch has {rows}")
    return [NestedRow({name: values[row] for name, values in inner.items()}) for row in range(rows)]


def empty_column(value: Any) -> Any:
    """What a column of no rows is read back as."""
    if isinstance(value, torch.Tensor):
        shape = [0] * value.dim() if value.is_nested else [0, *value.shape[1:]]
        return torch.empty(shape, dtype=value.dtype, device="cpu")
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
        return torch.empty(value.shape, dtype=DTYPES[value.dtype.name], device="cpu")
    if type(value) is TensorDict:
        return TensorDict({name: empty_column(column) for name, column in value.items()}, [0])
    return NonTensorData(None, batch_size=[0])


def _code(tensor: torch.Tensor) -> int:
    if tensor.dtype not in _CODES:
        raise FieldError(f"tensors of {tensor.dtype} can't be stored")
    return _CODES[tensor.dtype]


def _host_ints(tensor: torch.Tensor) -> c.Ints:
    if tensor.numel() <= 64:
        return np.array(tensor.tolist(), np.int64)
    data = raw_bytes(tensor.to("cpu", torch.int64))
    assert isinstance(data, memoryview)
    return np.frombuffer(data, np.int64)


def _jagged(tensor: NestedTensor) -> Column:
    values, offset_tensor, length_tensor, axis = jagged_parts(tensor)
    offsets, shape, data = _host_ints(offset_tensor), values.shape, raw_bytes(values)
    lengths = offsets[1:] - offsets[:-1] if length_tensor is None else _host_ints(length_tensor)
    outer, step = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * values.itemsize
    parts: list[Buffer]
    if length_tensor is None and (outer == 1 or (len(lengths) == 1 and lengths[0] == shape[axis])):
        parts = [data[int(offsets[0]) * step * outer : int(offsets[-1]) * step * outer]]
    elif isinstance(data, memoryview):
        grid = np.frombuffer(data, np.uint8).reshape(outer, shape[axis] * step)
        spans = zip((offsets * step).tolist(), (lengths * step).tolist())
        parts = [np.ascontiguousarray(grid[:, at : at + size]).reshape(-1).data for at, size in spans]
    else:
        parts = [raw_bytes(values.narrow(axis, at, size)) for at, size in zip(offsets.tolist(), lengths.tolist())]
    column = Column.of_lengths(parts, _code(values), shape, axis, lengths)
    sizes = column.cells[:, c.SIZE].tolist()
    if sum(sizes) != column.nbytes or min(sizes, default=0) < 0:
        raise FieldError("the jagged tensor's offsets don't fit its values")
    return column


def _strided_nested(tensor: torch.Tensor) -> Column:
    rows = tensor.detach().unbind()
    if not rows:
        return Column.absent(0)
    column = Column.concat([Column.of_shape(raw_bytes(row), _code(row), (1, *row.shape)) for row in rows])
    if rank := rows[0].dim():
        differs = (column.cells[:, c.SHAPE :] != column.cells[0, c.SHAPE :]).any(axis=0)
        column.cells[:, c.KIND] = c.make_kind(_code(tensor), rank, int(differs.argmax()))
    return column


def _sparse_rows(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Splits in one pass; indexing would scan all the values for each row."""
    tensor = tensor.detach().cpu().to_sparse_coo().coalesce()
    if tensor.dim() == 1 or tensor.sparse_dim() < 2:
        return list(tensor.to_dense().unbind()) if tensor.dim() == 1 else [row.to_sparse() for row in tensor.to_dense()]
    indices, values = tensor.indices(), tensor.values()
    counts = torch.bincount(indices[0], minlength=len(tensor)).tolist()
    return [
        torch.sparse_coo_tensor(its.clone(), its_values.clone(), tensor.shape[1:], check_invariants=False)
        for its, its_values in zip(indices[1:].split(counts, dim=1), values.split(counts))
    ]
