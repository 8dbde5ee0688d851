"""Copies bytes between buffers, in the host's memory or on a device, by the quickest way for their size."""

import ctypes
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from transfer_queue.runtime.recycling import allocate as allocate

Ints = NDArray[np.int64]

# A copy of at least this many bytes lets go of the GIL. For a smaller one, that would cost more than the copy.
LARGE = 128 << 10

# More ranges than this, all of one small size, are copied by a single numpy assignment instead of a loop.
_MANY_RANGES = 32
_SMALL_RANGE_BYTES = 1024

_address_of_utf8 = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyUnicode_AsUTF8AndSize", ctypes.pythonapi)
)


class DeviceBuffer(Protocol):
    """Bytes that the host can't address, such as a GPU's."""

    def __len__(self) -> int: ...
    def __getitem__(self, where: slice) -> "DeviceBuffer": ...
    def copy_to(self, target: memoryview) -> None: ...
    def copy_from(self, source: memoryview) -> None: ...


Buffer: TypeAlias = "memoryview | DeviceBuffer"


class _Borrowed:
    """Describes some memory to numpy. The array that numpy makes keeps this alive, and so the memory's owner."""

    def __init__(self, owner: object, address: int, size: int, is_read_only: bool) -> None:
        self._owner = owner
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, is_read_only)}


def view_at(address: int, size: int, owner: object, is_read_only: bool = False) -> memoryview:
    """A view of memory that belongs to `owner`, which then lives at least as long as the view."""
    return np.asarray(_Borrowed(owner, address, size, is_read_only)).data


def view_of_ascii(text: str) -> memoryview:
    """The bytes of an ASCII string, where they lie. Python keeps such a string as its own UTF-8."""
    return view_at(_address_of_utf8(text, None), len(text), text, is_read_only=True)


def copy(target: Buffer, source: Buffer) -> None:
    """The two have the same length, and at most one of them is on a device."""
    if not isinstance(source, memoryview):
        assert isinstance(target, memoryview)
        source.copy_to(target)
    elif not isinstance(target, memoryview):
        target.copy_from(source)
    elif len(source) < LARGE:
        target[:] = source
    else:
        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


def join_into(target: memoryview, parts: list[Buffer]) -> None:
    """Copies the parts into the target, end to end."""
    start = 0
    for part in parts:
        end = start + len(part)
        copy(target[start:end], part)
        start = end


def copy_ranges(target: Buffer, to: Ints, source: memoryview, start: Ints, sizes: Ints) -> None:
    """For each i, copies `sizes[i]` bytes from `start[i]` in the source to `to[i]` in the target."""
    if isinstance(target, memoryview) and len(sizes) > _MANY_RANGES:
        size = int(sizes[0])
        if size <= _SMALL_RANGE_BYTES and (sizes == size).all():
            _overlapping_items(target, size)[to] = _overlapping_items(source, size)[start]
            return
    on_host = isinstance(target, memoryview)
    for at, first, size in zip(to.tolist(), start.tolist(), sizes.tolist()):
        if on_host and size < LARGE:  # as `copy` would do, without a call for each range
            target[at : at + size] = source[first : first + size]  # type: ignore[index]
        else:
            copy(target[at : at + size], source[first : first + size])


def _overlapping_items(buffer: memoryview, size: int) -> np.ndarray[tuple[int], np.dtype[np.void]]:
    """Returns a view whose item i is the `size` bytes from offset i, so that an array of offsets can index it."""
    return np.ndarray((len(buffer) - size + 1,), f"V{size}", buffer, strides=(1,))
