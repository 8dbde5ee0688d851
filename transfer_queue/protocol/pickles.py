"""Pickles users' objects, in fields and in tags alike, and loads them again.

A pickle may be loaded under another version of numpy than wrote it, or from a checkpoint of an earlier release of ours.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

Reducer = Callable[[Any], Any]  # returns what `__reduce__` would, or NotImplemented

_LAZY_NUMPY_MODULES = ("numpy.rec", "numpy.char")
_LARGE_PICKLE_BYTES = 64 * 1024
_reducers: list[Reducer] = []


def add_reducer(reducer: Reducer) -> None:
    """Lets a package above this one, which may import torch, say how its types are pickled."""
    _reducers.append(reducer)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Cloudpickle's pickler, with our own rules for some of numpy's values and for the types of `add_reducer`."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.writeable:  # it would come back read-only
            return value.copy("K").__reduce_ex__(5)
        if isinstance(value, type) and value.__module__ in _LAZY_NUMPY_MODULES:
            # This pickles the class by name. Cloudpickle would copy its code if its module was not yet imported.
            return NotImplemented
        for reducer in _reducers:
            reduced = reducer(value)
            if reduced is not NotImplemented:
                return reduced
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file, protocol=5).dump(value)
    return file.getvalue()


def loads(data: bytes | memoryview, buffers: Sequence[memoryview] = ()) -> Any:
    """As `pickle.loads`, for a pickle that was written under numpy 1 or numpy 2."""
    try:
        return _Unpickler(_as_file(data), buffers=buffers).load()
    except ValueError as error:
        if _IS_NUMPY_2 or _FLAGS_REFUSED not in str(error):
            raise
    return _AlignedDtypeUnpickler(io.BytesIO(data), buffers=buffers).load()


def _as_file(data: bytes | memoryview) -> io.BytesIO | io.BufferedReader:
    if len(data) < _LARGE_PICKLE_BYTES:
        return io.BytesIO(data)
    return io.BufferedReader(_MemoryFile(memoryview(data)))


class _MemoryFile(io.RawIOBase):
    """Reads memory where it lies. A BytesIO would first copy all of it."""

    def __init__(self, data: memoryview) -> None:
        self._unread = data

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        size = min(len(target), len(self._unread))
        target[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size


# The rest is what differs between the pickles of numpy 1 and numpy 2.

_IS_NUMPY_2 = not np.__version__.startswith("1.")
_FLAGS_REFUSED = "incorrect value for flags variable"
_FLAGS = 7  # the position of the flags in a pickled dtype's state


def _array_from_buffer(buffer: Any, dtype: Any, shape: Any, order: Any, axis_order: Any = None) -> Any:
    """Only recent versions of numpy know `axis_order`, which keeps an array's axes in any order in memory."""
    flat = np.frombuffer(buffer, dtype)
    if axis_order is None:
        return flat.reshape(shape, order=order)
    return flat.reshape(shape).transpose(axis_order)


def _object_dtype(*settings: Any) -> np.dtype[Any]:
    return np.dtype(object)


_REPLACEMENTS: dict[str, Any] = {
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "numpy._core.numeric._frombuffer": _array_from_buffer,
    "numpy.bool": np.bool_,
}
if not _IS_NUMPY_2:
    # Numpy 1 has no StringDType. Such an array is pickled as a list of strings, just as an array of objects is.
    _REPLACEMENTS["numpy._core._internal._convert_to_stringdtype_kwargs"] = _object_dtype


def _module_in_this_numpy(module: str, name: str) -> str:
    """Numpy 2 renamed `numpy.core` to `numpy._core`, and moved two classes out of `numpy`."""
    if _IS_NUMPY_2:
        if module.startswith("numpy.core"):
            return "numpy._core" + module.removeprefix("numpy.core")
        if (module, name) == ("numpy", "chararray"):
            return "numpy.char"
    elif module.startswith("numpy._core"):
        return "numpy.core" + module.removeprefix("numpy._core")
    elif module in _LAZY_NUMPY_MODULES:
        return "numpy"
    return module


# A Column, a BatchMeta or a config that was stored as a value, in a version 1 checkpoint, names these.
_MOVED_MODULES = {
    "transfer_queue.codec.columns": "transfer_queue.codec.column",
    "transfer_queue.tags": "transfer_queue.metadata.row_tags",
    "transfer_queue.wire.info": "transfer_queue.protocol.endpoint",
}


class _Unpickler(pickle.Unpickler):
    """Finds each class and function that a pickle names, wherever it is now."""

    def find_class(self, module: str, name: str) -> Any:
        replacement = _REPLACEMENTS.get(f"{module}.{name}")
        if replacement is not None:
            return replacement
        module = _MOVED_MODULES.get(module, module)
        return super().find_class(_module_in_this_numpy(module, name), name)


class _AlignedDtypeUnpickler(pickle._Unpickler):
    """Lets numpy 1 load the dtype of an aligned struct that numpy 2 pickled.

    Numpy 1 takes a dtype's flags as a signed byte, and numpy 2 writes 128 or more for such a dtype.
    Only the slow unpickler that is written in Python lets us change an object's state before it is set.
    """

    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        return _Unpickler(io.BytesIO()).find_class(module, name)

    def load_build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype) and state[_FLAGS] >= 128:
            signed_flags = state[_FLAGS] - 256
            self.stack[-1] = (*state[:_FLAGS], signed_flags, *state[_FLAGS + 1 :])
        super().load_build()  # type: ignore[misc]

    dispatch = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: load_build}  # type: ignore[dict-item]
