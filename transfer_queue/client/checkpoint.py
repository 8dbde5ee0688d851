"""Checkpoints, streamed through the caller. docs/checkpoints.md gives the format."""

import datetime
import fcntl
import json
import os
import re
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from transfer_queue.client.access import Access
from transfer_queue.client.connection import Connection
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.session import Staging
from transfer_queue.client.steps import Backoff, run
from transfer_queue.client.transfers import Missed, NoRoom
from transfer_queue.errors import (
    CapacityError,
    CheckpointError,
    ExtentsDropped,
    InvalidRequest,
    TimedOut,
    UnitUnavailable,
)
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol import snapshot_v1
from transfer_queue.protocol.limits import EXTENT_BYTES, MAX_CONTROLLER_MESSAGE
from transfer_queue.protocol.snapshot import Snapshot
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.buffers import allocate
from transfer_queue.runtime.fork import close_after_fork
from transfer_queue.runtime.workers import CORES, run_each

VERSION = 2
_OLDEST_VERSION = 1
FORMAT = "transfer_queue checkpoint"
BLOCK = EXTENT_BYTES  # the data file has a checksum for each block
Progress = Callable[[int, int], None]  # bytes done, and in all; called from several threads
Folder = str | os.PathLike[str]

_GENERATION = re.compile(r"generation-[0-9a-f]{16}")
_TRIES = 3
_FREEING_SECONDS = 2.0  # for what was cleared just before a load to leave the units
_BLOCKS_AT_ONCE = 16
_LOCK_POLL_SECONDS = 0.05


class Summary(msgspec.Struct):
    """The contents of metadata.json."""

    format: str
    version: int
    created: str
    generation: str
    partitions: dict[str, int]  # rows in each
    bytes: int
    index_checksum: str
    storage_saved: bool
    user_metadata: dict[str, Any]


class _Index(msgspec.Struct):
    image: msgspec.Raw  # an Snapshot, whose addresses are offsets in the data file
    checksums: list[int]


class _Counter:
    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total, self._progress, self._done, self._lock = total, progress, 0, threading.Lock()

    def add(self, size: int) -> None:
        with self._lock:
            self._done += size
            if self._progress:
                self._progress(self._done, self._total)


class _FolderLock:
    """A save removes other generations, so it must not overlap another save or a load."""

    def __init__(self, folder: Path, how: int, deadline: Deadline) -> None:
        self._folder = folder
        self._how = how
        self._deadline = deadline
        self._descriptor: int | None = None

    def __enter__(self) -> None:
        self._descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        close_after_fork.add(self)  # a child's copy of the descriptor would keep the lock
        try:
            while not self._try(self._how | fcntl.LOCK_NB):
                if not self._deadline.left:
                    seconds = self._deadline.seconds
                    raise TimedOut(f"gave up after {seconds:.3g} s: another save or load is using {self._folder}")
                time.sleep(_LOCK_POLL_SECONDS)
        except BaseException:
            self.close()
            raise
        self._deadline.renew()

    def __exit__(self, *_: object) -> None:
        self._try(fcntl.LOCK_UN)
        self.close()

    def _try(self, how: int) -> bool:
        assert self._descriptor is not None
        try:
            fcntl.flock(self._descriptor, how)
        except BlockingIOError:
            return False
        except OSError:  # some network file systems can't lock
            pass
        return True

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class _Hold:
    """Keeps the extents of one instant from being freed, each only until it has been saved."""

    def __init__(self, access: Access) -> None:
        self._session = access.session
        self.number = access.session.new_number()
        self.extents: dict[int, m.StoredExtent] = {}
        self._unread: Counter[int] = Counter()  # bytes, by extent
        self._lock = threading.Lock()

    def expect(self, addresses: c.Ints, sizes: c.Ints) -> None:
        self._unread = Counter(c.bytes_by_extent([np.stack([addresses, sizes], axis=1)]))

    def note_read(self, addresses: c.Ints, sizes: c.Ints) -> None:
        read = c.bytes_by_extent([np.stack([addresses, sizes], axis=1)])
        with self._lock:
            self._unread.subtract(read)
            keys = [self.extents[extent_id].extent_key for extent_id in read if not self._unread[extent_id]]
        if keys:
            self._session.notify(m.ReleaseHold(self.number, keys))

    def release(self) -> None:
        self._session.notify(m.ReleaseHold(self.number))


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_generations(root: Path, but: str | None) -> None:
    for entry in root.iterdir():
        if _GENERATION.fullmatch(entry.name) and entry.name != but:
            shutil.rmtree(entry, ignore_errors=True)


def _remove_leftovers(root: Path) -> None:
    """Those of saves that were killed. They may be taking the room that this one needs."""
    try:
        _remove_generations(root, but=read_summary(root).generation)
    except FileNotFoundError:
        _remove_generations(root, but=None)
    except CheckpointError:  # any of them may be the one that a damaged or newer metadata.json means
        pass


def _write_durably(path: Path, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _check_replaceable(root: Path) -> None:
    """Models and datasets have a metadata.json too. A checkpoint's own may be damaged, or TransferQueue's."""
    path = root / "metadata.json"
    ours = any(_GENERATION.fullmatch(entry.name) for entry in root.iterdir())
    if path.exists() and not ours and b'"storage_saved"' not in path.read_bytes():
        raise InvalidRequest(f"{path} is not a checkpoint's, and a save would replace it; choose another folder")


def save(
    connection: Connection,
    folder: Folder,
    metadata: Mapping[str, Any] | None,
    timeout: float,
    progress: Progress | None,
    skip_lost: bool = False,
) -> Summary:
    try:
        user_metadata = json.loads(json.dumps(dict(metadata or {})))
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"a checkpoint's metadata must be JSON: {error}") from error
    access, deadline = run(connection.open(timeout))
    root = Path(folder)
    root.mkdir(parents=True, exist_ok=True)
    _check_replaceable(root)
    with _FolderLock(root, fcntl.LOCK_EX, deadline):
        _remove_leftovers(root)
        generation = root / f"generation-{secrets.token_hex(8)}"
        try:
            generation.mkdir()
            summary = _save_generation(access, generation, user_metadata, deadline, progress, skip_lost)
            _write_durably(generation / "metadata.json", json.dumps(msgspec.structs.asdict(summary), indent=2).encode())
            _sync_folder(generation)
        except BaseException:
            shutil.rmtree(generation, ignore_errors=True)
            raise
        os.replace(generation / "metadata.json", root / "metadata.json")
        _sync_folder(root)
        _remove_generations(root, but=generation.name)
    return summary


def _save_generation(
    access: Access,
    folder: Path,
    user_metadata: dict[str, Any],
    deadline: Deadline,
    progress: Progress | None,
    skip_lost: bool,
) -> Summary:
    for tries_left in reversed(range(_TRIES)):
        hold = _Hold(access)
        try:
            frozen: m.HeldSnapshot = run(access.call(m.HoldSnapshot(hold.number, skip_lost), m.HeldSnapshot, deadline))
            hold.extents = frozen.extents
            image = msgspec.msgpack.decode(frozen.image, type=Snapshot)
            addresses, sizes = _repack(image)
            checksums = _write_data(access, folder / "data", addresses, sizes, hold, deadline, progress)
            break
        except Missed as missed:  # a unit died, or the controller restarted and forgot the hold
            if not tries_left:
                raise UnitUnavailable(
                    f"the checkpoint was not saved: {missed.silent_unit or 'a unit'} does not answer"
                ) from None
        finally:
            hold.release()
    index = encode(_Index(msgspec.Raw(encode(image)), checksums))
    if len(index) > MAX_CONTROLLER_MESSAGE * 0.99:
        raise CapacityError(f"the rows' keys, tags and shapes take {len(index):,} bytes, more than a load accepts")
    _write_durably(folder / "index", index)
    return Summary(
        format=FORMAT,
        version=VERSION,
        created=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        generation=folder.name,
        partitions={name: len(partition.keys) for name, partition in image.partitions.items()},
        bytes=int(sizes.sum()),
        index_checksum=xxhash.xxh3_64_hexdigest(index),
        storage_saved=True,
        user_metadata=user_metadata,
    )


def _repack(image: Snapshot) -> tuple[c.Ints, c.Ints]:
    """Points the image's cells into a file of only the live bytes. Returns where those bytes are now."""
    packed = [cells for partition in image.partitions.values() for cells in partition.columns.values()]
    addresses, sizes = c.distinct_ranges(list(map(c.lines_of, packed)))
    places = c.starts(sizes)
    for column in packed:
        cells = c.lines_of(column).copy()
        held = cells[:, c.SIZE] > 0
        cells[held, c.ADDRESS] = places[addresses.searchsorted(cells[held, c.ADDRESS])]
        column.data = cells.tobytes()
    return addresses, sizes


def _write_data(
    access: Access,
    path: Path,
    addresses: c.Ints,
    sizes: c.Ints,
    hold: _Hold,
    deadline: Deadline,
    progress: Progress | None,
) -> list[int]:
    total, starts = int(sizes.sum()), c.starts(sizes)
    owner, places, sizes = c.cut(starts, sizes)
    if owner is not None:
        addresses = addresses[owner] + places - starts[owner]
    hold.expect(addresses, sizes)
    edges = places.searchsorted(np.arange(0, total + BLOCK, BLOCK)).tolist()
    checksums, counter, scratch = [0] * -(-total // BLOCK), _Counter(total, progress), threading.local()

    def copy_block(block: int) -> None:
        buffer = scratch.__dict__.get("buffer") or scratch.__dict__.setdefault("buffer", allocate(BLOCK))
        its, data = slice(edges[block], edges[block + 1]), buffer[: min(BLOCK, total - block * BLOCK)]
        deadline.renew()  # the time that the disk takes is not the store's
        access.transfers.read([data], addresses[its], sizes[its], places[its] - block * BLOCK, hold.extents, deadline)
        hold.note_read(addresses[its], sizes[its])
        checksums[block], written = xxhash.xxh3_64_intdigest(data), 0
        while written < len(data):
            written += os.pwrite(file.fileno(), data[written:], block * BLOCK + written)
        if hasattr(os, "posix_fadvise"):  # starts the writing back now, instead of all at the end
            os.posix_fadvise(file.fileno(), block * BLOCK, len(data), os.POSIX_FADV_DONTNEED)
        counter.add(len(data))

    with open(path, "wb", buffering=0) as file:
        run_each(copy_block, range(len(checksums)), min(8, CORES + 1))
        os.fsync(file.fileno())
    return checksums


def read_summary(folder: Folder) -> Summary:
    path = Path(folder) / "metadata.json"
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Checkpoint directory not found: {path.parent}")
    if not path.exists():
        raise FileNotFoundError(f"metadata.json not found in {path.parent}, so it holds no checkpoint")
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


class _Block:
    """A block of the data file, which is read straight into where it is going, and checked there."""

    def __init__(self, file: Any, number: int, size: int, checksum: int) -> None:
        self._file, self._number, self._size, self._checksum = file, number, size, checksum

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, where: slice) -> Any:
        return self if where.start is None else memoryview(b"")  # a block is an extent, so it is never split

    def copy_to(self, target: memoryview) -> None:
        try:
            size = os.preadv(self._file.fileno(), [target], self._number * BLOCK)
        except OSError as error:
            raise CheckpointError(f"{self._file.name} can't be read: {error}") from error
        if size != self._size or xxhash.xxh3_64_intdigest(target) != self._checksum:
            raise CheckpointError(f"{self._file.name} is damaged: block {self._number} does not match its checksum")

    def copy_from(self, source: memoryview) -> None:
        raise TypeError("a checkpoint is only read")


def load(connection: Connection, folder: Folder, timeout: float, progress: Progress | None) -> Summary:
    read_summary(folder)
    access, deadline = run(connection.open(timeout))
    with _FolderLock(Path(folder), fcntl.LOCK_SH, deadline):
        summary = read_summary(folder)
        generation = Path(folder) / summary.generation
        index = _read_index(generation / "index", summary)
        with open(generation / "data", "rb", buffering=0) as file:
            total = os.fstat(file.fileno()).st_size
            if total != summary.bytes or len(index.checksums) != -(-total // BLOCK):
                raise CheckpointError(f"{file.name} is damaged: it has {total:,} bytes, not {summary.bytes:,}")
            blocks = [_Block(file, n, min(BLOCK, total - n * BLOCK), its) for n, its in enumerate(index.checksums)]
            for tries_left in reversed(range(_TRIES)):
                try:
                    with Staging(access.session) as staging:
                        _stage(access, staging, blocks, deadline, _Counter(total, progress))
                        deadline.renew()
                        run(access.call(m.LoadSnapshot(bytes(index.image), staging.extents), None, deadline))
                    break
                except ExtentsDropped:
                    if not tries_left:
                        raise
    return summary


def _read_index(path: Path, summary: Summary) -> _Index:
    data = path.read_bytes()
    if xxhash.xxh3_64_hexdigest(data) != summary.index_checksum:
        raise CheckpointError(f"{path} is damaged: it does not match its checksum")
    try:
        index = msgspec.msgpack.decode(data, type=_Index)
        if summary.version == 1:
            index.image = msgspec.Raw(snapshot_v1.upgrade(bytes(index.image)))
    except (msgspec.DecodeError, RecursionError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(f"{path} is malformed: {error!r}") from error
    return index


def _stage(access: Access, staging: Staging, blocks: list[_Block], deadline: Deadline, counter: _Counter) -> None:
    for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
        some = blocks[first : first + _BLOCKS_AT_ONCE]
        tries = Backoff(Deadline(_FREEING_SECONDS))
        while True:
            try:
                deadline.renew()
                access.transfers.write_above_high_water(staging, some, deadline)
                break
            except NoRoom:
                if not run(tries.pause()):
                    raise CapacityError(
                        f"the checkpoint's {sum(map(len, blocks)):,} bytes don't fit beside what the store holds, which"
                        " stays until a load has succeeded; clear its partitions first, or give it more memory"
                    ) from None
        counter.add(sum(map(len, some)))
