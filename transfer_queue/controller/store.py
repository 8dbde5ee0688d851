"""The controller's durable state, and how each change alters it."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec import Struct

from transfer_queue.controller import changes as ch
from transfer_queue.controller.catalog import Catalog
from transfer_queue.controller.partition import CONSUMED, DEALT, FIRST_LEASE, FRESH, SET_ASIDE, Partition
from transfer_queue.controller.writes import Write, prepare
from transfer_queue.errors import CheckpointError
from transfer_queue.wire import cells as c
from transfer_queue.wire import messages as m
from transfer_queue.wire.cells import ADDRESS, SIZE, Ints
from transfer_queue.wire.image import Image, Plan, Policy
from transfer_queue.wire.limits import EXTENT_BITS

_NO_POLICY = Policy()

# Topics that parked calls wait on. The others are (partition, kind, name).
SPACE, UNITS, MOVES = "space", "units", "moves"


class Corrupted(BaseException):
    """A change failed part-way. The controller must end, and come back from its journal."""


class Session(Struct):
    """What must outlive a client's connection."""

    floor: int = 0  # its extents with a lower serial have been given up
    link: int = 0
    ended: float | None = None
    outcomes: dict[int, ch.Outcome] = {}


class Books(Struct):
    """The state that belongs to this deployment, and so is not part of a checkpoint."""

    epoch: int
    catalog: Catalog
    sessions: dict[int, Session] = {}
    leases: dict[int, ch.Lease] = {}
    next_client: int = 1
    next_lease: int = FIRST_LEASE


@dataclass
class Loaded:
    image: Image
    partitions: dict[str, Partition]
    live: dict[int, int]


class Store:
    def __init__(self, books: Books, image: Image | None = None) -> None:
        self.books, self.catalog = books, books.catalog
        self.now = 0.0
        self.next_row = 0
        self.partitions: dict[str, Partition] = {}
        self.policies: dict[str, Policy] = {}
        self.plans: list[Plan] = []  # a task's plans have no source in common
        self.sampler_states: dict[str | None, bytes] = {}
        if image:
            self._adopt(image, {name: Partition.from_image(name, saved) for name, saved in image.partitions.items()})
        # Output, which the machine collects.
        self.changes: list[ch.Change] = []
        self.events: set[Hashable] = set()

    def policy(self, partition: str) -> Policy:
        return self.policies.get(partition, _NO_POLICY)

    def plan_for(self, task: str, source: str) -> Plan | None:
        return next((p for p in self.plans if p.sharding.task == task and source in p.sharding.sources), None)

    def image(self) -> Image:
        partitions = {name: partition.image() for name, partition in self.partitions.items()}
        plans = {str(number): plan for number, plan in enumerate(self.plans)}
        return Image(self.now, self.next_row, partitions, self.policies, plans, list(self.sampler_states.items()))

    def record(self, change: ch.Change, prepared: list[Write] | Loaded | None = None) -> None:
        """Applies a change that has been checked. `prepared` saves working it out a second time."""
        try:
            self._apply(change, prepared)
        except Exception as error:
            raise Corrupted(f"{type(change).__name__} failed") from error
        self.changes.append(change)

    def _apply(self, change: ch.Change, prepared: list[Write] | Loaded | None) -> None:
        match change:
            case m.Commit():
                self._commit(change, prepared if isinstance(prepared, list) else prepare(self.partitions, change))
            case ch.Mark():
                partition = self.partitions[change.partition]
                self._mark(partition, change.task, partition.surviving(change.ids), change.state)
            case ch.Lease():
                self._lease(change)
            case m.Settle():
                self._settle(change)
            case ch.Drop():
                partition = self.partitions[change.partition]
                self._drop(partition, partition.surviving(change.ids))
            case m.ClearPartition():
                self._clear_partition(change.partition)
            case ch.Remember():
                self.partitions[change.partition].task(change.task).replays[change.rank, change.batch] = change.ids
            case m.Reset():
                self._reset(change)
            case m.Seal() | m.Configure():
                self._configure(change)
            case ch.SamplerState():
                self.sampler_states[change.task] = change.state
            case ch.StartPlan():
                for source in change.sharding.sources:
                    self._end_plan(change.sharding.task, source)
                self.plans.append(Plan(change.id, change.sharding, change.step - len(change.past), list(change.past)))
            case ch.Deal():
                self._deal(change)
            case m.Moved():
                self._relocate(change)
            case ch.Load():
                self._load(change, prepared if isinstance(prepared, Loaded) else read_image(change.restore))
            case ch.AddUnit() | ch.RemoveUnit() | m.Drain():
                self._change_units(change)
            case ch.OpenSession():
                session = self.books.sessions.setdefault(change.client, Session())
                session.floor, session.link, session.ended = change.floor, session.link + 1, None
                self.books.next_client = max(self.books.next_client, change.client + 1)
            case ch.EndSession():
                self._end_session(change)

    # Rows

    def _commit(self, commit: m.Commit, writes: list[Write]) -> None:
        base = self.catalog.next_extent << EXTENT_BITS
        replaced: list[Ints] = []
        live: dict[int, int] = {}
        ids: list[int] = []
        for write in writes:
            replaced += self._write(write, base)
            live = dict(Counter(live) + Counter(write.live)) if live else write.live
            its, all_new = self.partitions[write.partition].ids, write.new_rows == len(write.slots)
            ids += (
                (self.next_row - write.new_rows, self.next_row - 1)
                if all_new
                else its[[write.slots.min(), write.slots.max()]].tolist()
            )
        self.catalog.add(commit.extents, live, (min(ids), max(ids)), self.now)
        self._release(replaced)

    def _write(self, write: Write, base: int) -> list[Ints]:
        name, replaced = write.partition, []
        if name not in self.partitions:
            self.partitions[name] = Partition(name)
        partition, slots = self.partitions[name], write.slots
        if write.new_rows:
            slots[write.is_new] = partition.append(self.next_row, write.new_rows, write.new_keys, self.now)
            self.next_row += write.new_rows
        everyone = slice(partition.size - len(slots), partition.size) if write.new_rows == len(slots) else slots
        for field, (positions, cells) in write.columns.items():
            cells[:, ADDRESS] += base
            replaced.append(partition.write(field, everyone if positions is None else slots[positions], cells))
            self.events.add((name, "field", field))
        if write.columns:
            partition.note_fields(everyone if isinstance(write.gets_field, slice) else slots[write.gets_field])
        if write.tags is not None:
            partition.merge_tags(everyone, write.tags)
        if write.tags is not None or write.new_rows:
            self.events.add((name, "rows", None))
        partition.touch(slots)
        return replaced

    def _release(self, cells: list[Ints]) -> None:
        if any(map(len, cells)):
            self.catalog.release(c.bytes_by_extent(cells), self.now)
            self.events.update((SPACE, UNITS))

    def _drop(self, partition: Partition, slots: Ints) -> None:
        self._release(partition.remove(slots))
        self.events.add((partition.name, "all", None))
        if partition.compact_if_sparse():
            for plan in self.plans:
                self._forget_cleared_steps(plan)

    def _clear_partition(self, name: str) -> None:
        partition, policy = self.partitions.pop(name, None), self.policies.pop(name, _NO_POLICY)
        if partition:
            self._release([column.cells[: partition.size] for column in partition.columns.values()])
        for plan in [plan for plan in self.plans if name in plan.sharding.sources]:
            if policy.sealed:
                plan.ended.add(name)
            self._forget_cleared_steps(plan)
            more_to_come = policy.sealed and not plan.ended.issuperset(plan.sharding.sources)
            if not more_to_come and self.partitions.keys().isdisjoint(plan.sharding.sources):
                self.plans.remove(plan)
        self.events.add((name, "all", None))

    def _configure(self, change: m.Seal | m.Configure) -> None:
        name = change.partition
        if isinstance(change, m.Seal):
            self.policies.setdefault(name, Policy()).sealed = True
        else:
            sealed = self.policy(name).sealed
            self.policies[name] = Policy(sealed, change.ttl, change.max_bytes, change.clear_when_consumed_by)
            if name in self.partitions:
                self._clear_consumed(self.partitions[name], self.partitions[name].live_slots())
        self.events.update(((name, "all", None), SPACE))

    # Tasks

    def _mark(self, partition: Partition, task: str, slots: Ints, state: int) -> None:
        partition.task(task).state[slots] = state
        partition.touch(slots)
        self.events.add((partition.name, "all", None) if state == SET_ASIDE else (partition.name, "task", task))
        if state == CONSUMED:
            self._clear_consumed(partition, slots)

    def _clear_consumed(self, partition: Partition, slots: Ints) -> None:
        if tasks := self.policy(partition.name).clear_when_consumed_by:
            for task in tasks:
                slots = slots[partition.task(task).state[slots] == CONSUMED]
            if len(slots):
                self._drop(partition, np.unique(slots))

    def _lease(self, lease: ch.Lease) -> None:
        partition, lease_id = self.partitions[lease.partition], self.books.next_lease
        self.books.leases[lease_id] = lease
        self.books.next_lease += 1
        self._mark(partition, lease.task, partition.surviving(lease.ids), lease_id)

    def _settle(self, settle: m.Settle) -> None:
        lease = self.books.leases.pop(settle.lease)
        if (partition := self.partitions.get(lease.partition)) is None:
            return
        task, slots = partition.task(lease.task), partition.surviving(lease.ids)
        slots = slots[task.state[slots] == settle.lease]
        if settle.verdict == "done":
            return self._mark(partition, lease.task, slots, CONSUMED)
        in_plan = lease.max_attempts is None and self.plan_for(lease.task, lease.partition)
        self._mark(partition, lease.task, slots, DEALT if in_plan else FRESH)
        if settle.verdict == "failed" and lease.max_attempts is not None:
            task.attempts[slots] += 1
            if len(spent := slots[task.attempts[slots] >= lease.max_attempts]):
                self._mark(partition, lease.task, spent, SET_ASIDE)

    def _reset(self, reset: m.Reset) -> None:
        partition = self.partitions[reset.partition]
        for name, task in partition.tasks.items():
            if reset.task in (None, name):
                task.attempts[:] = 0
                task.replays = {k: ids for k, ids in task.replays.items() if partition.find(c.ints(ids))[1].all()}
                task.forgotten = {}
                self._mark(partition, name, partition.live_slots(), FRESH)
                self._end_plan(name, reset.partition)

    def _deal(self, deal: ch.Deal) -> None:
        plan, partition = self.plan_for(deal.task, deal.partition), self.partitions[deal.partition]
        assert plan
        plan.deals.append((deal.partition, deal.ids))
        plan.counts[deal.partition] = plan.counts.get(deal.partition, 0) + 1
        self._mark(partition, deal.task, partition.surviving(deal.ids), DEALT)

    def _end_plan(self, task: str, source: str) -> None:
        """Its leased rows go back too, since no other plan has a step that they could return to."""
        if (plan := self.plan_for(task, source)) is None:
            return
        self.plans.remove(plan)
        held = [DEALT, *(number for number, lease in self.books.leases.items() if lease.max_attempts is None)]
        for partition in filter(None, map(self.partitions.get, plan.sharding.sources)):
            self._mark(partition, task, np.isin(partition.task(task).state, held).nonzero()[0], FRESH)

    def _forget_cleared_steps(self, plan: Plan) -> None:
        gone = 0
        for name, ids in plan.deals:
            if name in self.partitions and len(self.partitions[name].surviving(ids)):
                break
            gone += 1
        plan.first, plan.deals = plan.first + gone, plan.deals[gone:]

    def _end_session(self, end: ch.EndSession) -> None:
        for lease_id, lease in list(self.books.leases.items()):
            if lease.client == end.client:
                self._settle(m.Settle(lease_id, "failed"))
        self.books.sessions[end.client].ended = self.now
        if end.forget:
            del self.books.sessions[end.client]

    # Extents and units

    def cells_within(self, span: tuple[int, int]) -> Iterator[tuple[Partition, str, int, Ints]]:
        """For rows with ids in the span: each column's partition, field and first slot, and a view of its cells."""
        for partition in self.partitions.values():
            first, end = partition.ids[: partition.size].searchsorted((span[0], span[1] + 1)).tolist()
            for field, column in partition.columns.items() if first < end else ():
                yield partition, field, first, column.cells[first:end]

    def span_of(self, extent_ids: list[int]) -> tuple[int, int]:
        spans = [self.catalog.extents[extent_id].span for extent_id in extent_ids]
        return min(span[0] for span in spans), max(span[1] for span in spans)

    def _relocate(self, moved: m.Moved) -> None:
        old, sizes = c.ints(moved.move.addresses), c.ints(moved.move.sizes)
        new, base = c.starts(sizes), self.catalog.next_extent << EXTENT_BITS
        before, after = [], []
        for *_, cells in self.cells_within(moved.move.span):
            # Addresses are never reused, so a cell that still has its address is unchanged.
            at, found = c.find(old, cells[:, ADDRESS])
            found &= cells[:, SIZE] == sizes[at]
            before.append(cells[found])
            cells[found, ADDRESS] = new[at[found]]
            after.append(cells[found])
            cells[found, ADDRESS] += base
        self.catalog.add(moved.extents, c.bytes_by_extent(after), moved.move.span, self.now)
        self._release(before)

    def _change_units(self, change: ch.AddUnit | ch.RemoveUnit | m.Drain) -> None:
        if isinstance(change, ch.AddUnit):
            self.catalog.add_unit(change.info)
        elif isinstance(change, m.Drain):
            self.catalog.missing.discard(change.unit)
            if unit := self.catalog.unit_named(change.unit):
                unit.draining = change.start
            self.catalog.review_placement()
        else:
            endpoint = self.catalog.units[change.serial].info.endpoint
            if change.for_good:
                self.catalog.retired.add(endpoint.token)
            else:
                self.catalog.missing.add(endpoint.name)
            if lost := self.catalog.remove_unit(change.serial):
                self._lose(lost, endpoint.name)
        self.events.update((SPACE, UNITS, MOVES))

    def _lose(self, extent_ids: list[int], unit: str) -> None:
        released = []
        for partition, field, first, cells in list(self.cells_within(self.span_of(extent_ids))):
            positions = c.touching(cells, extent_ids).nonzero()[0]
            if len(positions):
                tombstones = cells[positions]
                tombstones[:, ADDRESS], tombstones[:, SIZE] = c.LOST, 0
                released.append(partition.write(field, positions + first, tombstones))
                partition.review_losses(positions + first)
                partition.lost_on.add(unit)
                partition.touch(positions + first)
                self.events.add((partition.name, "all", None))
        self._release(released)

    # Checkpoints

    def _load(self, load: ch.Load, loaded: Loaded) -> None:
        for name in {*self.partitions, *self.policies}:
            self._clear_partition(name)
        self._adopt(loaded.image, loaded.partitions)
        base = self.catalog.next_extent << EXTENT_BITS
        for name, partition in loaded.partitions.items():
            partition.born += self.now - loaded.image.time
            for column in partition.columns.values():
                column.cells[column.cells[:, SIZE] > 0, ADDRESS] += base
            for task_name, task in partition.tasks.items():
                task.state[task.state >= FIRST_LEASE] = DEALT if self.plan_for(task_name, name) else FRESH
            self.events.add((name, "all", None))
        self.catalog.add(load.restore.extents, loaded.live, (0, loaded.image.next_row), self.now)
        self.books.epoch, self.books.leases = load.epoch, {}

    def _adopt(self, image: Image, partitions: dict[str, Partition]) -> None:
        self.partitions, self.policies, self.plans = partitions, image.policies, list(image.plans.values())
        self.sampler_states = dict(image.sampler_states)
        self.next_row = max(self.next_row, image.next_row)

    def check_invariants(self) -> None:
        ids = np.concatenate([c.NOTHING, *(p.ids[p.live_slots()] for p in self.partitions.values())])
        assert len(np.unique(ids)) == len(ids) and (ids < self.next_row).all()
        self.catalog.check_invariants(c.bytes_by_extent(_all_cells(self.partitions)))
        for name, partition in self.partitions.items():
            partition.check_invariants()
            for task_name, task in partition.tasks.items():
                states = task.state[partition.live_slots()]
                for lease_id in set(states[states >= FIRST_LEASE].tolist()):
                    lease = self.books.leases[lease_id]
                    assert (lease.partition, lease.task) == (name, task_name)
                    assert self.books.sessions[lease.client].ended is None


def _all_cells(partitions: dict[str, Partition]) -> list[Ints]:
    return [
        column.cells[: partition.size] for partition in partitions.values() for column in partition.columns.values()
    ]


def read_image(restore: m.Restore) -> Loaded:
    """Checks a checkpoint's image whole, changing nothing."""
    try:
        image = msgspec.msgpack.decode(restore.image, type=Image)
        partitions = {name: Partition.from_image(name, saved) for name, saved in image.partitions.items()}
        cells = _all_cells(partitions)
        addresses, sizes = c.ranges(cells)
        total = sum(stored.size for stored in restore.extents)
        if ((addresses < 0) | (sizes > total - addresses)).any():
            raise ValueError("a cell lies outside the data")
        if any(
            partition.size and partition.ids[partition.size - 1] >= image.next_row for partition in partitions.values()
        ):
            raise ValueError("a row's id is out of range")
        return Loaded(image, partitions, c.bytes_by_extent(cells))
    except (ValueError, IndexError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise CheckpointError(f"the checkpoint's index is malformed: {error}") from error
