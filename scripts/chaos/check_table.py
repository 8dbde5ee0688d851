"""Checks reads of the keyed rows. Each cell is a register, and each read is of one instant.

No two puts write the same value. So once a write must have landed, and a cell is then known to hold something else,
that write has expired: no later read may show it.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scripts.chaos.history import PAYLOAD, TWIN, Call, Cell, Fault, Violation, cells_in, key_of

# Every cell starts as if it had been cleared.
_BEGINNING = Call(stamp=0, worker="", kind="clear", start=-math.inf, end=-math.inf)


class Sighting(NamedTuple):
    """At some instant from `start` to `end`, a cell held this value. A read shows that, and so does a write."""

    start: float
    end: float
    value: int | None
    process: int


class Version(NamedTuple):
    write: Call
    expiry: float  # a read that starts after this can't show the write


def could_be_lost(write: Call, read: Call, losses: Sequence[Fault]) -> bool:
    return any(write.start < fault.end and fault.start < read.end for fault in losses)


def deadlines(calls: Sequence[Call]) -> dict[int, float]:
    """By stamp, the time after which each call can't take effect."""
    successes = defaultdict(list)
    for call in calls:
        if call.succeeded:
            successes[call.worker].append(call)

    by_stamp = {}
    for call in calls:
        by_stamp[call.stamp] = call.end
        if call.uncertain:
            by_stamp[call.stamp] = _end_of_next_success(call, successes[call.worker])
    return by_stamp


def _end_of_next_success(call: Call, successes: Sequence[Call]) -> float:
    if call.killed:
        first = bisect.bisect_right(successes, call.process, key=lambda success: success.process)
    else:
        first = bisect.bisect_left(successes, call.end, key=lambda success: success.start)
    if first == len(successes):
        return math.inf
    return successes[first].end


def _cells_written(write: Call) -> Iterator[Cell]:
    return itertools.product(write.rows, write.fields)


def _covers(write: Call, cell: Cell) -> bool:
    row, field = cell
    return row in write.rows and field in write.fields


def _value_written(write: Call) -> int | None:
    if write.kind == "clear":
        return None
    return write.stamp


class Table:
    def __init__(self, calls: Sequence[Call], losses: Sequence[Fault]) -> None:
        self._losses = losses
        self._writes = {call.stamp: call for call in calls if call.kind in ("put", "clear") and call.may_have_happened}
        self._deadlines = deadlines([_BEGINNING, *calls])
        self._sightings: defaultdict[Cell, list[Sighting]] = defaultdict(list)
        self._gather_sightings([call for call in calls if call.kind in ("get", "list") and call.succeeded])

        self._writes_of: defaultdict[Cell, list[Call]] = defaultdict(list)
        for write in self._writes.values():
            for cell in _cells_written(write):
                self._writes_of[cell].append(write)
        self._versions: dict[Cell, list[Version]] = {}

    def _gather_sightings(self, reads: Sequence[Call]) -> None:
        landed = {stamp for stamp, write in self._writes.items() if write.succeeded}
        for read in reads:
            for cell, stamp in cells_in(read.rows, read.seen).items():
                if stamp is None:
                    self._sightings[cell].append(Sighting(read.start, read.end, None, read.process))
                elif stamp in self._writes:
                    self._sightings[cell].append(Sighting(read.start, read.end, stamp, read.process))
                    self._deadlines[stamp] = min(self._deadlines[stamp], read.end)
                    landed.add(stamp)
        for stamp in landed:
            write = self._writes[stamp]
            sighting = Sighting(write.start, self._deadlines[stamp], _value_written(write), write.process)
            for cell in _cells_written(write):
                self._sightings[cell].append(sighting)
        for sightings in self._sightings.values():
            sightings.sort(key=lambda sighting: sighting.start)

    def _comes_before(self, write: Call, start: float, process: int) -> bool:
        """Whether the write, if it landed at all, did so before a call that this process started then."""
        if process == write.process and write.end <= start:
            return True
        return self._deadlines[write.stamp] < start

    def _expiry(self, write: Call, cell: Cell) -> float:
        sightings = self._sightings[cell]
        expiry = math.inf
        first = bisect.bisect_left(sightings, write.start, key=lambda sighting: sighting.start)
        for position in range(first, len(sightings)):
            sighting = sightings[position]
            if sighting.start > expiry:
                break
            if sighting.value != _value_written(write) and self._comes_before(write, sighting.start, sighting.process):
                expiry = min(expiry, sighting.end)
        return expiry

    def _versions_of(self, cell: Cell) -> list[Version]:
        """In the order in which they expire."""
        if cell not in self._versions:
            versions = [Version(write, self._expiry(write, cell)) for write in [_BEGINNING, *self._writes_of[cell]]]
            self._versions[cell] = sorted(versions, key=lambda version: version.expiry)
        return self._versions[cell]

    def _candidates(self, cell: Cell, read: Call, shown: Sequence[Call] = ()) -> Iterator[Call]:
        """The writes that the read may show in this cell, given that it shows these writes of the cell elsewhere."""
        versions = self._versions_of(cell)
        first = bisect.bisect_left(versions, read.start, key=lambda version: version.expiry)
        for position in range(first, len(versions)):
            write = versions[position].write
            replaced = any(self._comes_before(write, other.start, other.process) for other in shown)
            if write.start < read.end and not replaced:
                yield write

    def _may_be_absent(self, cell: Cell, read: Call, shown: Sequence[Call] = ()) -> bool:
        return any(write.kind == "clear" for write in self._candidates(cell, read, shown))

    def check(self, read: Call) -> Iterator[Violation]:
        if read.error == "RowsLost":
            yield from self._check_loss(read)
        elif read.error == "StorageKeyNotFoundError":
            yield from self._check_missing_row(read)
        elif read.succeeded or read.error == "FieldError":
            yield from self._check_missing_fields(read)
            yield from self._check_cells(read)

    def _check_missing_row(self, read: Call) -> Iterator[Violation]:
        for row in read.rows:
            if all(self._may_be_absent((row, field), read) for field in read.fields):
                return
        yield self._gone((read.rows[0], PAYLOAD), read, "all of these rows exist")

    def _check_missing_fields(self, read: Call) -> Iterator[Violation]:
        for field in set(read.fields) - read.seen.keys():
            if not any(self._may_be_absent((row, field), read) for row in read.rows):
                yield self._gone((read.rows[0], field), read, f"all of these rows have {field}")
        if (PAYLOAD in read.seen) != (TWIN in read.seen):
            yield Violation("torn", f"only one of two fields that are put together: {read}")

    def _check_cells(self, read: Call) -> Iterator[Violation]:
        cells = cells_in(read.rows, read.seen)
        shown = defaultdict(list)  # for each cell, the writes of it that the read shows in any cell
        for stamp in self._writes.keys() & set(cells.values()):
            for cell in _cells_written(self._writes[stamp]):
                shown[cell].append(self._writes[stamp])

        for cell, seen in cells.items():
            if seen is None:
                if not self._may_be_absent(cell, read, shown[cell]):
                    yield self._gone(cell, read, f"{cell} is missing")
                continue
            write = self._writes.get(seen)
            if write is None or not _covers(write, cell) or write.start > read.end:
                yield Violation("wrong", f"no put that could have taken effect wrote {cell}: {read}")
            elif _is_torn(write, shown[cell], cells):
                yield Violation("torn", f"two puts each show in a cell that the other wrote too, as {cell}: {read}")
            elif not any(candidate is write for candidate in self._candidates(cell, read, shown[cell])):
                if write.uncertain:
                    yield Violation("undone", f"{write} landed late in {cell}: {read}")
                else:
                    yield Violation("stale", f"{cell} had been overwritten or cleared since {write}: {read}")

    def _gone(self, cell: Cell, read: Call, problem: str) -> Violation:
        clears = [write for write in self._writes_of[cell] if write.kind == "clear" and write.start < read.end]
        if clears and clears[-1].uncertain:
            return Violation("undone", f"{problem}, unless {clears[-1]} landed late: {read}")
        return Violation("lost", f"{problem}: {read}")

    def _check_loss(self, read: Call) -> Iterator[Violation]:
        named = [row for row in read.rows if repr(key_of(row)) in read.message]
        if not named:
            yield Violation("lost", f"the error names no row: {read}")
        for row in named:
            writes = [write for field in read.fields for write in self._candidates((row, field), read)]
            if not any(write.kind == "put" and could_be_lost(write, read, self._losses) for write in writes):
                yield Violation("lost", f"no fault could lose row {row}: {read}")


def _is_torn(write: Call, rivals: Sequence[Call], cells: dict[Cell, int | None]) -> bool:
    """The write came after its rivals in one cell, so none of them may show in another of its cells."""
    rival_stamps = {rival.stamp for rival in rivals if rival is not write}
    return any(cells.get(cell) in rival_stamps for cell in _cells_written(write))
