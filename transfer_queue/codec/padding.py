"""Pads rows of different shapes into one dense tensor, for a get with `layout="padded"`."""

import contextlib
import numbers
from collections.abc import Mapping

import numpy as np
import torch

from transfer_queue.codec.devices import as_tensor
from transfer_queue.errors import FieldError, InvalidRequest
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import Ints
from transfer_queue.runtime.buffers import copy_ranges

# Padding only moves bits, so any numpy dtype of the right size can stand for a torch dtype.
_NUMPY_DTYPE_OF_SIZE = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}


def check_padding(padding: object) -> None:
    """Raises unless a user's `padding_value` is a number, or a mapping from fields to numbers."""
    if type(padding) is int:  # the default, which saves the slower tests below
        return
    if isinstance(padding, Mapping):
        for field, value in padding.items():
            if not isinstance(field, str):
                raise InvalidRequest(f"padding_value's keys must be the names of fields, not {field!r:.80}")
            if not isinstance(value, numbers.Number):
                raise InvalidRequest(f"padding_value for field {field!r} must be a number, not {value!r:.80}")
    elif not isinstance(padding, numbers.Number):
        raise InvalidRequest(f"padding_value must be a number, or a dict of numbers by field, not {padding!r:.80}")


def pad(field: str, data: memoryview, dtype: torch.dtype, shapes: Ints, value: float) -> torch.Tensor:
    """Pads the rows, which lie end to end in `data`, to the greatest length that any of them has on each axis."""
    filler = _filler(field, dtype, value)
    numpy_dtype = _NUMPY_DTYPE_OF_SIZE[dtype.itemsize]
    row_shape = shapes.max(axis=0).tolist()
    padded = np.empty((len(shapes), *row_shape), numpy_dtype)
    padded[...] = filler.view(torch.uint8).numpy().view(numpy_dtype)[0]
    padded_bytes = padded.reshape(-1).view(np.uint8).data

    counts = shapes.prod(axis=1)
    if c.uniform(shapes[:, 1:]):
        # The rows differ only on their first axis, so each is one range of bytes at the start of its padded row.
        sizes = counts * dtype.itemsize
        not_empty = counts > 0
        places = np.arange(len(shapes)) * (len(padded_bytes) // len(shapes))
        copy_ranges(padded_bytes, places[not_empty], data, c.starts(sizes)[not_empty], sizes[not_empty])
    else:
        values = np.frombuffer(data, numpy_dtype)
        for row, start, count, shape in zip(padded, c.starts(counts).tolist(), counts.tolist(), shapes.tolist()):
            corner = tuple(map(slice, shape))
            row[corner] = values[start : start + count].reshape(shape)
    return as_tensor(padded_bytes, dtype).view(padded.shape)


def _filler(field: str, dtype: torch.dtype, value: float) -> torch.Tensor:
    """The padding value as a tensor of one item."""
    # Torch would drop a fraction without a word.
    if dtype.is_floating_point or dtype.is_complex or value % 1 == 0:
        with contextlib.suppress(RuntimeError, OverflowError):
            return torch.full((1,), value, dtype=dtype, device="cpu")
    raise FieldError(f"padding_value {value!r} does not fit field {field!r}, which is {dtype}")
