"""One partition's rows, as numpy arrays.

A row's slot is its position in those arrays. Rows sit in the order in which they were added, so ids ascend with slots.
Cleared rows leave gaps until they outnumber the living. The arrays are then compacted, and every slot changes.

When many rows are cleared at once, they only stop being `alive`. They are then *unswept*: no reader sees them, but
their keys, tags and cells are still there, and still counted in bytes, until `sweep` comes to them.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from transfer_queue.controller.state import slices
from transfer_queue.controller.state.change_log import ChangeLog
from transfer_queue.controller.state.column import CellColumn
from transfer_queue.controller.state.keys import KeyIndex
from transfer_queue.controller.state.labels import NO_KEY, NO_TAG, Labels, key_memory
from transfer_queue.controller.state.tally import Tally
from transfer_queue.controller.state.task import LEASED, TAKEN, Task
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import ADDRESS, NOTHING, Bools, Ints
from transfer_queue.protocol.messages import Selection, Tag
from transfer_queue.protocol.values import encode

# About how many bytes of the controller's memory each of these takes, beyond its contents.
ROW_OVERHEAD = 48
_COLUMN_OVERHEAD = 1000

_LEAST_GAPS_TO_COMPACT = 1024
_LEAST_SLOTS = 16
# A row counts as one more in a slice for each so many bytes of its key and tag, and for each so many fields.
_LABEL_BYTES_OF_A_ROW = 200
_FIELDS_OF_A_ROW = 16
# The attributes that have an entry for each slot.
ROW_ARRAYS = ("ids", "ordinals", "born", "alive", "lost", "holds_field", "is_unswept")


class Partition:
    def __init__(self, name: str) -> None:
        self.name = name
        self.size = 0  # slots in use, gaps included
        self.rows = 0
        self.added = 0  # rows, cleared ones included
        self.next_ordinal = 0
        self.rows_with_fields = 0
        self.lost_rows = 0
        self.lost_on: set[str] = set()  # the names of the units that those were lost with
        self.unswept = 0
        self.cleared_at = 0.0  # when a row was last cleared

        self.ids: Ints = NOTHING
        self.ordinals: Ints = NOTHING  # a row's number for groups: rows k·n to k·n+n-1 are a group of n
        self.born = np.zeros(0)  # when it was added
        self.alive: Bools = np.zeros(0, bool)
        self.lost: Bools = np.zeros(0, bool)  # one of its cells has no copy left
        self.holds_field: Bools = np.zeros(0, bool)
        self.is_unswept: Bools = np.zeros(0, bool)
        self.labels = Labels()
        self.id_of_key = KeyIndex()
        self.columns: dict[str, CellColumn] = {}
        self.tasks: dict[str, Task] = {}

        self.log = ChangeLog()
        self.indexes: weakref.WeakSet[Any] = weakref.WeakSet()  # each `Index` that follows the log
        # `ready.py` keeps its sets here. One lives while a parked take holds it, or while it is among the recent.
        self.ready_sets: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self.recent_ready_sets: OrderedDict[Hashable, Any] = OrderedDict()
        self.recent_matches: dict[Hashable, Any] = {}  # for `matches.py`

    @property
    def large_tag_bytes(self) -> int:
        return self.labels.large_tag_bytes

    @property
    def nbytes(self) -> int:
        """The partition's data: its fields, and its large tags."""
        return sum(column.nbytes for column in self.columns.values()) + self.large_tag_bytes

    @property
    def is_wasteful(self) -> bool:
        """Whether it is worth compacting."""
        gaps = self.size - self.rows
        return gaps > self.rows + _LEAST_GAPS_TO_COMPACT or self.labels.is_wasteful

    def memory(self) -> int:
        """About how many bytes the controller spends on this partition."""
        total = len(self.ids) * ROW_OVERHEAD + self.log.nbytes + self.labels.nbytes
        total += key_memory(self.id_of_key.count, self.id_of_key.characters) - self.id_of_key.characters
        total += sum(_COLUMN_OVERHEAD + column.cells.nbytes for column in self.columns.values())
        total += sum(task.memory() for task in self.tasks.values())
        total += sum(index.nbytes for index in (*self.ready_sets.values(), *self.recent_matches.values()))
        return total

    def rows_in_a_slice(self) -> int:
        label_bytes = self.labels.nbytes // max(1, self.rows + self.unswept)
        weight = 1 + label_bytes // _LABEL_BYTES_OF_A_ROW + len(self.columns) // _FIELDS_OF_A_ROW
        return max(1, slices.ROWS // weight)

    def task(self, name: str) -> Task:
        """A task exists from the first time that it is named."""
        if name not in self.tasks:
            self.tasks[name] = Task()
        return self.tasks[name]

    # Finding rows

    def live_slots(self) -> Ints:
        return self.alive[: self.size].nonzero()[0]

    def find(self, ids: Ints) -> tuple[Ints, Bools]:
        """A slot for each id, and whether that row exists. The slot means nothing where it does not."""
        slots, found = c.find(self.ids[: self.size], ids)
        if self.size:
            found &= self.alive[slots]
        return slots, found

    def select(self, rows: Selection) -> tuple[Ints, Bools]:
        """As `find`, for the rows that a request names."""
        if rows.keys is not None:
            ids = np.array(self.id_of_key.find(rows.keys), np.int64)
            if self.unswept:  # the index still has their keys
                return self.find(ids)
            return self.ids[: self.size].searchsorted(ids), ids >= 0
        if rows.ids is not None:
            return self.find(c.ints(rows.ids))
        return self.live_slots(), np.ones(self.rows, bool)

    def surviving(self, ids: bytes) -> Ints:
        """The slots of those of these rows that have not been cleared."""
        slots, found = self.find(c.ints(ids))
        return slots[found]

    def ids_of(self, slots: Ints) -> bytes:
        """As messages and changes name rows."""
        return self.ids[slots].tobytes()

    # Asking about rows

    def having(self, fields: Sequence[str], slots: Ints) -> Bools:
        """Which of these rows have all of the fields."""
        has_all = np.ones(len(slots), bool)
        for field in fields:
            if field not in self.columns:
                return np.zeros(len(slots), bool)
            has_all &= self.columns[field].present(slots)
        return has_all

    def tags(self, slots: Ints) -> list[Tag]:
        return self.labels.tags(slots)

    def matching(self, slots: Ints, matches: Callable[[Tag | None], bool]) -> Bools:
        return np.fromiter(map(matches, self.tags(slots)), bool, len(slots))

    def count(self, field: str) -> int:
        """How many rows have the field, unswept ones included."""
        if field not in self.columns:
            return 0
        return self.columns[field].count

    def with_field(self, field: str) -> Bools:
        """For every slot, whether it has a live row with the field. The result must not be changed."""
        alive = self.alive[: self.size]
        if self.count(field) == self.rows + self.unswept:
            return alive
        if field not in self.columns:
            return np.zeros(self.size, bool)
        return alive & self.columns[field].present(slice(0, self.size))

    def lengths(self, field: str, slots: Ints) -> Ints:
        if not len(slots):
            return NOTHING
        return self.columns[field].lengths(slots)

    def names(self, slots: Ints) -> list[str]:
        """How a message names each row: by its key, or else as "#id"."""
        names = []
        for key, row_id in zip(self.labels.keys(slots), self.ids[slots].tolist()):
            if key is None:
                key = f"#{row_id}"
            names.append(key)
        return names

    def all_cells(self) -> list[Ints]:
        """A matrix for each field."""
        return [column.cells.entries()[1] for column in self.columns.values()]

    # Changing rows

    def touch(self, slots: Ints) -> None:
        """Tells the indexes that these rows have changed."""
        if self.indexes:
            self.log.add(slots, self.size)

    def touch_all(self, task: str | None = None) -> None:
        """Has the indexes start over. With a task, those of other tasks are spared."""
        for index in self.indexes:
            if task is None or index.task_name in (None, task):
                index.start_over()

    def make_room(self, slots: int) -> None:
        if slots > len(self.ids):
            for name in ROW_ARRAYS:
                setattr(self, name, c.grown(getattr(self, name), max(slots, _LEAST_SLOTS)))
            self.labels.make_room(len(self.ids))

    def append(
        self, first_id: int, count: int, keys: Sequence[str | None] | None, tags: Sequence[bytes] | None, now: float
    ) -> Ints:
        """Adds rows that have no fields yet, and returns their slots. The tags are encoded."""
        first = self.size
        end = first + count
        self.make_room(end)
        if first:  # a TTL searches `born`, so a clock that steps back must not disorder it
            now = max(now, self.born[first - 1])
        self.ids[first:end] = np.arange(first_id, first_id + count)
        self.ordinals[first:end] = np.arange(self.next_ordinal, self.next_ordinal + count)
        self.born[first:end] = now
        self.alive[first:end] = True
        if keys is not None:
            self.labels.write(slice(first, end), list(map(encode, keys)), tags or [NO_TAG] * count)
            self.id_of_key.add(keys, range(first_id, first_id + count))
        elif tags is not None:
            self.labels.write(slice(first, end), [NO_KEY] * count, tags)
        self.size = end
        self.rows += count
        self.added += count
        self.next_ordinal += count
        return np.arange(first, end)

    def write(self, field: str, slots: Ints | slice, cells: Ints, known_tally: Tally | None = None) -> Ints:
        """Returns the cells replaced. A slice is for rows that have just been added, and so have none."""
        if field not in self.columns:
            self.columns[field] = CellColumn()
        column = self.columns[field]
        replaced = cells[:0]
        if column.count and not isinstance(slots, slice):
            replaced = column.erase(slots)
        column.store(slots, cells, known_tally)
        return replaced

    def note_fields(self, slots: Ints | slice) -> None:
        """These rows have just been given a field."""
        # Counting zero bytes is several times faster than numpy is on a few rows.
        self.rows_with_fields += self.holds_field[slots].tobytes().count(0)
        self.holds_field[slots] = True
        if self.lost_rows and not isinstance(slots, slice):
            self.review_losses(slots)

    def review_losses(self, slots: Ints) -> None:
        """A row is lost while any of its cells is, so writing those again brings it back."""
        lost = np.zeros(len(slots), bool)
        for column in self.columns.values():
            lost |= column.cells[slots][:, ADDRESS] == c.LOST
        lost &= self.alive[slots]
        self.lost_rows += int(lost.sum() - self.lost[slots].sum())
        self.lost[slots] = lost

    # Clearing rows

    def remove(self, slots: Ints, now: float) -> list[Ints]:
        """Clears distinct live rows, and returns their cells."""
        self.rows -= len(slots)
        self.rows_with_fields -= int(np.count_nonzero(self.holds_field[slots]))
        self.lost_rows -= int(np.count_nonzero(self.lost[slots]))
        self.mark_cleared(slots)
        self._note_clear(now)
        self.touch(slots)
        return self._erase(slots)

    def mark_cleared(self, slots: Ints) -> None:
        self.alive[slots] = False
        self.lost[slots] = False
        self.holds_field[slots] = False

    def remove_many(self, is_cleared: Bools, now: float) -> int:
        """Clears the live rows that the mask marks, and leaves them unswept. Returns how many they are."""
        everything = slice(0, self.size)
        count = int(np.count_nonzero(is_cleared))
        is_kept = ~is_cleared
        for marks in (self.alive, self.lost, self.holds_field):
            marks[everything] &= is_kept
        self.is_unswept[everything] |= is_cleared
        self.unswept += count
        self.rows -= count
        self.rows_with_fields = int(np.count_nonzero(self.holds_field[everything]))
        self.lost_rows = int(np.count_nonzero(self.lost[everything]))
        self._note_clear(now)
        if count <= 2 * slices.ARRAY_ROWS:
            self.touch(is_cleared.nonzero()[0])
        else:
            self.touch_all()
        return count

    def sweep(self, most: int) -> list[Ints]:
        """Frees what is left of the oldest unswept rows, and returns their cells."""
        slots = c.first_marked(self.is_unswept, min(most, self.unswept))
        self.is_unswept[slots] = False
        self.unswept -= len(slots)
        return self._erase(slots)

    def _note_clear(self, now: float) -> None:
        if not self.lost_rows:
            self.lost_on.clear()
        self.cleared_at = now

    def _erase(self, slots: Ints) -> list[Ints]:
        if self.id_of_key.count:
            self.id_of_key.remove(self.labels.keys(slots), self.ids[slots].tolist())
        self.labels.erase(slots)
        removed = [column.erase(slots) for column in self.columns.values()]
        self.columns = {field: column for field, column in self.columns.items() if column.count}
        return removed

    def take_arrays_of(self, compacted: "Partition") -> list[object]:
        """Returns those that it had."""
        replaced: list[object] = []
        for name in (*ROW_ARRAYS, "labels", "log"):
            replaced.append(getattr(self, name))
            setattr(self, name, getattr(compacted, name))
        self.size = compacted.size
        for field, column in self.columns.items():
            replaced.append(column.cells)
            column.cells = compacted.columns[field].cells
        for name, task in self.tasks.items():
            replaced += task.tables()
            task.take_tables_of(compacted.task(name))
        return replaced

    def forget_indexes(self) -> None:
        """They refer to the partition, so with them only the garbage collector could free it."""
        self.recent_ready_sets.clear()
        self.recent_matches.clear()

    # For tests

    def check_invariants(self) -> None:
        live = self.live_slots()
        assert self.rows == len(live)
        assert not self.alive[self.size :].any()
        assert (np.diff(self.ids[: self.size]) > 0).all()
        assert (np.diff(self.ordinals[: self.size]) > 0).all()
        self._check_labels(live)
        self._check_columns()
        for task in self.tasks.values():
            assert (np.isin(task.state[live], (TAKEN, LEASED)) == (task.grant[live] != 0)).all()
        assert self.unswept == self.is_unswept.sum()
        assert not (self.is_unswept & self.alive).any()
        for ready_set in list(self.ready_sets.values()):
            ready_set.check_invariants()

    def _check_labels(self, live: Ints) -> None:
        self.labels.check_invariants()
        labelled = (self.alive | self.is_unswept).nonzero()[0]
        pairs = zip(self.labels.keys(labelled), self.ids[labelled].tolist())
        id_of_key = {key: row_id for key, row_id in pairs if key is not None}
        indexed = dict(self.id_of_key.items())
        assert indexed.items() <= id_of_key.items()
        assert set(self.labels.keys(live)) - {None} <= indexed.keys()
        assert self.id_of_key.count == len(indexed)
        assert self.id_of_key.characters == sum(map(len, indexed))

    def _check_columns(self) -> None:
        holds_field = np.zeros(len(self.ids), bool)
        lost = np.zeros(len(self.ids), bool)
        for column in self.columns.values():
            column.check_invariants()
            slots, cells = column.cells.entries()
            holds_field[slots] = True
            lost[slots] |= cells[:, ADDRESS] == c.LOST
        holds_field &= ~self.is_unswept
        lost &= ~self.is_unswept
        assert (holds_field == self.holds_field).all()
        assert not (holds_field & ~self.alive).any()
        assert (lost == self.lost).all()
        assert self.rows_with_fields == holds_field.sum()
        assert self.lost_rows == lost.sum()
