from dataclasses import dataclass
from typing import TYPE_CHECKING

from tqctl import target
from tqctl.options import AnyPartition, Watch
from tqctl.output import printer

if TYPE_CHECKING:
    from transfer_queue.protocol.reports import Stall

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
class Why:
    stalls: "list[Stall]"


def why(partition: AnyPartition = None, watch: Watch = False) -> None:
    """Say who is waiting, for how long, and for what."""
    with target.admin() as admin:
        printer.present(lambda: Why(admin.why(partition)), _view, watch)


def _view(result: Why) -> printer.Parts:
    from transfer_queue.protocol.reports import MOST_STALLS

    if not result.stalls:
        yield "Nobody is waiting."
    for stall in sorted(result.stalls, key=lambda stall: -stall.waited):
        yield printer.lines([printer.text(stall.sentence, "bold"), printer.facts(_details(stall), indent=2)])
    if len(result.stalls) >= MOST_STALLS:
        yield "There may be more: name a partition."


def _details(stall: "Stall") -> list[tuple[str, object]]:
    others = f" and {stall.callers - 1:,} more" * (stall.callers > 1)
    who = f"{stall.client}{others}, for {printer.duration(stall.waited)}" if stall.callers else "nobody right now"
    details: list[tuple[str, object]] = [("waiting", who)]
    for cause in stall.causes:
        examples = f"Such as {', '.join(cause.examples)}. " * bool(cause.examples)
        details.append((cause.kind.replace("_", " "), examples + _REMEDIES.get(cause.kind, "")))
    return details
