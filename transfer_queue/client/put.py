"""A put: lay the columns end to end, write them to units as extents, and commit them at the controller.

Readers see nothing before the commit, and all of the put after it. If no unit has room for the extents, the put waits
for a ticket, which is room that the controller keeps for it. Tags must have been through `wrap_tags` already.
"""

import contextlib
import functools
import mmap
import time
from collections.abc import Iterable, Mapping, Sequence

from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.steps import Backoff, Marker, MergeablePut, Op
from transfer_queue.client.row_set import RowSet
from transfer_queue.client.session import Session
from transfer_queue.client.write_extents import NoRoom, Staging, add_missing_copies, write_extents
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.column import Column
from transfer_queue.errors import Aborted, CapacityError, ExtentsDropped, InvalidRequest, UnitUnavailable
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import ADDRESS, Ints
from transfer_queue.protocol.limits import EXTENT_BITS, EXTENT_BYTES, MAX_PUT_ROWS
from transfer_queue.runtime.buffers import Buffer

# A put that is larger than either of these is never merged with others.
MOST_MERGED_ROWS = 64
_MOST_MERGED_BYTES = EXTENT_BYTES // 4

_ROW_ID_BYTES = 8
# The controller may refuse a commit for a change of units that this process has yet to hear of.
_SECONDS_TO_HEAR_OF_UNITS = 5.0

# A large column starts on a page, so that a get can map it together with those of other puts (`mapped_reads.py`).
_SMALLEST_ALIGNED = 256 << 10
_PAGE = mmap.PAGESIZE
_PADDING = memoryview(bytes(_PAGE))


def put(session: Session, rows: RowSet, batch: Batch, deadline: Deadline, wait: bool = True) -> Op[list[m.Written]]:
    """Writes the batch to these rows, and returns what the commit made of each partition's.

    Without `wait`, it raises CapacityError where it would have waited for room.
    """
    started = time.monotonic()
    _check_row_count(batch.size)
    cells, parts = _lay_out(batch)
    puts = _describe_puts(rows, batch.size, cells, batch.tags)
    commit = m.Commit(puts, epoch=rows.epoch, wait=wait, can_write_again=True, leases=list(rows.leases))
    tries = Backoff(deadline)
    while True:
        try:
            with Staging(session) as staging:
                yield from _write(session, staging, parts, rows, deadline, wait)
                commit.extents = staging.extents
                written: list[m.Written] = yield from session.call(commit, list[m.Written], deadline)
            break
        except ExtentsDropped as error:
            # A unit was lost, a host has joined, or another put needed the memory while this commit was waiting.
            if not (yield from tries.pause()):
                raise UnitUnavailable(f"a put into {rows.selections[0].partition!r} failed: {error}") from error
        if wait:  # Writing again before the commit would be let in would only take that memory back.
            yield from session.call(m.AwaitAdmission(commit), None, tries.deadline)
    if written and written[0].reading_hosts:
        session.note_reading_hosts(rows.selections[0].partition, written[0].reading_hosts)
    session.record_time("put", started)
    return written


def put_rows(session: Session, partition: str, batch: Batch, deadline: Deadline) -> Op[m.Written]:
    """Adds new rows, or writes to rows by the batch's keys. The async driver may merge a small put with others."""
    nbytes = batch.nbytes
    if batch.size <= MOST_MERGED_ROWS and nbytes <= _MOST_MERGED_BYTES:
        # Merged puts share one deadline, so their own deadlines must fall in the same second.
        group = (partition, batch.keys is None, tuple(batch.columns), deadline.second)
        put_together = functools.partial(_put_together, session, partition, deadline)
        merged: m.Written | None = yield MergeablePut(group, batch.keys or (), nbytes, batch, put_together)
        if merged is not None:
            return merged
    else:
        yield Marker.TOO_LARGE_TO_MERGE
    (written,) = yield from put(session, _rows_for(partition, batch), batch, deadline)
    return written


def put_batches(session: Session, partition: str, batches: Iterable[Batch], deadline: Deadline) -> Op[m.Amount]:
    """Writes each batch as it comes, so that only one is in memory, and commits them all at once."""
    outlines = []  # The batches without their bytes.
    amount = m.Amount(rows=0, bytes=0)
    with Staging(session) as staging:
        for batch in batches:
            if not batch.size:
                continue
            deadline.renew()  # The time that the batch took to come was the caller's, and not the store's.
            amount.rows += batch.size
            amount.bytes += batch.nbytes
            _check_row_count(amount.rows)
            cells, parts = _lay_out(batch, address=len(staging.extents) << EXTENT_BITS)
            yield from _write(session, staging, parts, _rows_for(partition, batch), deadline, wait=True)
            columns = {field: Column(its_cells, []) for field, its_cells in cells.items()}
            outlines.append(Batch(batch.size, columns, batch.keys, batch.tags))
        if outlines:
            commit = m.Commit([_describe_outlines(partition, outlines)], staging.extents)
            deadline.renew()
            yield from _commit_once_written(session, staging, commit, deadline)
    return amount


def _commit_once_written(session: Session, staging: Staging, commit: m.Commit, deadline: Deadline) -> Op[None]:
    """Commits extents whose bytes this process no longer has. Hosts may have come or gone since they were written."""
    partitions = [put.rows.partition for put in commit.puts]
    tries = Backoff(Deadline(_SECONDS_TO_HEAR_OF_UNITS))
    while True:
        try:
            yield from session.call(commit, list[m.Written], deadline)
            return
        except ExtentsDropped:
            is_beyond_repair = any(session.roster.keys().isdisjoint(extent.units) for extent in staging.extents)
            if is_beyond_repair or not (yield from tries.pause()):
                raise
        started = time.monotonic()
        with contextlib.suppress(NoRoom):
            add_missing_copies(session, staging, partitions, deadline)
            tries.deadline.excuse(started)


def _check_row_count(rows: int) -> None:
    if rows > MAX_PUT_ROWS:
        raise InvalidRequest(f"a put has {rows:,} rows; the limit is {MAX_PUT_ROWS:,}")


def _rows_for(partition: str, batch: Batch) -> RowSet:
    """The rows that have the batch's keys, or new rows if it has none."""
    keys = [key for key in batch.keys or () if key is not None]
    return RowSet([m.Selection(partition, keys or None)])


def _lay_out(batch: Batch, address: int = 0) -> tuple[dict[str, Ints], list[Buffer]]:
    """Lays the columns end to end from this address. Returns each field's cells, and all the bytes in order."""
    cells: dict[str, Ints] = {}
    parts: list[Buffer] = []
    for field, column in batch.columns.items():
        if column.nbytes >= _SMALLEST_ALIGNED and address % _PAGE:
            parts.append(_PADDING[address % _PAGE :])
            address += len(parts[-1])
        if address:
            cells[field] = column.cells.copy()
            cells[field][:, ADDRESS] += address
        else:
            cells[field] = column.cells
        parts += column.parts
        address += column.nbytes
    return cells, parts


def _describe_puts(rows: RowSet, size: int, cells: Mapping[str, Ints], tags: Sequence[m.Tag] | None) -> list[m.Put]:
    """The contents of a commit: one `Put` for each partition."""
    if rows.positions is None:
        columns = {field: c.pack_briefly(its_cells) for field, its_cells in cells.items()}
        whole = m.Put(rows.selections[0], size, columns)
        if tags is not None:
            whole.tags = list(tags)
        return [whole]

    puts = []
    for selection, positions in zip(rows.selections, rows.positions):
        columns = {field: c.pack(its_cells[positions]) for field, its_cells in cells.items()}
        share = m.Put(selection, len(positions), columns)
        if tags:
            share.tags = [tags[position] for position in positions]
        puts.append(share)
    return puts


def _describe_outlines(partition: str, outlines: list[Batch]) -> m.Put:
    """One `Put` for all the batches of `put_batches`."""
    whole = Batch.concat(outlines)
    cells = {field: column.cells for field, column in whole.columns.items()}
    (described,) = _describe_puts(_rows_for(partition, whole), whole.size, cells, whole.tags)
    if whole.keys is not None and 0 < whole.keys.count(None) < whole.size:  # Only some of the rows have keys.
        described.has_key = bytes(key is not None for key in whole.keys)
    return described


def _write(
    session: Session, staging: Staging, parts: list[Buffer], rows: RowSet, deadline: Deadline, wait: bool
) -> Op[None]:
    """Writes the parts as extents. Usually the units have room, and the controller need not be asked."""
    if not parts:
        return
    if not session.is_up:  # The controller might not accept extents that were written while there was no link.
        yield from session.await_link(deadline)
    tries = Backoff(deadline)
    partitions = [selection.partition for selection in rows.selections]
    with contextlib.suppress(NoRoom):
        write_extents(session, staging, parts, partitions, {}, deadline)
        return

    size = sum(map(len, parts))
    if not wait:
        raise CapacityError(f"no unit has room for {size:,} bytes")
    already_written = sum(extent.size for extent in staging.extents)
    request = m.AwaitSpace(rows.selections, size, already_written=already_written)
    silent_unit = None
    while (yield from tries.pause()):
        request.ticket = session.new_number()
        try:
            limits: dict[int, int] = yield from session.call(request, dict[int, int], tries.deadline)
            deadline.renew()
            write_extents(session, staging, parts, partitions, limits, deadline)
            return
        except NoRoom as refusal:
            silent_unit = refusal.silent_unit
        finally:
            session.notify(m.ReturnTicket(request.ticket))
        request.again = True
    if silent_unit is not None:
        raise UnitUnavailable(f"a put into {partitions[0]!r} needs a copy on {silent_unit!r}, which does not answer")
    raise CapacityError(f"no unit has room for {size:,} bytes of {rows.selections[0].partition!r}")


def _put_together(
    session: Session, partition: str, deadline: Deadline, batches: list[Batch]
) -> Op[list[m.Written] | None]:
    """Puts several callers' batches as one, and returns each one's share of the result.

    It returns None if the put is refused, would have to wait, or is cancelled by one caller. Each then goes alone.
    """
    joined = Batch.concat(batches)
    try:
        (whole,) = yield from put(session, _rows_for(partition, joined), joined, deadline, wait=False)
    except (InvalidRequest, CapacityError, Aborted):
        return None
    shares = []
    first = 0
    for batch in batches:
        shares.append(_share_of(whole, first, first + batch.size))
        first += batch.size
    return shares


def _share_of(whole: m.Written, first: int, end: int) -> m.Written:
    """The part of a commit's result that is about the rows from `first` up to `end`."""
    ids = whole.ids[first * _ROW_ID_BYTES : end * _ROW_ID_BYTES]
    fields = dict(whole.fields)
    for field, present in whole.fields.items():
        if present is not None:
            fields[field] = present[first:end]
    tags = None
    if whole.tags is not None:
        tags = whole.tags[first:end]
    return m.Written(whole.epoch, ids, fields, whole.varying, tags)
