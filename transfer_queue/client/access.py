"""Puts and gets of columns, with their retries. Nothing here needs torch."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from transfer_queue.client.session import Session
from transfer_queue.client.settings import ClientSettings
from transfer_queue.client.steps import Backoff, Offer, Op, Point
from transfer_queue.client.transfers import TARGET_BITS, Missed, NoRoom, Transfers
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.columns import Column, arrange
from transfer_queue.errors import CapacityError, ExtentsDropped, InvalidRequest, TimedOut, UnitUnavailable, some
from transfer_queue.wire import buffers
from transfer_queue.wire import cells as c
from transfer_queue.wire import messages as m
from transfer_queue.wire.buffers import Buffer
from transfer_queue.wire.cells import ADDRESS, SIZE, Ints
from transfer_queue.wire.limits import EXTENT_BITS, EXTENT_BYTES

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
Allocator = Callable[[str, Ints, int, int], Buffer]
Described = dict[str, tuple[Ints, int]]  # each field's cells, and the axes on which its whole column varies

# A unit that has died is known to be lost well within this; one that is only slow gets this long.
_UNIT_PATIENCE = 10.0


@dataclass(slots=True)
class Target:
    """Some rows, by partition. `positions` says where each partition's rows stand among them all."""

    rows: list[m.Selection]
    positions: list[Ints] | None = None
    epoch: int | None = None

    @classmethod
    def of_ids(cls, ids: Sequence[int], partitions: Sequence[str], epoch: int | None) -> "Target":
        array, names = np.array(ids, np.int64), dict.fromkeys(partitions)
        if len(names) == 1:
            return cls([m.Selection(partitions[0], ids=array.tobytes())], None, epoch)
        codes = np.fromiter(map({name: code for code, name in enumerate(names)}.__getitem__, partitions), np.int64)
        positions = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
        return cls([m.Selection(name, ids=array[at].tobytes()) for name, at in zip(names, positions)], positions, epoch)

    def describe(self, located: list[m.Rows]) -> Described:
        if self.positions is None:
            return {field: (c.unpack(cells), cells.varying) for field, cells in located[0].columns.items()}
        described: Described = {}
        size = sum(map(len, self.positions))
        for rows, positions in zip(located, self.positions):
            for field, packed in rows.columns.items():
                cells, varying = described.get(field) or (Column.absent(size).cells, 0)
                cells = c.widen(cells, packed.width)
                cells[positions, : packed.width] = c.unpack(packed)
                described[field] = cells, varying | packed.varying
        return described


def _lay_out(batch: Batch, at: int = 0) -> tuple[dict[str, Ints], list[Buffer]]:
    """The batch's columns end to end, from this address."""
    described: dict[str, Ints] = {}
    parts: list[Buffer] = []
    for field, column in batch.columns.items():
        cells = described[field] = column.cells.copy() if at else column.cells
        if at:
            cells[:, ADDRESS] += at
        parts += column.parts
        at += column.nbytes
    return described, parts


def _puts(target: Target, size: int, described: Mapping[str, Ints], tags: Sequence[m.Tag] | None) -> list[m.Put]:
    if target.positions is None:
        packed = {field: c.pack_briefly(cells) for field, cells in described.items()}
        return [m.Put(target.rows[0], size, packed, None if tags is None else list(tags))]
    return [
        m.Put(rows, len(at), {f: c.pack(cells[at]) for f, cells in described.items()}, tags and [tags[i] for i in at])  # type: ignore[arg-type]
        for rows, at in zip(target.rows, target.positions)
    ]


def _new_rows(partition: str, batch: Batch) -> Target:
    keys = [key for key in batch.keys or () if key is not None]
    if not keys:
        return Target([m.Selection(partition)])
    return Target([m.Selection(partition, keys)])


class Access:
    """One process's connection to a deployment."""

    def __init__(self, session: Session, overrides: Mapping[str, Any]) -> None:
        self.session, self.call = session, session.call
        settings = ClientSettings.of(session.config, overrides)
        self.transfers = Transfers(session, settings)
        self.adopt(settings)

    def adopt(self, settings: ClientSettings) -> None:
        self.settings = self.transfers.settings = settings
        self.session.may_use_streams = settings.transport == "auto"

    # Writing

    def put(self, target: Target, batch: Batch, timeout: float, wait: bool = True) -> Op[list[m.Written]]:
        """The batch's tags must be wrapped already."""
        started, tries = time.monotonic(), Backoff(timeout)
        described, parts = _lay_out(batch)
        commit = m.Commit(_puts(target, batch.size, described, batch.tags), [], target.epoch, wait, True)
        while True:
            commit.extents = yield from self.stage(parts, target.rows if wait else None, timeout)
            try:
                written: list[m.Written] = yield from self.commit(commit, list[m.Written], timeout)
            except ExtentsDropped as error:
                if not (yield from tries.pause()):
                    raise UnitUnavailable(f"a put into {target.rows[0].partition!r} failed: {error}") from error
                if wait:
                    yield from self.call(m.AwaitAdmission(commit), None, tries.left)
            else:
                self.session.record_time("put", started)
                return written

    def put_rows(self, partition: str, batch: Batch, timeout: float) -> Op[m.Written]:
        """New rows, or rows by key. A small put on an event loop may be merged with others."""
        if batch.size <= 64 and (nbytes := batch.nbytes) <= EXTENT_BYTES // 4:
            group = self, partition, batch.keys is None, tuple(batch.columns)
            merged: m.Written | None = yield Offer(
                group, batch.keys or (), nbytes, batch, lambda batches: self._put_together(partition, batches, timeout)
            )
            if merged is not None:
                return merged
        else:
            yield Point.ALONE
        return (yield from self.put(_new_rows(partition, batch), batch, timeout))[0]

    def _put_together(self, partition: str, batches: list[Batch], timeout: float) -> Op[list[m.Written] | None]:
        """None if any of them might be refused, or have to wait: each then goes alone, and meets its own fate."""
        joined = Batch.concat(batches)
        try:
            (whole,) = yield from self.put(_new_rows(partition, joined), joined, timeout, wait=False)
        except (InvalidRequest, CapacityError):
            return None
        results, first = [], 0
        for batch in batches:
            end = first + batch.size
            fields = {field: present and present[first:end] for field, present in whole.fields.items()}
            ids, tags = whole.ids[8 * first : 8 * end], whole.tags and whole.tags[first:end]
            results.append(m.Written(whole.epoch, ids, fields, whole.varying, tags))
            first = end
        return results

    def put_stream(self, partition: str, batches: Iterable[Batch], timeout: float) -> Op[m.Amount]:
        """Copies each batch in as it comes, and commits them all at once."""
        extents: list[m.Stored] = []
        outlines, size = [], 0
        try:
            for batch in filter(lambda batch: batch.size, batches):
                described, parts = _lay_out(batch, len(extents) << EXTENT_BITS)
                extents += yield from self.stage(parts, _new_rows(partition, batch).rows, timeout, extents)
                columns = {field: Column(cells, []) for field, cells in described.items()}
                outlines.append(Batch(batch.size, columns, batch.keys, batch.tags))
                size += batch.nbytes
            if not outlines:
                return m.Amount(0, 0)
            whole = Batch.concat(outlines)
            described = {field: column.cells for field, column in whole.columns.items()}
            commit = m.Commit(_puts(_new_rows(partition, whole), whole.size, described, whole.tags), extents)
            if whole.keys is not None and 0 < whole.keys.count(None) < whole.size:
                commit.puts[0].has_key = bytes(key is not None for key in whole.keys)
        except BaseException:
            self.transfers.abandon(extents)
            raise
        yield from self.commit(commit, list[m.Written], timeout)
        return m.Amount(whole.size, size)

    def stage(
        self, parts: list[Buffer], rows: list[m.Selection] | None, timeout: float, held: Sequence[m.Stored] = ()
    ) -> Op[list[m.Stored]]:
        """Writes extents for these rows, waiting for room; with None for the rows, it does not wait."""
        reserve, tries = 0.0, Backoff(timeout)
        while parts:
            try:
                return self.transfers.write(parts, reserve, timeout, len(held))
            except NoRoom:
                size, kept = sum(map(len, parts)), sum(extent.size for extent in held)
            if rows is not None:
                reserve = yield from self.call(m.AwaitSpace(rows, size, kept, reserve), float, tries.left)
            if rows is None or not (yield from tries.pause()):
                raise CapacityError(
                    f"no unit has room for {size:,} bytes" + (f" of {rows[0].partition!r}" if rows else "")
                )
        return []

    def commit(self, request: m.Commit | m.Moved | m.Restore, reply: "TypeForm[T]", timeout: float) -> Op[T]:
        try:
            yield Point.CHECK  # a caller that gave up may have changed its buffers while they were read
            return (yield from self.call(request, reply, timeout))
        except BaseException:
            self.transfers.abandon(request.extents)  # the controller ignores this if the commit did happen
            raise

    # Reading

    def get(
        self,
        target: Target,
        fields: list[str] | None,
        timeout: float,
        choose: Callable[[Described], Described],
        allocate: Allocator = lambda field, cells, varying, size: buffers.allocate(size),
        with_labels: bool = False,
    ) -> Op[Batch]:
        """`choose` says which of the fields to read, or raises. Labels are for rows of one partition."""
        started, tries = time.monotonic(), Backoff(timeout)
        request = m.Locate(target.rows, fields, target.epoch, with_labels=with_labels)
        try:
            while True:
                located: m.Located = yield from self.call(request, m.Located, timeout)
                try:
                    columns = self._read(choose(target.describe(located.rows)), located.extents, allocate, timeout)
                    break
                except Missed as missed:
                    patient = missed.silent_unit is None or time.monotonic() < started + _UNIT_PATIENCE
                    if not (patient and (yield from tries.pause())):
                        raise _unread(target, missed) from None
                # Some of what was copied may be older than the rest, so everything is read again. This time the
                # extents are held, or a row that is overwritten often could outrun a long read for ever.
                request.hold = request.hold or self.session.new_hold()
        finally:
            if request.hold:
                self.session.notify(m.Thaw(request.hold))
        self.session.record_time("get", started)
        rows = located.rows[0]
        batch = Batch(sum(len(some.ids) for some in located.rows) // 8, columns, rows.keys)
        batch.tags = None if rows.tags is None else [tag or {} for tag in rows.tags]
        return batch

    def _read(
        self, described: Described, extents: dict[int, m.Stored], allocate: Allocator, timeout: float
    ) -> dict[str, Column]:
        columns, ranges = {}, []
        if described and len(next(iter(described.values()))[0]) == 1:
            return self._read_row(described, extents, allocate, timeout)
        for index, (field, (stored, varying)) in enumerate(described.items()):
            cells = stored.copy()
            addresses, sizes, places, size = arrange(cells)
            columns[field] = Column(cells, [allocate(field, stored, varying, size)], varying)
            ranges.append((addresses, sizes, places + (index << TARGET_BITS)))
        if ranges:
            addresses, sizes, places = ranges[0] if len(ranges) == 1 else map(np.concatenate, zip(*ranges))
            self.transfers.read(
                [column.parts[0] for column in columns.values()], addresses, sizes, places, extents, timeout
            )
        return columns

    def _read_row(
        self, described: Described, extents: dict[int, m.Stored], allocate: Allocator, timeout: float
    ) -> dict[str, Column]:
        """One cell needs no arranging, and numpy's fixed costs would be most of a small get."""
        columns, wanted = {}, []
        for field, (stored, varying) in described.items():
            cells = stored.copy()
            address, size = cells.item(ADDRESS), cells.item(SIZE)
            cells[0, ADDRESS], buffer = 0, allocate(field, stored, varying, size)
            columns[field] = Column(cells, [buffer], varying)
            if size:
                wanted.append((buffer, address))
        self.transfers.fill(wanted, extents, timeout)
        return columns


def _unread(target: Target, missed: Missed) -> Exception:
    rows = target.rows[0]
    named = f"{some(rows.keys or c.ints(rows.ids or b'').tolist())} of {rows.partition!r}"
    if missed.silent_unit is None:
        return TimedOut(f"rows {named} kept changing while they were read")
    return UnitUnavailable(f"{missed.silent_unit!r} does not answer, and has the only copy of some of rows {named}")
