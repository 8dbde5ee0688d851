"""Adding units to a deployment and removing them, while it serves."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from transfer_queue.admin.finding import Location
from transfer_queue.admin.ray_clusters import join_ray
from transfer_queue.client.admin import Admin

# Is called with the unit that is being drained, the bytes that have moved off it, and the bytes that it had.
DrainProgress = Callable[[str, int, int], None]


@dataclass
class Resized:
    """The names of a deployment's units after a change."""

    units: list[str]
    added: list[str]
    removed: list[str]


def scale_deployment(
    location: Location, count: int, progress: DrainProgress | None = None, quiet: bool = True
) -> Resized:
    """Adds units on the hosts that have fewest, or drains the newest, until there are `count` of them."""
    with location.connect() as admin:
        change = _Resizing(admin, progress)
        with join_ray(location.ray_address, quiet):
            # This imports Ray, which must come after joining has set the variables that Ray reads on import.
            from transfer_queue.cluster import deployment

            deployment.scale(location.name, admin, count, change.report)
        return change.result()


def drain_unit(location: Location, unit: str, progress: DrainProgress | None = None, quiet: bool = True) -> Resized:
    """Moves the unit's rows to the other units, and then ends it."""
    with location.connect() as admin:
        change = _Resizing(admin, progress)
        with join_ray(location.ray_address, quiet):
            from transfer_queue.cluster import deployment

            deployment.drain(location.name, admin, unit, functools.partial(change.report, unit))
        return change.result()


class _Resizing:
    """Remembers the units from before a change, to measure its progress and its result against."""

    def __init__(self, admin: Admin, progress: DrainProgress | None) -> None:
        self._admin = admin
        self._progress = progress
        status = admin.status()
        self._bytes_before = dict.fromkeys(status.missing_units, 0)
        for unit in status.units:
            self._bytes_before[unit.id] = unit.bytes

    def report(self, unit: str, bytes_left: int) -> None:
        if self._progress is not None:
            total = self._bytes_before[unit]
            self._progress(unit, total - bytes_left, total)

    def result(self) -> Resized:
        status = self._admin.status()
        units = [unit.id for unit in status.units] + status.missing_units
        added = [unit for unit in units if unit not in self._bytes_before]
        removed = [unit for unit in self._bytes_before if unit not in units]
        return Resized(units, added, removed)
