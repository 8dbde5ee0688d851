"""One partition's rows, as numpy columns.

A row's slot is its position in the order added, so ids ascend with slots. Cleared rows leave
gaps until they outnumber the living, and then the columns are compacted.
"""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from transfer_queue.wire import cells as c
from transfer_queue.wire.cells import ADDRESS, KIND, NOTHING, SHAPE, SIZE, Bools, Ints, Objects
from transfer_queue.wire.image import PartitionImage, TaskImage
from transfer_queue.wire.messages import Selection, Tag

# What a task has done with a row. From FIRST_LEASE on, it is the id of the lease that holds the row.
FRESH = 0
DEALT = 1  # kept for one rank of a shared batch
TAKEN = 2  # consumed, but not to be cleared until it has been read
CONSUMED = 3
SET_ASIDE = 4
FIRST_LEASE = 5

_ROW_ARRAYS = ("ids", "ordinals", "born", "alive", "lost", "holds_field", "keys", "tags")


def _ascending(values: Ints, limit: int) -> bool:
    return not len(values) or bool(values[0] >= 0 and values[-1] < limit and (values[1:] > values[:-1]).all())


class Column:
    def __init__(self, capacity: int) -> None:
        self.cells: Ints = np.zeros((capacity, SHAPE), np.int64)
        self.count = self.nbytes = 0
        # Per axis, the sum of the cells' lengths and of their squares: the axis varies if the variance isn't zero.
        self._moments: list[list[int]] = []

    def present(self, slots: Ints | slice) -> Bools:
        return self.cells[slots, KIND] != c.ABSENT  # type: ignore[no-any-return]

    def store(self, slots: Ints | slice, cells: Ints) -> None:
        """The slots must be empty."""
        self.cells = c.widen(self.cells, cells.shape[1])
        self.cells[slots, : cells.shape[1]] = cells
        self._account(cells, 1)

    def erase(self, slots: Ints) -> Ints:
        cells = self.cells.take(slots, axis=0)
        if not cells[:, KIND].all():
            cells = cells[cells[:, KIND] != c.ABSENT]
        if len(cells):
            self.cells[slots] = 0
            self._account(cells, -1)
        return cells

    @property
    def varying(self) -> int:
        """A bit for each axis on which cells differ."""
        return sum(1 << axis for axis, (total, squares) in enumerate(self._moments) if self.count * squares != total**2)

    def _account(self, cells: Ints, sign: int) -> None:
        self.count += sign * len(cells)
        self.nbytes += sign * c.weight(cells)
        for axis in range(cells.shape[1] - SHAPE):
            if axis == len(self._moments):
                self._moments.append([0, 0])
            lengths = cells[:, SHAPE + axis]
            if len(cells) == 1 or len(cells) * int(lengths.max()) ** 2 >= 1 << 63:
                exact = lengths.tolist()
                total, squares = sum(exact), sum(length * length for length in exact)
            else:
                total, squares = int(lengths.sum()), int(lengths.dot(lengths))
            self._moments[axis][0] += sign * total
            self._moments[axis][1] += sign * squares


class Task:
    def __init__(self, capacity: int) -> None:
        self.state: Ints = np.zeros(capacity, np.int64)
        self.attempts = np.zeros(capacity, np.int32)
        self.fields: list[str] = []
        self.last_want: Any = None  # for `why`; not durable
        self.replays: dict[tuple[int, int], bytes] = {}  # (rank, batch index) to row ids
        self.forgotten: dict[int, int] = {}  # per rank, the last batch index dropped because its rows were cleared

    def consumed(self, slots: Ints | slice) -> Bools:
        state = self.state[slots]
        return (state == CONSUMED) | (state == TAKEN)  # type: ignore[no-any-return]


class Partition:
    def __init__(self, name: str) -> None:
        self.name = name
        self.size = 0  # slots in use
        self.rows = self.added = self.rows_with_fields = self.lost_rows = 0
        self.ids: Ints = NOTHING
        self.ordinals: Ints = NOTHING
        self.born = np.zeros(0)
        self.alive: Bools = np.zeros(0, bool)
        self.lost: Bools = np.zeros(0, bool)
        self.holds_field: Bools = np.zeros(0, bool)
        self.keys: Objects = np.empty(0, object)
        self.tags: Objects = np.empty(0, object)  # a tag is replaced, never changed
        self.id_of_key: dict[str, int] = {}
        self.columns: dict[str, Column] = {}
        self.tasks: dict[str, Task] = {}
        self.lost_on: set[str] = set()
        # Ready sets catch up from a log of changed slots, so a write costs the same however many there are.
        self.ready_sets: OrderedDict[Hashable, Any] = OrderedDict()
        self._log: Ints = NOTHING
        self._log_start = self._log_used = 0

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def task(self, name: str) -> Task:
        if name not in self.tasks:
            self.tasks[name] = Task(len(self.ids))
        return self.tasks[name]

    # Finding rows

    def live_slots(self) -> Ints:
        return self.alive[: self.size].nonzero()[0]

    def find(self, ids: Ints) -> tuple[Ints, Bools]:
        slots, found = c.find(self.ids[: self.size], ids)
        return slots, found & self.alive[slots] if self.size else found

    def select(self, rows: Selection) -> tuple[Ints, Bools]:
        if rows.keys is not None:
            ids = np.array(list(map(self.id_of_key.get, rows.keys, itertools.repeat(-1))), np.int64)
            return self.ids[: self.size].searchsorted(ids), ids >= 0
        if rows.ids is not None:
            return self.find(c.ints(rows.ids))
        return self.live_slots(), np.ones(self.rows, bool)

    def surviving(self, ids: bytes) -> Ints:
        slots, found = self.find(c.ints(ids))
        return slots[found]

    def having(self, fields: Sequence[str], slots: Ints) -> Bools:
        mask = np.ones(len(slots), bool)
        for field in fields:
            mask &= self.columns[field].present(slots) if field in self.columns else False
        return mask

    def count(self, field: str) -> int:
        return self.columns[field].count if field in self.columns else 0

    def lengths(self, field: str, slots: Ints) -> Ints:
        """On the axis that the rows were written ragged on or differ on, else the first. A scalar or object is 1."""
        if not len(slots) or (column := self.columns[field]).cells.shape[1] == SHAPE:
            return np.ones(len(slots), np.int64)
        cells, varying = column.cells[slots], column.varying
        axes = c.nested_axis_of(cells[:, KIND])
        axes[axes < 0] = max(0, (varying & -varying).bit_length() - 1)
        return np.where(axes < c.rank_of(cells[:, KIND]), cells[np.arange(len(slots)), SHAPE + axes], 1)

    def labels(self, slots: Ints) -> list[str]:
        return [f"#{row}" if key is None else key for key, row in zip(self.keys[slots], self.ids[slots].tolist())]

    # Changing rows

    def append(self, first_id: int, count: int, keys: Sequence[str | None] | None, now: float) -> Ints:
        first, end = self.size, self.size + count
        if end > len(self.ids):
            self._reshape(lambda array: c.grown(array, max(end, 16)))
        self.ids[first:end] = np.arange(first_id, first_id + count)
        self.ordinals[first:end] = np.arange(self.added, self.added + count)
        # A clock that steps back must not disorder them.
        self.born[first:end] = max(now, self.born[first - 1]) if first else now
        self.alive[first:end] = True
        if keys is not None:
            self.keys[first:end] = keys
            self.id_of_key.update({key: row for row, key in enumerate(keys, first_id) if key is not None})
        self.size, self.rows, self.added = end, self.rows + count, self.added + count
        return np.arange(first, end)

    def write(self, field: str, slots: Ints | slice, cells: Ints) -> Ints:
        """Returns the cells replaced. A slice is for rows that have just been added, and so have none."""
        if field not in self.columns:
            self.columns[field] = Column(len(self.ids))
        column = self.columns[field]
        replaced = cells[:0] if isinstance(slots, slice) or not column.count else column.erase(slots)
        column.store(slots, cells)
        return replaced

    def note_fields(self, slots: Ints | slice) -> None:
        self.rows_with_fields += self.holds_field[slots].tobytes().count(0)
        self.holds_field[slots] = True
        if self.lost_rows and not isinstance(slots, slice):
            self.review_losses(slots)

    def review_losses(self, slots: Ints) -> None:
        lost = np.zeros(len(slots), bool)
        for column in self.columns.values():
            lost |= column.cells[slots, ADDRESS] == c.LOST
        self.lost_rows += int(lost.sum() - self.lost[slots].sum())
        self.lost[slots] = lost

    def merge_tags(self, slots: Ints | slice, tags: list[Tag]) -> None:
        olds = self.tags[slots].tolist()
        self.tags[slots] = [old | new if old and new else old or new or None for old, new in zip(olds, tags)]

    def remove(self, slots: Ints) -> list[Ints]:
        """Clears distinct live rows, and returns their cells."""
        removed = [column.erase(slots) for column in self.columns.values()]
        self.columns = {field: column for field, column in self.columns.items() if column.count}
        if self.id_of_key:
            for key in self.keys[slots].tolist():
                self.id_of_key.pop(key, None)
        self.rows -= len(slots)
        self.rows_with_fields -= int(np.count_nonzero(self.holds_field[slots]))
        self.lost_rows -= int(np.count_nonzero(self.lost[slots]))
        self.alive[slots] = self.lost[slots] = self.holds_field[slots] = False
        self.keys[slots] = self.tags[slots] = None
        if not self.lost_rows:
            self.lost_on.clear()
        self.touch(slots)
        return removed

    def compact_if_sparse(self) -> bool:
        if self.size - self.rows <= self.rows + 1024:
            return False
        keep = self.live_slots()
        self._reshape(lambda array: array[keep])
        self.size, self.id_of_key = self.rows, dict(self.id_of_key)
        self.ready_sets.clear()
        self._log, self._log_used = NOTHING, 0
        for task in self.tasks.values():
            for (rank, batch), ids in list(task.replays.items()):
                if not len(self.surviving(ids)):
                    del task.replays[rank, batch]
                    task.forgotten[rank] = max(batch, task.forgotten.get(rank, -1))
        return True

    def _reshape(self, change: Any) -> None:
        for name in _ROW_ARRAYS:
            setattr(self, name, change(getattr(self, name)))
        for column in self.columns.values():
            column.cells = change(column.cells)
        for task in self.tasks.values():
            task.state, task.attempts = change(task.state), change(task.attempts)

    # The log of changes

    @property
    def log_position(self) -> int:
        return self._log_start + self._log_used

    def touch(self, slots: Ints) -> None:
        if not self.ready_sets:
            return
        if self._log_used > 2 * self.size + 4096:
            # A set that is further behind than this is as cheap to rebuild.
            dropped = self._log_used // 2
            self._log = self._log[dropped:].copy()
            self._log_start, self._log_used = self._log_start + dropped, self._log_used - dropped
        end = self._log_used + len(slots)
        self._log = c.grown(self._log, end)
        self._log[self._log_used : end] = slots
        self._log_used = end

    def changed_since(self, position: int | None) -> Ints:
        """Ascending slots."""
        if position is None or position < self._log_start or self.log_position - position > self.size:
            return np.arange(self.size)
        slots = self._log[position - self._log_start : self._log_used]
        return slots if (slots[1:] > slots[:-1]).all() else np.unique(slots)

    # Images

    def image(self) -> PartitionImage:
        keep = self.live_slots() if self.rows < self.size else slice(self.size)
        tasks = {
            name: TaskImage(
                task.state[keep].tobytes(),
                task.attempts[keep].tobytes(),
                task.fields,
                [(rank, batch, ids) for (rank, batch), ids in task.replays.items()],
                task.forgotten,
            )
            for name, task in self.tasks.items()
        }
        ids, ordinals, born = (array[keep].tobytes() for array in (self.ids, self.ordinals, self.born))
        columns = {field: c.pack(column.cells[keep]) for field, column in self.columns.items()}
        keys, tags = self.keys[keep].tolist(), self.tags[keep].tolist()
        return PartitionImage(self.added, ids, ordinals, born, keys, tags, columns, tasks, sorted(self.lost_on))

    @classmethod
    def from_image(cls, name: str, image: PartitionImage) -> "Partition":
        """Raises ValueError or IndexError if the image's parts don't agree."""
        self, ids = cls(name), c.ints(image.ids)
        slots, used = self.append(0, len(ids), None, 0), slice(len(ids))
        keyed = sum(key is not None for key in image.keys)
        self.ids[used], self.ordinals[used], self.born[used] = ids, c.ints(image.ordinals), np.frombuffer(image.born)
        self.keys[used], self.tags[used] = image.keys, image.tags
        self.id_of_key = {key: row for key, row in zip(image.keys, ids.tolist()) if key is not None}
        self.added, self.lost_on = image.added, set(image.lost_on)
        ordered = _ascending(ids, 1 << 62) and _ascending(self.ordinals[used], image.added)
        if not (ordered and len(image.keys) == len(image.tags) == len(ids) and keyed == len(self.id_of_key)):
            raise ValueError(f"the rows of {name!r} don't agree")
        for field, packed in image.columns.items():
            cells = c.unpack(packed)
            present = cells[:, KIND] != c.ABSENT
            if (cells[:, SIZE:] < 0).any() or not present.any():
                raise ValueError(f"the cells of {field!r} are malformed")
            self.write(field, slots[present], cells[present])
            self.note_fields(slots[present])
        self.review_losses(slots)
        for task_name, saved in image.tasks.items():
            task = self.task(task_name)
            task.state[used], task.attempts[used] = c.ints(saved.state), np.frombuffer(saved.attempts, np.int32)
            task.fields, task.forgotten = saved.fields, saved.forgotten
            task.replays = {(rank, batch): rows for rank, batch, rows in saved.replays}
        return self

    def check_invariants(self) -> None:
        live = self.live_slots()
        assert self.rows == len(live) and not self.alive[self.size :].any()
        assert (np.diff(self.ids[: self.size]) > 0).all() and (np.diff(self.ordinals[: self.size]) > 0).all()
        assert self.id_of_key == {k: i for k, i in zip(self.keys[live], self.ids[live].tolist()) if k is not None}
        held, lost = np.zeros(len(self.ids), bool), np.zeros(len(self.ids), bool)
        for column in self.columns.values():
            present = column.present(slice(None))
            cells = column.cells[present]
            assert column.count == len(cells) > 0 and column.nbytes == c.weight(cells)
            differs = (cells[:, SHAPE:] != cells[0, SHAPE:]).any(axis=0)
            assert column.varying == sum(1 << axis for axis in differs.nonzero()[0].tolist())
            held |= present
            lost |= column.cells[:, ADDRESS] == c.LOST
        assert (held == self.holds_field).all() and not (held & ~self.alive).any() and (lost == self.lost).all()
        assert self.rows_with_fields == held.sum() and self.lost_rows == lost.sum()
        for ready_set in self.ready_sets.values():
            ready_set.check_invariants()
