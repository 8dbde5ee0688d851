"""The Linux calls that an arena needs.

They go through the C library, because `os` and `fcntl` offer only what the headers had where CPython was built:
conda's builds lack `memfd_create` and the seals.
"""

import ctypes
import fcntl
import mmap
import os

_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK = 2
_F_SEAL_GROW = 4
_FALLOC_FL_KEEP_SIZE = 1
_FALLOC_FL_PUNCH_HOLE = 2
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_void_p
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def memfd_create(name: str) -> int:
    """Returns the descriptor of a new file that lives in memory, and can be sealed."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise _last_error()
    return descriptor


def seal_size(descriptor: int) -> None:
    """Fixes the file's size, so that nobody who is given the descriptor can shrink it under another's mapping."""
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)


def punch_hole(descriptor: int, start: int, size: int) -> bool:
    """Gives the range's pages back to the system. Returns False where the kernel or the file system can't."""
    mode = _FALLOC_FL_PUNCH_HOLE | _FALLOC_FL_KEEP_SIZE
    status: int = _libc.fallocate(descriptor, mode, ctypes.c_int64(start), ctypes.c_int64(size))
    return status == 0


def map_at(address: int, size: int, flags: int, descriptor: int, start: int) -> None:
    """Maps the file from `start` on, readable and writable, in place of whatever was at this address."""
    if _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, descriptor, start) != address:
        raise _last_error()


def collapse(address: int, size: int) -> bool:
    """Turns mapped memory into huge pages. Returns False before Linux 6.1, or if the kernel has none to give."""
    status: int = _libc.madvise(address, size, _MADV_COLLAPSE)
    return status == 0


def _last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))
