"""What one task has done with the rows of one partition. docs/design.md draws the states and the ways between them."""

import itertools
from typing import Any

import numpy as np

from transfer_queue.controller.state.tables import SlotTable
from transfer_queue.protocol.cells import Bools, Ints

# The states of a row, for one task. Checkpoints store these numbers.
FRESH = 0  # any take may have it, once it has the fields
DEALT = 1  # it is kept for a rank's batch or a loader's step, and nobody holds it yet
TAKEN = 2  # a receipt holds it: it counts as consumed, but is not cleared until it has been read
CONSUMED = 3
SET_ASIDE = 4  # its leases have failed too often
LEASED = 5  # a lease or a loader's step holds it

BatchName = tuple[int, int]  # a rank, and a batch index

# About how many bytes of the controller's memory each of these takes, beyond its tables.
_TASK_OVERHEAD = 1000
_BATCH_OVERHEAD = 400


class RankBatches:
    """The rows that each rank was given for each batch index, so that asking again gives the same rows."""

    def __init__(self) -> None:
        self.ids: dict[BatchName, bytes] = {}  # empty for a batch whose rows have gone to another
        self.returned: set[BatchName] = set()  # their lease failed, so their rows may be kept for a second try
        self.last_forgotten: dict[int, int] = {}  # by rank, the highest index dropped because its rows were cleared
        # The way back from a row to its batch: each batch has a number, and each row holds its batch's.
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
        if name in self.ids:
            del self.ids[name]
            del self._name_of_number[self._number_of_name.pop(name)]
            self.returned.discard(name)

    def forget_as_cleared(self, name: BatchName) -> None:
        """Asking for it again must still be an error, and not other rows. One number for each rank remembers that."""
        rank, index = name
        self.forget(name)
        self.last_forgotten[rank] = max(index, self.last_forgotten.get(rank, -1))

    def was_given(self, name: BatchName) -> bool:
        rank, index = name
        return name in self.ids or index <= self.last_forgotten.get(rank, -1)

    def having(self, slots: Ints) -> list[BatchName]:
        """The batches that these rows belong to."""
        if not self.ids:
            return []
        numbers = sorted(set(self.number_of_slot[slots].tolist()))
        return [self._name_of_number[number] for number in numbers if number in self._name_of_number]


class Task:
    def __init__(self) -> None:
        self.state = SlotTable(np.uint8)
        self.grant = SlotTable(np.int64)  # the id of the grant that holds a row that is LEASED or TAKEN
        self.attempts = SlotTable(np.int32)  # how many of the row's leases have failed
        self.batches = RankBatches()
        self.fields: list[str] = []  # those of its last take
        # Neither of these is saved.
        self.last_take: Any = None  # a `TakeSpec`, for `tqctl why`
        self.unconsumed_slot: int | None = None  # the last row that showed the task to be unfinished

    def consumed(self, slots: Ints | slice) -> Bools:
        state = self.state[slots]
        is_consumed: Bools = (state == CONSUMED) | (state == TAKEN)
        return is_consumed

    def slots_in(self, state: int) -> Ints:
        """For any state but FRESH. Cleared rows are among them until the partition is compacted."""
        slots, states = self.state.entries()
        is_in_state: Bools = states == state
        return slots[is_in_state]

    def set_state(self, slots: Ints, state: int, grant_id: int) -> None:
        """`grant_id` is 0 if no grant holds the rows."""
        if state == FRESH:
            self.state.erase(slots)
        else:
            self.state[slots] = state
        if grant_id:
            self.grant[slots] = grant_id
        elif not self.grant.is_untouched:
            self.grant.erase(slots)

    def reset(self) -> None:
        """Makes every row fresh."""
        self.state = SlotTable(np.uint8)
        self.grant = SlotTable(np.int64)
        self.attempts = SlotTable(np.int32)

    def take_tables_of(self, other: "Task") -> None:
        """The partition has been compacted, and the other task's tables have the new slots."""
        self.state = other.state
        self.grant = other.grant
        self.attempts = other.attempts
        self.batches.number_of_slot = other.batches.number_of_slot
        self.unconsumed_slot = None

    def memory(self) -> int:
        tables = sum(table.nbytes for table in self.tables())
        return _TASK_OVERHEAD + tables + _BATCH_OVERHEAD * len(self.batches.ids)

    def tables(self) -> tuple[SlotTable, ...]:
        return self.state, self.grant, self.attempts, self.batches.number_of_slot
