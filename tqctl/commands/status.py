from typing import TYPE_CHECKING

import typer

from tqctl import target
from tqctl.commands.inspect_units import state_of
from tqctl.failures import Code
from tqctl.options import Watch, shared
from tqctl.output import printer

if TYPE_CHECKING:
    from rich.text import Text

    from transfer_queue.protocol.reports import Status


def status(watch: Watch = False) -> None:
    """Show the health of the controller and each unit.

    Exits with 6 if the deployment is degraded.
    """
    with target.admin() as admin:
        if not printer.present(admin.status, _view, watch).healthy:
            raise typer.Exit(Code.DEGRADED)


def headline(status: "Status") -> "Text":
    line = printer.text(f"{shared.deployment!r} is ")
    line.append(*("healthy", "bold green") if status.healthy else ("degraded", "bold red"))
    line.append(f": {printer.amount(status.rows, status.bytes)} in {printer.count(status.partitions, 'partition')}")
    return line


def warnings(status: "Status") -> list[tuple[str, object]]:
    found: list[tuple[str, object]] = [("problem", printer.text(problem, "red")) for problem in status.problems]
    if status.waiting_readers or status.waiting_writers:
        who = f"{printer.count(status.waiting_readers, 'reader')} and {printer.count(status.waiting_writers, 'writer')}"
        found.append(("waiting", f"{who}, for up to {printer.duration(status.longest_wait)}; see `tqctl why`"))
    return found


def _view(status: "Status") -> printer.Parts:
    controller = status.controller
    yield headline(status)
    about = f"{controller.host}, pid {controller.pid}, up {printer.duration(controller.uptime)}"
    yield printer.facts([("controller", about), *warnings(status)])
    rows: list[list[object]] = [
        [
            unit.id,
            unit.host,
            str(unit.pid),
            state_of(unit),
            printer.size(unit.bytes),
            printer.gauge(unit.used, unit.capacity),
        ]
        for unit in status.units
    ]
    rows += [[unit, None, None, printer.text("dead", "red"), None, None] for unit in status.missing_units]
    yield printer.table(["unit", "host", ">pid", "state", ">bytes", "<memory"], rows)
