"""The arena of a unit on this host, as a client has it. It stays the same while the unit restarts."""

import contextlib
import errno
import io
import mmap
import os
import select
import socket
import weakref
from typing import NamedTuple

from transfer_queue.net.stream import Check, Stream
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.framing import HEADER
from transfer_queue.protocol.limits import EXTENT_BYTES
from transfer_queue.protocol.values import encode
from transfer_queue.runtime import range_locks
from transfer_queue.runtime.arena_header import ArenaHeader
from transfer_queue.runtime.buffers import LARGE, Buffer, join_into
from transfer_queue.runtime.fork import close_after_fork
from transfer_queue.runtime.mappings import AddressRange
from transfer_queue.runtime.sweeper import Sweeper

_DESCRIPTORS = 3  # the arena, its header and its life sign
_SWEEP_SECONDS = 2.0
_FAULT_AROUND_BYTES = 64 << 10  # Linux maps this much of a shared file at each read fault.
_NOTHING = memoryview(b"")


class NewExtent(NamedTuple):
    """An extent that is about to be written. Its bytes are the parts, end to end."""

    extent_key: int
    size: int
    parts: list[Buffer]


class LocalArena:
    """Its descriptors are closed when nothing refers to it any more."""

    def __init__(self, stream: Stream, check: Check) -> None:
        """Asks the unit for the arena."""
        descriptors: list[int] = []
        weakref.finalize(self, _close_all, descriptors).atexit = False
        _receive_descriptors(stream, descriptors, check)
        self.descriptor, header, self._life_sign = descriptors
        self.header = ArenaHeader(header)
        descriptors.remove(header)
        os.close(header)
        self.can_lock = self.header.honours_locks and range_locks.are_available(self.descriptor)
        self._size = os.fstat(self.descriptor).st_size
        self._memory = _NOTHING
        self._idle_lock_files: list[io.FileIO] = []
        weakref.finalize(self, _close_files, self._idle_lock_files).atexit = False

    def memory(self, end: int) -> memoryview:
        """Returns the arena, mapped at least as far as this offset. Writes to it are seen by every process."""
        memory = self._memory
        if len(memory) < min(end, self._size):
            size = min(max(end, 2 * len(memory), self.header.usual_size), self._size)
            addresses = AddressRange(size)
            addresses.map_shared(self.descriptor, size)
            memory = addresses.view(0, size)
            self._memory = memory
        return memory

    def write(self, extents: list[NewExtent], starts: list[int], check_pin: Check) -> None:
        """Copies each extent to its start, where the unit has allocated and pinned it."""
        memory = self.memory(max(starts) + EXTENT_BYTES)
        file = self._take_lock_file()
        try:
            # This thread may be stopped at any point, and the unit restart. The locks then keep these pages ours.
            for extent, start in zip(extents, starts):
                range_locks.lock(file, start, extent.size + -extent.size % mmap.PAGESIZE)
            check_pin()
            for extent, start in zip(extents, starts):
                _fill(memory[start : start + extent.size], extent.parts)
        finally:
            range_locks.unlock_all(file)
            self._idle_lock_files.append(file)

    def _take_lock_file(self) -> io.FileIO:
        """Each write in progress needs an opening of its own. They are kept, since one takes 30 µs to make."""
        try:
            return self._idle_lock_files.pop()
        except IndexError:
            file = range_locks.reopen(self.descriptor)
            close_after_fork.add(file)
            return file

    def unmap(self) -> None:
        """Copies that are in progress keep the mapping until they end."""
        self._memory = _NOTHING

    def empty_if_dead(self) -> None:
        """A keeper does this as it ends. But it may have been killed, and results may have been dropped since."""
        hang_ups = select.poll()
        hang_ups.register(self._life_sign, select.POLLIN)
        if hang_ups.poll(0):
            self.unmap()
            self.header.empty_dead_arena(self.descriptor)


def arena_of(unit: Endpoint, stream: Stream, check: Check) -> LocalArena:
    """A process's clients share one for each unit, since a result keeps its arena after its client has closed."""
    name = (os.getpid(), unit.token)
    arena = _arenas.get(name) or _arenas.setdefault(name, LocalArena(stream, check))
    _sweeper.start()
    return arena


def _fill(allocation: memoryview, parts: list[Buffer]) -> None:
    if len(allocation) >= LARGE:
        # A read fault maps 16 pages, and a write fault only one. So reading first saves most of the faults.
        allocation[::_FAULT_AROUND_BYTES].tobytes()
    join_into(allocation, parts)


def _receive_descriptors(stream: Stream, descriptors: list[int], check: Check) -> None:
    """Adds them to the list, even if it then raises."""
    stream.send(encode(m.MapArena()), check)
    while True:
        with contextlib.suppress(TimeoutError):
            _, received, flags, _ = socket.recv_fds(stream.socket, HEADER.size, _DESCRIPTORS)
            break
        check()
    descriptors += received
    for descriptor in received:
        os.set_inheritable(descriptor, False)
    if flags & socket.MSG_CTRUNC:  # This process had too few descriptors free to receive them in.
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    if not received:
        raise ConnectionResetError("the unit did not hand over its arena")


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _close_files(files: list[io.FileIO]) -> None:
    for file in files:
        file.close()


def _empty_dead_arenas() -> None:
    for reference in _arenas.valuerefs():
        arena = reference()
        if arena is not None:
            arena.empty_if_dead()


_arenas: "weakref.WeakValueDictionary[tuple[int, str], LocalArena]" = weakref.WeakValueDictionary()
_sweeper = Sweeper("tq-arenas", _SWEEP_SECONDS, _empty_dead_arenas)
