"""Converts between numpy's arrays and the bytes of tensor cells. This module loads without torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from transfer_queue.errors import FieldError
from transfer_queue.protocol import cells as c


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """Numpy's dtype of this name. If numpy has none, the unsigned integer of the same size, which can hold the bits."""
    code = c.CODES[dtype]
    if code < c.FIRST_DTYPE_NOT_IN_NUMPY:
        return np.dtype(dtype)
    return np.dtype(f"u{c.TYPES[code].itemsize}")


def array_bytes(array: NDArray[Any]) -> memoryview:
    """An array's values in row-major order and this machine's byte order, copied only if they don't lie that way."""
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return native.reshape(-1).view(np.uint8).data


def array_code(array: NDArray[Any], dtype: str | None) -> int:
    """The code of `dtype`, or of the array's own dtype if that is None."""
    code = c.CODES.get(dtype or array.dtype.name, c.ABSENT)
    if code < c.FIRST_DTYPE or c.TYPES[code].itemsize != array.itemsize:
        raise FieldError(f"an array of {array.dtype} can't be stored as a tensor of {dtype or array.dtype}")
    return code


def build_array(data: memoryview, dtype: str, shape: tuple[int, ...]) -> Any:
    """A tensor's cell as an array. A dtype that numpy lacks is widened to float32 or complex64."""
    if numpy_dtype(dtype).name == dtype:
        return np.frombuffer(data, dtype).reshape(shape)
    if dtype == "bfloat16":
        # A bfloat16 is the top half of a float32, so this common type needs no torch.
        bits = np.frombuffer(data, np.uint16).astype(np.uint32) << 16
        return bits.view(np.float32).reshape(shape)
    from transfer_queue.codec.tensors import build_widened_array

    return build_widened_array(data, dtype, shape)
