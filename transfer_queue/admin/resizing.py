"""Adding units to a deployment and removing them, while it serves.

The scaler beside the controller does the work. These calls change its target, and wait until it has met that.
"""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from transfer_queue.admin.finding import ANSWER_SECONDS, Location
from transfer_queue.client.admin import Admin
from transfer_queue.client.drivers.blocking import run
from transfer_queue.config import checked
from transfer_queue.errors import InvalidRequest, StorageKeyNotFoundError, UnitUnavailable, Unreachable, some
from transfer_queue.protocol import messages as m

# Is called with the unit that is being drained, the bytes that have moved off it, and the bytes that it had.
DrainProgress = Callable[[str, int, int], None]

_POLL_SECONDS = 0.1
_MOST_UNITS = 4096


@dataclass
class Resized:
    """The names of a deployment's units after a change."""

    units: list[str]
    added: list[str]
    removed: list[str]


def scale_deployment(
    location: Location, count: int | Literal["auto"], progress: DrainProgress | None = None
) -> Resized:
    """Makes the deployment keep `count` units from now on, or with "auto", follow its clients.

    Nodes that `drain_unit` has emptied may get units again.
    """
    with location.connect() as admin:
        change = _Resizing(admin, progress)
        target = replace(change.old_target, count=None, closed_nodes=[], dismissed=[])
        if count != "auto":
            target.count = count
        return change.reach(target)


def drain_unit(location: Location, unit: str, progress: DrainProgress | None = None) -> Resized:
    """Moves the rows off a unit, or off all the units at a host's address, and then ends them.

    A node that is left with no unit gets none until `scale_deployment` is next called. A fixed number of units goes
    down by as many as are drained.
    """
    with location.connect() as admin:
        change = _Resizing(admin, progress)
        leaving = change.units_meant_by(unit)
        old = change.old_target
        target = replace(old, dismissed=leaving, closed_nodes=old.closed_nodes + change.nodes_emptied_by(leaving))
        if old.count is not None:
            target.count = old.count - len(leaving)
        return change.reach(target)


def present_target(admin: Admin) -> m.UnitTarget | None:
    return _survey(admin).target


def _survey(admin: Admin) -> m.UnitSurvey:
    return run(admin.connection.call(m.SurveyUnits(), m.UnitSurvey, ANSWER_SECONDS))


class _Resizing:
    """Remembers the units from before a change, to measure its progress and its result against."""

    def __init__(self, admin: Admin, progress: DrainProgress | None) -> None:
        self._admin = admin
        self._progress = progress
        target = present_target(self._admin)
        if target is None:
            raise InvalidRequest("this deployment's units were started by hand, or are still starting")
        self.old_target = target
        self._before = admin.status()
        self._bytes_before = dict.fromkeys(self._before.missing_units, 0)
        for unit in self._before.units:
            self._bytes_before[unit.id] = unit.bytes

    def units_meant_by(self, name_or_host: str) -> list[str]:
        if name_or_host in self._bytes_before:
            return [name_or_host]
        on_host = [unit.id for unit in self._before.units if unit.host == name_or_host]
        if not on_host:
            raise StorageKeyNotFoundError(
                f"no unit has the name or the host {name_or_host!r}; there are {some(list(self._bytes_before), 20)}"
            )
        return on_host

    def nodes_emptied_by(self, leaving: list[str]) -> list[str]:
        node_of_unit = self._await_report(self.old_target, until_done=False).node_of_unit
        staying = {node for unit, node in node_of_unit.items() if unit not in leaving}
        return sorted(set(node_of_unit.values()) - staying)

    def reach(self, target: m.UnitTarget) -> Resized:
        """Sets the target and waits until it is met. On a failure or an interrupt, it puts the old one back."""
        least = checked(self._admin.config()).backend.storage.least_copies
        if target.count is not None and not least <= target.count <= _MOST_UNITS:
            raise InvalidRequest(f"the deployment needs from {least} to {_MOST_UNITS} units, not {target.count}")
        try:
            self._set(target)
            report = self._await_report(target, until_done=True)
            if report.state == "stuck":
                raise self._cause_of(report)
        except BaseException:
            if present_target(self._admin) == target:
                self._set(self.old_target)
            raise
        return self._result()

    def _set(self, target: m.UnitTarget) -> None:
        target.serial = 1 + secrets.randbits(62)
        run(self._admin.connection.call(m.SetUnitTarget(target), None, ANSWER_SECONDS))

    def _await_report(self, target: m.UnitTarget, until_done: bool) -> m.ScalerReport:
        heard_at = time.monotonic()
        while True:
            survey = _survey(self._admin)
            if survey.target != target:
                raise InvalidRequest("somebody else has changed the deployment's units meanwhile")
            if survey.report.serial == target.serial:
                if survey.report.state != "working" or not until_done:
                    return survey.report
                heard_at = time.monotonic()
            elif time.monotonic() > heard_at + 3 * ANSWER_SECONDS:
                raise Unreachable("the units can't be changed, since Ray does not answer the controller")
            self._show_progress()
            time.sleep(_POLL_SECONDS)

    def _show_progress(self) -> None:
        if self._progress is None:
            return
        for unit in self._admin.status().units:
            if unit.draining:
                total = max(unit.bytes, self._bytes_before.get(unit.id, 0))
                self._progress(unit.id, total - unit.bytes, total)
                return

    def _cause_of(self, report: m.ScalerReport) -> Exception:
        if report.failures:
            return report.failures[-1].error()
        silent = [unit.id for unit in self._admin.status().units if not unit.alive]
        return UnitUnavailable(f"no unit can be removed while {some(silent)} does not answer; drain that one first")

    def _result(self) -> Resized:
        status = self._admin.status()
        units = [unit.id for unit in status.units] + status.missing_units
        added = [unit for unit in units if unit not in self._bytes_before]
        removed = [unit for unit in self._bytes_before if unit not in units]
        return Resized(units, added, removed)
