import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

import typer

from tqctl import target
from tqctl.output import printer

if TYPE_CHECKING:
    from transfer_queue.client.admin import Admin


@dataclass
class Resized:
    units: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)


def scale(count: Annotated[int, typer.Argument(metavar="N", min=1, max=4096, help="The number of units.")]) -> None:
    """Add or remove units, while serving.

    New units go to the hosts that have fewest. The newest are removed, once their rows have moved to the others.
    """
    with resizing() as (name, admin, moving):
        from transfer_queue.cluster import deployment

        deployment.scale(name, admin, count, moving)


@contextlib.contextmanager
def resizing() -> "Iterator[tuple[str, Admin, Callable[[str, int], None]]]":
    """Connects to the deployment and its Ray, with a progress bar; afterwards, shows what changed."""
    found = target.find()
    with target.admin(found, moves_rows=True) as admin:
        status = admin.status()
        before = dict.fromkeys(status.missing_units, 0) | {unit.id: unit.bytes for unit in status.units}
        with printer.progress("Resizing") as update, target.joined(found.ray_address):

            def moving(unit: str, left: int) -> None:
                update(description=f"Draining {unit}", total=before[unit], completed=before[unit] - left)

            yield found.name, admin, moving
        status = admin.status()
    after = [unit.id for unit in status.units] + status.missing_units
    added, removed = [unit for unit in after if unit not in before], [unit for unit in before if unit not in after]
    printer.show(Resized(after, added, removed), _view)


def _view(result: Resized) -> printer.Parts:
    changes = [
        f"{verb} {', '.join(units)}. "
        for verb, units in (("Added", result.added), ("Removed", result.removed))
        if units
    ]
    yield f"{''.join(changes) or 'No change. '}The deployment has {printer.count(len(result.units), 'unit')}."
