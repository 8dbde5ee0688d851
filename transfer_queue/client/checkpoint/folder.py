"""A checkpoint's folder: its format, and the lock on it. docs/checkpoints.md describes the format in full.

    metadata.json       A `Summary`, which names the current generation.
    generation-…/data   The bytes of all the cells, end to end.
    generation-…/index  An `Index`: the controller's snapshot, and a checksum for each block of the data.

A save writes a new generation, and then replaces metadata.json in one step. So a save that fails leaves the earlier
checkpoint whole.
"""

import fcntl
import json
import os
import re
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from transfer_queue.client.deadline import Deadline
from transfer_queue.errors import CheckpointError, TimedOut
from transfer_queue.protocol import snapshot_v1
from transfer_queue.protocol.limits import EXTENT_BYTES
from transfer_queue.runtime.fork import close_after_fork

Folder = str | os.PathLike[str]
Progress = Callable[[int, int], None]  # Is given the bytes done and the bytes in all, from any of several threads.

FORMAT = "transfer_queue checkpoint"
VERSION = 3
_OLDEST_VERSION = 1

SUMMARY_FILE = "metadata.json"
DATA_FILE = "data"
INDEX_FILE = "index"
BLOCK_BYTES = EXTENT_BYTES  # A load makes one extent of each block.

_GENERATION = re.compile(r"generation-[0-9a-f]{16}")
_LOCK_POLL_SECONDS = 0.05


class Summary(msgspec.Struct):
    """The contents of metadata.json."""

    format: str
    version: int
    created: str
    generation: str
    partitions: dict[str, int]  # The number of rows in each.
    bytes: int
    index_checksum: str
    storage_saved: bool
    user_metadata: dict[str, Any]


class Index(msgspec.Struct):
    """The contents of the index file. The addresses in its encoded `Snapshot` are offsets in the data file."""

    snapshot: msgspec.Raw = msgspec.field(name="image")
    checksums: list[int]


def new_generation_name() -> str:
    return f"generation-{secrets.token_hex(8)}"


def generations_in(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if _GENERATION.fullmatch(entry.name)]


def count_blocks(size: int) -> int:
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES


def read_summary(folder: Folder) -> Summary:
    """Raises FileNotFoundError if the folder holds no checkpoint, and CheckpointError if it can't be used."""
    path = Path(folder) / SUMMARY_FILE
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Checkpoint directory not found: {path.parent}")
    if not path.exists():
        raise FileNotFoundError(f"{SUMMARY_FILE} not found in {path.parent}, so it holds no checkpoint")
    try:
        described = json.loads(path.read_bytes())
        if not isinstance(described, dict) or described.get("format") != FORMAT:
            raise ValueError("it was not written by this package")
        version = described.get("version")
        if version not in range(_OLDEST_VERSION, VERSION + 1):
            raise ValueError(f"it has format version {version!r}, and this release reads up to {VERSION}")
        summary = msgspec.convert(described, Summary)
        if not _GENERATION.fullmatch(summary.generation):
            raise ValueError(f"{summary.generation!r} is not the name of a generation")
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise CheckpointError(f"{path} can't be used: {error}") from error
    return summary


def read_index(path: Path, summary: Summary) -> Index:
    """Checks the index against its checksum, and brings its snapshot up to today's version."""
    data = path.read_bytes()
    if xxhash.xxh3_64_hexdigest(data) != summary.index_checksum:
        raise CheckpointError(f"{path} is damaged: it does not match its checksum")
    try:
        index = msgspec.msgpack.decode(data, type=Index)
        if summary.version == 1:
            index.snapshot = msgspec.Raw(snapshot_v1.upgrade(bytes(index.snapshot)))
    except (msgspec.DecodeError, RecursionError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(f"{path} is malformed: {error!r}") from error
    return index


class ProgressCounter:
    """Adds up the bytes that several threads have copied, and tells the caller's `progress`."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total = total
        self._progress = progress
        self._done = 0
        self._lock = threading.Lock()

    def add(self, size: int) -> None:
        with self._lock:
            self._done += size
            if self._progress:
                self._progress(self._done, self._total)


class FolderLock:
    """A save removes the other generations, so it must not overlap another save or a load. Loads may overlap.

    `mode` is `fcntl.LOCK_EX` or `fcntl.LOCK_SH`.
    """

    def __init__(self, folder: Path, mode: int, deadline: Deadline) -> None:
        self._folder = folder
        self._mode = mode
        self._deadline = deadline
        self._descriptor: int | None = None

    def __enter__(self) -> None:
        self._descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        close_after_fork.add(self)  # A child's copy of the descriptor would keep the lock.
        try:
            while not self._flock(self._mode | fcntl.LOCK_NB):
                if not self._deadline.left:
                    seconds = self._deadline.seconds
                    raise TimedOut(f"gave up after {seconds:.3g} s: another save or load is using {self._folder}")
                time.sleep(_LOCK_POLL_SECONDS)
        except BaseException:
            self.close()
            raise
        self._deadline.renew()

    def __exit__(self, *_: object) -> None:
        self._flock(fcntl.LOCK_UN)
        self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _flock(self, operation: int) -> bool:
        """Returns False if someone else has the lock."""
        assert self._descriptor is not None
        try:
            fcntl.flock(self._descriptor, operation)
        except BlockingIOError:
            return False
        except OSError:  # Some network file systems can't lock, and checkpoints must work there too.
            pass
        return True
