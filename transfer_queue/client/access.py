"""Puts and gets of columns, with their retries. Nothing here needs torch."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from transfer_queue.client.deadline import Deadline
from transfer_queue.client.session import Session, Staging
from transfer_queue.client.settings import ClientSettings
from transfer_queue.client.steps import Backoff, MergeablePut, Op, Point
from transfer_queue.client.transfers import TARGET_BITS, Missed, NoRoom, Transfers
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.columns import Column, arrange
from transfer_queue.errors import (
    Aborted,
    CapacityError,
    ExtentsDropped,
    InvalidRequest,
    TimedOut,
    UnitUnavailable,
    some,
)
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import ADDRESS, SIZE, Ints
from transfer_queue.protocol.limits import EXTENT_BITS, EXTENT_BYTES, MAX_PUT_ROWS
from transfer_queue.runtime import buffers
from transfer_queue.runtime.buffers import Buffer

if TYPE_CHECKING:
    pass

T = TypeVar("T")
Allocator = Callable[[str, Ints, int, int], Buffer]
Described = dict[str, tuple[Ints, int]]  # each field's cells, and the axes on which its whole column varies

# A unit that has died is known to be lost well within this; one that is only slow gets this long.
_UNIT_PATIENCE = 10.0
MOST_MERGED_ROWS = 64


@dataclass(slots=True)
class Target:
    """Some rows, by partition. `positions` says where each partition's rows stand among them all."""

    rows: list[m.Selection]
    positions: list[Ints] | None = None
    epoch: int | None = None
    leases: Sequence[int] = ()  # that the rows were handed out under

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


def check_row_count(rows: int) -> None:
    if rows > MAX_PUT_ROWS:
        raise InvalidRequest(f"a put has {rows:,} rows; the limit is {MAX_PUT_ROWS:,}")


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

    # Writing

    def put(self, target: Target, batch: Batch, deadline: Deadline, wait: bool = True) -> Op[list[m.Written]]:
        """The batch's tags must be wrapped already."""
        started = time.monotonic()
        check_row_count(batch.size)
        described, parts = _lay_out(batch)
        puts = _puts(target, batch.size, described, batch.tags)
        commit = m.Commit(puts, [], target.epoch, wait, can_write_again=True, leases=list(target.leases))
        tries = Backoff(deadline)
        while True:
            try:
                with Staging(self.session) as staging:
                    yield from self.stage(staging, parts, target.rows if wait else None, deadline)
                    commit.extents = staging.extents
                    written: list[m.Written] = yield from self.call(commit, list[m.Written], deadline)
                break
            except ExtentsDropped as error:
                if not (yield from tries.pause()):
                    raise UnitUnavailable(f"a put into {target.rows[0].partition!r} failed: {error}") from error
            if wait:
                yield from self.call(m.AwaitAdmission(commit), None, tries.deadline)
        self.session.record_time("put", started)
        return written

    def put_rows(self, partition: str, batch: Batch, deadline: Deadline) -> Op[m.Written]:
        """New rows, or rows by key. A small put on an event loop may be merged with others."""
        if batch.size <= MOST_MERGED_ROWS and (nbytes := batch.nbytes) <= EXTENT_BYTES // 4:
            # Merged puts share a deadline, so they must be from the same second.
            group = partition, batch.keys is None, tuple(batch.columns), deadline.second
            together = functools.partial(self._put_together, partition, deadline)
            merged: m.Written | None = yield MergeablePut(group, batch.keys or (), nbytes, batch, together)
            if merged is not None:
                return merged
        else:
            yield Point.ALONE
        return (yield from self.put(_new_rows(partition, batch), batch, deadline))[0]

    def _put_together(self, partition: str, deadline: Deadline, batches: list[Batch]) -> Op[list[m.Written] | None]:
        """None if any of them is refused, must wait or is cancelled: each then goes alone, and meets its own fate."""
        joined = Batch.concat(batches)
        try:
            (whole,) = yield from self.put(_new_rows(partition, joined), joined, deadline, wait=False)
        except (InvalidRequest, CapacityError, Aborted):
            return None
        results, first = [], 0
        for batch in batches:
            end = first + batch.size
            fields = {field: present and present[first:end] for field, present in whole.fields.items()}
            ids, tags = whole.ids[8 * first : 8 * end], whole.tags and whole.tags[first:end]
            results.append(m.Written(whole.epoch, ids, fields, whole.varying, tags))
            first = end
        return results

    def put_batches(self, partition: str, batches: Iterable[Batch], deadline: Deadline) -> Op[m.Amount]:
        """Copies each batch in as it comes, and commits them all at once."""
        outlines = []
        amount = m.Amount(0, 0)
        with Staging(self.session) as staging:
            for batch in filter(lambda batch: batch.size, batches):
                deadline.renew()  # the time that the batch took to come was the caller's
                amount.rows += batch.size
                amount.bytes += batch.nbytes
                check_row_count(amount.rows)
                described, parts = _lay_out(batch, len(staging.extents) << EXTENT_BITS)
                yield from self.stage(staging, parts, _new_rows(partition, batch).rows, deadline)
                columns = {field: Column(cells, []) for field, cells in described.items()}
                outlines.append(Batch(batch.size, columns, batch.keys, batch.tags))
            if not outlines:
                return amount
            whole = Batch.concat(outlines)
            described = {field: column.cells for field, column in whole.columns.items()}
            (put,) = _puts(_new_rows(partition, whole), whole.size, described, whole.tags)
            if whole.keys is not None and 0 < whole.keys.count(None) < whole.size:
                put.has_key = bytes(key is not None for key in whole.keys)
            deadline.renew()
            yield from self.call(m.Commit([put], staging.extents), list[m.Written], deadline)
        return amount

    def stage(
        self, staging: Staging, parts: list[Buffer], rows: list[m.Selection] | None, deadline: Deadline
    ) -> Op[None]:
        """Writes extents for these rows, waiting for room; with None for the rows, it does not wait."""
        if not parts:
            return
        if not self.session.is_up:  # what is written meanwhile may not be let in
            yield from self.session.await_link(deadline)
        tries = Backoff(deadline)
        with contextlib.suppress(NoRoom):
            return self.transfers.write(staging, parts, {}, deadline)
        size = sum(map(len, parts))
        if rows is None:
            raise CapacityError(f"no unit has room for {size:,} bytes")
        request = m.AwaitSpace(rows, size, held=sum(extent.size for extent in staging.extents))
        while (yield from tries.pause()):
            request.ticket = self.session.new_number()
            try:
                limits: dict[int, int] = yield from self.call(request, dict[int, int], tries.deadline)
                deadline.renew()
                with contextlib.suppress(NoRoom):
                    return self.transfers.write(staging, parts, limits, deadline)
            finally:
                self.session.notify(m.ReturnTicket(request.ticket))
            request.again = True
        raise CapacityError(f"no unit has room for {size:,} bytes of {rows[0].partition!r}")

    # Reading

    def get(
        self,
        target: Target,
        fields: list[str] | None,
        deadline: Deadline,
        choose: Callable[[Described], Described],
        allocate: Allocator = lambda field, cells, varying, size: buffers.allocate(size),
        with_labels: bool = False,
    ) -> Op[Batch]:
        """`choose` says which of the fields to read, or raises. Labels are for rows of one partition."""
        started = time.monotonic()
        tries = Backoff(deadline)
        request = m.Locate(target.rows, fields, target.epoch, with_labels=with_labels)
        try:
            while True:
                located: m.Located = yield from self.call(request, m.Located, deadline)
                try:
                    columns = self._read(choose(target.describe(located.rows)), located.extents, allocate, deadline)
                    break
                except Missed as missed:
                    patient = missed.silent_unit is None or time.monotonic() < started + _UNIT_PATIENCE
                    if not (patient and (yield from tries.pause())):
                        raise _unread(target, missed) from None
                # Some of what was copied may be older than the rest, so everything is read again. This time the
                # extents are held, or a row that is overwritten often could outrun a long read for ever.
                request.hold = request.hold or self.session.new_number()
        finally:
            if request.hold:
                self.session.notify(m.ReleaseHold(request.hold))
        self.session.record_time("get", started)
        rows = located.rows[0]
        batch = Batch(sum(len(some.ids) for some in located.rows) // 8, columns, rows.keys)
        batch.tags = None if rows.tags is None else [tag or {} for tag in rows.tags]
        return batch

    def _read(
        self, described: Described, extents: dict[int, m.StoredExtent], allocate: Allocator, deadline: Deadline
    ) -> dict[str, Column]:
        columns, ranges = {}, []
        if described and len(next(iter(described.values()))[0]) == 1:
            return self._read_row(described, extents, allocate, deadline)
        for index, (field, (stored, varying)) in enumerate(described.items()):
            cells = stored.copy()
            addresses, sizes, places, size = arrange(cells)
            columns[field] = Column(cells, [allocate(field, stored, varying, size)], varying)
            ranges.append((addresses, sizes, places + (index << TARGET_BITS)))
        if ranges:
            addresses, sizes, places = ranges[0] if len(ranges) == 1 else map(np.concatenate, zip(*ranges))
            self.transfers.read(
                [column.parts[0] for column in columns.values()], addresses, sizes, places, extents, deadline
            )
        return columns

    def _read_row(
        self, described: Described, extents: dict[int, m.StoredExtent], allocate: Allocator, deadline: Deadline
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
        self.transfers.fill(wanted, extents, deadline)
        return columns


def _unread(target: Target, missed: Missed) -> Exception:
    rows = target.rows[0]
    named = f"{some(rows.keys or c.ints(rows.ids or b'').tolist())} of {rows.partition!r}"
    if missed.silent_unit is None:
        return TimedOut(f"rows {named} kept changing while they were read")
    return UnitUnavailable(f"{missed.silent_unit!r} does not answer, and has the only copy of some of rows {named}")
