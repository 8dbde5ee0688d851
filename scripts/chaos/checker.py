"""Finds what no correct store could have answered.

A call that succeeded took effect at one instant between its start and its end. One that was cancelled or raised
`OutcomeUnknown` took effect before its process's later calls, or never. One whose process was killed may have taken
effect, up to that worker's next success. One that raised anything else did not.

| violation  | meaning                                                                          |
|------------|----------------------------------------------------------------------------------|
| wrong      | A read gave a value that nobody wrote there.                                     |
| stale      | A read gave a value that had been overwritten or cleared.                        |
| undone     | A change that its caller gave up on landed late, over an acknowledged write.     |
| lost       | An acknowledged write is gone, and no error names it with a fault to explain it. |
| torn       | A read gave part of a put.                                                       |
| twice      | A row was appended, taken or acknowledged twice.                                 |
| stranded   | The rows of a take that failed or was cancelled did not go back.                 |
| checkpoint | The folder did not hold the last good save, whole.                               |
| hang       | A call outlasted its timeout.                                                    |
| slow       | A host that died or was cut off held up the others' calls for more than 15 s.    |
| error      | A call raised what it should not.                                                |
| stuck      | The store or a client did not recover from a fault, or memory was never freed.   |
"""

from collections.abc import Iterator, Sequence

from scripts.chaos.check_resumption import check_resumption
from scripts.chaos.check_saves import check_saves
from scripts.chaos.check_stream import Stream
from scripts.chaos.check_table import Table
from scripts.chaos.history import OUTAGES, TIMEOUT, Call, Fault, Violation, timeout_of

_MARGIN = 3.0  # on a timeout: the client's second of grace, the steps before it stalled, and a busy machine
_SAVE_SECONDS = 30.0  # a save's timeout is for each step, and a fault can make it start again

_LONG_SECONDS = 9.0  # a shorter fault must not fail a call that has the default timeout

# Besides the outages. With little memory, a stopped client's pins can fill it, which gives a CapacityError.
_ALLOWED_ERRORS = {
    "put": {"CapacityError"},
    "append": {"CapacityError"},
    "clear": set(),
    "acknowledge": {"LeaseLost"},
    "get": {"RowsLost", "StorageKeyNotFoundError", "FieldError"},
    "list": set(),
    "take": {"EndOfStream"},
    "lease": {"RowsLost", "EndOfStream"},
    "audit": {"RowsLost"},
    "save": {"RowsLost"},
    "load": set(),
}
_CHANGES = ("put", "append", "clear", "acknowledge")
_UNDISTURBED_ROLES = ("filler", "auditor", "inspector")


def check(calls: Sequence[Call], faults: Sequence[Fault], has_one_copy: bool) -> Iterator[Violation]:
    """`calls` are in the order of their starts."""
    losses = []  # the faults that may lose rows
    if has_one_copy:
        losses = [fault for fault in faults if fault.is_hosts_death or fault.is_cut]
    table = Table(calls, losses)
    stream = Stream(calls, faults, losses)
    for call in calls:
        yield from _check_error(call, faults, losses)
        yield from _check_duration(call, faults, last_start=calls[-1].start)
        if call.kind in ("get", "list"):
            yield from table.check(call)
    yield from stream.check()
    yield from check_saves(calls, table, stream)
    if not losses:  # Otherwise gets rightly wait for the only copy.
        yield from check_resumption(calls, faults)


def _check_error(call: Call, faults: Sequence[Fault], losses: Sequence[Fault]) -> Iterator[Violation]:
    if call.error in (None, "Cancelled"):
        return
    if call.error not in _ALLOWED_ERRORS[call.kind] and not _is_excused_outage(call, faults, losses):
        yield Violation("error", f"{call.error}: {call.message}: {call}")
    if call.error == "RowsLost" and not any(fault.start < call.end for fault in losses):
        yield Violation("lost", f"no fault could lose a row: {call}")


def _is_excused_outage(call: Call, faults: Sequence[Fault], losses: Sequence[Fault]) -> bool:
    if call.error not in OUTAGES or call.worker.startswith(_UNDISTURBED_ROLES):
        return False
    if call.error == "OutcomeUnknown" and call.kind not in _CHANGES:
        return False
    if timeout_of(call.worker) == TIMEOUT or any(fault.overlaps(call) for fault in losses):
        return True
    # With the default timeout, a client notices no fault but a long cut of its own host's link, or a long stop.
    for fault in faults:
        is_long = fault.end - fault.start > _LONG_SECONDS
        stalls_it = fault.kind.startswith("stop") or (fault.is_cut and fault.target == call.host)
        if is_long and stalls_it and fault.overlaps(call):
            return True
    return False


def _check_duration(call: Call, faults: Sequence[Fault], last_start: float) -> Iterator[Violation]:
    timeout = timeout_of(call.worker)
    limit = timeout + _MARGIN
    if call.kind in ("save", "load"):
        limit = _SAVE_SECONDS
    elif call.kind == "lease":  # `consume` has its timeout for the take, and again for the read.
        limit += timeout
    elif any((fault.is_cut or fault.is_hosts_death) and fault.overlaps(call) for fault in faults):
        # A timeout bounds the time without progress. A call may wait for a unit across the cut, make progress on
        # another unit, and then wait for the controller.
        limit += timeout
    if call.end - call.start > limit:
        seconds = _seconds_running(call, faults, last_start)
        if seconds > limit:
            yield Violation("hang", f"{seconds:.1f} s: {call}")


def _seconds_running(call: Call, faults: Sequence[Fault], last_start: float) -> float:
    """The call's duration, without the time for which its process was stopped or dead."""
    later_faults = [fault for fault in faults if fault.end > call.start]
    end = call.end
    if call.killed:  # A trial that is stuck ends with its clients in the middle of their calls.
        end = last_start
    for fault in later_faults:
        if call.worker in fault.killed:
            end = min(end, fault.start)
    seconds = end - call.start
    for fault in later_faults:
        if fault.kind == "stop-client" and fault.target == call.worker and fault.start < end:
            seconds -= min(end, fault.end) - max(call.start, fault.start)
    return seconds
