"""Closing the gaps that cleared rows leave in a partition.

The live rows are copied into a second partition, a slice at a time, and a row that changes meanwhile is copied again.
The partition then takes the copy's arrays in place of its own, and every slot changes.
"""

import itertools

import numpy as np

from transfer_queue.controller.state import slices
from transfer_queue.controller.state.column import CellColumn
from transfer_queue.controller.state.index import Index
from transfer_queue.controller.state.partition import ROW_ARRAYS, Partition
from transfer_queue.controller.state.slices import Work
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import Ints


def compact(partition: Partition) -> Work[None]:
    copy = _Copy(partition)
    while partition.unswept or not copy.has_caught_up():
        copy.do_a_slice()
        if partition.unswept or not copy.has_caught_up():
            yield 0
    partition.indexes.discard(copy)
    # The old arrays are let go one at a time, since giving memory back takes time too.
    replaced = partition.take_arrays_of(copy.rows)
    del copy
    partition.touch_all()
    while replaced:
        replaced.pop()
        yield 0
    yield from partition.id_of_key.shrink()
    yield from _forget_cleared_batches(partition)


def _forget_cleared_batches(partition: Partition) -> Work[None]:
    for task in list(partition.tasks.values()):
        for number, batch in enumerate(list(task.batches.ids), start=1):
            ids = task.batches.ids.get(batch)
            if ids is not None and not len(partition.surviving(ids)):
                task.batches.forget_as_cleared(batch)
            if number % (slices.ROWS // 16 + 1) == 0:
                yield 0


class _Copy(Index):
    def __init__(self, partition: Partition) -> None:
        super().__init__(partition, reads_labels=True)

    def _forget(self) -> None:
        self.rows = Partition(self.partition.name)

    def _update(self, slots: Ints) -> None:
        source = self.partition
        copy = self.rows
        copied_slots, was_copied = c.find(copy.ids[: copy.size], source.ids[slots])
        self._erase(copied_slots[was_copied])

        # Rows that have not been copied yet lie past all that have.
        is_new = source.alive[slots] & ~was_copied
        end = copy.size + int(np.count_nonzero(is_new))
        copied_slots[is_new] = np.arange(copy.size, end)
        copy.make_room(end)
        copy.size = end
        is_live = source.alive[slots]
        self._write(slots[is_live], copied_slots[is_live])

    def _erase(self, slots: Ints) -> None:
        if not len(slots):
            return
        copy = self.rows
        copy.mark_cleared(slots)
        copy.labels.erase(slots)
        tables = [column.cells for column in copy.columns.values()]
        for table in itertools.chain(tables, *(task.tables() for task in copy.tasks.values())):
            table.erase(slots)

    def _write(self, source_slots: Ints, slots: Ints) -> None:
        source = self.partition
        copy = self.rows
        for name in ROW_ARRAYS:
            getattr(copy, name)[slots] = getattr(source, name)[source_slots]
        copy.labels.copy_from(source.labels, source_slots, slots)
        for field, column in source.columns.items():
            if field not in copy.columns:
                copy.columns[field] = CellColumn()
            copy.columns[field].cells.copy_from(column.cells, source_slots, slots)
        for name, task in source.tasks.items():
            for table, source_table in zip(copy.task(name).tables(), task.tables()):
                table.copy_from(source_table, source_slots, slots)
