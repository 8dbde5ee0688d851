"""Saves a checkpoint.

The controller takes a snapshot, and holds the extents that it refers to. This process then copies the cells' bytes from
the units to the data file, and releases each extent as soon as it is saved. Other clients work on meanwhile.
"""

import datetime
import fcntl
import json
import os
import shutil
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from transfer_queue.client.checkpoint.folder import (
    BLOCK_BYTES,
    DATA_FILE,
    FORMAT,
    INDEX_FILE,
    SUMMARY_FILE,
    VERSION,
    Folder,
    FolderLock,
    Index,
    Progress,
    ProgressCounter,
    Summary,
    count_blocks,
    generations_in,
    new_generation_name,
    read_summary,
)
from transfer_queue.client.connection import Connection
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.blocking import run
from transfer_queue.client.read_extents import ExtentMissing, read_ranges
from transfer_queue.client.session import Session
from transfer_queue.errors import CapacityError, CheckpointError, InvalidRequest, UnitUnavailable
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.limits import MAX_CONTROLLER_MESSAGE
from transfer_queue.protocol.snapshot import Snapshot
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.buffers import allocate
from transfer_queue.runtime.workers import CORES, run_each

_TRIES = 3
_THREADS = min(8, CORES + 1)
# A load sends the snapshot to the controller in one message, which also lists the extents.
_MOST_INDEX_BYTES = 0.99 * MAX_CONTROLLER_MESSAGE


def save(
    connection: Connection,
    folder: Folder,
    metadata: Mapping[str, Any] | None,
    timeout: float,
    progress: Progress | None,
    skip_lost: bool = False,
) -> Summary:
    """Saves the whole store as it is at one instant, in place of any checkpoint that the folder has."""
    try:
        user_metadata = json.loads(json.dumps(dict(metadata or {})))
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"a checkpoint's metadata must be JSON: {error}") from error
    session, deadline = run(connection.open(timeout))
    root = Path(folder)
    root.mkdir(parents=True, exist_ok=True)
    _check_replaceable(root)
    with FolderLock(root, fcntl.LOCK_EX, deadline):
        _remove_leftovers(root)
        generation = root / new_generation_name()
        try:
            generation.mkdir()
            summary = _save_generation(session, generation, user_metadata, deadline, progress, skip_lost)
            summary_text = json.dumps(msgspec.structs.asdict(summary), indent=2)
            _write_durably(generation / SUMMARY_FILE, summary_text.encode())
            _sync_folder(generation)
        except BaseException:
            shutil.rmtree(generation, ignore_errors=True)
            raise
        os.replace(generation / SUMMARY_FILE, root / SUMMARY_FILE)
        _sync_folder(root)
        _remove_generations(root, keep=generation.name)
    return summary


def _check_replaceable(root: Path) -> None:
    """Refuses a folder whose metadata.json belongs to something else, such as a model or a dataset."""
    path = root / SUMMARY_FILE
    if not path.exists():
        return
    if generations_in(root):  # The file is ours, even if it is damaged.
        return
    if b'"storage_saved"' in path.read_bytes():  # TransferQueue's own checkpoints have this key too.
        return
    raise InvalidRequest(f"{path} is not a checkpoint's, and a save would replace it; choose another folder")


def _remove_leftovers(root: Path) -> None:
    """Removes the generations of saves that were killed. They may be taking the room that this save needs."""
    try:
        _remove_generations(root, keep=read_summary(root).generation)
    except FileNotFoundError:
        _remove_generations(root, keep=None)
    except CheckpointError:  # The summary is damaged or from a later release, and might mean any of them.
        pass


def _remove_generations(root: Path, keep: str | None) -> None:
    for generation in generations_in(root):
        if generation.name != keep:
            shutil.rmtree(generation, ignore_errors=True)


class _SnapshotHold:
    """Keeps the extents of a snapshot from being freed, each only until it has been saved."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._number = session.new_number()
        self.extents: dict[int, m.StoredExtent] = {}
        self._unread_bytes: Counter[int] = Counter()  # By extent id.
        self._lock = threading.Lock()

    def take_snapshot(self, skip_lost: bool, deadline: Deadline) -> Snapshot:
        request = m.HoldSnapshot(self._number, skip_lost)
        held: m.HeldSnapshot = run(self._session.call(request, m.HeldSnapshot, deadline))
        self.extents = held.extents
        return msgspec.msgpack.decode(held.snapshot, type=Snapshot)

    def expect(self, addresses: c.Ints, sizes: c.Ints) -> None:
        """Notes all the ranges that will be read."""
        self._unread_bytes = Counter(_bytes_by_extent(addresses, sizes))

    def note_read(self, addresses: c.Ints, sizes: c.Ints) -> None:
        """Releases the extents of which these ranges were the last."""
        read = _bytes_by_extent(addresses, sizes)
        with self._lock:
            self._unread_bytes.subtract(read)
            saved = [self.extents[extent_id].extent_key for extent_id in read if not self._unread_bytes[extent_id]]
        if saved:
            self._session.notify(m.ReleaseHold(self._number, saved))

    def release(self) -> None:
        self._session.notify(m.ReleaseHold(self._number))


def _bytes_by_extent(addresses: c.Ints, sizes: c.Ints) -> dict[int, int]:
    return c.bytes_by_extent([np.stack([addresses, sizes], axis=1)])


def _save_generation(
    session: Session,
    generation: Path,
    user_metadata: dict[str, Any],
    deadline: Deadline,
    progress: Progress | None,
    skip_lost: bool,
) -> Summary:
    """Writes the data file and the index, and returns the summary that describes them."""
    for tries_left in reversed(range(_TRIES)):
        hold = _SnapshotHold(session)
        try:
            snapshot = hold.take_snapshot(skip_lost, deadline)
            addresses, sizes = _point_into_data_file(snapshot)
            checksums = _write_data(session, generation / DATA_FILE, addresses, sizes, hold, deadline, progress)
            break
        except ExtentMissing as missing:  # A unit died, or the controller restarted and forgot the hold.
            if not tries_left:
                culprit = missing.silent_unit or "a unit"
                raise UnitUnavailable(f"the checkpoint was not saved: {culprit} does not answer") from None
        finally:
            hold.release()

    index = encode(Index(msgspec.Raw(encode(snapshot)), checksums))
    if len(index) > _MOST_INDEX_BYTES:
        raise CapacityError(f"the rows' keys, tags and shapes take {len(index):,} bytes, more than a load accepts")
    _write_durably(generation / INDEX_FILE, index)
    return Summary(
        format=FORMAT,
        version=VERSION,
        created=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        generation=generation.name,
        partitions={name: len(c.ints(partition.ids)) for name, partition in snapshot.partitions.items()},
        bytes=int(sizes.sum()),
        index_checksum=xxhash.xxh3_64_hexdigest(index),
        storage_saved=True,
        user_metadata=user_metadata,
    )


def _point_into_data_file(snapshot: Snapshot) -> tuple[c.Ints, c.Ints]:
    """Changes each cell's address to its offset in the data file. Returns the store's ranges that make up that file."""
    columns: list[m.Cells] = []
    for partition in snapshot.partitions.values():
        columns += partition.columns.values()
    addresses, sizes = c.distinct_ranges([c.lines_of(column) for column in columns])
    file_offsets = c.starts(sizes)
    for column in columns:
        cells = c.lines_of(column).copy()
        has_bytes = cells[:, c.SIZE] > 0
        cells[has_bytes, c.ADDRESS] = file_offsets[addresses.searchsorted(cells[has_bytes, c.ADDRESS])]
        column.data = cells.tobytes()
    return addresses, sizes


def _write_data(
    session: Session,
    path: Path,
    addresses: c.Ints,
    sizes: c.Ints,
    hold: _SnapshotHold,
    deadline: Deadline,
    progress: Progress | None,
) -> list[int]:
    """Copies these ranges of the store, end to end, to the file. Returns the checksum of each block."""
    total = int(sizes.sum())
    # The ranges are cut where the file's blocks end, so that each block can be copied by itself.
    uncut_offsets = c.starts(sizes)
    origins, file_offsets, sizes = c.cut(uncut_offsets, sizes)
    if origins is not None:
        addresses = addresses[origins] + file_offsets - uncut_offsets[origins]
    hold.expect(addresses, sizes)
    first_range_of_block = file_offsets.searchsorted(np.arange(0, total + BLOCK_BYTES, BLOCK_BYTES)).tolist()

    checksums = [0] * count_blocks(total)
    counter = ProgressCounter(total, progress)
    this_thread = threading.local()

    def copy_block(number: int) -> None:
        if not hasattr(this_thread, "buffer"):
            this_thread.buffer = allocate(BLOCK_BYTES)
        start = number * BLOCK_BYTES
        block = this_thread.buffer[: min(BLOCK_BYTES, total - start)]
        its = slice(first_range_of_block[number], first_range_of_block[number + 1])
        deadline.renew()  # The time that the disk takes is not the store's.
        read_ranges(session, [block], addresses[its], sizes[its], file_offsets[its] - start, hold.extents, deadline)
        hold.note_read(addresses[its], sizes[its])
        checksums[number] = xxhash.xxh3_64_intdigest(block)
        _write_block(file.fileno(), block, start)
        counter.add(len(block))

    with open(path, "wb", buffering=0) as file:
        run_each(copy_block, range(len(checksums)), _THREADS)
        os.fsync(file.fileno())
    return checksums


def _write_block(descriptor: int, block: memoryview, start: int) -> None:
    written = 0
    while written < len(block):
        written += os.pwrite(descriptor, block[written:], start + written)
    if hasattr(os, "posix_fadvise"):  # This starts the writing to disk now, instead of all at the end.
        os.posix_fadvise(descriptor, start, len(block), os.POSIX_FADV_DONTNEED)


def _write_durably(path: Path, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
