"""`tqctl why`, which explains the calls that wait. The controller finds the causes, and this adds the remedies."""

from dataclasses import dataclass

from tqctl import target
from tqctl.arguments import AnyPartition, Watch
from tqctl.output import printer
from tqctl.output.watching import show_or_watch
from transfer_queue.admin import MOST_STALLS, Stall

_REMEDIES = {
    "missing_field": "Look at the stage that writes that field.",
    "missing_keys": "Look at the stage that writes those keys.",
    "incomplete_group": "Put the rest of each group, or clear its rows.",
    "leased": "They return if that process ends, or when it raises.",
    "filtered": "Put fresher rows; `tqctl clear --where` removes these.",
    "lost": "Remove them with `tqctl clear --lost`, put them again, or load a checkpoint.",
    "set_aside": "Look at one with `tqctl inspect sample`, and at the consumer's errors.",
    "too_few_rows": "Put more rows, or seal the partition if that was all.",
    "sampler": "Look at the sampler's own conditions.",
    "full": "Clear rows that are consumed, or raise the limit.",
}


@dataclass
class StallList:
    stalls: list[Stall]


def why(partition: AnyPartition = None, watch: Watch = False) -> None:
    """Say who is waiting, for how long, and for what."""
    with target.connect() as admin:
        show_or_watch(lambda: StallList(admin.why(partition)), _view, watch)


def _view(result: StallList) -> printer.Parts:
    if not result.stalls:
        yield "Nobody is waiting."
    for stall in sorted(result.stalls, key=lambda stall: stall.waited, reverse=True):
        yield printer.lines([printer.text(stall.sentence, "bold"), printer.facts(_details(stall), indent=2)])
    if len(result.stalls) >= MOST_STALLS:
        yield "There may be more: name a partition."


def _details(stall: Stall) -> list[tuple[str, str]]:
    details = [("waiting", _who_waits(stall))]
    for cause in stall.causes:
        advice = _REMEDIES.get(cause.kind, "")
        if cause.examples:
            advice = f"Such as {', '.join(cause.examples)}. {advice}"
        details.append((cause.kind.replace("_", " "), advice))
    return details


def _who_waits(stall: Stall) -> str:
    if not stall.callers:
        return "nobody right now"
    who = str(stall.client)
    if stall.callers > 1:
        who += f" and {stall.callers - 1:,} more"
    return f"{who}, for {printer.duration(stall.waited)}"
