"""A server's state folder: a private folder on its host, with its log and what it needs after a restart.

All of a user's state folders lie side by side. A server keeps a shared lock on its own, and touches it now and then.
A server that starts removes those that nobody has locked, and that nobody has touched for an hour.
"""

import contextlib
import fcntl
import logging
import logging.handlers
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")
_ABANDONED_SECONDS = 3600
_LOG_BYTES = 1 << 20
_LEAST_ROOM = 64 << 10
_OWNER_ONLY = 0o700
_GROUP_AND_OTHERS = 0o077


def temporary_folder() -> Path:
    """Returns the same folder at every start. `tempfile.gettempdir` would choose another while its disk is full."""
    for variable in ("TMPDIR", "TEMP", "TMP"):
        folder = os.environ.get(variable)
        if folder:
            return Path(folder)
    return Path("/tmp")


def state_folder_path(name: str, parent: str | None) -> Path:
    """Returns where the named server's state folder belongs: under `parent`, or else under the temporary folder."""
    return Path(parent or temporary_folder()).expanduser() / f"transfer-queue-{os.getuid()}" / name


def replace_file(path: Path, data: bytes) -> None:
    """Writes a file that only its owner can read. Readers, and a restart, see the old file or the new one whole."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


class StateFolder:
    """An open state folder. What is written to `log` goes to a file in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(mode=_OWNER_ONLY, parents=True, exist_ok=True)
        self._lock = os.open(path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        self._handler = logging.handlers.RotatingFileHandler(path / "log", maxBytes=_LOG_BYTES, backupCount=1)
        self._handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.log = logging.Logger(path.name, logging.INFO)
        self.log.addHandler(self._handler)

    @classmethod
    def claim(cls, path: Path) -> "StateFolder":
        """Opens the folder at a `state_folder_path`, and removes those of long-dead servers beside it."""
        root = path.parent
        root.mkdir(mode=_OWNER_ONLY, parents=True, exist_ok=True)
        status = root.lstat()
        if status.st_uid != os.getuid() or status.st_mode & _GROUP_AND_OTHERS:
            raise PermissionError(f"{root} must be a folder that only this user can open")
        state_folder = cls(path)
        for other in root.iterdir():
            _remove_if_abandoned(other)
        return state_folder

    def load(self, name: str, kind: type[T]) -> T | None:
        """Returns what was saved under this name, or None if nothing was."""
        path = self.path / name
        if not path.exists():
            return None
        return msgspec.msgpack.decode(path.read_bytes(), type=kind)

    def save(self, name: str, value: object) -> None:
        replace_file(self.path / name, msgspec.msgpack.encode(value))

    def check_room(self) -> None:
        """Raises an OSError that names the folder, unless it can be written to."""
        try:
            with tempfile.TemporaryFile(dir=self.path) as probe:
                probe.write(bytes(_LEAST_ROOM))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None

    def touch(self) -> None:
        """Shows that the folder is in use, even across the gap of a restart."""
        with contextlib.suppress(FileNotFoundError):
            os.utime(self.path)

    def read_log(self) -> list[str]:
        """Returns the lines of the log, oldest first."""
        lines = []
        for file in (self.path / "log.1", self.path / "log"):
            if file.exists():
                lines += file.read_text(errors="replace").splitlines()
        return lines

    def close(self, remove: bool) -> None:
        self._handler.close()
        os.close(self._lock)
        if remove:
            shutil.rmtree(self.path, ignore_errors=True)


def _remove_if_abandoned(path: Path) -> None:
    with contextlib.suppress(OSError):  # it is locked, or another server has just removed it
        if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
            finally:
                os.close(descriptor)
