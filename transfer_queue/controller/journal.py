"""What a restarted controller starts from: a snapshot, and the entries written since.

Entries reach the kernel before any answer goes out, so they outlive the process; they are not synced,
because the units' memory would not outlive the host either.
"""

import os
import secrets
import time
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from transfer_queue.controller.catalog import Catalog
from transfer_queue.controller.changes import Entry
from transfer_queue.controller.machine import replay
from transfer_queue.controller.store import Books, Store
from transfer_queue.errors import CheckpointError
from transfer_queue.wire.home import Home
from transfer_queue.wire.image import Image
from transfer_queue.wire.stream import HEADER, framed
from transfer_queue.wire.values import encode

VERSION = 1
# A snapshot is due when replaying would take a few seconds, or the journal has outgrown the state.
_MOST_ENTRIES = 20_000
_LEAST_ENTRIES = 2_000
_LEAST_BYTES = 16 << 20
_CHEAP_SNAPSHOT = 0.01


class _Snapshot(msgspec.Struct):
    version: int
    generation: int
    books: Books
    image: Image


class Journal:
    def __init__(self, home: Home, replicas: int) -> None:
        self._home = home
        self._entries = self._snapshot_bytes = self.nbytes = 0
        self._snapshot_seconds = 0.0
        snapshot = home.load("snapshot", _Snapshot)
        if snapshot is None:
            self.store, self._generation = Store(Books(secrets.randbits(62), Catalog(replicas))), 0
        elif snapshot.version != VERSION:
            raise CheckpointError(f"the journal in {home.path} has version {snapshot.version}, not {VERSION}")
        else:
            self.store, self._generation = Store(snapshot.books, snapshot.image), snapshot.generation
            for entry in self._read():
                replay(self.store, entry)
        self.recovered = snapshot is not None
        self._file = self._open()
        self._file.truncate(self.nbytes)  # the last entry may be torn; it was never answered
        if snapshot is None:
            self._take_snapshot()

    def append(self, entries: list[Entry]) -> None:
        data = b"".join(framed(encode(entry)) for entry in entries)
        self._file.write(data)
        self._file.flush()
        self._entries += len(entries)
        self.nbytes += len(data)

    def compact_if_due(self) -> None:
        most = _LEAST_ENTRIES if self._snapshot_seconds < _CHEAP_SNAPSHOT else _MOST_ENTRIES
        if self._entries > most or self.nbytes > max(_LEAST_BYTES, self._snapshot_bytes):
            self._take_snapshot()

    def close(self) -> None:
        self._file.close()

    def _open(self) -> BinaryIO:
        return open(self._home.path / f"journal-{self._generation}", "ab")

    def _read(self) -> Iterator[Entry]:
        path, decode = self._home.path / f"journal-{self._generation}", msgspec.msgpack.Decoder(Entry).decode
        data = memoryview(path.read_bytes() if path.exists() else b"")
        while (start := self.nbytes + HEADER.size) <= len(data):
            end = start + HEADER.unpack_from(data, self.nbytes)[0]
            if end > len(data):
                return
            yield decode(data[start:end])
            self._entries, self.nbytes = self._entries + 1, end

    def _take_snapshot(self) -> None:
        started = time.monotonic()
        self._generation += 1
        self._home.save("snapshot", _Snapshot(VERSION, self._generation, self.store.books, self.store.image()))
        self._file.close()
        for path in self._home.path.glob("journal-*"):
            path.unlink()
        self._file, self._entries, self.nbytes = self._open(), 0, 0
        self._snapshot_bytes = os.path.getsize(self._home.path / "snapshot")
        self._snapshot_seconds = time.monotonic() - started
