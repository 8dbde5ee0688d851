"""Measures how long a host's death, or a cut of its link, holds up the clients on the other hosts."""

from collections.abc import Iterator, Sequence

from scripts.chaos.history import HEAD, OUTAGES, Call, Fault, Violation

_PROMISED_SECONDS = 15.0
_HELD_UP_SECONDS = 2.0  # A call that takes this long has waited for more than a busy machine.
# A take may rightly wait for rows, and a save is slow on purpose.
_PROMPT_KINDS = ("put", "append", "clear", "get", "list", "acknowledge")


def seconds_to_resume(calls: Sequence[Call], fault: Fault) -> float:
    """The time from the fault to the end of the last call that it held up or failed, before the host returned."""
    resumed_at = fault.start
    for call in calls:
        is_survivors = call.kind in _PROMPT_KINDS and call.host != fault.target and not call.killed
        if not is_survivors or call.end < fault.start or call.start > fault.end:
            continue
        if call.end - call.start > _HELD_UP_SECONDS or call.error in OUTAGES:
            resumed_at = max(resumed_at, call.end)
    return resumed_at - fault.start


def check_resumption(calls: Sequence[Call], faults: Sequence[Fault]) -> Iterator[Violation]:
    for fault in faults:
        # Without the head, nobody can settle which controller serves.
        if fault.is_hosts_death or (fault.is_cut and fault.target != HEAD):
            seconds = seconds_to_resume(calls, fault)
            if seconds > _PROMISED_SECONDS:
                yield Violation("slow", f"calls were held up for {seconds:.1f} s by {fault}")
