"""Finds what no correct store could have answered.

A call that succeeded took effect at one instant between its start and its end. One that raised `OutcomeUnknown`, or
whose process was killed, may have, up to that worker's next success. One that raised anything else did not.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scripts.chaos.history import GARBAGE, MARGIN, PAYLOAD, TIMEOUT, TWIN, Call, Fault

Cell = tuple[int, str]  # a key's number, and a field

_OUTAGES = {"TimedOut", "Unreachable", "UnitUnavailable"}
_ERRORS = {
    "put": {*_OUTAGES, "OutcomeUnknown"},
    "append": {*_OUTAGES, "OutcomeUnknown"},
    "clear": {*_OUTAGES, "OutcomeUnknown"},
    "acknowledge": {*_OUTAGES, "OutcomeUnknown", "LeaseLost"},
    "get": {*_OUTAGES, "RowsLost", "StorageKeyNotFoundError", "FieldError"},
    "list": _OUTAGES,
    "take": {*_OUTAGES, "RowsLost", "EndOfStream"},
    "audit": {"RowsLost"},
}


class Violation(NamedTuple):
    kind: str  # wrong, stale, torn, lost, hang, twice, error or stuck
    detail: str


def check(calls: Sequence[Call], faults: Sequence[Fault], replicas: int) -> Iterator[Violation]:
    """`calls` are in the order of their starts."""
    fatal = [fault for fault in faults if fault.kind == "kill-unit" and replicas == 1]
    table = Table(calls, fatal)
    for call in calls:
        yield from check_ending(call, faults, fatal)
        if call.kind in ("get", "list"):
            yield from table.check(call)
    yield from check_acknowledgements(calls)
    yield from check_stream(calls, fatal)


def check_ending(call: Call, faults: Sequence[Fault], fatal: Sequence[Fault]) -> Iterator[Violation]:
    if call.error and (call.error not in _ERRORS[call.kind] or (call.error in _OUTAGES and "auditor" in call.worker)):
        yield Violation("error", f"{call}")
    if call.error == "RowsLost" and not any(fault.start < call.ended for fault in fatal):
        yield Violation("lost", f"no fault could lose a row: {call}")
    if call.ended - call.start > TIMEOUT + MARGIN:
        own = [fault for fault in faults if fault.target == call.worker and fault.end > call.start]
        end = min([call.ended, *(fault.start for fault in own if fault.kind == "kill-client")])
        stopped = sum(max(0, min(end, f.end) - max(call.start, f.start)) for f in own if f.kind == "stop-client")
        if (seconds := end - call.start - stopped) > TIMEOUT + MARGIN:
            yield Violation("hang", f"{seconds:.1f} s: {call}")


def could_be_lost(write: Call, read: Call, fatal: Sequence[Fault]) -> bool:
    return any(write.start < fault.end and fault.start < read.ended for fault in fatal)


def cells_seen(read: Call) -> dict[Cell, int | None]:
    return {(row, field): stamp for field, stamps in read.seen.items() for row, stamp in zip(read.rows, stamps)}


def covers(write: Call, cell: Cell) -> bool:
    return cell[0] in write.rows and cell[1] in write.fields


class Table:
    """The keyed rows. Each cell is a register, and each read is of one instant."""

    def __init__(self, calls: Sequence[Call], fatal: Sequence[Fault]) -> None:
        self._fatal = fatal
        self._writes = {c.stamp: c for c in calls if c.kind in ("put", "clear") and (c.succeeded or c.uncertain)}
        # For each write, a time after which it can't have taken effect; and the writes that certainly did.
        self._latest, happened = self._deadlines(calls), {c.stamp for c in self._writes.values() if c.succeeded}
        for read in (call for call in calls if call.kind in ("get", "list")):
            for stamp in self._writes.keys() & set(cells_seen(read).values()):
                self._latest[stamp] = min(self._latest[stamp], read.ended)
                happened.add(stamp)
        self._by_cell: defaultdict[Cell, list[Call]] = defaultdict(list)
        for write in sorted(self._writes.values(), key=self._latest_of):
            for cell in itertools.product(write.rows, write.fields):
                self._by_cell[cell].append(write)
        self._newest_starts = {
            cell: [-math.inf, *itertools.accumulate((w.start if w.stamp in happened else -math.inf for w in its), max)]
            for cell, its in self._by_cell.items()
        }

    @staticmethod
    def _deadlines(calls: Sequence[Call]) -> dict[int, float]:
        deadlines, next_success = {}, dict[str, float]()
        for call in reversed(calls):
            if call.succeeded:
                next_success[call.worker] = call.ended
            deadlines[call.stamp] = next_success.get(call.worker, math.inf)
        return deadlines

    def _latest_of(self, write: Call) -> float:
        return self._latest[write.stamp]

    def _floor(self, cell: Cell, read: Call) -> float:
        """The latest start of a write that certainly came before the read. What was over by then is overwritten."""
        before = bisect.bisect_left(self._by_cell[cell], read.start, key=self._latest_of)
        seen = (self._writes[stamp] for stamp in self._writes.keys() & set(cells_seen(read).values()))
        starts = (write.start for write in seen if covers(write, cell))
        return max([self._newest_starts[cell][before] if before else -math.inf, *starts])

    def _candidates(self, cell: Cell, read: Call) -> Iterator[Call]:
        writes = self._by_cell[cell]
        first = bisect.bisect_left(writes, self._floor(cell, read), key=self._latest_of)
        return (write for write in writes[first:] if write.start < read.ended)

    def _may_be_absent(self, cell: Cell, read: Call) -> bool:
        return self._floor(cell, read) == -math.inf or any(w.kind == "clear" for w in self._candidates(cell, read))

    def check(self, read: Call) -> Iterator[Violation]:
        if read.error == "RowsLost":
            yield from self._check_loss(read)
        elif read.error == "StorageKeyNotFoundError":
            if not any(all(self._may_be_absent((row, field), read) for field in read.fields) for row in read.rows):
                yield Violation("lost", f"all of these rows exist: {read}")
        elif read.error in (None, "FieldError") and read.end is not None:
            for field in set(read.fields) - read.seen.keys():
                if not any(self._may_be_absent((row, field), read) for row in read.rows):
                    yield Violation("lost", f"all of these rows have {field}: {read}")
            for cell, stamp in cells_seen(read).items():
                yield from self._check_cell(cell, stamp, read)
            yield from self._check_whole(read)

    def _check_cell(self, cell: Cell, stamp: int | None, read: Call) -> Iterator[Violation]:
        if stamp is None:
            if not self._may_be_absent(cell, read):
                yield Violation("lost", f"{cell} is missing: {read}")
        elif (write := self._writes.get(stamp)) is None or not covers(write, cell) or write.start > read.ended:
            yield Violation("wrong", f"no put that could have taken effect wrote {cell}: {read}")
        elif self._latest_of(write) < self._floor(cell, read):
            yield Violation("stale", f"{cell} had been overwritten or cleared: {read} saw {write}")

    def _check_whole(self, read: Call) -> Iterator[Violation]:
        if (PAYLOAD in read.seen) != (TWIN in read.seen):
            yield Violation("torn", f"only one of two fields that are put together: {read}")
        seen = [(cell, self._writes[stamp]) for cell, stamp in cells_seen(read).items() if stamp in self._writes]
        for (cell, write), (other_cell, other) in itertools.combinations(seen, 2):
            if write is not other and covers(write, other_cell) and covers(other, cell):
                yield Violation("torn", f"{cell} and {other_cell} are from puts that each wrote both: {read}")
                return

    def _check_loss(self, read: Call) -> Iterator[Violation]:
        named = [row for row in read.rows if f"'k{row:03}'" in read.message]
        for row in named:
            writes = (write for field in read.fields for write in self._candidates((row, field), read))
            if not any(write.kind == "put" and could_be_lost(write, read, self._fatal) for write in writes):
                yield Violation("lost", f"no fault could lose row {row}: {read}")
        if not named:
            yield Violation("lost", f"the error names no row: {read}")


def check_acknowledgements(calls: Sequence[Call]) -> Iterator[Violation]:
    acknowledged: dict[int, Call] = {}
    for call in calls:
        if call.succeeded and call.kind in ("take", "acknowledge"):
            if earlier := next((acknowledged[row] for row in call.rows if row in acknowledged), None):
                if call.kind == "acknowledge" or earlier.ended < call.start:
                    yield Violation("twice", f"{call} came after {earlier}")
            elif call.kind == "acknowledge":
                acknowledged.update(dict.fromkeys(call.rows, call))


def check_stream(calls: Sequence[Call], fatal: Sequence[Fault]) -> Iterator[Violation]:
    """A row that is appended has a stamp of its own: the call's, plus its position."""
    appends = [call for call in calls if call.kind == "append" and (call.succeeded or call.uncertain)]
    origin = {call.stamp + position: call for call in appends for position in range(len(call.rows))}
    stamps = {row: call.stamp + at for call in appends if call.succeeded for at, row in enumerate(call.rows)}
    for read in (call for call in calls if call.kind in ("take", "audit")):
        for (row, field), stamp in cells_seen(read).items():
            if stamp not in origin or stamps.setdefault(row, stamp or GARBAGE) != stamp:
                yield Violation("wrong", f"{field} of row {row} holds {stamp}: {read}")
    for stamp, count in Counter(stamps.values()).items():
        if count > 1:
            yield Violation("twice", f"{count} rows hold {stamp}, of {origin[stamp]}")
    if audits := [call for call in calls if call.kind == "audit"]:
        yield from check_audit(calls, audits, {row: origin[stamp] for row, stamp in stamps.items()}, fatal)


def check_audit(
    calls: Sequence[Call], audits: Sequence[Call], origin: dict[int, Call], fatal: Sequence[Fault]
) -> Iterator[Violation]:
    """At the end, each row was read and acknowledged, or else an error names it as lost."""
    read = {row for call in audits if call.succeeded for row in call.rows}
    named = {c.rows[0]: c for c in audits if len(c.rows) == 1 and f"'#{c.rows[0]}'" in c.message}
    settled = {row for c in calls if c.kind == "acknowledge" and (c.succeeded or c.uncertain) for row in c.rows}
    for row, append in origin.items():
        if row in read and row not in settled:
            yield Violation("lost", f"the stream ended without row {row} being acknowledged: {append}")
        elif row not in read and not (row in named and could_be_lost(append, named[row], fatal)):
            yield Violation("lost", f"row {row} is gone: {append}")
    appends = {append.stamp: append for append in origin.values()}
    for stamp, count in Counter(append.stamp for row, append in origin.items() if row in read).items():
        if count < len(appends[stamp].rows) and not fatal:
            yield Violation("torn", f"only {count} rows are there: {appends[stamp]}")
