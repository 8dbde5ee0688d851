"""Users' batches into columns. The argument is only ever read."""

import itertools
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
from transfer_queue.codec.devices import as_tensor, check_storage, raw_bytes
from transfer_queue.codec.internals import NestedTensor, jagged_parts, make_jagged, stack_values
from transfer_queue.codec.soundness import check_sparse, jagged_rows, nested_rows
from transfer_queue.errors import FieldError, InvalidRequest, some
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.values import type_name
from transfer_queue.runtime.buffers import Buffer, allocate

DataParser = Callable[[dict[str, Any]], Mapping[str, Any]]

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name, _ in c.TYPES[c.PICKLE + 1 :] if hasattr(torch, name)
}
_CODES = {dtype: c.CODES[name] for name, dtype in DTYPES.items()}
_NON_TENSORS = NonTensorData, NonTensorStack, MetaData


# Pickles in checkpoints name `NestedRow`, `build_tensor` and `build_subclass`: they must stay in this module.
class NestedRow(dict[str, Any]):
    """One row of a field that is itself a TensorDict."""


def build_tensor(data: Any, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return as_tensor(data, DTYPES[dtype]).view(shape)


def build_subclass(tensor: torch.Tensor, subclass: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    built = tensor.as_subclass(subclass)
    vars(built).update(attributes)
    return built


def widened(data: memoryview, dtype: str, shape: tuple[int, ...]) -> Any:
    tensor = build_tensor(data, dtype, shape)
    return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32).numpy()


def _is_dense(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and tensor.layout is torch.strided and tensor.dtype in _CODES


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """How a tensor inside an object or a tag is pickled: its own values, on the CPU, not the storage that it views."""
    if type(tensor) is NestedTensor:
        return _compact_jagged(tensor).__reduce_ex__(5)
    if type(tensor) is not torch.Tensor:
        return _reduce_subclass(tensor)
    if _is_dense(tensor):
        data = _host_bytes(tensor)
        return build_tensor, (pickle.PickleBuffer(data), c.TYPES[_CODES[tensor.dtype]][0], tuple(tensor.shape))
    tensor = tensor.detach().cpu()
    if tensor.layout is torch.strided:  # it is nested or quantized
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    else:
        check_sparse(tensor)
    return tensor.__reduce_ex__(5)


def _host_bytes(tensor: torch.Tensor) -> memoryview:
    data = raw_bytes(tensor)
    if isinstance(data, memoryview):
        return data
    on_host = allocate(len(data))
    data.copy_to(on_host)
    return on_host


def _reduce_subclass(tensor: torch.Tensor) -> Any:
    """A subclass that pickles itself, as Parameter does, or that wraps other tensors, is left to do so."""
    for method in ("__reduce_ex__", "__torch_dispatch__", "__getstate__", "__setstate__"):
        if getattr(type(tensor), method, None) is not getattr(torch.Tensor, method, None):
            return NotImplemented
    return build_subclass, (tensor.as_subclass(torch.Tensor), type(tensor), vars(tensor))


def _compact_jagged(tensor: NestedTensor) -> torch.Tensor:
    """The same rows on the CPU, with no values but theirs."""
    rows = jagged_rows(tensor)
    lengths = rows.lengths.tolist()
    if rows.adjacent and sum(lengths) == rows.values.shape[rows.axis]:
        # Jagged tensors that share their offsets go on sharing them, so they can still be multiplied.
        values, offsets, _, _ = jagged_parts(tensor)
    else:
        no_rows = rows.values.narrow(rows.axis, 0, 0)
        values = torch.cat([no_rows, *rows.unbind()], rows.axis)
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")
    shortest = min(lengths, default=0)
    longest = max(lengths, default=0)
    return make_jagged(values.detach().cpu(), offsets.cpu(), rows.axis, shortest, longest)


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
            columns[field] = _as_one_row(value)
    return columns


def _as_one_row(tensor: torch.Tensor) -> Any:
    if tensor.layout is not torch.strided:
        return [tensor]
    try:
        return tensor.unsqueeze(0)
    except RuntimeError:  # its storage is too small for it, which is reported when the list is encoded
        return [tensor]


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
        return _tensor_rows(value)
    if is_tensor_collection(value) or isinstance(value, Mapping):
        return _tensordict_rows(value, rows)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return list(value)
    raise FieldError(f"a {type_name(value)} is not a column; use a tensor, a list or a NonTensorData")


def _tensor_rows(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_nested:
        return nested_rows(tensor)
    if tensor.layout is torch.strided:
        check_storage(tensor)
        return list(tensor.unbind())
    return _sparse_rows(tensor)


def _tensordict_rows(value: Any, rows: int) -> list[Any]:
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


def _jagged(tensor: NestedTensor) -> Column:
    rows = jagged_rows(tensor)
    values, axis, starts, lengths, _ = rows
    shape = values.shape
    data = raw_bytes(values)
    # The values are a grid of bytes with `outer` lines. Each step along the ragged axis is `step` bytes of a line.
    outer = math.prod(shape[:axis])
    step = math.prod(shape[axis + 1 :]) * values.itemsize
    parts: list[Buffer]
    if not len(lengths):
        parts = []
    elif len(lengths) == 1 and lengths[0] == shape[axis]:
        parts = [data]
    elif rows.adjacent and outer == 1:
        parts = [data[int(starts[0]) * step : int(starts[-1] + lengths[-1]) * step]]
    elif isinstance(data, memoryview):
        grid = np.frombuffer(data, np.uint8).reshape(outer, shape[axis] * step)
        spans = zip((starts * step).tolist(), (lengths * step).tolist())
        parts = [np.ascontiguousarray(grid[:, at : at + size]).reshape(-1).data for at, size in spans]
    else:
        parts = [raw_bytes(row) for row in rows.unbind()]
    return Column.of_lengths(parts, _code(values), shape, axis, lengths)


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
    tensor = tensor.detach().cpu()
    check_sparse(tensor)
    tensor = tensor.to_sparse_coo().coalesce()
    if tensor.dim() == 1 or tensor.sparse_dim() < 2:
        return list(tensor.to_dense().unbind()) if tensor.dim() == 1 else [row.to_sparse() for row in tensor.to_dense()]
    indices, values = tensor.indices(), tensor.values()
    counts = torch.bincount(indices[0], minlength=len(tensor)).tolist()
    return [
        torch.sparse_coo_tensor(its.clone(), its_values.clone(), tensor.shape[1:], check_invariants=False)
        for its, its_values in zip(indices[1:].split(counts, dim=1), values.split(counts))
    ]
