"""`tqctl inspect units`, which shows how much each unit holds."""

from dataclasses import dataclass

from tqctl import target
from tqctl.arguments import Watch
from tqctl.output import health, printer
from tqctl.output.watching import show_or_watch
from transfer_queue.admin import Status, UnitStatus

_HEADERS = ["<unit", "host", "<state", ">extents", ">used", ">resident", ">capacity", ">mapped", ">spilled"]


@dataclass
class UnitList:
    units: list[UnitStatus]
    missing_units: list[str]


def units(watch: Watch = False) -> None:
    """Show each unit's memory and disk."""
    with target.connect() as admin:
        show_or_watch(lambda: _unit_list(admin.status()), _view, watch)


def _unit_list(status: Status) -> UnitList:
    return UnitList(status.units, status.missing_units)


def _view(result: UnitList) -> printer.Parts:
    lines: list[list[object]] = []
    for unit in result.units:
        sizes = map(printer.size, (unit.used, unit.resident, unit.capacity, unit.mapped, unit.spilled))
        lines.append([unit.id, unit.host, health.state_of(unit), unit.extents, *sizes])
    for name in result.missing_units:
        known = [name, None, printer.text("dead", "red")]
        lines.append([*known, *[None] * (len(_HEADERS) - len(known))])
    yield printer.table(_HEADERS, lines)
