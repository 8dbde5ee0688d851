"""Checks the stream: each row is appended once, never changes, and goes to each task once."""

from collections import Counter
from collections.abc import Iterator, Sequence

from scripts.chaos.check_table import could_be_lost
from scripts.chaos.history import Call, Fault, Seen, Violation, cells_in

_FORGOTTEN_AFTER = 20.0  # seconds; a client that is cut off for longer may count as dead


class Stream:
    def __init__(self, calls: Sequence[Call], faults: Sequence[Fault], losses: Sequence[Fault]) -> None:
        self._calls = calls
        self._faults = faults
        self._losses = losses
        self.appends = [call for call in calls if call.kind == "append" and call.may_have_happened]
        self.acknowledgements: dict[int, list[Call]] = {}  # by row
        for call in calls:
            if call.kind == "acknowledge" and call.may_have_happened:
                for row in call.rows:
                    self.acknowledgements.setdefault(row, []).append(call)

        # An appended row's stamp is the call's, plus its position.
        self._append_of: dict[int, Call] = {}  # by stamp
        self._stamp_of: dict[int, int] = {}  # by row; reads add the rows of appends that gave no answer
        for append in self.appends:
            for position, row in enumerate(append.rows):
                self._append_of[append.stamp + position] = append
                if append.succeeded:
                    self._stamp_of[row] = append.stamp + position

    def check(self) -> Iterator[Violation]:
        for call in self._calls:
            if call.kind in ("lease", "audit"):
                yield from self.check_values(call.rows, call.seen, call)
        for stamp, count in Counter(self._stamp_of.values()).items():
            if count > 1:
                yield Violation("twice", f"{count} rows hold {stamp}, of {self._append_of[stamp]}")
        yield from self._check_handed_out_once("lease", settled_by="acknowledge")
        yield from self._check_handed_out_once("take", settled_by="take")

        audits = [call for call in self._calls if call.kind == "audit"]
        if audits:
            surviving = {row for audit in audits if audit.succeeded for row in audit.rows}
            yield from self._check_none_is_gone(audits, surviving)
            yield from self._check_appends_are_whole(surviving)
            yield from self._check_all_were_handed_out(surviving)

    def check_values(self, rows: Sequence[int], seen: Seen, read: Call) -> Iterator[Violation]:
        for (row, field), stamp in cells_in(rows, seen).items():
            if stamp is None or stamp not in self._append_of or self._stamp_of.setdefault(row, stamp) != stamp:
                yield Violation("wrong", f"{field} of row {row} holds {stamp}: {read}")

    def _check_handed_out_once(self, handed_out_by: str, settled_by: str) -> Iterator[Violation]:
        settled: dict[int, Call] = {}
        for call in self._calls:
            if not call.succeeded or call.kind not in (handed_out_by, settled_by):
                continue
            for row in call.rows:
                earlier = settled.get(row)
                if earlier is not None and (call.kind == settled_by or earlier.end < call.start):
                    yield Violation("twice", f"{call} came after {earlier}")
                    break
            if call.kind == settled_by:
                settled.update(dict.fromkeys(call.rows, call))

    def _check_none_is_gone(self, audits: Sequence[Call], surviving: set[int]) -> Iterator[Violation]:
        """A row that can't be read at the end must be named by an error, with a fault to explain it."""
        lone_reads = {audit.rows[0]: audit for audit in audits if len(audit.rows) == 1}
        for row in self._stamp_of.keys() - surviving:
            append = self._append_of[self._stamp_of[row]]
            read = lone_reads.get(row)
            if read is None or f"'#{row}'" not in read.message or not could_be_lost(append, read, self._losses):
                yield Violation("lost", f"row {row} is gone: {append}")

    def _check_appends_are_whole(self, surviving: set[int]) -> Iterator[Violation]:
        if self._losses:
            return
        stamps = {self._stamp_of.get(row) for row in surviving}
        for append in self.appends:
            count = len(stamps.intersection(range(append.stamp, append.stamp + len(append.rows))))
            if 0 < count < len(append.rows):
                yield Violation("torn", f"only {count} rows are there: {append}")

    def _check_all_were_handed_out(self, surviving: set[int]) -> Iterator[Violation]:
        for row in surviving - self.acknowledgements.keys():
            yield Violation("lost", f"the stream ended without row {row} being acknowledged")
        taken = {row for call in self._calls if call.kind == "take" and call.succeeded for row in call.rows}
        never_taken = sorted(surviving - taken)
        excused = sum(take.asked_for for take in self._takes_of_the_dead())
        if len(never_taken) > excused:
            yield Violation("stranded", f"no take got rows {never_taken}, and dead clients explain only {excused}")

    def _takes_of_the_dead(self) -> Iterator[Call]:
        """Takes that gave no rows, but whose process died before it could give them back. Those rows stay consumed."""
        deaths = [fault for fault in self._faults if fault.killed]
        long_cuts = [fault for fault in self._faults if fault.is_cut and fault.end - fault.start > _FORGOTTEN_AFTER]
        last_success = {call.process: call.start for call in self._calls if call.succeeded}
        for take in self._calls:
            if take.kind != "take" or take.succeeded:
                continue
            was_last = last_success.get(take.process, 0) < take.end
            died = was_last and any(take.worker in fault.killed and take.start < fault.end for fault in deaths)
            cut_off = any(take.host == fault.target and abs(take.start - fault.start) < 1 for fault in long_cuts)
            if died or cut_off:
                yield take
