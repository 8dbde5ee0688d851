"""Copying byte ranges between buffers."""

from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from transfer_queue.runtime.recycling import allocate as allocate

Ints = NDArray[np.int64]

# Below this, handing over the GIL costs more than the copy.
LARGE = 128 << 10


class DeviceBuffer(Protocol):
    """Bytes that the host can't address, such as a GPU's."""

    def __len__(self) -> int: ...
    def __getitem__(self, where: slice) -> "DeviceBuffer": ...
    def copy_to(self, target: memoryview) -> None: ...
    def copy_from(self, source: memoryview) -> None: ...


Buffer: TypeAlias = "memoryview | DeviceBuffer"


def copy(target: Buffer, source: Buffer) -> None:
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
    at = 0
    for part in parts:
        end = at + len(part)
        copy(target[at:end], part)
        at = end


def copy_ranges(target: Buffer, to: Ints, source: memoryview, start: Ints, sizes: Ints) -> None:
    on_host = isinstance(target, memoryview)
    if isinstance(target, memoryview) and len(sizes) > 32 and sizes[0] <= 1024 and (sizes == sizes[0]).all():
        _items(target, int(sizes[0]))[to] = _items(source, int(sizes[0]))[start]
        return
    for at, first, size in zip(to.tolist(), start.tolist(), sizes.tolist()):
        if on_host and size < LARGE:
            target[at : at + size] = source[first : first + size]  # type: ignore[index]
        else:
            copy(target[at : at + size], source[first : first + size])


def _items(buffer: memoryview, size: int) -> np.ndarray[tuple[int], np.dtype[np.void]]:
    """The buffer as overlapping items, one starting at each byte."""
    return np.ndarray((len(buffer) - size + 1,), f"V{size}", buffer, strides=(1,))
