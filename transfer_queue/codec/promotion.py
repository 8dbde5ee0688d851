"""Converts a column whose rows are tensors of several dtypes to one dtype, so that a get can return one tensor.

For example, rows of int32 and int64 all become int64. If the conversion would change a value, the get fails instead.
"""

import functools

import torch

from transfer_queue.codec.column import Column
from transfer_queue.codec.devices import as_tensor
from transfer_queue.codec.tensors import build_tensor
from transfer_queue.errors import FieldError
from transfer_queue.runtime.buffers import allocate


def promote(field: str, column: Column) -> tuple[memoryview, torch.dtype]:
    """The rows' converted values, end to end, and their dtype."""
    rows = [row.reshape(-1) for row in column.tolist(tensor=build_tensor)]
    dtypes = list(dict.fromkeys(row.dtype for row in rows))
    clash = f"field {field!r} has rows of {' and '.join(map(str, dtypes))}"
    try:
        common = functools.reduce(_common_dtype, dtypes)
    except RuntimeError as error:
        raise FieldError(f"{clash}, which have no common dtype; get them separately") from error
    lengths = [len(row) for row in rows]
    data = allocate(sum(lengths) * common.itemsize)
    for row, converted in zip(rows, as_tensor(data, common).split(lengths)):
        converted.copy_(row)
        if not _is_unchanged(row, converted):
            raise FieldError(f"{clash}, and making them all {common} would change values; get them separately")
    return data, common


def _common_dtype(one: torch.dtype, other: torch.dtype) -> torch.dtype:
    return torch.promote_types(_promotable(one), _promotable(other))


def _promotable(dtype: torch.dtype) -> torch.dtype:
    """Torch promotes neither the wide unsigned types nor the 8-bit floats, so each first becomes one that it does."""
    if dtype is torch.uint16:
        return torch.int32
    if dtype in (torch.uint32, torch.uint64):
        return torch.int64
    if "float8" in str(dtype):
        return torch.float32
    return dtype


def _is_unchanged(row: torch.Tensor, converted: torch.Tensor) -> bool:
    """Floats are only ever widened, but an integer can be rounded, overflow to infinity, or wrap around."""
    holds_integers = not (row.is_floating_point() or row.is_complex() or row.dtype is torch.bool)
    if row.dtype is converted.dtype or not holds_integers:
        return True
    if converted.is_complex():
        converted = converted.real
    # Converting back is not test enough: a value out of range could saturate or wrap onto the one it started from.
    limits = torch.iinfo(row.dtype)
    if converted.is_floating_point():
        in_range = (converted.double() >= float(limits.min)) & (converted.double() < float(limits.max + 1))
    else:
        in_range = converted >= limits.min
    return bool(in_range.all()) and torch.equal(converted.to(row.dtype), row)
