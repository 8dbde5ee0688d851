"""Locks on ranges of a file, by which a process tells a unit that it is using part of the unit's arena.

They are Linux's "open file description" locks. Such a lock belongs to one opening of the file, and lasts until nothing
refers to that opening any more: no descriptor and no mapping, in this process or in a forked child. The kernel keeps
them, so a unit that has restarted finds them as they were. They are all read locks, so they never conflict.
"""

import fcntl
import io
import struct

# conda's builds of Python lack these two constants.
_F_OFD_GETLK = 36
_F_OFD_SETLK = 37
_FLOCK = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length and pid
_TO_THE_END = 0


def reopen(descriptor: int) -> io.FileIO:
    """Opens the file again, for locks of its own. A duplicate of the descriptor would share its locks."""
    return io.FileIO(f"/proc/self/fd/{descriptor}")


def lock(file: io.FileIO, start: int, size: int) -> None:
    fcntl.fcntl(file, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, start, size, 0))


def unlock_all(file: io.FileIO) -> None:
    fcntl.fcntl(file, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, 0, _TO_THE_END, 0))


def are_available(descriptor: int) -> bool:
    """Whether this process can take and find locks on the file. Some sandboxes have no such locks, or no /proc."""
    last_byte = (1 << 63) - 1  # Nobody looks for a lock there.
    try:
        with reopen(descriptor) as file:
            lock(file, last_byte, 1)
            return _any_lock_in(descriptor, last_byte, last_byte + 1) is not None
    except OSError:
        return False


def locked_parts(descriptor: int, start: int, end: int) -> list[tuple[int, int]]:
    """Returns the start and the end of each part of the range that is locked, in order. They don't overlap."""
    parts = []
    to_search = [(start, end)]
    while to_search:
        start, end = to_search.pop()
        part = _any_lock_in(descriptor, start, end)
        if part is None:
            continue
        parts.append(part)
        part_start, part_end = part
        if start < part_start:
            to_search.append((start, part_start))
        if part_end < end:
            to_search.append((part_end, end))
    return sorted(parts)


def _any_lock_in(descriptor: int, start: int, end: int) -> tuple[int, int] | None:
    """The kernel names one lock that would keep a writer out. This returns as much of it as lies in the range."""
    question = _FLOCK.pack(fcntl.F_WRLCK, 0, start, end - start, 0)
    kind, _, lock_start, lock_size, _ = _FLOCK.unpack(fcntl.fcntl(descriptor, _F_OFD_GETLK, question))
    if kind == fcntl.F_UNLCK:
        return None
    if lock_size != _TO_THE_END:
        end = min(end, lock_start + lock_size)
    return max(start, lock_start), end
