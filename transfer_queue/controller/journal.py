"""What a restarted controller starts from: a snapshot, and the entries written since.

Entries reach the kernel before any answer goes out, so they outlive the process; they are not synced,
because the units' memory would not outlive the host either. For that, `mirror.py` copies them to another host.

A large state's snapshot is written by a forked child, while the controller goes on into the next file of entries.
"""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import msgspec

from transfer_queue.controller.state.apply import replay
from transfer_queue.controller.state.changes import Entry
from transfer_queue.controller.state.extents import Catalog
from transfer_queue.controller.state.slices import Work
from transfer_queue.controller.state.state import DeploymentState, State
from transfer_queue.errors import CheckpointError
from transfer_queue.protocol.framing import HEADER, framed
from transfer_queue.protocol.snapshot import Snapshot
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.child import ChildFailed, Forker
from transfer_queue.runtime.collector import collection_paused
from transfer_queue.runtime.state_folder import StateFolder

VERSION = 3
SNAPSHOT_FILE = "snapshot"
_UNFINISHED_FILE = "snapshot.unfinished"
# A snapshot is due when replaying would take a few seconds, or the journal is half as large as the state.
_MOST_ENTRIES = 20_000
_ENTRIES_IF_CHEAP = 2_000
_LEAST_BYTES = 16 << 20
_CHEAP_SNAPSHOT = 0.01  # seconds
_SNAPSHOT_RETRY_SECONDS = 10.0
_CHILDREN_TRIED = 3
_LARGE_FILE_BYTES = 4 << 20
_MOST_BYTES_WITHOUT_A_FORK = 2 << 20  # of the controller's memory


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
        self._forker = Forker()
        self._failed_children = 0  # in a row
        self._snapshotting: Work[None] | None = None

        self.recovered = (folder.path / SNAPSHOT_FILE).exists()
        if self.recovered:
            with collection_paused():
                self._recover()
        else:
            self.state = State(DeploymentState(secrets.randbits(62), Catalog(replicas)))
            self.take_snapshot()

    def _load_snapshot(self) -> _SnapshotFile:
        data = (self._folder.path / SNAPSHOT_FILE).read_bytes()
        version = msgspec.msgpack.decode(data, type=_SnapshotVersion).version
        if version != VERSION:
            raise CheckpointError(f"the journal in {self._folder.path} has version {version}, not {VERSION}")
        self._snapshot_bytes = len(data)
        return msgspec.msgpack.decode(data, type=_SnapshotFile)

    def _recover(self) -> None:
        snapshot = self._load_snapshot()
        self._generation = snapshot.generation
        self.state = State(snapshot.deployment, snapshot.contents)
        self._snapshot_generation = snapshot.generation
        while True:
            self.nbytes = 0
            for entry in self._read():
                replay(self.state, entry)
            # There are later generations until a new snapshot is in place.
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
        """Starts a snapshot, or sees whether the one that has been started is finished."""
        try:
            if self._snapshotting is None and self._is_due():
                self._start_snapshot()
            if self._snapshotting is not None and next(self._snapshotting, None) is None:
                self._snapshotting = None
        except (OSError, ChildFailed) as error:  # the journal still has everything
            self._snapshotting = None
            self._folder.log.warning("the snapshot is put off: %s", error)
            self._no_snapshot_before = time.monotonic() + _SNAPSHOT_RETRY_SECONDS

    def _is_due(self) -> bool:
        if not self._forker.is_free() or self.state.unswept or time.monotonic() < self._no_snapshot_before:
            return False
        most = _MOST_ENTRIES
        if self._snapshot_seconds < _CHEAP_SNAPSHOT:
            most = _ENTRIES_IF_CHEAP
        last_was_unfinished = self._snapshot_generation < self._generation
        return last_was_unfinished or self._entries > most or self.nbytes > max(_LEAST_BYTES, self._snapshot_bytes // 2)

    def _start_snapshot(self) -> None:
        # Where no child can live, a pause is better than a journal that grows for ever.
        if self._failed_children >= _CHILDREN_TRIED or self.state.memory() <= _MOST_BYTES_WITHOUT_A_FORK:
            self.take_snapshot()
        else:
            self._snapshotting = self._snapshot_in_a_child()

    def take_snapshot(self) -> None:
        """Writes it in this process. No row may be unswept."""
        self._stop_child()
        started = time.monotonic()
        self._start_generation()
        self._write_snapshot()
        self._adopt_snapshot(started)

    def _snapshot_in_a_child(self) -> Work[None]:
        def write() -> list[bytes]:
            try:
                self._write_snapshot()
            except OSError as error:
                return [str(error).encode()]
            return [b""]

        started = time.monotonic()
        self._start_generation()
        self._failed_children += 1  # until it has succeeded
        (complaint,) = yield from self._forker.run(write, parts=1)
        self._failed_children = 0
        if complaint:
            raise OSError(b"".join(complaint).decode())
        self._adopt_snapshot(started)
        # So that, however large the state is, a child is at work for at most a third of the time.
        self._no_snapshot_before = time.monotonic() + 2 * self._snapshot_seconds

    def _start_generation(self) -> None:
        """The entries' file comes first, so that a snapshot without one shows that files have been removed."""
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC
        descriptor = os.open(self._path(self._generation + 1), flags, 0o600)
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = descriptor
        self._generation += 1
        self._entries = 0
        self.nbytes = 0
        if self.watcher:
            self.watcher.on_write(_file_name(self._generation), 0, b"")

    def _write_snapshot(self) -> None:
        """The file has one name while it is unfinished, so children that are killed leave no more than one behind."""
        data = encode(_SnapshotFile(VERSION, self._generation, self.state.deployment, self.state.snapshot()))
        unfinished = self._folder.path / _UNFINISHED_FILE
        try:
            with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(data)
            os.replace(unfinished, self._folder.path / SNAPSHOT_FILE)
        finally:
            unfinished.unlink(missing_ok=True)

    def _adopt_snapshot(self, started: float) -> None:
        self._snapshot_generation = self._generation
        self._failed_children = 0
        needless = [path for path in self._folder.path.glob("journal-*") if path != self._path(self._generation)]
        for path in needless:
            _remove(path)
        if self.watcher:
            self.watcher.on_snapshot(self._folder.path / SNAPSHOT_FILE, [path.name for path in needless])
        self._snapshot_bytes = os.path.getsize(self._folder.path / SNAPSHOT_FILE)
        self._snapshot_seconds = time.monotonic() - started

    def _stop_child(self) -> None:
        """It waits for the child's end, since the child could otherwise still put its snapshot in place."""
        if self._snapshotting is not None:
            self._snapshotting.close()
            self._snapshotting = None
        for seconds in self._forker.await_turn():
            time.sleep(seconds)

    def files(self) -> list[Path]:
        """Those that a restart needs."""
        generations = range(self._snapshot_generation, self._generation + 1)
        return [self._folder.path / SNAPSHOT_FILE, *map(self._path, generations)]

    @property
    def is_on_disk(self) -> bool:
        return all(path.exists() for path in self.files())

    def close(self) -> None:
        self._stop_child()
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


def _remove(path: Path) -> None:
    """A file's pages are freed when its last descriptor is closed. For a large one, another thread does that."""
    descriptor = os.open(path, os.O_RDONLY)
    path.unlink()
    if os.fstat(descriptor).st_size > _LARGE_FILE_BYTES:
        with contextlib.suppress(RuntimeError):  # no thread can be started
            threading.Thread(target=os.close, args=[descriptor], name="tq-remove", daemon=True).start()
            return
    os.close(descriptor)
