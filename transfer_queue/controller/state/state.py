"""The controller's durable state, and how each change alters it."""

from collections import Counter
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec import Struct

from transfer_queue.controller.parked import KeyTopic
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.extents import Catalog
from transfer_queue.controller.state.partition import Partition, tag_sizes
from transfer_queue.controller.state.task import CONSUMED, DEALT, FRESH, LEASED, SET_ASIDE, TAKEN
from transfer_queue.controller.state.writes import Write, prepare
from transfer_queue.errors import CheckpointError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import ADDRESS, SIZE, Bools, Ints
from transfer_queue.protocol.limits import EXTENT_BITS
from transfer_queue.protocol.snapshot import Plan, Policy, SamplerSnapshot, Snapshot

_NO_POLICY = Policy()
_LOST_LEASES_KEPT = 1 << 16
_EXTENT_OVERHEAD = 400  # bytes of the controller's memory

# Topics that parked calls wait on. The others are (partition, kind, name).
SPACE = "space"
UNITS = "units"
MOVES = "moves"
LOADED = "loaded"


class Corrupted(BaseException):
    """A change failed part-way. The controller must end, and come back from its journal."""


class Session(Struct):
    """What must outlive a client's connection."""

    floor: int = 0  # its extents with a lower unit_id have been given up
    link: int = 0
    ended: float | None = None
    outcomes: dict[int, ch.Outcome] = {}


class DeploymentState(Struct):
    """The state that belongs to this deployment, and so is not part of a checkpoint."""

    epoch: int
    catalog: Catalog
    sessions: dict[int, Session] = {}
    grants: dict[int, ch.Grant] = {}
    fields_read: dict[int, dict[str, bytes]] = {}  # for a receipt that is read in parts: by field, the rows' ids
    abandoned_receipts: dict[int, float] = {}  # whose taker has gone, and when they were last in use
    lost_leases: dict[int, None] = {}  # the latest that ended without being acknowledged
    next_client: int = 1
    next_grant: int = 1


@dataclass
class Loaded:
    image: Snapshot
    partitions: dict[str, Partition]
    live: dict[int, int]


class State:
    def __init__(self, books: DeploymentState, image: Snapshot | None = None) -> None:
        self.books, self.catalog = books, books.catalog
        self.now = 0.0
        self.next_row = 0
        self.partitions: dict[str, Partition] = {}
        self.policies: dict[str, Policy] = {}
        self.plans: list[Plan] = []  # a task's plans have no source in common
        self.samplers: dict[str | None, SamplerSnapshot] = {}
        self.released_at = 0.0  # when rows were last cleared
        self.watched_keys: Container[str] = ()  # the partitions in which somebody waits for a key
        if image:
            self._adopt(image, {name: Partition.from_snapshot(name, saved) for name, saved in image.partitions.items()})
        # Output, which the machine collects.
        self.changes: list[ch.Change] = []
        self.events: set[Hashable] = set()

    def policy(self, partition: str) -> Policy:
        return self.policies.get(partition, _NO_POLICY)

    def plan_for(self, task: str, source: str) -> Plan | None:
        return next((p for p in self.plans if p.sharding.task == task and source in p.sharding.sources), None)

    @property
    def lost_rows(self) -> int:
        return sum(partition.lost_rows for partition in self.partitions.values())

    def memory(self) -> int:
        """About how many bytes the controller spends on all this."""
        return _EXTENT_OVERHEAD * len(self.catalog.extents) + sum(map(Partition.memory, self.partitions.values()))

    def grants_of(self, partition: str, task: str, kinds: Container[str]) -> Iterator[int]:
        """Oldest first."""
        for grant_id, grant in self.books.grants.items():
            if grant.partition == partition and grant.task == task and grant.kind in kinds:
                yield grant_id

    def held_by(self, grant_id: int) -> Ints:
        """The slots of the grant's rows that have not been cleared, reset or granted anew."""
        grant = self.books.grants[grant_id]
        partition = self.partitions.get(grant.partition)
        if partition is None or grant.task not in partition.tasks:
            return c.NOTHING
        slots = partition.surviving(grant.ids)
        is_held: Bools = partition.tasks[grant.task].grant[slots] == grant_id
        return slots[is_held]

    def snapshot(self) -> Snapshot:
        partitions = {name: partition.snapshot() for name, partition in self.partitions.items()}
        plans = {str(number): plan for number, plan in enumerate(self.plans)}
        return Snapshot(self.now, self.next_row, partitions, self.policies, plans, list(self.samplers.values()))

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
            case ch.Grant():
                self._grant(change)
            case ch.Read():
                self._note_read(change)
            case m.Settle():
                self._settle(change)
            case ch.Drop():
                partition = self.partitions[change.partition]
                self._drop(partition, partition.surviving(change.ids))
            case m.ClearPartition():
                self._clear_partition(change.partition)
            case ch.RememberBatch():
                partition = self.partitions[change.partition]
                batches = partition.task(change.task).batches
                batches.remember((change.rank, change.batch), change.ids, partition.surviving(change.ids))
            case ch.ReturnBatch():
                self.partitions[change.partition].task(change.task).batches.returned.add((change.rank, change.batch))
            case ch.ForgetBatch():
                self._forget_batch(change)
            case ch.StartGroup():
                partition = self.partitions[change.partition]
                partition.next_ordinal += -partition.next_ordinal % change.size
            case ch.SetTags():
                self._set_tags(change)
            case m.Reset():
                self._reset(change)
            case m.Seal() | m.Configure():
                self._configure(change)
            case ch.SamplerState():
                self._update_sampler(change)
            case ch.StartPlan():
                for source in change.sharding.sources:
                    self._end_plan(change.sharding.task, source)
                self.plans.append(Plan(change.id, change.sharding, change.step - len(change.past), list(change.past)))
            case ch.Deal():
                self._deal(change)
            case m.Moved():
                self._relocate(change)
            case ch.Load():
                self._load(change, prepared if isinstance(prepared, Loaded) else read_snapshot(change.restore))
            case ch.AddUnit() | ch.RemoveUnit() | m.Drain():
                self._change_units(change)
            case ch.OpenSession():
                self._open_session(change)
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
            lost_before = partition.lost_rows
            partition.note_fields(everyone if isinstance(write.gets_field, slice) else slots[write.gets_field])
            if partition.lost_rows < lost_before:  # they are ready again, also for takes of their other fields
                self.events.add((name, "all", None))
        if write.tags is not None:
            partition.merge_tags(everyone, write.tags, write.tag_sizes)
        if write.tags is not None or write.new_rows:
            self.events.add((name, "rows", None))
        self._announce_write(partition, slots)
        return replaced

    def _set_tags(self, change: ch.SetTags) -> None:
        partition = self.partitions[change.partition]
        slots = partition.surviving(change.ids)
        partition.set_tags(slots, change.tags, tag_sizes(change.tags))
        self.events.add((partition.name, "rows", None))
        self._announce_write(partition, slots)

    def _announce_write(self, partition: Partition, slots: Ints) -> None:
        partition.touch(slots)
        if partition.name in self.watched_keys:
            self.events.update(KeyTopic(partition.name, key) for key in partition.keys[slots].tolist())

    def _release(self, cells: list[Ints]) -> None:
        if any(map(len, cells)):
            self.catalog.release(c.bytes_by_extent(cells), self.now)
            self.events.update((SPACE, UNITS))

    def _drop(self, partition: Partition, slots: Ints) -> None:
        self._release(partition.remove(slots, self.now))
        self.released_at = self.now
        self.events.update(((partition.name, "all", None), SPACE))
        if partition.compact_if_sparse():
            for plan in self.plans:
                self._forget_cleared_steps(plan)

    def _clear_partition(self, name: str) -> None:
        partition, policy = self.partitions.pop(name, None), self.policies.pop(name, _NO_POLICY)
        if partition:
            self._release(_all_cells({name: partition}))
            self.released_at = self.now
            self.events.add(SPACE)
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

    def _mark(self, partition: Partition, task_name: str, slots: Ints, state: int, grant_id: int = 0) -> None:
        task = partition.task(task_name)
        if state == FRESH:
            task.state.erase(slots)
        else:
            task.state[slots] = state
        if grant_id:
            task.grant[slots] = grant_id
        elif not task.grant.is_untouched:
            task.grant.erase(slots)
        partition.touch(slots)
        # A row that is set aside holds no other task's stream open.
        self.events.add((partition.name, "all", None) if state == SET_ASIDE else (partition.name, "task", task_name))
        if state == CONSUMED:
            self._clear_consumed(partition, slots)

    def _clear_consumed(self, partition: Partition, slots: Ints) -> None:
        if tasks := self.policy(partition.name).clear_when_consumed_by:
            for task in tasks:
                slots = slots[partition.task(task).state[slots] == CONSUMED]
            if len(slots):
                self._drop(partition, np.unique(slots))

    def _grant(self, grant: ch.Grant) -> None:
        partition = self.partitions[grant.partition]
        grant_id = self.books.next_grant
        self.books.next_grant += 1
        self.books.grants[grant_id] = grant
        state = TAKEN if grant.kind == "receipt" else LEASED
        self._mark(partition, grant.task, partition.surviving(grant.ids), state, grant_id)

    def _end_grant(self, grant_id: int) -> None:
        del self.books.grants[grant_id]
        self.books.fields_read.pop(grant_id, None)
        self.books.abandoned_receipts.pop(grant_id, None)

    def _settle(self, settle: m.Settle) -> None:
        grant = self.books.grants[settle.lease]
        slots = self.held_by(settle.lease)
        self._end_grant(settle.lease)
        if settle.verdict != "done":
            lost = self.books.lost_leases
            lost[settle.lease] = None
            if len(lost) > 2 * _LOST_LEASES_KEPT:
                self.books.lost_leases = dict.fromkeys(list(lost)[_LOST_LEASES_KEPT:])
        partition = self.partitions.get(grant.partition)
        if partition is None:
            return
        if settle.verdict == "done":
            self._mark(partition, grant.task, slots, CONSUMED)
        else:
            self._give_back(partition, grant, slots, counts_as_attempt=settle.verdict == "failed")

    def _give_back(self, partition: Partition, grant: ch.Grant, slots: Ints, counts_as_attempt: bool) -> None:
        task = partition.task(grant.task)
        state = FRESH
        if grant.kind == "step" and self.plan_for(grant.task, grant.partition):
            state = DEALT
        elif grant.batch is not None and len(slots) and task.batches.ids.get(grant.batch):
            state = DEALT
            task.batches.returned.add(grant.batch)
        self._mark(partition, grant.task, slots, state)
        if grant.kind == "lease" and counts_as_attempt:
            attempts = task.attempts[slots] + 1
            task.attempts[slots] = attempts
            if len(spent := slots[attempts.astype(np.int64) >= grant.max_attempts]):
                self._mark(partition, grant.task, spent, SET_ASIDE)

    def _note_read(self, read: ch.Read) -> None:
        """Rows are consumed once every field that the taker asked for has been read, in however many gets."""
        books = self.books
        grant = books.grants[read.receipt]
        held = self.held_by(read.receipt)
        partition = self.partitions.get(grant.partition)
        if partition is None:
            return self._end_grant(read.receipt)
        held_ids = partition.ids[held]
        just_read = np.ones(len(held), bool) if read.ids == grant.ids else np.isin(held_ids, c.ints(read.ids))
        finished = just_read
        if not set(read.fields).issuperset(grant.fields):
            fields_read = books.fields_read.setdefault(read.receipt, {})
            for field in grant.fields:
                was_read = np.isin(held_ids, c.ints(fields_read.get(field, b"")))
                if field in read.fields:
                    was_read |= just_read
                    fields_read[field] = held_ids[was_read].tobytes()
                finished = finished & was_read
        if finished.all():
            self._end_grant(read.receipt)
        elif read.receipt in books.abandoned_receipts:
            books.abandoned_receipts[read.receipt] = self.now
        self._mark(partition, grant.task, held[finished], CONSUMED)

    def _forget_batch(self, forget: ch.ForgetBatch) -> None:
        partition = self.partitions[forget.partition]
        task = partition.task(forget.task)
        name = forget.rank, forget.batch
        slots = partition.surviving(task.batches.ids[name])
        task.batches.forget(name)
        if forget.refuse_from_now:
            task.batches.remember(name, b"", c.NOTHING)
        self._mark(partition, forget.task, slots[task.state[slots] == DEALT], FRESH)

    def _reset(self, reset: m.Reset) -> None:
        partition = self.partitions[reset.partition]
        slots = partition.live_slots()
        for name, task in partition.tasks.items():
            if reset.task in (None, name):
                task.attempts.erase(slots)
                for batch, ids in list(task.batches.ids.items()):
                    if not ids or not partition.find(c.ints(ids))[1].all():
                        task.batches.forget(batch)
                task.batches.returned.clear()
                task.batches.forgotten = {}
                self._mark(partition, name, slots, FRESH)
                self._end_plan(name, reset.partition)

    def _update_sampler(self, change: ch.SamplerState) -> None:
        saved = self.samplers.setdefault(change.task, SamplerSnapshot(change.task, b""))
        if change.state is not None:
            saved.state = change.state
        for rank in change.dropped_ranks:
            del saved.batches[rank]
        for rank, edits in change.batches.items():
            batches = saved.batches.setdefault(rank, {})
            for index, pickled in edits.items():
                if pickled is None:
                    del batches[index]
                else:
                    batches[index] = pickled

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
        for partition in filter(None, map(self.partitions.get, plan.sharding.sources)):
            slots, states = partition.task(task).state.entries()
            leased = [self.held_by(step) for step in self.grants_of(partition.name, task, ("step",))]
            self._mark(partition, task, np.concatenate([slots[states == DEALT], *leased]), FRESH)

    def _forget_cleared_steps(self, plan: Plan) -> None:
        gone = 0
        for name, ids in plan.deals:
            if name in self.partitions and len(self.partitions[name].surviving(ids)):
                break
            gone += 1
        plan.first, plan.deals = plan.first + gone, plan.deals[gone:]

    # Sessions

    def _open_session(self, opened: ch.OpenSession) -> None:
        books = self.books
        session = books.sessions.setdefault(opened.client, Session())
        session.floor = opened.floor
        session.link += 1
        session.ended = None
        books.next_client = max(books.next_client, opened.client + 1)
        for receipt in list(books.abandoned_receipts):
            if books.grants[receipt].client == opened.client:  # it was only cut off
                del books.abandoned_receipts[receipt]

    def _end_session(self, end: ch.EndSession) -> None:
        books = self.books
        for grant_id, grant in list(books.grants.items()):
            if grant.client == end.client and grant.kind == "receipt":
                books.abandoned_receipts.setdefault(grant_id, self.now)
            elif grant.client == end.client:
                self._settle(m.Settle(grant_id, "failed"))
        books.sessions[end.client].ended = self.now
        if end.forget:
            del books.sessions[end.client]

    # Extents and units

    def cells_within(self, span: tuple[int, int]) -> Iterator[tuple[Partition, str, Ints, Ints]]:
        """For rows with ids in the span: each column's partition, field and slots, and a copy of their cells."""
        for partition in self.partitions.values():
            first, end = partition.ids[: partition.size].searchsorted((span[0], span[1] + 1)).tolist()
            if first < end:
                for field, column in partition.columns.items():
                    yield partition, field, *column.cells.entries(first, end)

    def span_of(self, extent_ids: list[int]) -> tuple[int, int]:
        spans = [self.catalog.extents[extent_id].span for extent_id in extent_ids]
        return min(span[0] for span in spans), max(span[1] for span in spans)

    def _relocate(self, moved: m.Moved) -> None:
        old, sizes = c.ints(moved.move.addresses), c.ints(moved.move.sizes)
        new, base = c.starts(sizes), self.catalog.next_extent << EXTENT_BITS
        before, after = [], []
        for partition, field, slots, cells in self.cells_within(moved.move.span):
            # Addresses are never reused, so a cell that still has its address is unchanged.
            at, found = c.find(old, cells[:, ADDRESS])
            found &= cells[:, SIZE] == sizes[at]
            before.append(cells[found])
            cells[found, ADDRESS] = new[at[found]]
            after.append(cells[found])
            cells[found, ADDRESS] += base
            partition.columns[field].cells[slots[found]] = cells[found]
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
            endpoint = self.catalog.units[change.unit_id].info.endpoint
            if change.for_good:
                self.catalog.retired.add(endpoint.token)
            else:
                self.catalog.missing.add(endpoint.name)
            if lost := self.catalog.remove_unit(change.unit_id):
                self._lose(lost, endpoint.name)
        self.events.update((SPACE, UNITS, MOVES))

    def _lose(self, extent_ids: list[int], unit: str) -> None:
        released = []
        for partition, field, slots, cells in list(self.cells_within(self.span_of(extent_ids))):
            positions = c.touching(cells, extent_ids).nonzero()[0]
            if len(positions):
                tombstones = cells[positions]
                tombstones[:, ADDRESS], tombstones[:, SIZE] = c.LOST, 0
                released.append(partition.write(field, slots[positions], tombstones))
                partition.review_losses(slots[positions])
                partition.lost_on.add(unit)
                partition.touch(slots[positions])
                self.events.add((partition.name, "all", None))
        self._release(released)

    # Checkpoints

    def _load(self, load: ch.Load, loaded: Loaded) -> None:
        for name in {*self.partitions, *self.policies}:
            self._clear_partition(name)
        self._adopt(loaded.image, loaded.partitions)
        base = self.catalog.next_extent << EXTENT_BITS
        self.catalog.add(load.restore.extents, loaded.live, (0, loaded.image.next_row), self.now)
        self.books.epoch = load.epoch
        for grant_id in list(self.books.grants):
            self._end_grant(grant_id)
        for partition in loaded.partitions.values():
            partition.born += self.now - loaded.image.time
            for column in partition.columns.values():
                slots, cells = column.cells.entries()
                cells[cells[:, SIZE] > 0, ADDRESS] += base
                column.cells[slots] = cells
            for task in list(partition.tasks):
                self._settle_loaded_grants(partition, task)
        for name in {*self.partitions, *self.policies}:
            self.events.add((name, "all", None))
        self.events.add(LOADED)

    def _settle_loaded_grants(self, partition: Partition, task: str) -> None:
        """No holder outlives a load: leased rows go back, and nobody will read the rows under a receipt."""
        slots, states = partition.task(task).state.entries()
        alive = partition.alive[slots]
        leased = slots[alive & (states == LEASED)]
        back = DEALT if self.plan_for(task, partition.name) else FRESH
        self._mark(partition, task, leased, back)
        batches = partition.task(task).batches
        for name in batches.having(leased):  # they are kept for their rank, as when a lease fails
            self._mark(partition, task, np.intersect1d(leased, partition.surviving(batches.ids[name])), DEALT)
            batches.returned.add(name)
        self._mark(partition, task, slots[alive & (states == TAKEN)], CONSUMED)

    def _adopt(self, image: Snapshot, partitions: dict[str, Partition]) -> None:
        self.partitions, self.policies, self.plans = partitions, image.policies, list(image.plans.values())
        self.samplers = {saved.task: saved for saved in image.samplers}
        self.next_row = max(self.next_row, image.next_row)

    def check_invariants(self) -> None:
        ids = np.concatenate([c.NOTHING, *(p.ids[p.live_slots()] for p in self.partitions.values())])
        assert len(np.unique(ids)) == len(ids) and (ids < self.next_row).all()
        self.catalog.check_invariants(c.bytes_by_extent(_all_cells(self.partitions)))
        for name, partition in self.partitions.items():
            partition.check_invariants()
            for task_name, task in partition.tasks.items():
                for grant_id in set(task.grant[partition.live_slots()].tolist()) - {0}:
                    grant = self.books.grants[grant_id]
                    assert (grant.partition, grant.task) == (name, task_name)
                    assert grant_id in self.books.abandoned_receipts or self.books.sessions[grant.client].ended is None


def _all_cells(partitions: dict[str, Partition]) -> list[Ints]:
    return [column.cells.entries()[1] for partition in partitions.values() for column in partition.columns.values()]


def read_snapshot(restore: m.LoadSnapshot) -> Loaded:
    """Checks a checkpoint's image whole, changing nothing."""
    try:
        image = msgspec.msgpack.decode(restore.image, type=Snapshot)
        partitions = {name: Partition.from_snapshot(name, saved) for name, saved in image.partitions.items()}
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
