"""What a restarted controller starts from: a snapshot, and the entries written since.

Entries reach the kernel before any answer goes out, so they outlive the process; they are not synced,
because the units' memory would not outlive the host either. For that, `mirror.py` copies them to another host.
"""

import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import msgspec

from transfer_queue.controller.state.apply import replay
from transfer_queue.controller.state.changes import Entry
from transfer_queue.controller.state.extents import Catalog
from transfer_queue.controller.state.state import DeploymentState, State
from transfer_queue.errors import CheckpointError
from transfer_queue.protocol.framing import HEADER, framed
from transfer_queue.protocol.snapshot import Snapshot
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.state_folder import StateFolder

VERSION = 3
SNAPSHOT_FILE = "snapshot"
# A snapshot is due when replaying would take a few seconds, or the journal has outgrown the state.
_MOST_ENTRIES = 20_000
_ENTRIES_IF_CHEAP = 2_000
_LEAST_BYTES = 16 << 20
_CHEAP_SNAPSHOT = 0.01  # seconds
_SNAPSHOT_RETRY_SECONDS = 10.0


class _SnapshotVersion(msgspec.Struct):
    version: int


class _SnapshotFile(_SnapshotVersion):
    generation: int
    deployment: DeploymentState
    contents: Snapshot


class Watcher(Protocol):
    """Is told of every change to the journal's files."""

    def on_write(self, file: str, offset: int, data: bytes) -> None:
        """These bytes have been written. A new file begins with a write of none."""

    def on_snapshot(self, path: Path, needless: list[str]) -> None:
        """There is a new snapshot, and the files with these names have been removed."""


class Journal:
    """The entries of generation N follow snapshot N, and are followed by those of generation N + 1 if there are any."""

    def __init__(self, folder: StateFolder, replicas: int) -> None:
        self.watcher: Watcher | None = None
        self._folder = folder
        self._descriptor: int | None = None
        self._unwritten = bytearray()
        self._generation = 0
        self._snapshot_generation = 0
        self._entries = 0
        self.nbytes = 0
        self._snapshot_bytes = 0
        self._snapshot_seconds = 0.0
        self._no_snapshot_before = 0.0

        saved = folder.load(SNAPSHOT_FILE, _SnapshotVersion)
        self.recovered = saved is not None
        if saved is None:
            self.state = State(DeploymentState(secrets.randbits(62), Catalog(replicas)))
            self.take_snapshot()
        elif saved.version == VERSION:
            self._recover()
        else:
            raise CheckpointError(f"the journal in {folder.path} has version {saved.version}, not {VERSION}")

    def _recover(self) -> None:
        snapshot = self._folder.load(SNAPSHOT_FILE, _SnapshotFile)
        assert snapshot is not None
        self._generation = snapshot.generation
        self.state = State(snapshot.deployment, snapshot.contents)
        self._snapshot_generation = snapshot.generation
        while True:
            self.nbytes = 0
            for entry in self._read():
                replay(self.state, entry)
            # A standby's copy has later generations until the new snapshot has reached it.
            if not self._path(self._generation + 1).exists():
                break
            self._generation += 1
        self._descriptor = os.open(self._path(self._generation), os.O_WRONLY | os.O_APPEND)
        os.ftruncate(self._descriptor, self.nbytes)  # the last entry may be torn; it was never answered

    def append(self, entries: list[Entry]) -> None:
        """Raises OSError if the disk is full. The entries are then kept, and the next call writes them first."""
        assert self._descriptor is not None
        for entry in entries:
            self._unwritten += framed(encode(entry))
        self._entries += len(entries)
        while self._unwritten:
            written = os.write(self._descriptor, self._unwritten)
            if self.watcher:
                self.watcher.on_write(_file_name(self._generation), self.nbytes, bytes(self._unwritten[:written]))
            del self._unwritten[:written]
            self.nbytes += written

    def compact_if_due(self) -> None:
        most = _MOST_ENTRIES
        if self._snapshot_seconds < _CHEAP_SNAPSHOT:
            most = _ENTRIES_IF_CHEAP
        is_due = self._entries > most or self.nbytes > max(_LEAST_BYTES, self._snapshot_bytes)
        if not is_due or time.monotonic() < self._no_snapshot_before:
            return
        try:
            self.take_snapshot()
        except OSError as error:  # the journal still has everything
            self._folder.log.warning("the snapshot is put off: %s", error)
            self._no_snapshot_before = time.monotonic() + _SNAPSHOT_RETRY_SECONDS

    def take_snapshot(self) -> None:
        started = time.monotonic()
        generation = self._generation + 1
        # The journal comes first, so that a snapshot without one shows that files have been removed.
        descriptor = os.open(self._path(generation), os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            self._folder.save(
                SNAPSHOT_FILE, _SnapshotFile(VERSION, generation, self.state.deployment, self.state.snapshot())
            )
        except BaseException:
            os.close(descriptor)
            self._path(generation).unlink()
            raise
        self.close()
        self._descriptor = descriptor
        self._generation = generation
        self._snapshot_generation = generation
        self._entries = 0
        self.nbytes = 0
        needless = [path for path in self._folder.path.glob("journal-*") if path != self._path(generation)]
        for path in needless:
            path.unlink()
        if self.watcher:
            self.watcher.on_write(_file_name(self._generation), 0, b"")
            self.watcher.on_snapshot(self._folder.path / SNAPSHOT_FILE, [path.name for path in needless])
        self._snapshot_bytes = os.path.getsize(self._folder.path / SNAPSHOT_FILE)
        self._snapshot_seconds = time.monotonic() - started

    def files(self) -> list[Path]:
        """Those that a restart needs."""
        generations = range(self._snapshot_generation, self._generation + 1)
        return [self._folder.path / SNAPSHOT_FILE, *map(self._path, generations)]

    @property
    def is_on_disk(self) -> bool:
        return all(path.exists() for path in self.files())

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _path(self, generation: int) -> Path:
        return self._folder.path / _file_name(generation)

    def _read(self) -> Iterator[Entry]:
        decode = msgspec.msgpack.Decoder(Entry).decode
        data = memoryview(self._path(self._generation).read_bytes())
        while self.nbytes + HEADER.size <= len(data):
            start = self.nbytes + HEADER.size
            end = start + HEADER.unpack_from(data, self.nbytes)[0]
            if end > len(data):
                return
            yield decode(data[start:end])
            self._entries += 1
            self.nbytes = end


def _file_name(generation: int) -> str:
    return f"journal-{generation}"
