"""Turns a user's batch into a `Batch` of bytes, for a put. `decode` does the reverse.

The user's data is only ever read. Where it can, a column refers to the user's own memory instead of copying it.
"""

import math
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
from transfer_queue.codec.column import Column
from transfer_queue.codec.devices import check_storage, raw_bytes
from transfer_queue.codec.internals import DeferredStack, NestedTensor, stack_values
from transfer_queue.codec.soundness import JaggedRows, check_sparse, jagged_rows, nested_rows
from transfer_queue.codec.tensors import DTYPES, NestedRow, tensor_code
from transfer_queue.errors import FieldError, InvalidRequest, some
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.values import type_name
from transfer_queue.runtime.buffers import Buffer

DataParser = Callable[[dict[str, Any]], Mapping[str, Any]]

_NON_TENSORS = (NonTensorData, NonTensorStack, DeferredStack, MetaData)


class _SharedValue:
    """A value that every row has. It keeps the value in `data`, as tensordict's classes for that purpose do."""

    def __init__(self, value: Any) -> None:
        self.data = value


def encode_batch(data: Any, parser: DataParser | None = None, size: int | None = None) -> Batch:
    """Encodes anything that `columns_of` accepts. `size` is for data that does not say how many rows it has."""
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
            column = encode_column(value, size)
        except FieldError as error:
            raise FieldError(f"field {field!r}: {error}") from error
        if len(column) != size:
            raise FieldError(f"field {field!r} has {len(column)} rows, but the batch has {size}")
        batch.columns[field] = column
    return batch


def columns_of(data: Any, size: int | None = None) -> tuple[dict[str, Any], int | None]:
    """The user's columns in a TensorDict, a dict, or an object shaped like verl's DataProto, and the number of rows.

    If the data does not say how many rows it has, `size` is returned as that number.
    """
    if type(data) is TensorDict or (is_tensor_collection(data) and not isinstance(data, _NON_TENSORS)):
        if not data.batch_size:
            raise InvalidRequest("the TensorDict has no batch_size, so it has no rows")
        return _members(data), data.batch_size[0]
    if isinstance(data, Mapping) and not isinstance(data, _NON_TENSORS):
        return dict(data), size
    if not _is_data_proto(data):
        raise InvalidRequest(f"`fields` can only be dict or TensorDict, or a DataProto, not {type_name(data)}")
    if data.batch is not None:
        size = data.batch.batch_size[0]
    return _data_proto_columns(data), size


def _is_data_proto(data: Any) -> bool:
    return all(hasattr(data, part) for part in ("batch", "non_tensor_batch", "meta_info"))


def _data_proto_columns(proto: Any) -> dict[str, Any]:
    columns: dict[str, Any] = {}

    def add(field: str, column: Any) -> None:
        if field in columns:
            raise FieldError(f"field {field!r} is in more than one of batch, non_tensor_batch and meta_info")
        columns[field] = column

    if proto.batch is not None:
        columns.update(_members(proto.batch))
    for field, values in (proto.non_tensor_batch or {}).items():
        add(field, list(values))
    for field, value in (proto.meta_info or {}).items():
        add(field, _SharedValue(value))
    return columns


def row_as_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Makes a batch of one row from that row's values."""
    columns: dict[str, Any] = {}
    for field, value in row.items():
        if not isinstance(value, torch.Tensor):
            columns[field] = _as_column([value])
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
    """The columns of a TensorDict or a mapping, by name."""
    is_stack_of_rows = type(data) is LazyStackedTensorDict and data.stack_dim == 0 and data.tensordicts
    if is_stack_of_rows:
        return _lazy_stack_members(data)
    return dict(data.items())


def _lazy_stack_members(stack: LazyStackedTensorDict) -> dict[str, Any]:
    """Reads the stack row by row. Its own `items` fails on ragged rows, and skips what only some rows have."""
    rows = [_members(row) for row in stack.tensordicts]
    for number, row in enumerate(rows):
        uneven = row.keys() ^ rows[0].keys()
        if uneven:
            raise FieldError(f"field {min(uneven)!r} is in only one of rows 0 and {number} of a lazy stack")
    columns = {}
    for field in rows[0]:
        columns[field] = _as_column([row[field] for row in rows])
    return columns


def _as_column(values: list[Any]) -> Any:
    """Makes a user's column from each row's value."""
    if all(type(value) in (TensorDict, LazyStackedTensorDict) for value in values):
        return LazyStackedTensorDict(*values, stack_dim=0)
    return list(map(_without_wrapper, values))


def _without_wrapper(value: Any) -> Any:
    """The Python value inside one of tensordict's wrappers. Any other value is returned as it is."""
    if type(value) not in _NON_TENSORS:
        return value
    if isinstance(value, NonTensorStack):
        return value.tolist()
    return value.data


def _count_rows(columns: Mapping[str, Any]) -> int:
    """The length of the first column that has a value for each row."""
    for value in columns.values():
        length = _length_of(value)
        if length is not None:
            return length
    if columns:
        raise FieldError(f"none of fields {some(list(columns))} has a value per row, so the number of rows is unknown")
    return 0


def _length_of(value: Any) -> int | None:
    """The number of rows in a user's column, or None if the column does not say."""
    if isinstance(value, torch.Tensor):
        if value.dim() and not isinstance(value, UnbatchedTensor):
            return value.size(0)
    elif is_tensor_collection(value):
        if value.batch_size:
            return int(value.batch_size[0])
    elif isinstance(value, Mapping):
        return _count_rows(value)
    elif isinstance(value, list | tuple | Column) or _is_array_of_rows(value):
        return len(value)
    return None


def _is_array_of_rows(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0


def encode_column(value: Any, rows: int) -> Column:
    """Encodes one field of a batch that has this many rows."""
    if isinstance(value, NestedTensor):
        return _encode_jagged(value)
    if type(value) is not torch.Tensor and _is_shared(value, rows):
        return Column.shared(value.data, rows)
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value)
    if type(value) in (np.ndarray, np.memmap) and value.ndim and value.dtype.name in c.CODES:
        return Column.dense(value)
    if isinstance(value, Column):
        return value
    return Column.objects(_row_values(value, rows))


def _is_shared(value: Any, rows: int) -> bool:
    """Whether `value.data` is every row's value."""
    if type(value) is list:  # the commonest case, which saves the slower tests below
        return False
    if not isinstance(value, NonTensorData):
        return isinstance(value, _SharedValue | MetaData | UnbatchedTensor)
    # A NonTensorData that holds a list or an array with an item for each row gives each row its item.
    data = value.data
    is_sequence = isinstance(data, list) or _is_array_of_rows(data)
    return not is_sequence or len(data) != rows


def _encode_tensor(tensor: torch.Tensor) -> Column:
    if tensor.is_nested:
        return _encode_strided_nested(tensor)
    if not tensor.dim():
        raise FieldError("a tensor with no axes has no rows")
    if tensor.layout is torch.strided:
        return Column.of_shape(raw_bytes(tensor), tensor_code(tensor), tensor.shape)
    return Column.objects(_sparse_rows(tensor))


def _encode_jagged(tensor: NestedTensor) -> Column:
    rows = jagged_rows(tensor)
    return Column.of_lengths(_jagged_bytes(rows), tensor_code(rows.values), rows.values.shape, rows.axis, rows.lengths)


def _jagged_bytes(rows: JaggedRows) -> list[Buffer]:
    """The bytes of each row in turn. They are copied only if a row's values don't lie together."""
    shape = rows.values.shape
    axis = rows.axis
    data = raw_bytes(rows.values)
    if not len(rows.lengths):
        return []
    if len(rows.lengths) == 1 and rows.lengths.item() == shape[axis]:
        return [data]

    # The values are a grid of bytes with `lines` lines. Each step along the ragged axis is `step` bytes of a line.
    lines = math.prod(shape[:axis])
    step = math.prod(shape[axis + 1 :]) * rows.values.itemsize
    if rows.adjacent and lines == 1:
        start = rows.starts.item(0)
        end = rows.starts.item(-1) + rows.lengths.item(-1)
        return [data[start * step : end * step]]
    if not isinstance(data, memoryview):  # it is on an accelerator
        return [raw_bytes(row) for row in rows.unbind()]
    grid = np.frombuffer(data, np.uint8).reshape(lines, shape[axis] * step)
    spans = zip((rows.starts * step).tolist(), (rows.lengths * step).tolist())
    return [np.ascontiguousarray(grid[:, start : start + width]).reshape(-1).data for start, width in spans]


def _encode_strided_nested(tensor: torch.Tensor) -> Column:
    rows = tensor.detach().unbind()
    if not rows:
        return Column.absent(0)
    column = Column.concat([Column.of_shape(raw_bytes(row), tensor_code(row), (1, *row.shape)) for row in rows])
    rank = rows[0].dim()
    if rank:
        # The first axis on which the rows differ counts as the ragged one, or axis 0 if they are all alike.
        shapes = column.cells[:, c.SHAPE :]
        axis_differs = (shapes != shapes[0]).any(axis=0)
        column.cells[:, c.KIND] = c.make_kind(tensor_code(tensor), rank, int(axis_differs.argmax()))
    return column


def _row_values(value: Any, rows: int) -> list[Any]:
    """Splits a user's column into a value for each row."""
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
    if isinstance(value, list | tuple) or _is_array_of_rows(value):
        return list(value)
    raise FieldError(f"a {type_name(value)} is not a column; use a tensor, a list or a NonTensorData")


def _tensor_rows(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_nested:
        return nested_rows(tensor)
    if tensor.layout is torch.strided:
        check_storage(tensor)
        return list(tensor.unbind())
    return _sparse_rows(tensor)


def _tensordict_rows(value: Any, rows: int) -> list[NestedRow]:
    members = {name: _row_values(column, rows) for name, column in _members(value).items()}
    for name, values in members.items():
        if not isinstance(name, str):
            raise FieldError(f"a dict of columns has strings for keys, not {name!r:.80}")
        if len(values) != rows:
            raise FieldError(f"its {name!r} has {len(values)} rows, but the batch has {rows}")
    nested = []
    for row in range(rows):
        nested.append(NestedRow({name: values[row] for name, values in members.items()}))
    return nested


def _sparse_rows(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Splits a sparse tensor in one pass. Indexing it would scan all the values for each row."""
    tensor = tensor.detach().cpu()
    check_sparse(tensor)
    tensor = tensor.to_sparse_coo().coalesce()
    if tensor.dim() == 1:
        return list(tensor.to_dense().unbind())
    if tensor.sparse_dim() < 2:  # a row has no sparse axis of its own
        return [row.to_sparse() for row in tensor.to_dense()]
    indices = tensor.indices()
    values_per_row = torch.bincount(indices[0], minlength=len(tensor)).tolist()
    indices_by_row = indices[1:].split(values_per_row, dim=1)
    values_by_row = tensor.values().split(values_per_row)
    return [
        torch.sparse_coo_tensor(row_indices.clone(), row_values.clone(), tensor.shape[1:], check_invariants=False)
        for row_indices, row_values in zip(indices_by_row, values_by_row)
    ]


def empty_column(value: Any) -> Any:
    """What a user's column of no rows is read back as."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return torch.empty([0] * value.dim(), dtype=value.dtype, device="cpu")
        return torch.empty([0, *value.shape[1:]], dtype=value.dtype, device="cpu")
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
        return torch.empty(value.shape, dtype=DTYPES[value.dtype.name], device="cpu")
    if type(value) is TensorDict:
        return TensorDict({name: empty_column(column) for name, column in value.items()}, [0])
    return NonTensorData(None, batch_size=[0])
