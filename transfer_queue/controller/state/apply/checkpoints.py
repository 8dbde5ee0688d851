"""Replacing the contents with a checkpoint's."""

from dataclasses import dataclass

import msgspec
import numpy as np

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply.grants import forget_grant, set_row_state
from transfer_queue.controller.state.apply.rows import clear_partition
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.state import State, partitions_of
from transfer_queue.controller.state.task import CONSUMED, DEALT, FRESH, LEASED, TAKEN
from transfer_queue.errors import CheckpointError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import ADDRESS, SIZE
from transfer_queue.protocol.limits import EXTENT_BITS
from transfer_queue.protocol.snapshot import Snapshot


@dataclass
class PreparedLoad:
    snapshot: Snapshot
    partitions: dict[str, Partition]  # whose addresses count from the first of the load's extents
    referred: dict[int, int]  # by an extent's position in the load, how many of its bytes cells refer to


def prepare_load(request: m.LoadSnapshot) -> PreparedLoad:
    """Checks all of a checkpoint's snapshot, and changes nothing."""
    try:
        snapshot = msgspec.msgpack.decode(request.snapshot, type=Snapshot)
        for saved in snapshot.partitions.values():  # the partition keeps them as they are, and must find them sound
            msgspec.msgpack.decode(saved.tags, type=list[m.Tag | None])
        partitions = partitions_of(snapshot)
        cells = []
        for partition in partitions.values():
            if partition.size and partition.ids[partition.size - 1] >= snapshot.next_row:
                raise ValueError("a row's id is out of range")
            cells += partition.all_cells()
        addresses, sizes = c.ranges(cells)
        total = sum(stored.size for stored in request.extents)
        if ((addresses < 0) | (sizes > total - addresses)).any():
            raise ValueError("a cell lies outside the data")
        return PreparedLoad(snapshot, partitions, c.bytes_by_extent(cells))
    except (ValueError, IndexError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise CheckpointError(f"the checkpoint's index is malformed: {error}") from error


def load(state: State, change: ch.LoadCheckpoint, prepared: PreparedLoad | None = None) -> None:
    if prepared is None:
        prepared = prepare_load(change.request)
    for name in {*state.partitions, *state.policies}:
        clear_partition(state, m.ClearPartition(name))
    for grant_id in list(state.deployment.grants):
        forget_grant(state, grant_id)

    snapshot = prepared.snapshot
    state.adopt(snapshot, prepared.partitions)
    state.deployment.epoch = change.epoch
    first_address = state.catalog.next_extent << EXTENT_BITS
    state.catalog.add(change.request.extents, prepared.referred, (0, snapshot.next_row), state.now)
    for partition in prepared.partitions.values():
        partition.born += state.now - snapshot.time  # rows keep their ages
        _shift_addresses(partition, first_address)
        for task in list(partition.tasks):
            _settle_saved_grants(state, partition, task)

    state.announced.add(topics.LOADED)
    for name in {*state.partitions, *state.policies}:
        state.announced.add(topics.anything(name))


def _shift_addresses(partition: Partition, first_address: int) -> None:
    for column in partition.columns.values():
        slots, cells = column.cells.entries()
        cells[cells[:, SIZE] > 0, ADDRESS] += first_address
        column.cells[slots] = cells


def _settle_saved_grants(state: State, partition: Partition, name: str) -> None:
    """No holder outlives a load. Leased rows go back, and nobody will read the rows under a receipt."""
    task = partition.task(name)
    leased = task.slots_in(LEASED)
    leased = leased[partition.alive[leased]]
    if state.plan_for(name, partition.name):
        set_row_state(state, partition, name, leased, DEALT)
    else:
        set_row_state(state, partition, name, leased, FRESH)
    for batch in task.batches.having(leased):  # they are kept for their rank, as when a lease fails
        of_batch = np.intersect1d(leased, partition.surviving(task.batches.ids[batch]))
        set_row_state(state, partition, name, of_batch, DEALT)
        task.batches.returned.add(batch)

    taken = task.slots_in(TAKEN)
    set_row_state(state, partition, name, taken[partition.alive[taken]], CONSUMED)
