"""The parts of a view that say how a deployment is doing, which `status`, `top` and `inspect units` share."""

from typing import TYPE_CHECKING

from tqctl.options import shared
from tqctl.output import printer
from transfer_queue.admin import Status, UnitStatus

if TYPE_CHECKING:
    from rich.text import Text


def headline(status: Status) -> "Text":
    line = printer.text(f"{shared.deployment!r} is ")
    if status.healthy:
        line.append("healthy", "bold green")
    else:
        line.append("degraded", "bold red")
    line.append(f": {printer.amount(status.rows, status.bytes)} in {printer.count(status.partitions, 'partition')}")
    return line


def warnings(status: Status) -> list[tuple[str, object]]:
    """The problems and the calls that wait, as pairs for `printer.facts`."""
    found: list[tuple[str, object]] = [("problem", printer.text(problem, "red")) for problem in status.problems]
    if status.waiting_readers or status.waiting_writers:
        who = f"{printer.count(status.waiting_readers, 'reader')} and {printer.count(status.waiting_writers, 'writer')}"
        found.append(("waiting", f"{who}, for up to {printer.duration(status.longest_wait)}; see `tqctl why`"))
    return found


def state_of(unit: UnitStatus) -> "Text":
    if not unit.alive:
        return printer.text("silent", "red")
    if unit.draining:
        return printer.text("draining", "yellow")
    return printer.text("alive", "green")
