"""Allocates buffers, and uses the large ones again: faulting new pages in costs more than copying into them.

A large buffer is a view of a block. When nothing refers to the buffer any more, its block becomes idle, and the next
buffer of about that size gets it. A thread drops the blocks that stay idle.
"""

import functools
import os
import time
import weakref

import numpy as np
from numpy.typing import NDArray

from transfer_queue.runtime.sweeper import Sweeper

Block = NDArray[np.uint8]

_SMALLEST_RECYCLED = 128 << 10
_MOST_IDLE_BYTES = 512 << 20
_MOST_IDLE_BLOCKS = 256
_KEEP_SECONDS = 10.0
_SWEEP_SECONDS = 1.0
_SIZE_BITS = 4  # a block's size has this many significant bits, so that sizes recur; that adds at most an eighth
_WARM_HEAP_BYTES = 16 << 20

# The idle blocks by `id`, oldest first, each with the time at which it became idle. A finaliser may add one at any
# point on any thread, so there is no lock. Instead, loops go over a copy, and whoever pops a block owns it.
_idle: dict[int, tuple[float, Block]] = {}

os.register_at_fork(after_in_child=_idle.clear)


def allocate(size: int) -> memoryview:
    """Returns uninitialised memory. It comes from numpy, which asks for huge pages: those fault in far faster."""
    if not _SMALLEST_RECYCLED <= size <= _MOST_IDLE_BYTES:
        return np.empty(size, np.uint8).data
    _sweeper.start()  # If it can't, the bounds on what is idle still apply.
    step = 1 << (size.bit_length() - _SIZE_BITS)
    rounded_up = size + -size % step
    block = _block_of(rounded_up)
    lent = block[:size]
    finaliser = weakref.finalize(lent, _make_idle, block)
    finaliser.atexit = False
    return lent.data  # every view of this, and every array or tensor over one, keeps `lent` alive


@functools.cache
def keep_heap_warm() -> None:
    """Stops glibc from giving back, and then faulting in again, the pages of each batch's strings, frames or cells.

    glibc keeps free memory up to twice the largest block that it has seen freed, so showing it one is enough.
    """
    np.empty(_WARM_HEAP_BYTES, np.uint8)


def _block_of(size: int) -> Block:
    """Returns the idle block of this size that was used last, or else a new one."""
    for block_id, (_, block) in reversed(_idle.copy().items()):
        if len(block) == size and _idle.pop(block_id, None) is not None:
            return block
    return np.empty(size, np.uint8)


def _make_idle(block: Block) -> None:
    """Keeps the block, and drops the oldest ones if too much is idle."""
    _idle[id(block)] = (time.monotonic(), block)
    idle = _idle.copy()
    count = len(idle)
    total_bytes = sum(len(kept) for _, kept in idle.values())
    for block_id, (_, oldest) in idle.items():
        if count <= _MOST_IDLE_BLOCKS and total_bytes <= _MOST_IDLE_BYTES:
            return
        _idle.pop(block_id, None)
        count -= 1
        total_bytes -= len(oldest)


def _drop_long_idle() -> None:
    cutoff = time.monotonic() - _KEEP_SECONDS
    for block_id, (idle_since, _) in _idle.copy().items():
        if idle_since < cutoff:
            _idle.pop(block_id, None)


_sweeper = Sweeper("tq-recycling", _SWEEP_SECONDS, _drop_long_idle)
