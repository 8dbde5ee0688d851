"""A unit's copies of the controller's journal. Each is a folder from which a controller can start."""

import os
import shutil
from pathlib import Path

from transfer_queue.protocol import standby as s


class JournalCopies:
    """Carries out the controller's orders in `folder`. Its methods raise OSError if the disk is full."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._copy = folder  # the one that is being written
        self._descriptors: dict[str, int] = {}  # of its files

    def path_of(self, copy: str) -> Path:
        return self._folder / copy

    def has(self, copy: str | None) -> bool:
        return copy is not None and self.path_of(copy).exists()

    def obey(self, order: s.AnyStandbyOrder) -> None:
        match order:
            case s.WriteFile():
                self._write(order)
            case s.KeepCopies():
                self._keep_only(order.copies)
            case s.BeginCopy():
                self.close()
                self._copy = self.path_of(order.copy)
                self._copy.mkdir(mode=0o700, parents=True)
            case s.AdoptSnapshot():
                self.close()
                os.replace(self._copy / order.written_as, self._copy / order.file)
                for name in order.needless:
                    (self._copy / name).unlink(missing_ok=True)

    def close(self) -> None:
        while self._descriptors:
            _, descriptor = self._descriptors.popitem()
            os.close(descriptor)

    def _write(self, order: s.WriteFile) -> None:
        if order.file not in self._descriptors:
            self._descriptors[order.file] = os.open(self._copy / order.file, os.O_WRONLY | os.O_CREAT, 0o600)
        written = 0
        while written < len(order.data):
            written += os.pwrite(self._descriptors[order.file], order.data[written:], order.offset + written)

    def _keep_only(self, copies: list[str]) -> None:
        for path in self._folder.glob("*"):
            if path.name not in copies:
                shutil.rmtree(path, ignore_errors=True)
        for name, descriptor in self._descriptors.items():
            # A cleaner of the temporary folder may remove files. The controller must then make a new copy.
            if not os.fstat(descriptor).st_nlink:
                raise FileNotFoundError(f"{self._copy / name} has been removed")
