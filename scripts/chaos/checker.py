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
| error      | A call raised what it should not.                                                |
| stuck      | The store or a client did not recover from a fault, or memory was never freed.   |
"""

from collections.abc import Iterator, Sequence

from scripts.chaos.check_saves import check_saves
from scripts.chaos.check_stream import Stream
from scripts.chaos.check_table import Table
from scripts.chaos.history import TIMEOUT, Call, Fault, Violation

_MARGIN = 3.0  # on a timeout: the client's second of grace, the steps before it stalled, and a busy machine
_SAVE_SECONDS = 30.0  # a save's timeout is for each step, and a fault can make it start again

_OUTAGES = {"TimedOut", "Unreachable", "UnitUnavailable"}
# The units' memory is so small that a stopped client's pins can fill it, which gives a CapacityError.
_ALLOWED_ERRORS = {
    "put": {"OutcomeUnknown", "CapacityError"},
    "append": {"OutcomeUnknown", "CapacityError"},
    "clear": {"OutcomeUnknown"},
    "acknowledge": {"OutcomeUnknown", "LeaseLost"},
    "get": {"RowsLost", "StorageKeyNotFoundError", "FieldError"},
    "list": set(),
    "take": {"EndOfStream"},
    "lease": {"RowsLost", "EndOfStream"},
    "audit": {"RowsLost"},
    "save": {"RowsLost"},
    "load": set(),
}
_UNDISTURBED_ROLES = ("filler", "auditor", "inspector")


def check(calls: Sequence[Call], faults: Sequence[Fault], replicas: int) -> Iterator[Violation]:
    """`calls` are in the order of their starts."""
    losses = []  # the faults that may lose rows
    if replicas == 1:
        losses = [fault for fault in faults if fault.kind == "kill-unit"]
    table = Table(calls, losses)
    stream = Stream(calls, faults, losses)
    for call in calls:
        yield from _check_error(call, losses)
        yield from _check_duration(call, faults)
        if call.kind in ("get", "list"):
            yield from table.check(call)
    yield from stream.check()
    yield from check_saves(calls, table, stream)


def _check_error(call: Call, losses: Sequence[Fault]) -> Iterator[Violation]:
    if call.error in (None, "Cancelled"):
        return
    excused = call.error in _OUTAGES and not call.worker.startswith(_UNDISTURBED_ROLES)
    if call.error not in _ALLOWED_ERRORS[call.kind] and not excused:
        yield Violation("error", f"{call.error}: {call.message}: {call}")
    if call.error == "RowsLost" and not any(fault.start < call.end for fault in losses):
        yield Violation("lost", f"no fault could lose a row: {call}")


def _check_duration(call: Call, faults: Sequence[Fault]) -> Iterator[Violation]:
    limit = TIMEOUT + _MARGIN
    if call.kind in ("save", "load"):
        limit = _SAVE_SECONDS
    elif any(fault.kind == "cut-link" and fault.start < call.end and call.start < fault.end for fault in faults):
        # A timeout bounds the time without progress. A call may wait for a unit across the cut, make progress on
        # another unit, and then wait for the controller.
        limit += TIMEOUT
    if call.end - call.start > limit:
        seconds = _seconds_running(call, faults)
        if seconds > limit:
            yield Violation("hang", f"{seconds:.1f} s: {call}")


def _seconds_running(call: Call, faults: Sequence[Fault]) -> float:
    """The call's duration, without the time for which its process was stopped or dead."""
    own_faults = [fault for fault in faults if fault.target == call.worker and fault.end > call.start]
    end = call.end
    for fault in own_faults:
        if fault.kind == "kill-client":
            end = min(end, fault.start)
    seconds = end - call.start
    for fault in own_faults:
        if fault.kind == "stop-client" and fault.start < end:
            seconds -= min(end, fault.end) - max(call.start, fault.start)
    return seconds
