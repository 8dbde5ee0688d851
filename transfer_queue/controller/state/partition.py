"""One partition's rows, as numpy arrays.

A row's slot is its position in those arrays. Rows sit in the order in which they were added, so ids ascend with slots.
Cleared rows leave gaps until they outnumber the living. The arrays are then compacted, and every slot changes.
"""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from transfer_queue.controller.state.change_log import ChangeLog
from transfer_queue.controller.state.column import CellColumn
from transfer_queue.controller.state.labels import key_memory, large_tag_bytes, tag_memory, tag_sizes
from transfer_queue.controller.state.task import LEASED, TAKEN, Task
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import ADDRESS, NOTHING, Bools, Ints, Objects
from transfer_queue.protocol.messages import Selection, Tag

# About how many bytes of the controller's memory each of these takes, beyond its contents.
ROW_OVERHEAD = 48
_COLUMN_OVERHEAD = 1000

_LEAST_GAPS_TO_COMPACT = 1024
_LEAST_SLOTS = 16
# The attributes that have an entry for each slot.
_ROW_ARRAYS = ("ids", "ordinals", "born", "alive", "lost", "holds_field", "keys", "tags", "tag_sizes")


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
        self.large_tag_bytes = 0
        self.cleared_at = 0.0  # when a row was last cleared
        self.label_memory = 0  # for keys and tags

        self.ids: Ints = NOTHING
        self.ordinals: Ints = NOTHING  # a row's number for groups: rows k·n to k·n+n-1 are a group of n
        self.born = np.zeros(0)  # when it was added
        self.alive: Bools = np.zeros(0, bool)
        self.lost: Bools = np.zeros(0, bool)  # one of its cells was on a unit that died
        self.holds_field: Bools = np.zeros(0, bool)
        self.keys: Objects = np.empty(0, object)
        self.tags: Objects = np.empty(0, object)  # a tag is replaced, never changed
        self.tag_sizes = np.zeros(0, np.int32)
        self.id_of_key: dict[str, int] = {}
        self.columns: dict[str, CellColumn] = {}
        self.tasks: dict[str, Task] = {}

        # `ready.py` keeps its sets here. One lives while a parked take holds it, or while it is among the recent.
        self.ready_sets: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self.recent_ready_sets: OrderedDict[Hashable, Any] = OrderedDict()
        self.log = ChangeLog()

    @property
    def nbytes(self) -> int:
        """The partition's data: its fields, and its large tags."""
        return sum(column.nbytes for column in self.columns.values()) + self.large_tag_bytes

    def memory(self) -> int:
        """About how many bytes the controller spends on this partition."""
        total = len(self.ids) * ROW_OVERHEAD + self.label_memory + self.log.nbytes
        total += sum(_COLUMN_OVERHEAD + column.cells.nbytes for column in self.columns.values())
        total += sum(task.memory() for task in self.tasks.values())
        total += sum(ready_set.nbytes for ready_set in self.ready_sets.values())
        return total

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
            ids = np.array(list(map(self.id_of_key.get, rows.keys, itertools.repeat(-1))), np.int64)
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

    def matching(self, slots: Ints, matches: Callable[[Tag | None], bool]) -> Bools:
        return np.fromiter(map(matches, self.tags[slots].tolist()), bool, len(slots))

    def count(self, field: str) -> int:
        """How many rows have the field."""
        if field not in self.columns:
            return 0
        return self.columns[field].count

    def lengths(self, field: str, slots: Ints) -> Ints:
        if not len(slots):
            return NOTHING
        return self.columns[field].lengths(slots)

    def labels(self, slots: Ints) -> list[str]:
        """How a message names each row: by its key, or else as "#id"."""
        labels = []
        for key, row_id in zip(self.keys[slots], self.ids[slots].tolist()):
            if key is None:
                key = f"#{row_id}"
            labels.append(key)
        return labels

    def all_cells(self) -> list[Ints]:
        """A matrix for each field."""
        return [column.cells.entries()[1] for column in self.columns.values()]

    # Changing rows

    def touch(self, slots: Ints) -> None:
        """Tells the ready sets that these rows have changed."""
        if self.recent_ready_sets:  # it is empty only when there are no ready sets at all
            self.log.add(slots, self.size)

    def append(self, first_id: int, count: int, keys: Sequence[str | None] | None, now: float) -> Ints:
        """Adds rows that have no fields yet, and returns their slots."""
        first = self.size
        end = first + count
        if end > len(self.ids):
            for name in _ROW_ARRAYS:
                setattr(self, name, c.grown(getattr(self, name), max(end, _LEAST_SLOTS)))
        if first:  # a TTL searches `born`, so a clock that steps back must not disorder it
            now = max(now, self.born[first - 1])
        self.ids[first:end] = np.arange(first_id, first_id + count)
        self.ordinals[first:end] = np.arange(self.next_ordinal, self.next_ordinal + count)
        self.born[first:end] = now
        self.alive[first:end] = True
        if keys is not None:
            self.keys[first:end] = keys
            ids = {key: row_id for row_id, key in enumerate(keys, first_id) if key is not None}
            self.id_of_key.update(ids)
            self.label_memory += key_memory(ids)
        self.size = end
        self.rows += count
        self.added += count
        self.next_ordinal += count
        return np.arange(first, end)

    def write(self, field: str, slots: Ints | slice, cells: Ints) -> Ints:
        """Returns the cells replaced. A slice is for rows that have just been added, and so have none."""
        if field not in self.columns:
            self.columns[field] = CellColumn()
        column = self.columns[field]
        replaced = cells[:0]
        if column.count and not isinstance(slots, slice):
            replaced = column.erase(slots)
        column.store(slots, cells)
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
        self.lost_rows += int(lost.sum() - self.lost[slots].sum())
        self.lost[slots] = lost

    def merge_tags(self, slots: Ints | slice, tags: Sequence[Tag | None], sizes: list[int]) -> None:
        """`sizes` are the `tag_sizes` of the tags."""
        old_tags = self.tags[slots].tolist()
        if any(old_tags):
            tags = [(old or {}) | (new or {}) for old, new in zip(old_tags, tags)]
            sizes = tag_sizes(tags)
            self.set_tags(slots, tags, sizes)
        else:
            self._store_tags(slots, tags, sizes)

    def set_tags(self, slots: Ints | slice, tags: Sequence[Tag | None], sizes: list[int]) -> None:
        self._count_tags(self.tag_sizes[slots].tolist(), sign=-1)
        self._store_tags(slots, tags, sizes)

    def _store_tags(self, slots: Ints | slice, tags: Sequence[Tag | None], sizes: list[int]) -> None:
        self.tags[slots] = [tag or None for tag in tags]
        self.tag_sizes[slots] = sizes
        self._count_tags(sizes, sign=1)

    def _count_tags(self, sizes: list[int], sign: int) -> None:
        self.label_memory += sign * tag_memory(sizes)
        self.large_tag_bytes += sign * large_tag_bytes(sizes)

    def remove(self, slots: Ints, now: float) -> list[Ints]:
        """Clears distinct live rows, and returns their cells."""
        removed = [column.erase(slots) for column in self.columns.values()]
        self.columns = {field: column for field, column in self.columns.items() if column.count}
        if self.label_memory:
            self._remove_labels(slots)
        self.rows -= len(slots)
        self.rows_with_fields -= int(np.count_nonzero(self.holds_field[slots]))
        self.lost_rows -= int(np.count_nonzero(self.lost[slots]))
        self.alive[slots] = False
        self.lost[slots] = False
        self.holds_field[slots] = False
        if not self.lost_rows:
            self.lost_on.clear()
        self.cleared_at = now
        self.touch(slots)
        return removed

    def _remove_labels(self, slots: Ints) -> None:
        keys = [key for key in self.keys[slots].tolist() if key is not None]
        for key in keys:
            del self.id_of_key[key]
        self.label_memory -= key_memory(keys)
        self._count_tags(self.tag_sizes[slots].tolist(), sign=-1)
        self.keys[slots] = None
        self.tags[slots] = None
        self.tag_sizes[slots] = 0

    def compact_if_sparse(self) -> bool:
        gaps = self.size - self.rows
        if gaps <= self.rows + _LEAST_GAPS_TO_COMPACT:
            return False
        kept = self.live_slots()
        for name in _ROW_ARRAYS:
            setattr(self, name, getattr(self, name)[kept])
        self.size = self.rows
        self.id_of_key = dict(self.id_of_key)  # a dict shrinks only when it is copied
        for column in self.columns.values():
            column.cells.renumber(kept)
        for task in self.tasks.values():
            task.renumber(kept)
            for batch, ids in list(task.batches.ids.items()):
                if not len(self.surviving(ids)):
                    task.batches.forget_as_cleared(batch)
        # The ready sets know the old slots, so they are made anew when they are next asked for.
        self.ready_sets.clear()
        self.recent_ready_sets.clear()
        self.log = ChangeLog()
        return True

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
        for ready_set in list(self.ready_sets.values()):
            ready_set.check_invariants()

    def _check_labels(self, live: Ints) -> None:
        pairs = zip(self.keys[live], self.ids[live].tolist())
        assert self.id_of_key == {key: row_id for key, row_id in pairs if key is not None}
        sizes = tag_sizes(self.tags.tolist())
        assert self.tag_sizes.tolist() == sizes
        assert self.large_tag_bytes == large_tag_bytes(sizes)
        assert self.label_memory == tag_memory(sizes) + key_memory(self.id_of_key)

    def _check_columns(self) -> None:
        holds_field = np.zeros(len(self.ids), bool)
        lost = np.zeros(len(self.ids), bool)
        for column in self.columns.values():
            column.check_invariants()
            slots, cells = column.cells.entries()
            holds_field[slots] = True
            lost[slots] |= cells[:, ADDRESS] == c.LOST
        assert (holds_field == self.holds_field).all()
        assert not (holds_field & ~self.alive).any()
        assert (lost == self.lost).all()
        assert self.rows_with_fields == holds_field.sum()
        assert self.lost_rows == lost.sum()
