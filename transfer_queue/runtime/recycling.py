"""Large buffers that are used again once nothing refers to them: faulting pages in costs more than a copy."""

import contextlib
import functools
import os
import time
import weakref

import numpy as np
from numpy.typing import NDArray

from transfer_queue.runtime.threads import supervised

_SMALLEST = 128 << 10
_MOST_BYTES = 512 << 20
_MOST_BLOCKS = 256
_KEEP_SECONDS = 10.0

# Oldest first. A finaliser may run at any point on any thread, so there is no lock: each `pop` is atomic.
_idle: dict[int, tuple[float, NDArray[np.uint8]]] = {}
_swept_in: set[int] = set()  # process ids

os.register_at_fork(after_in_child=_idle.clear)


def allocate(size: int) -> memoryview:
    """Uninitialised. numpy asks for huge pages, which fault in far faster than small ones."""
    if not _SMALLEST <= size <= _MOST_BYTES:
        return np.empty(size, np.uint8).data
    if os.getpid() not in _swept_in:
        _swept_in.add(os.getpid())
        with contextlib.suppress(RuntimeError):  # no thread is to be had; the bounds on what is kept still hold
            supervised("tq-recycling", _sweep, on_crash=lambda _: _swept_in.clear())  # the next call starts another
    rounded = size + -size % (1 << size.bit_length() - 4)  # up by at most an eighth, so that sizes recur
    fitting = (key for key, (_, block) in reversed(_idle.copy().items()) if len(block) == rounded)
    taken = next(filter(None, (_idle.pop(key, None) for key in fitting)), None)
    block = taken[1] if taken else np.empty(rounded, np.uint8)
    lent = block[:size]
    weakref.finalize(lent, _keep, block).atexit = False
    return lent.data  # every view of this, and every array or tensor over one, keeps `lent` alive


@functools.cache
def keep_heap_warm() -> None:
    """ZMQ allocates each incoming frame, and glibc would give the pages back and fault them in again.

    It keeps twice the largest block that it has seen freed, so showing it one is enough.
    """
    np.empty(16 << 20, np.uint8)


def _keep(block: NDArray[np.uint8]) -> None:
    _idle[id(block)] = time.monotonic(), block
    idle = _idle.copy()
    count, total = len(idle), sum(len(kept) for _, kept in idle.values())
    for key, (_, oldest) in idle.items():
        if count <= _MOST_BLOCKS and total <= _MOST_BYTES:
            return
        _idle.pop(key, None)
        count, total = count - 1, total - len(oldest)


def _sweep() -> None:
    while True:
        time.sleep(1.0)
        for key in [key for key, (since, _) in _idle.copy().items() if time.monotonic() > since + _KEEP_SECONDS]:
            _idle.pop(key, None)
