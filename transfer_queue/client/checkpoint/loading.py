"""Loads a checkpoint.

Each block of the data file is written to the units as one extent. The controller then swaps in the snapshot in one
step, so a load that fails leaves the store as it was.
"""

import fcntl
import io
import os
from pathlib import Path
from typing import Any

import xxhash

from transfer_queue.client.checkpoint.folder import (
    BLOCK_BYTES,
    DATA_FILE,
    INDEX_FILE,
    Folder,
    FolderLock,
    Index,
    Progress,
    ProgressCounter,
    Summary,
    count_blocks,
    read_index,
    read_summary,
)
from transfer_queue.client.connection import Connection
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.blocking import run
from transfer_queue.client.drivers.steps import Backoff
from transfer_queue.client.session import Session
from transfer_queue.client.write_extents import NoRoom, Staging, write_above_high_water
from transfer_queue.errors import CapacityError, CheckpointError, ExtentsDropped
from transfer_queue.protocol import messages as m

_TRIES = 3
_BLOCKS_AT_ONCE = 16
_FREEING_SECONDS = 2.0  # Rows that were cleared just before the load get this long to leave the units.


class _FileBlock:
    """A block of the data file. It acts as a buffer, so it is read straight to where it is going, and checked there."""

    def __init__(self, file: io.FileIO, number: int, size: int, checksum: int) -> None:
        self._file = file
        self._number = number
        self._size = size
        self._checksum = checksum

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, where: slice) -> Any:
        # A block fills one extent exactly, so the only slices taken are all of it, and the nothing that comes after.
        if where.start is None:
            return self
        return memoryview(b"")

    def copy_to(self, target: memoryview) -> None:
        try:
            size = os.preadv(self._file.fileno(), [target], self._number * BLOCK_BYTES)
        except OSError as error:
            raise CheckpointError(f"{self._file.name} can't be read: {error}") from error
        if size != self._size or xxhash.xxh3_64_intdigest(target) != self._checksum:
            raise CheckpointError(f"{self._file.name} is damaged: block {self._number} does not match its checksum")

    def copy_from(self, source: memoryview) -> None:
        raise TypeError("a checkpoint is only read")


def load(connection: Connection, folder: Folder, timeout: float, progress: Progress | None) -> Summary:
    """Replaces all that the store holds with the folder's checkpoint."""
    read_summary(folder)  # A wrong folder is reported at once, without waiting to connect.
    session, deadline = run(connection.open(timeout))
    with FolderLock(Path(folder), fcntl.LOCK_SH, deadline):
        summary = read_summary(folder)  # A save may have replaced it before the lock was ours.
        generation = Path(folder) / summary.generation
        index = read_index(generation / INDEX_FILE, summary)
        with open(generation / DATA_FILE, "rb", buffering=0) as file:
            blocks = _blocks_of(file, summary, index)
            for tries_left in reversed(range(_TRIES)):
                try:
                    _load_once(session, index, blocks, deadline, ProgressCounter(summary.bytes, progress))
                    break
                except ExtentsDropped:  # A unit was lost after it had been written to.
                    if not tries_left:
                        raise
    return summary


def _blocks_of(file: io.FileIO, summary: Summary, index: Index) -> list[_FileBlock]:
    total = os.fstat(file.fileno()).st_size
    if total != summary.bytes or len(index.checksums) != count_blocks(total):
        raise CheckpointError(f"{file.name} is damaged: it has {total:,} bytes, not {summary.bytes:,}")
    blocks = []
    for number, checksum in enumerate(index.checksums):
        size = min(BLOCK_BYTES, total - number * BLOCK_BYTES)
        blocks.append(_FileBlock(file, number, size, checksum))
    return blocks


def _load_once(
    session: Session, index: Index, blocks: list[_FileBlock], deadline: Deadline, counter: ProgressCounter
) -> None:
    with Staging(session) as staging:
        for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
            some_blocks = blocks[first : first + _BLOCKS_AT_ONCE]
            if not _write_blocks(session, staging, some_blocks, deadline):
                raise CapacityError(
                    f"the checkpoint's {sum(map(len, blocks)):,} bytes don't fit beside what the store holds, which"
                    " stays until a load has succeeded; clear its partitions first, or give it more memory"
                )
            counter.add(sum(map(len, some_blocks)))
        deadline.renew()
        run(session.call(m.LoadSnapshot(bytes(index.snapshot), staging.extents), None, deadline))


def _write_blocks(session: Session, staging: Staging, blocks: list[_FileBlock], deadline: Deadline) -> bool:
    """Returns False if the units have no room for them, even after a short wait."""
    tries = Backoff(Deadline(_FREEING_SECONDS))
    while True:
        deadline.renew()
        try:
            write_above_high_water(session, staging, blocks, deadline)
            return True
        except NoRoom:
            if not run(tries.pause()):
                return False
