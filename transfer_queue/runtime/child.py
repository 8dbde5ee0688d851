"""Computes something in a forked child, which sees this process's memory as it was at the fork.

The child has only the thread that forked, so it must use nothing that another thread may have locked. It keeps none of
its parent's descriptors, dies with its parent, and is the first that the kernel kills when memory runs out.
"""

import contextlib
import ctypes
import fcntl
import gc
import os
import signal
import struct
import warnings
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NoReturn

Compute = Callable[[], Sequence[bytes]]

_POLL_SECONDS = 0.002
_PIPE_BYTES = 1 << 20
_LONGEST_LIFE_SECONDS = 900
_NICENESS = 5
_SIZE = struct.Struct("<Q")  # goes in front of each part of the result

_PR_SET_PDEATHSIG = 1
_F_SETPIPE_SZ = 1031

_libc = ctypes.CDLL(None)


class ChildFailed(Exception):
    """The child could not be forked, or ended without its result."""


class Forker:
    """Has one child at a time. Only a thread that lasts as long as the process's work may use it."""

    def __init__(self) -> None:
        self._pid: int | None = None
        self._is_in_use = False

    def is_free(self) -> bool:
        """Also collects the last child, if it has ended, so call it now and then."""
        if self._is_in_use:
            return False
        if self._pid is not None and _has_ended(self._pid):
            self._pid = None
        return self._pid is None

    def await_turn(self) -> Generator[float, None, None]:
        while not self.is_free():
            yield _POLL_SECONDS

    def run(self, compute: Compute, parts: int) -> Generator[float, None, list[list[bytes]]]:
        """Forks at its first step, and returns each part of the result in pieces. It never blocks.

        It yields how many seconds to wait before its next step. Closing it kills the child.
        """
        assert self.is_free()
        try:
            reader, self._pid = _fork(compute)
        except OSError as error:
            raise ChildFailed(f"no child could be forked: {error}") from error
        self._is_in_use = True
        try:
            result = []
            for _ in range(parts):
                header = yield from _read(reader, _SIZE.size)
                (size,) = _SIZE.unpack(b"".join(header))
                result.append((yield from _read(reader, size)))
            return result
        finally:
            self._is_in_use = False
            os.close(reader)
            if not self.is_free():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)


def _has_ended(pid: int) -> bool:
    try:
        ended, _ = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # This process ignores SIGCHLD, so the kernel has collected it.
        return True
    return ended != 0


def _read(reader: int, size: int) -> Generator[float, None, list[bytes]]:
    pieces = []
    while size:
        try:
            piece = os.read(reader, min(size, _PIPE_BYTES))
        except BlockingIOError:
            yield _POLL_SECONDS
            continue
        if not piece:
            raise ChildFailed("the child ended without its result")
        pieces.append(piece)
        size -= len(piece)
        if size:
            yield 0
    return pieces


def _fork(compute: Compute) -> tuple[int, int]:
    """Returns the pipe that the result comes by, and the child's pid."""
    parent = os.getpid()
    reader, writer = os.pipe()
    try:
        os.set_blocking(reader, False)
        with contextlib.suppress(OSError):  # This user's pipes may have reached their limit.
            fcntl.fcntl(writer, _F_SETPIPE_SZ, _PIPE_BYTES)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any fork beside other threads.
            pid = os.fork()
        if pid == 0:
            _be_the_child(compute, writer, parent)
    except OSError:
        os.close(reader)
        raise
    finally:
        os.close(writer)
    return reader, pid


def _be_the_child(compute: Compute, writer: int, parent: int) -> NoReturn:
    try:
        gc.disable()  # A collection would write to every object, and so copy its page.
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() == parent:
            _detach(keep=writer)
            with open(writer, "wb") as pipe:
                for part in compute():
                    pipe.write(_SIZE.pack(len(part)))
                    pipe.write(part)
    finally:
        os._exit(0)


def _detach(keep: int) -> None:
    """A child that kept a socket would hide its end from the peer, and one that kept a listener would hold the port."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor != keep:
            with contextlib.suppress(OSError):  # One of them was the listing's own.
                os.close(descriptor)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LONGEST_LIFE_SECONDS)
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
        Path("/proc/self/oom_score_adj").write_text("1000")
