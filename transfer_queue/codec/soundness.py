"""Checks that the parts of a jagged or sparse tensor agree with each other, before a put stores it.

Torch checks little when it builds such a tensor, and nothing later. Storing an unsound one would scramble its rows.
"""

from typing import NamedTuple

import numpy as np
import torch

from transfer_queue.codec.devices import raw_bytes
from transfer_queue.codec.internals import NestedTensor, cached_longest, cached_shape, jagged_parts
from transfer_queue.errors import FieldError
from transfer_queue.protocol.cells import Ints

_FEW_INTS = 64  # up to this many are read through a list, which is quicker than setting up a view


class JaggedRows(NamedTuple):
    """Row `i` is `values.narrow(axis, starts[i], lengths[i])`."""

    values: torch.Tensor
    axis: int
    starts: Ints
    lengths: Ints
    adjacent: bool  # whether each row is known to start where the one before it ends

    def unbind(self) -> list[torch.Tensor]:
        spans = zip(self.starts.tolist(), self.lengths.tolist())
        return [self.values.narrow(self.axis, start, length) for start, length in spans]


def nested_rows(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The rows of a nested tensor of either layout."""
    if isinstance(tensor, NestedTensor):
        return jagged_rows(tensor).unbind()
    return list(tensor.unbind())


def jagged_rows(tensor: NestedTensor) -> JaggedRows:
    """Finds where the rows lie in the tensor's values. Raises FieldError if its parts disagree about that."""
    values, offset_tensor, length_tensor, axis = jagged_parts(tensor)
    offsets = _host_ints(offset_tensor, "offsets")
    starts = offsets[:-1]
    lengths = offsets[1:] - starts
    if length_tensor is not None:
        lengths = _host_ints(length_tensor, "lengths")
    built_axis = _axis_when_built(tensor, values, len(starts))
    if len(lengths) != len(starts):
        raise FieldError(f"the jagged tensor has offsets for {len(starts)} rows, but lengths for {len(lengths)}")

    rows = JaggedRows(values, axis, starts, lengths, adjacent=length_tensor is None)
    if axis != built_axis:
        rows = _settle_axis(rows, built_axis)
    elif not _fits(rows):
        raise FieldError(
            f"the jagged tensor's offsets don't fit its values, which have the shape {tuple(values.shape)} and are "
            f"ragged on axis {axis}; a tensor that uses only some of its values needs `lengths`"
        )
    longest = cached_longest(tensor)
    if longest is not None and longest < max(lengths.tolist(), default=0):
        raise FieldError(f"the jagged tensor has a row of {lengths.max()}, but its max_seqlen is {longest}")
    return rows


def _host_ints(tensor: torch.Tensor, role: str) -> Ints:
    if tensor.is_meta or tensor.dim() != 1 or tensor.is_floating_point():
        raise FieldError(f"the jagged tensor's {role} are not a list of integers")
    if tensor.numel() <= _FEW_INTS:
        return np.array(tensor.tolist(), np.int64)
    data = raw_bytes(tensor.to("cpu", torch.int64))
    assert isinstance(data, memoryview)
    return np.frombuffer(data, np.int64)


def _axis_when_built(tensor: NestedTensor, values: torch.Tensor, row_count: int) -> int:
    """The ragged axis in the shape that torch cached. Raises if the rest of that shape is not true of the parts."""
    cached_rows, *row_shape = cached_shape(tensor)
    axis = row_shape.index(None)
    actual_shape: list[int | None] = list(values.shape)
    actual_shape[axis : axis + 1] = [None]
    if cached_rows != row_count or row_shape != actual_shape:
        raise FieldError(
            f"the jagged tensor's shape is {tuple(tensor.shape)}, but it has offsets for {row_count} rows "
            f"and values of the shape {tuple(values.shape)}"
        )
    return axis


def _fits(rows: JaggedRows) -> bool:
    """Whether the rows lie within the values."""
    if not 0 <= rows.axis < rows.values.dim():
        return False
    if not len(rows.starts):
        return True
    size = rows.values.shape[rows.axis]
    if min(rows.lengths.tolist()) < 0:
        return False
    if not rows.adjacent:
        return bool(rows.starts.min() >= 0 and (rows.starts + rows.lengths).max() <= size)
    first = rows.starts.item(0)
    end = rows.starts.item(-1) + rows.lengths.item(-1)
    if first == 0:
        # Offsets that stop short were most likely made for another axis, and would scramble the rows.
        return end == size
    return first > 0 and end <= size


def _settle_axis(rows: JaggedRows, built_axis: int) -> JaggedRows:
    """Finds the true ragged axis of a tensor whose `_ragged_idx` was set after it was built, as verl does.

    That is right if its values were joined on the new axis, and wrong if they were joined on the old one. The offsets
    tell which, unless they fit both.
    """
    readings = [rows, rows._replace(axis=built_axis)]
    fitting = [reading for reading in readings if _fits(reading)]
    if len(fitting) == 1:
        return fitting[0]
    change = f"the jagged tensor's _ragged_idx was changed from {built_axis + 1} to {rows.axis + 1}"
    shape = tuple(rows.values.shape)
    if not fitting:
        raise FieldError(f"{change}, and its offsets fit neither axis of its values, which have the shape {shape}")
    if rows.lengths.tolist() == [shape[rows.axis]] == [shape[built_axis]]:
        return rows  # one row that is all of the values, on either axis
    raise FieldError(
        f"{change}, and its offsets fit both axes of its values, which have the shape {shape}; "
        "put a list of its rows, or build it with nested_tensor_from_jagged(..., jagged_dim=)"
    )


def check_sparse(tensor: torch.Tensor) -> None:
    """Builds the tensor again with torch's checks on. An index that is out of range can crash whoever uses it."""
    try:
        if tensor.layout is torch.sparse_coo:
            _check_coordinates(tensor)
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            _check_compressed(tensor, tensor.crow_indices(), tensor.col_indices())
        elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            _check_compressed(tensor, tensor.ccol_indices(), tensor.row_indices())
    except RuntimeError as error:
        raise FieldError(f"the sparse tensor's indices don't fit its shape or values: {error}") from error


def _check_coordinates(tensor: torch.Tensor) -> None:
    torch.sparse_coo_tensor(
        tensor._indices(),
        tensor._values(),
        tensor.shape,
        device=tensor.device,
        is_coalesced=tensor.is_coalesced(),
        check_invariants=True,
    )


def _check_compressed(tensor: torch.Tensor, compressed: torch.Tensor, plain: torch.Tensor) -> None:
    torch.sparse_compressed_tensor(
        compressed,
        plain,
        tensor.values(),
        tensor.shape,
        layout=tensor.layout,
        device=tensor.device,
        check_invariants=True,
    )
