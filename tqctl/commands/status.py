"""`tqctl status`, the first look at a deployment."""

import typer

from tqctl import target
from tqctl.arguments import Watch
from tqctl.failures import Code
from tqctl.output import health, printer
from tqctl.output.watching import show_or_watch
from transfer_queue.admin import Status


def status(watch: Watch = False) -> None:
    """Show the health of the controller and each unit.

    Exits with 6 if the deployment is degraded.
    """
    with target.connect() as admin:
        last = show_or_watch(admin.status, _view, watch)
    if not last.healthy:
        raise typer.Exit(Code.DEGRADED)


def _view(status: Status) -> printer.Parts:
    yield health.headline(status)

    controller = status.controller
    about = f"{controller.host}, pid {controller.pid}, up {printer.duration(controller.uptime)}"
    if controller.standby:
        about += f", standby on {controller.standby}"
    facts = [("controller", about)]
    if status.unit_transport != "tcp" or len({unit.host for unit in status.units}) > 1:
        facts.append(("transport", f"{status.unit_transport} between units"))
    yield printer.facts([*facts, *health.warnings(status)])

    lines: list[list[object]] = []
    for unit in status.units:
        memory = printer.gauge(unit.used, unit.capacity)
        lines.append([unit.id, unit.host, str(unit.pid), health.state_of(unit), printer.size(unit.bytes), memory])
    for name in status.missing_units:
        lines.append([name, None, None, printer.text("dead", "red"), None, None])
    yield printer.table(["unit", "host", ">pid", "state", ">bytes", "<memory"], lines)
