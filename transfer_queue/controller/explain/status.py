"""The handler of `Inspect`, and the report on the whole deployment that `tqctl status` and the metrics show."""

import bisect
from collections import Counter
from collections.abc import Callable
from typing import Any

from transfer_queue.controller.explain import partitions
from transfer_queue.controller.explain.why import Why
from transfer_queue.controller.handlers.capacity import Capacity
from transfer_queue.controller.handlers.lookup import existing_partition
from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.handlers.placement import Placement
from transfer_queue.controller.handlers.scaling import Scaling
from transfer_queue.controller.parked import WaitingRoom
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state.state import State
from transfer_queue.protocol import messages as m
from transfer_queue.protocol import reports as r
from transfer_queue.protocol.tags import wrap


class Reporter:
    def __init__(
        self,
        state: State,
        settings: ControllerSettings,
        capacity: Capacity,
        units: Membership,
        placement: Placement,
        waiting: WaitingRoom,
        why: Why,
        counters: Counter[str],
        scaling: Scaling,
    ) -> None:
        self._state = state
        self._settings = settings
        self._capacity = capacity
        self._units = units
        self._placement = placement
        self._waiting = waiting
        self._why = why
        self._counters = counters
        self._scaling = scaling
        self._latency = {name: r.Latency([0] * (len(r.LATENCY_BUCKETS) + 1)) for name in ("put", "get")}
        # The server sets these, since only it knows.
        self.describe_process: Callable[[], r.ControllerStatus]
        self.read_log: Callable[[], list[str]]

    def observe(self, operation: str, seconds: float) -> None:
        """Clients time their own puts and gets, and send the times with later calls."""
        latency = self._latency[operation]
        latency.counts[bisect.bisect_left(r.LATENCY_BUCKETS, seconds)] += 1
        latency.seconds += seconds

    def inspect(self, request: m.Inspect) -> Any:
        state = self._state
        match request.what:
            case "status":
                return self._status()
            case "partitions":
                return [partitions.summarize(state, partition) for partition in state.partitions.values()]
            case "partition":
                return partitions.describe(state, existing_partition(state, request.partition))
            case "sample":
                partition = existing_partition(state, request.partition)
                return partitions.describe_row(state, partition, request.key, request.row)
            case "why":
                return self._why.explain(request.partition)
            case "config":
                return wrap(self._settings.config)
            case "log":
                return self.read_log()

    def _status(self) -> r.Status:
        state = self._state
        units = self._unit_statuses()
        callers = [call for call in self._waiting if call.wait.role]
        roles = Counter(call.wait.role for call in callers)
        controller = self.describe_process()
        controller.parked = len(callers)
        controller.memory = self._capacity.limits.count_controller_memory()
        controller.max_memory = self._settings.max_memory
        problems = self._problems(units) + self._scaling.problems()
        if self._lacks_standby(controller, units):
            problems.append("the controller's journal has no copy on another host")
        return r.Status(
            healthy=not problems,
            problems=problems,
            controller=controller,
            units=units,
            missing_units=sorted(state.catalog.missing),
            partitions=len(state.partitions),
            rows=sum(partition.rows for partition in state.partitions.values()),
            bytes=sum(partition.nbytes for partition in state.partitions.values()),
            lost_rows=state.lost_rows,
            row_limit=self._capacity.limits.row_limit,
            waiting_readers=roles["reader"],
            waiting_writers=roles["writer"],
            longest_wait=state.now - min((call.since for call in callers), default=state.now),
            counters={name: self._counters[name] for name in r.COUNTERS},
            latency=self._latency,
            unit_transport=self._settings.unit_transport,
        )

    def _lacks_standby(self, controller: r.ControllerStatus, units: list[r.UnitStatus]) -> bool:
        is_wanted = self._settings.standby and controller.term > 0
        has_other_host = any(unit.host != controller.host for unit in units)
        return is_wanted and has_other_host and controller.standby is None

    def _problems(self, units: list[r.UnitStatus]) -> list[str]:
        catalog = self._state.catalog
        problems = [f"{unit.id} on {unit.host} does not answer" for unit in units if not unit.alive]
        problems += [f"{name} has died and not come back" for name in sorted(catalog.missing)]
        if not units:
            problems.append("no storage unit has joined")
        if self._state.lost_rows:
            problems.append(f"{self._state.lost_rows:,} rows were lost: no copy is left")
        shortage = self._placement.shortage()
        if shortage:
            problems.append(shortage)
        return problems

    def _unit_statuses(self) -> list[r.UnitStatus]:
        statuses = []
        for unit_id, limits in self._capacity.memory.unit_limits().items():
            unit = self._state.catalog.units[unit_id]
            heartbeat = self._units.last_heartbeat(unit)
            status = r.UnitStatus(
                id=unit.name,
                host=unit.host,
                port=unit.info.endpoint.port,
                pid=unit.info.endpoint.pid,
                alive=self._units.health[unit_id].alive,
                draining=unit.draining,
                bytes=unit.nbytes,
                extents=unit.extents,
                capacity=limits.capacity,
                used=heartbeat.used,
                resident=heartbeat.resident,
                spilled=heartbeat.spilled,
                refused=heartbeat.refused,
                mapped=heartbeat.mapped,
            )
            statuses.append(status)
        return sorted(statuses, key=lambda status: partitions.natural_order(status.id))
