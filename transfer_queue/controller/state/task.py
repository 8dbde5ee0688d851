"""What one task has done with the rows of one partition."""

import itertools
from typing import Any

import numpy as np

from transfer_queue.controller.state.tables import SlotTable
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import Bools, Ints
from transfer_queue.protocol.snapshot import PackedTable, TaskSnapshot

# The states of a row. Checkpoints store these numbers.
FRESH = 0
DEALT = 1  # kept for one rank
TAKEN = 2  # consumed, but under a receipt: it is not cleared until it has been read
CONSUMED = 3
SET_ASIDE = 4
LEASED = 5

BatchName = tuple[int, int]  # a rank, and a batch index


class RankBatches:
    """The rows that each rank was given for each batch index, so that asking again gives the same rows."""

    def __init__(self) -> None:
        self.ids: dict[BatchName, bytes] = {}  # empty for a batch whose rows have gone to another
        self.returned: set[BatchName] = set()  # their lease failed, so their rows may be kept for a second try
        self.forgotten: dict[int, int] = {}  # per rank, the last batch index dropped because its rows were cleared
        # The way back from a row to its batch.
        self.number_of_slot = SlotTable(np.int64)
        self._name_of_number: dict[int, BatchName] = {}
        self._number_of_name: dict[BatchName, int] = {}
        self._numbers = itertools.count(1)

    def remember(self, name: BatchName, ids: bytes, slots: Ints) -> None:
        self.forget(name)
        number = next(self._numbers)
        self.ids[name] = ids
        self.number_of_slot[slots] = number
        self._name_of_number[number] = name
        self._number_of_name[name] = number

    def forget(self, name: BatchName) -> None:
        if self.ids.pop(name, None) is not None:
            del self._name_of_number[self._number_of_name.pop(name)]
            self.returned.discard(name)

    def was_given(self, name: BatchName) -> bool:
        rank, index = name
        return name in self.ids or index <= self.forgotten.get(rank, -1)

    def having(self, slots: Ints) -> list[BatchName]:
        """The batches that these rows belong to."""
        if not self.ids:
            return []
        numbers = set(self.number_of_slot[slots].tolist())
        return [self._name_of_number[number] for number in sorted(numbers) if number in self._name_of_number]


class Task:
    def __init__(self) -> None:
        self.state = SlotTable(np.uint8)
        self.grant = SlotTable(np.int64)  # the id of the grant that holds a row that is LEASED or TAKEN
        self.attempts = SlotTable(np.int32)
        self.batches = RankBatches()
        self.fields: list[str] = []
        # Neither of these is saved.
        self.last_want: Any = None  # for `why`
        self.unconsumed_slot: int | None = None  # the last row that showed the task to be unfinished

    @property
    def tables(self) -> tuple[SlotTable, ...]:
        return self.state, self.grant, self.attempts, self.batches.number_of_slot

    def consumed(self, slots: Ints | slice) -> Bools:
        state = self.state[slots]
        return (state == CONSUMED) | (state == TAKEN)  # type: ignore[no-any-return]

    def snapshot(self, live: Ints) -> TaskSnapshot:
        batches = [(rank, index, ids) for (rank, index), ids in self.batches.ids.items()]
        return TaskSnapshot(
            state=_packed(self.state, live),
            grant=_packed(self.grant, live),
            attempts=_packed(self.attempts, live),
            fields=self.fields,
            batches=batches,
            returned=sorted(self.batches.returned),
            forgotten=self.batches.forgotten,
        )

    @classmethod
    def from_snapshot(cls, image: TaskSnapshot, ids: Ints) -> "Task":
        """`ids` are those of the partition's rows. Raises ValueError if the image's parts don't agree."""
        self = cls()
        _fill(self.state, image.state, np.uint8, len(ids))
        _fill(self.grant, image.grant, np.int64, len(ids))
        _fill(self.attempts, image.attempts, np.int32, len(ids))
        if self.state.entries()[1].max(initial=FRESH) > LEASED:
            raise ValueError("a row is in an unknown state")
        if not np.isin(self.state[self.grant.entries()[0]], (TAKEN, LEASED)).all():
            raise ValueError("a row that is not held has a grant")
        self.fields = image.fields
        for rank, index, rows in image.batches:
            slots, found = c.find(ids, c.ints(rows))
            self.batches.remember((rank, index), rows, slots[found])
        self.batches.returned = self.batches.ids.keys() & image.returned
        self.batches.forgotten = image.forgotten
        return self


def _packed(table: SlotTable, live: Ints) -> PackedTable:
    slots, values = table.entries()
    positions, found = c.find(live, slots)
    positions = positions[found]
    values = values[found]
    if len(positions) * (positions.itemsize + values.itemsize) < len(live) * values.itemsize:
        return PackedTable(values.tobytes(), positions.tobytes())
    return PackedTable(table[live].tobytes())


def _fill(table: SlotTable, packed: PackedTable, dtype: type, rows: int) -> None:
    values: Any = np.frombuffer(packed.values, dtype)
    slots = np.arange(rows) if packed.positions is None else c.ints(packed.positions)
    if len(values) != len(slots) or not c.ascending(slots, rows):
        raise ValueError("a task's rows don't agree with its partition's")
    table[slots[values != 0]] = values[values != 0]
