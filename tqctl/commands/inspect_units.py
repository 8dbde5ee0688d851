from dataclasses import dataclass
from typing import TYPE_CHECKING

from tqctl import target
from tqctl.options import Watch
from tqctl.output import printer

if TYPE_CHECKING:
    from rich.text import Text

    from transfer_queue.protocol.reports import Status, UnitStatus


@dataclass
class Units:
    units: "list[UnitStatus]"
    missing_units: list[str]


def units(watch: Watch = False) -> None:
    """Show each unit's memory and disk."""
    with target.admin() as admin:
        printer.present(lambda: _units(admin.status()), _view, watch)


def _units(status: "Status") -> Units:
    return Units(status.units, status.missing_units)


def state_of(unit: "UnitStatus") -> "Text":
    if not unit.alive:
        return printer.text("silent", "red")
    return printer.text("draining", "yellow") if unit.draining else printer.text("alive", "green")


def _view(result: Units) -> printer.Parts:
    rows: list[list[object]] = [
        [u.id, u.host, state_of(u), u.extents, *map(printer.size, (u.used, u.resident, u.capacity, u.spilled))]
        for u in result.units
    ]
    rows += [[unit, None, printer.text("dead", "red"), *[None] * 5] for unit in result.missing_units]
    yield printer.table(["<unit", "host", "<state", ">extents", ">used", ">resident", ">capacity", ">spilled"], rows)
