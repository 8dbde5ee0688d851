"""A partition as a snapshot holds it, and back. A snapshot has no gaps, so a row's position there is not its slot."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from transfer_queue.controller.state import slices
from transfer_queue.controller.state.labels import NO_TAG
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.tables import SlotTable
from transfer_queue.controller.state.task import FRESH, LEASED, TAKEN, Task
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import ADDRESS, SIZE, Ints
from transfer_queue.protocol.limits import MAX_COUNT
from transfer_queue.protocol.messages import Cells
from transfer_queue.protocol.snapshot import PackedTable, PartitionSnapshot, TaskSnapshot
from transfer_queue.protocol.values import encode, list_header

# Saving


def snapshot_of(partition: Partition) -> PartitionSnapshot:
    assert not partition.unswept
    live = partition.live_slots()
    return PartitionSnapshot(
        added=partition.added,
        next_ordinal=partition.next_ordinal,
        ids=partition.ids_of(live),
        ordinals=partition.ordinals[live].tobytes(),
        born=partition.born[live].tobytes(),
        keys=_encoded_list(partition.labels.encoded_keys, live),
        tags=_encoded_list(partition.labels.encoded_tags, live),
        columns={field: _packed_cells(column.cells, live) for field, column in partition.columns.items()},
        tasks={name: _task_snapshot(task, live) for name, task in partition.tasks.items()},
        lost_on=sorted(partition.lost_on),
    )


def _encoded_list(items_of: Callable[[Ints], list[memoryview]], slots: Ints) -> Raw:
    """It takes the items a part at a time, since each is an object larger than its bytes."""
    encoded = bytearray(list_header(len(slots)))
    for first in range(0, len(slots), slices.ROWS):
        encoded += b"".join(items_of(slots[first : first + slices.ROWS]))
    return Raw(encoded)


def _packed_cells(table: SlotTable, live: Ints) -> Cells:
    slots, cells = table.entries()
    if len(slots) == len(live):
        return c.pack(cells)
    return c.pack_sparse(cells, live.searchsorted(slots), len(live))


def _task_snapshot(task: Task, live: Ints) -> TaskSnapshot:
    return TaskSnapshot(
        state=_packed_table(task.state, live),
        grant=_packed_table(task.grant, live),
        attempts=_packed_table(task.attempts, live),
        fields=task.fields,
        batches=[(rank, index, ids) for (rank, index), ids in task.batches.ids.items()],
        returned=sorted(task.batches.returned),
        forgotten=task.batches.last_forgotten,
    )


def _packed_table(table: SlotTable, live: Ints) -> PackedTable:
    """With a value for every row, or with the positions of those that have one: whichever is smaller."""
    slots, values = table.entries()
    positions, is_live = c.find(live, slots)
    positions = positions[is_live]
    values = values[is_live]
    if positions.nbytes + values.nbytes < len(live) * values.itemsize:
        return PackedTable(values.tobytes(), positions.tobytes())
    return PackedTable(table[live].tobytes())


# Loading. The snapshot may come from a damaged file, so each of these raises ValueError or IndexError if it is unsound.


def partition_from(name: str, saved: PartitionSnapshot) -> Partition:
    partition = Partition(name)
    _load_rows(partition, saved)
    for field, packed in saved.columns.items():
        _load_column(partition, field, packed)
    partition.rows_with_fields = int(np.count_nonzero(partition.holds_field))
    partition.lost_rows = int(np.count_nonzero(partition.lost))
    partition.lost_on = set(saved.lost_on)
    ids = c.ints(saved.ids)
    partition.tasks = {task: _task_from(its, ids) for task, its in saved.tasks.items()}
    return partition


def _load_rows(partition: Partition, saved: PartitionSnapshot) -> None:
    ids = c.ints(saved.ids)
    ordinals = c.ints(saved.ordinals)
    keys = msgspec.msgpack.decode(saved.keys, type=list[str | None])
    tags = msgspec.msgpack.decode(saved.tags, type=list[Raw])
    in_order = c.ascending(ids, MAX_COUNT) and c.ascending(ordinals, saved.next_ordinal)
    if not (in_order and len(ordinals) == len(keys) == len(tags) == len(ids)):
        raise ValueError(f"the rows of {partition.name!r} don't agree")

    partition.append(first_id=0, count=len(ids), keys=None, tags=None, now=0)  # only to make the slots
    slots = slice(0, len(ids))
    partition.added = saved.added
    partition.next_ordinal = saved.next_ordinal
    partition.ids[slots] = ids
    partition.ordinals[slots] = ordinals
    partition.born[slots] = np.frombuffer(saved.born)
    for first in range(0, len(ids), slices.ARRAY_ROWS):
        part = slice(first, min(first + slices.ARRAY_ROWS, len(ids)))
        _load_labels(partition, part, keys[part], tags[part])
    if partition.id_of_key.count != len(keys) - keys.count(None):
        raise ValueError(f"two rows of {partition.name!r} have the same key")


def _load_labels(partition: Partition, slots: slice, keys: list[str | None], tags: list[Any]) -> None:
    if min(map(len, tags)) == len(NO_TAG):  # older snapshots have None for an empty tag
        for position, tag in enumerate(tags):
            if len(tag) == len(NO_TAG):
                tags[position] = NO_TAG
    has_labels = keys.count(None) < len(keys) or tags.count(NO_TAG) < len(tags)
    if has_labels:
        partition.labels.write(slots, list(map(encode, keys)), tags)
        partition.id_of_key.add(keys, partition.ids[slots].tolist())


def _load_column(partition: Partition, field: str, packed: Cells) -> None:
    slots, cells = c.unpack_present(packed)
    if not len(slots) or slots[-1] >= partition.size or (cells[:, SIZE:] < 0).any():
        raise ValueError(f"the cells of {field!r} are malformed")
    partition.write(field, slots, cells)
    partition.holds_field[slots] = True
    partition.lost[slots[cells[:, ADDRESS] == c.LOST]] = True


def _task_from(saved: TaskSnapshot, ids: Ints) -> Task:
    """`ids` are those of the partition's rows."""
    task = Task()
    _load_table(task.state, saved.state, np.uint8, len(ids))
    _load_table(task.grant, saved.grant, np.int64, len(ids))
    _load_table(task.attempts, saved.attempts, np.int32, len(ids))
    _, states = task.state.entries()
    if states.max(initial=FRESH) > LEASED:
        raise ValueError("a row is in an unknown state")
    granted_slots, _ = task.grant.entries()
    if not np.isin(task.state[granted_slots], (TAKEN, LEASED)).all():
        raise ValueError("a row that is not held has a grant")

    task.fields = saved.fields
    for rank, index, batch_ids in saved.batches:
        slots, found = c.find(ids, c.ints(batch_ids))
        task.batches.remember((rank, index), batch_ids, slots[found])
    task.batches.returned = task.batches.ids.keys() & saved.returned
    task.batches.last_forgotten = saved.forgotten
    return task


def _load_table(table: SlotTable, packed: PackedTable, dtype: type, rows: int) -> None:
    values: Any = np.frombuffer(packed.values, dtype)
    slots: Ints = np.arange(rows)
    if packed.positions is not None:
        slots = c.ints(packed.positions)
    if len(values) != len(slots) or not c.ascending(slots, rows):
        raise ValueError("a task's rows don't agree with its partition's")
    is_set = values != 0
    table[slots[is_set]] = values[is_set]
