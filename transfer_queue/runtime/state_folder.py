"""A server's private folder on its host: its log, and what it needs after a restart."""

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


def temporary_folder() -> Path:
    """The same at every start. `tempfile.gettempdir` would quietly choose another while this one's disk is full."""
    for variable in ("TMPDIR", "TEMP", "TMP"):
        if folder := os.environ.get(variable):
            return Path(folder)
    return Path("/tmp")


def state_folder_path(name: str, parent: str | None) -> Path:
    """Where a server's home is, among this user's others."""
    return Path(parent or temporary_folder()).expanduser() / f"transfer-queue-{os.getuid()}" / name


def replace_file(path: Path, data: bytes) -> None:
    """Readers, and a restart, see the old file or the new. Only the owner can read it."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = os.open(path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        self._handler = logging.handlers.RotatingFileHandler(path / "log", maxBytes=_LOG_BYTES, backupCount=1)
        self._handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.log = logging.Logger(path.name, logging.INFO)
        self.log.addHandler(self._handler)

    @classmethod
    def claim(cls, path: Path) -> "StateFolder":
        """Opens the home at a `state_folder_path`, and removes those of long-dead servers beside it."""
        root = path.parent
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = root.lstat()
        if status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise PermissionError(f"{root} must be a folder that only this user can open")
        home = cls(path)
        for other in root.iterdir():
            _remove_if_abandoned(other)
        return home

    def load(self, name: str, kind: type[T]) -> T | None:
        path = self.path / name
        return msgspec.msgpack.decode(path.read_bytes(), type=kind) if path.exists() else None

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
        files = [self.path / "log.1", self.path / "log"]
        return [line for file in files if file.exists() for line in file.read_text(errors="replace").splitlines()]

    def close(self, remove: bool) -> None:
        self._handler.close()
        os.close(self._lock)
        if remove:
            shutil.rmtree(self.path, ignore_errors=True)


def _remove_if_abandoned(path: Path) -> None:
    with contextlib.suppress(OSError):  # in use, or just removed by another server
        if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
            finally:
                os.close(descriptor)
