"""Answers an operator's questions. Nothing here changes the store."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import msgspec
import numpy as np

from transfer_queue.controller.explain.why import Stalls
from transfer_queue.controller.handlers.capacity import Capacity
from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.parked import Parked, WaitingRoom
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state.field import Column
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import ReadySet
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import DEALT, LEASED, SET_ASIDE, Task
from transfer_queue.errors import StorageKeyNotFoundError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol import reports as r
from transfer_queue.protocol.cells import KIND, SHAPE
from transfer_queue.protocol.values import comparable, wrap

_HISTOGRAM_BINS = 16
_TAG_KEYS = 16
_TAG_VALUES = 8
_TAG_VALUES_COUNTED = 2_000_000
_STATE_NAMES = ("not taken", "dealt", "consumed", "consumed", "set aside", "leased")


class Reporter:
    def __init__(
        self,
        store: State,
        settings: ControllerSettings,
        capacity: Capacity,
        units: Membership,
        stalls: Stalls,
        waiting: WaitingRoom,
        counters: Counter[str],
        describe_client: Callable[[int], str],
    ) -> None:
        self._store, self._settings, self._capacity, self._units = store, settings, capacity, units
        self._stalls, self._waiting, self._counters, self._describe_client = stalls, waiting, counters, describe_client
        self._latency = {name: r.Latency([0] * (len(r.LATENCY_BUCKETS) + 1)) for name in ("put", "get")}
        # Only the server knows these.
        self.describe_process: Callable[[], r.ControllerStatus]
        self.read_log: Callable[[], list[str]]

    def observe(self, operation: str, seconds: float) -> None:
        latency = self._latency[operation]
        latency.counts[bisect.bisect_left(r.LATENCY_BUCKETS, seconds)] += 1
        latency.seconds += seconds

    def inspect(self, request: m.Inspect) -> object:
        match request.what:
            case "status":
                return self._status()
            case "partitions":
                return list(map(self._summary, self._store.partitions.values()))
            case "partition":
                return self._describe(self._partition(request.partition))
            case "sample":
                return self._sample(self._partition(request.partition), request)
            case "why":
                return self._why(request.partition)
            case "config":
                return wrap(self._settings.config)
            case "log":
                return self.read_log()

    def _partition(self, name: str) -> Partition:
        if name not in self._store.partitions:
            raise StorageKeyNotFoundError(f"partition {name!r} not found")
        return self._store.partitions[name]

    def _status(self) -> r.Status:
        store, partitions = self._store, self._store.partitions.values()
        units = [self._unit(unit_id, limits.capacity) for unit_id, limits in self._capacity.unit_limits().items()]
        units.sort(key=lambda unit: (len(unit.id), unit.id))
        lost = sum(partition.lost_rows for partition in partitions)
        problems = [f"{unit.id} on {unit.host} does not answer" for unit in units if not unit.alive]
        problems += [f"{name} has died and not come back" for name in sorted(store.catalog.missing)]
        problems += ["no storage unit has joined"] * (not units)
        problems += [f"{lost:,} rows were lost with a unit"] * bool(lost)
        catalog = store.catalog
        if short := sum(catalog.lacks_a_copy(catalog.extents[extent_id].stored) for extent_id in catalog.misplaced):
            problem = f"{short:,} extents have fewer than {catalog.replicas} copies"
            if catalog.hosts_wanted > 1:
                problem += f" on {catalog.hosts_wanted} hosts"
            problems.append(problem)
        callers = [call for call in self._waiting if call.wait.role]
        controller = self.describe_process()
        controller.parked = len(callers)
        controller.memory = self._capacity.count_controller_memory()
        controller.max_memory = self._settings.max_memory
        return r.Status(
            healthy=not problems,
            problems=problems,
            controller=controller,
            units=units,
            missing_units=sorted(store.catalog.missing),
            partitions=len(partitions),
            rows=sum(partition.rows for partition in partitions),
            bytes=sum(partition.nbytes for partition in partitions),
            lost_rows=lost,
            row_limit=self._capacity.row_limit,
            waiting_readers=sum(call.wait.role == "reader" for call in callers),
            waiting_writers=sum(call.wait.role == "writer" for call in callers),
            longest_wait=store.now - min((call.since for call in callers), default=store.now),
            counters={name: self._counters[name] for name in r.COUNTERS},
            latency=self._latency,
        )

    def _unit(self, unit_id: int, capacity: int) -> r.UnitStatus:
        unit, link = self._store.catalog.units[unit_id], self._units.links[unit_id]
        at, report = unit.info.endpoint, self._units.last_report(unit)
        identity = at.name, at.host, at.port, at.pid, link.alive, unit.draining
        memory = capacity, report.used, report.resident, report.spilled
        return r.UnitStatus(*identity, unit.nbytes, unit.extents, *memory, report.refused)

    def _summary(self, partition: Partition) -> r.PartitionSummary:
        used = slice(partition.size)
        backlog = {
            name: int(np.count_nonzero(partition.alive[used] & ~task.consumed(used)))
            for name, task in partition.tasks.items()
        }
        sizes = partition.rows, partition.nbytes, len(partition.columns)
        return r.PartitionSummary(
            partition.name, *sizes, self._store.policy(partition.name).sealed, partition.lost_rows, backlog
        )

    def _describe(self, partition: Partition) -> r.PartitionStatus:
        policy, catalog = self._store.policy(partition.name), self._store.catalog
        units = dict.fromkeys((unit.name for unit in catalog.units.values()), 0)
        for column in partition.columns.values():
            sizes = c.bytes_by_extent([column.cells.entries()[1]])
            scale = column.nbytes / max(1, sum(sizes.values()))  # a shared value counts once
            for extent_id, size in sizes.items():
                for unit_id in catalog.extents[extent_id].stored.units:
                    units[catalog.units[unit_id].name] += round(size * scale)
        tags, sampled = _tag_counts(partition)
        return r.PartitionStatus(
            partition=partition.name,
            rows=partition.rows,
            bytes=partition.nbytes,
            sealed=policy.sealed,
            lost=partition.lost_rows,
            ttl=policy.ttl,
            max_bytes=policy.max_bytes,
            clear_when_consumed_by=policy.clear_when_consumed_by,
            fields={name: _field(column) for name, column in partition.columns.items()},
            tasks={name: _task(partition, task) for name, task in partition.tasks.items()},
            tags=tags,
            tags_sampled=sampled,
            units=dict(sorted(units.items(), key=lambda item: (len(item[0]), item[0]))),
        )

    def _sample(self, partition: Partition, request: m.Inspect) -> r.SampleStatus:
        row = partition.id_of_key.get(request.key, -1) if request.row is None else request.row
        slots, found = partition.find(np.array([row]))
        if not found.all():
            name = repr(request.key) if request.row is None else f"#{row}"
            raise StorageKeyNotFoundError(f"{name} not found in partition {partition.name!r}")
        slot = int(slots[0])
        fields = [name for name, column in partition.columns.items() if column.present(slots).all()]
        tasks = {name: _STATE_NAMES[task.state[slots].item()] for name, task in partition.tasks.items()}
        age, lost = self._store.now - float(partition.born[slot]), bool(partition.lost[slot])
        return r.SampleStatus(row, partition.keys[slot], partition.tags[slot] or {}, age, fields, lost, tasks)

    def _why(self, only: str) -> list[r.Stall]:
        """For one partition or, given no name, for all."""
        alike: defaultdict[Hashable, list[Parked]] = defaultdict(list)
        for call in self._waiting:
            concerned = {call.wait.partition, *(topic[0] for topic in call.wait.topics if isinstance(topic, tuple))}
            if call.wait.role and (not only or only in concerned):
                alike[call.queue, call.wait.partition].append(call)
        stalls = []
        for first, *others in itertools.islice(alike.values(), r.MOST_STALLS):
            why = first.wait.why
            stall = why() if callable(why) else r.Stall(only, first.wait.role or "", None, None, 1, 0.0, why, [])
            client, waited = self._describe_client(first.caller.client), self._store.now - first.since
            stalls.append(msgspec.structs.replace(stall, client=client, callers=1 + len(others), waited=waited))
        if only and not stalls:
            self._partition(only)
        for partition in self._store.partitions.values():
            if only in ("", partition.name) and len(stalls) < r.MOST_STALLS:
                stalls += self._idle_stalls(partition, [stall for stall in stalls if stall.partition == partition.name])
        return stalls

    def _idle_stalls(self, partition: Partition, known: list[r.Stall]) -> list[r.Stall]:
        """Tasks that poll, or have timed out, are stuck without being parked."""
        stalls, waiting = [], {stall.task for stall in known}
        for name, task in itertools.islice(partition.tasks.items(), r.MOST_STALLS):
            if name not in waiting and (want := task.last_want):
                stall = self._stalls.of_take(want)
                if ReadySet.of(partition, want).picker.available < want.count and any(k.rows for k in stall.causes):
                    stalls.append(msgspec.structs.replace(stall, callers=0))
        explained = {cause.kind for stall in known + stalls for cause in stall.causes}
        causes = self._stalls.losses(partition, partition.lost[: partition.size]) + self._stalls.unread(partition)
        for cause in causes:
            if cause.kind not in explained:
                sentence = f"of the rows of {partition.name!r}, {cause.sentence}"
                stalls.append(r.Stall(partition.name, "reader", None, None, 0, 0.0, sentence, [cause]))
        return stalls


def _field(column: Column) -> r.FieldStatus:
    cells = column.cells.entries()[1]
    kinds = cells[:1, KIND] if c.uniform(cells[:, KIND]) else np.unique(cells[:, KIND])
    dtypes = sorted({c.dtype_of(kind) or "object" for kind in kinds.tolist()})
    status = r.FieldStatus(column.count, column.nbytes, "|".join(dtypes), None, None, [])
    if "object" not in dtypes and c.uniform(c.rank_of(kinds)):
        shape = c.shape_of(cells[0].tolist())
        status.shape = [None if column.varying >> axis & 1 else length for axis, length in enumerate(shape)]
        if None in status.shape:
            lengths = cells[:, SHAPE + status.shape.index(None)]
            low, high = status.lengths = int(lengths.min()), int(lengths.max())
            bins = min(_HISTOGRAM_BINS, high - low + 1)
            status.histogram = np.bincount((lengths - low) * bins // (high - low + 1)).tolist()
    return status


def _task(partition: Partition, task: Task) -> r.TaskStatus:
    slots = partition.live_slots()
    state = task.state[slots]
    untaken = state <= DEALT
    ready = int((untaken & ~partition.lost[slots] & partition.having(task.fields, slots)).sum())
    if want := task.last_want:
        kept = int((state == DEALT).sum()) if not want.takes_dealt else 0
        ready = ReadySet.of(partition, want).picker.available + kept
    counts = (state == LEASED).sum(), task.consumed(slots).sum(), (state == SET_ASIDE).sum()
    return r.TaskStatus(task.fields, ready, int(untaken.sum()) - ready, *map(int, counts))


def _tag_counts(partition: Partition) -> tuple[dict[str, dict[str, int]], int]:
    tags = list(filter(None, partition.tags[: partition.size].tolist()))
    sample = tags[:: len(tags) // 4096 + 1]
    keys = [key for key, _ in Counter(key for tag in sample for key in tag).most_common(_TAG_KEYS)]
    stride = len(tags) * len(keys) // (_TAG_VALUES_COUNTED + 1) + 1
    if stride > 1:
        tags = list(itertools.compress(tags, (np.random.default_rng(0).random(len(tags)) < 1 / stride).tolist()))
    counts: dict[str, dict[str, int]] = {}
    for key in keys:
        values: list[Any] = [tag[key] for tag in tags if key in tag]
        if not set(map(type, values)) <= {str, int, float, bool, type(None)}:
            values = [str(comparable(value)) for value in values]
        counts[str(key)] = {str(value)[:200]: n for value, n in Counter(values).most_common(_TAG_VALUES)}
    return counts, partition.rows if stride == 1 else len(tags)
