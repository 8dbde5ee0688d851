"""Changes that write rows, clear them, or set a partition's policy."""

import itertools

import numpy as np

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import slices, topics
from transfer_queue.controller.state.compaction import compact
from transfer_queue.controller.state.labels import encode_tags
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.puts import PreparedPut, prepare
from transfer_queue.controller.state.slices import Work
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import CONSUMED
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import ADDRESS, Bools, Ints
from transfer_queue.protocol.limits import EXTENT_BITS
from transfer_queue.protocol.snapshot import Plan, Policy

# Writing


def commit(state: State, change: m.Commit, puts: list[PreparedPut] | None = None) -> None:
    if puts is None:
        puts = prepare(state.partitions, change)
    # The writer counted addresses from its first extent, which now gets its id.
    first_address = state.catalog.next_extent << EXTENT_BITS
    replaced: list[Ints] = []
    referred: dict[int, int] = {}
    id_bounds: list[int] = []
    for put in puts:
        replaced += _write(state, put, first_address)
        id_bounds += _id_bounds(state, put)
        for position, size in put.referred.items():
            referred[position] = referred.get(position, 0) + size
    state.catalog.add(change.extents, referred, (min(id_bounds), max(id_bounds)), state.now)
    release_cells(state, replaced)


def _id_bounds(state: State, put: PreparedPut) -> tuple[int, int]:
    """The lowest and highest id among the rows of a put that has just been written."""
    if put.is_all_new:
        return state.next_row - put.new_rows, state.next_row - 1
    ids = state.partitions[put.partition].ids
    return int(ids[put.slots.min()]), int(ids[put.slots.max()])


def _write(state: State, put: PreparedPut, first_address: int) -> list[Ints]:
    """Returns the cells that were replaced."""
    name = put.partition
    if name not in state.partitions:
        state.partitions[name] = Partition(name)
    partition = state.partitions[name]
    if put.new_rows:
        tags = _tags_of_new_rows(put)
        put.slots[put.is_new] = partition.append(state.next_row, put.new_rows, put.new_keys, tags, state.now)
        state.next_row += put.new_rows

    all_slots: Ints | slice = put.slots
    if put.is_all_new:  # they lie together, and numpy writes a slice much faster
        all_slots = slice(partition.size - put.new_rows, partition.size)
    replaced = _write_cells(state, partition, put, all_slots, first_address)
    if put.tags is not None and not put.is_all_new:
        exists = ~put.is_new
        partition.labels.merge_tags(put.slots[exists], list(itertools.compress(put.tags, exists.tolist())))
        _note_waste(state, partition)
    if put.tags is not None or put.new_rows:
        state.announced.add(topics.rows_written(name))
    _announce_write(state, partition, put.slots)
    return replaced


def _tags_of_new_rows(put: PreparedPut) -> list[bytes] | None:
    if put.tags is None:
        return None
    if put.is_all_new:
        return put.encoded_tags
    return list(itertools.compress(put.encoded_tags, put.is_new.tolist()))


def _write_cells(
    state: State, partition: Partition, put: PreparedPut, all_slots: Ints | slice, first_address: int
) -> list[Ints]:
    if not put.columns:
        return []
    replaced = []
    for field, (positions, cells, tally) in put.columns.items():
        cells[:, ADDRESS] += first_address
        slots = all_slots
        if positions is not None:
            slots = put.slots[positions]
        replaced.append(partition.write(field, slots, cells, tally))
        state.announced.add(topics.field_written(partition.name, field))

    lost_before = partition.lost_rows
    if put.gets_field is None:
        partition.note_fields(all_slots)
    else:
        partition.note_fields(put.slots[put.gets_field])
    if partition.lost_rows < lost_before:  # they are ready again, also for takes of their other fields
        state.announced.add(topics.anything(partition.name))
    return replaced


def set_tags(state: State, change: ch.SetTags) -> None:
    partition = state.partitions[change.partition]
    slots = partition.surviving(change.ids)
    partition.labels.set_tags(slots, encode_tags(change.tags))
    _note_waste(state, partition)
    state.announced.add(topics.rows_written(partition.name))
    _announce_write(state, partition, slots)


def _announce_write(state: State, partition: Partition, slots: Ints) -> None:
    partition.touch(slots)
    if partition.name in state.watched_keys:
        for key in partition.labels.keys(slots):
            if key is not None:
                state.announced.add(topics.KeyWritten(partition.name, key))


def start_group(state: State, change: ch.StartGroup) -> None:
    partition = state.partitions[change.partition]
    partition.next_ordinal += -partition.next_ordinal % change.size  # up to the next multiple


# Clearing


def release_cells(state: State, columns: list[Ints]) -> None:
    """No row refers to these cells any more. An extent is freed when the last of its cells is released."""
    if any(map(len, columns)):
        state.catalog.release(c.bytes_by_extent(columns), state.now)
        state.announced.update((topics.ROOM, topics.UNITS))


def drop(state: State, change: ch.Drop) -> None:
    partition = state.partitions[change.partition]
    _drop_slots(state, partition, partition.surviving(change.ids))


def clear_if_consumed(state: State, partition: Partition, slots: Ints) -> None:
    """Clears those of these rows that every task in `clear_when_consumed_by` has consumed."""
    tasks = state.policy(partition.name).clear_when_consumed_by
    if not tasks:
        return
    for task in tasks:
        slots = slots[partition.task(task).state[slots] == CONSUMED]
    if len(slots):
        _drop_slots(state, partition, np.unique(slots))


def _clear_all_consumed(state: State, partition: Partition) -> None:
    tasks = state.policy(partition.name).clear_when_consumed_by
    if not tasks:
        return
    everything = slice(0, partition.size)
    is_consumed = partition.alive[everything].copy()
    for task in tasks:
        is_consumed &= partition.task(task).state[everything] == CONSUMED
    if is_consumed.any():
        _drop_marked(state, partition, is_consumed)


def drop_many(state: State, change: ch.DropMany) -> None:
    partition = state.partitions[change.partition]
    is_cleared = np.unpackbits(np.frombuffer(change.bits, np.uint8), count=partition.rows).view(bool)
    if partition.rows < partition.size:
        by_slot = np.zeros(partition.size, bool)
        by_slot[partition.alive[: partition.size]] = is_cleared
        is_cleared = by_slot
    _drop_marked(state, partition, is_cleared)


def _drop_marked(state: State, partition: Partition, is_cleared: Bools) -> None:
    if np.count_nonzero(is_cleared) <= slices.ROWS_AT_ONCE:
        _drop_slots(state, partition, is_cleared.nonzero()[0])
    else:
        state.unswept += partition.remove_many(is_cleared, state.now)
        _announce_clear(state, partition)


def _drop_slots(state: State, partition: Partition, slots: Ints) -> None:
    release_cells(state, partition.remove(slots, state.now))
    _announce_clear(state, partition)
    is_small = partition.rows <= slices.ROWS and not partition.unswept
    if is_small and partition.is_wasteful and partition.name not in state.wasteful:
        slices.at_once(compact_and_forget(state, partition))
    _note_waste(state, partition)


def _announce_clear(state: State, partition: Partition) -> None:
    state.cleared_at = state.now
    state.announced.update((topics.anything(partition.name), topics.ROOM))


def _note_waste(state: State, partition: Partition) -> None:
    if partition.is_wasteful:
        state.wasteful.add(partition.name)


def sweep(state: State, change: ch.Sweep) -> None:
    partition = next_to_sweep(state)
    before = partition.unswept
    release_cells(state, partition.sweep(change.rows))
    state.unswept -= before - partition.unswept
    state.announced.add(topics.ROOM)
    if not state.unswept:
        state.announced.add(topics.SWEPT)
    if partition.unswept:
        return
    if partition in state.removed:
        state.removed.remove(partition)
    else:
        _note_waste(state, partition)


def next_to_sweep(state: State) -> Partition:
    return next(partition for partition in state.with_cells() if partition.unswept)


def compact_and_forget(state: State, partition: Partition) -> Work[None]:
    """This needs no entry in the journal: the batches and steps that it forgets have no row left."""
    yield from compact(partition)
    for plan in state.plans:
        _forget_cleared_steps(state, plan)


def clear_partition(state: State, change: m.ClearPartition) -> None:
    name = change.partition
    was_sealed = state.policy(name).sealed
    state.policies.pop(name, None)
    partition = state.partitions.pop(name, None)
    if partition:
        _remove(state, partition)
    for plan in list(state.plans):
        if name in plan.spec.sources:
            _remove_source(state, plan, name, was_sealed)
    state.announced.add(topics.anything(name))


def _remove(state: State, partition: Partition) -> None:
    partition.forget_indexes()
    if partition.unswept or partition.rows > slices.ROWS_AT_ONCE:
        state.unswept += partition.remove_many(partition.alive[: partition.size].copy(), state.now)
        state.removed.append(partition)
    else:
        release_cells(state, partition.all_cells())
    _announce_clear(state, partition)


def _remove_source(state: State, plan: Plan, source: str, was_sealed: bool) -> None:
    """The plan ends with its last source, unless this one was sealed and others have yet to come."""
    if was_sealed:
        plan.ended.add(source)
    _forget_cleared_steps(state, plan)
    others_to_come = was_sealed and not plan.ended.issuperset(plan.spec.sources)
    others_exist = not state.partitions.keys().isdisjoint(plan.spec.sources)
    if not others_to_come and not others_exist:
        state.plans.remove(plan)


def _forget_cleared_steps(state: State, plan: Plan) -> None:
    """Drops the plan's first steps, up to one that still has a row."""
    cleared = 0
    for source, ids in plan.deals:
        if len(state.partition_or_empty(source).surviving(ids)):
            break
        cleared += 1
    plan.first += cleared
    plan.deals = plan.deals[cleared:]


# Policies


def seal(state: State, change: m.Seal) -> None:
    state.policies.setdefault(change.partition, Policy()).sealed = True
    state.announced.update((topics.anything(change.partition), topics.ROOM))


def configure(state: State, change: m.Configure) -> None:
    name = change.partition
    sealed = state.policy(name).sealed
    state.policies[name] = Policy(sealed, change.ttl, change.max_bytes, change.clear_when_consumed_by, change.replicas)
    if name in state.partitions:
        _clear_all_consumed(state, state.partitions[name])
    state.announced.update((topics.anything(name), topics.ROOM))
