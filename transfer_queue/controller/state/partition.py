"""One partition's rows, as numpy columns.

A row's slot is its position in the order added, so ids ascend with slots. Cleared rows leave
gaps until they outnumber the living, and then the columns are compacted.
"""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np

from transfer_queue.controller.state.field import Column
from transfer_queue.controller.state.task import LEASED, TAKEN, Task
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import ADDRESS, KIND, NOTHING, SHAPE, SIZE, Bools, Ints, Objects
from transfer_queue.protocol.messages import Selection, Tag
from transfer_queue.protocol.snapshot import PartitionSnapshot
from transfer_queue.protocol.values import encode

# A tag of more bytes than this counts as data, as a field does. A smaller one is part of the row's bookkeeping.
LARGE_TAG = 1024

# What the controller spends beyond the bytes themselves, as measured with tracemalloc.
ROW_OVERHEAD = 48
KEY_OVERHEAD = 130
TAG_OVERHEAD = 240
_TABLE_OVERHEAD = 1000  # for each field and each task
_BATCH_OVERHEAD = 400

_ROW_ARRAYS = ("ids", "ordinals", "born", "alive", "lost", "holds_field", "keys", "tags", "tag_sizes")


def tag_sizes(tags: Sequence[Tag | None]) -> list[int]:
    return [len(encode(tag)) if tag else 0 for tag in tags]


def large_tag_bytes(sizes: list[int]) -> int:
    if max(sizes, default=0) <= LARGE_TAG:
        return 0
    return sum(size for size in sizes if size > LARGE_TAG)


def tag_memory(sizes: list[int]) -> int:
    return sum(sizes) + TAG_OVERHEAD * (len(sizes) - sizes.count(0))


def key_memory(keys: Collection[str]) -> int:
    return sum(map(len, keys)) + KEY_OVERHEAD * len(keys)


class Partition:
    def __init__(self, name: str) -> None:
        self.name = name
        self.size = 0  # slots in use
        self.rows = 0
        self.added = 0  # rows, cleared ones included
        self.next_ordinal = 0
        self.rows_with_fields = 0
        self.lost_rows = 0
        self.lost_on: set[str] = set()
        self.large_tag_bytes = 0
        self.cleared_at = 0.0  # when a row was last cleared
        self._label_memory = 0  # for keys and tags

        self.ids: Ints = NOTHING
        self.ordinals: Ints = NOTHING  # a row's number for groups: rows k·n to k·n+n-1 are a group of n
        self.born = np.zeros(0)
        self.alive: Bools = np.zeros(0, bool)
        self.lost: Bools = np.zeros(0, bool)
        self.holds_field: Bools = np.zeros(0, bool)
        self.keys: Objects = np.empty(0, object)
        self.tags: Objects = np.empty(0, object)  # a tag is replaced, never changed
        self.tag_sizes = np.zeros(0, np.int32)
        self.id_of_key: dict[str, int] = {}
        self.columns: dict[str, Column] = {}
        self.tasks: dict[str, Task] = {}

        # A ready set lives while a parked take holds it, or while it is among those used lately.
        self.ready_sets: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self.recent_ready_sets: OrderedDict[Hashable, Any] = OrderedDict()
        # Ready sets catch up from a log of changed slots, so a write costs the same however many there are.
        self._log: Ints = NOTHING
        self._log_start = 0
        self._log_used = 0

    @property
    def nbytes(self) -> int:
        """The partition's data: its fields, and its large tags."""
        return sum(column.nbytes for column in self.columns.values()) + self.large_tag_bytes

    def memory(self) -> int:
        """About how many bytes the controller spends on this partition."""
        total = len(self.ids) * ROW_OVERHEAD + self._label_memory + self._log.nbytes
        for column in self.columns.values():
            total += _TABLE_OVERHEAD + column.cells.nbytes
        for task in self.tasks.values():
            total += _TABLE_OVERHEAD + sum(table.nbytes for table in task.tables)
            total += _BATCH_OVERHEAD * len(task.batches.ids)
        return total + sum(ready_set.nbytes for ready_set in self.ready_sets.values())

    def task(self, name: str) -> Task:
        if name not in self.tasks:
            self.tasks[name] = Task()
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

    def matching(self, slots: Ints, matches: Callable[[Tag | None], bool]) -> Bools:
        return np.fromiter(map(matches, self.tags[slots].tolist()), bool, len(slots))

    def count(self, field: str) -> int:
        return self.columns[field].count if field in self.columns else 0

    def lengths(self, field: str, slots: Ints) -> Ints:
        """On the axis that the rows were written ragged on or differ on, else the first. A scalar or object is 1."""
        if not len(slots) or (column := self.columns[field]).cells.width == SHAPE:
            return np.ones(len(slots), np.int64)
        cells, varying = column.cells[slots], column.varying
        axes = c.nested_axis_of(cells[:, KIND])
        axes[axes < 0] = max(0, (varying & -varying).bit_length() - 1)
        return np.where(axes < c.rank_of(cells[:, KIND]), cells[np.arange(len(slots)), SHAPE + axes], 1)

    def labels(self, slots: Ints) -> list[str]:
        return [f"#{row}" if key is None else key for key, row in zip(self.keys[slots], self.ids[slots].tolist())]

    # Changing rows

    def append(self, first_id: int, count: int, keys: Sequence[str | None] | None, now: float) -> Ints:
        first = self.size
        end = first + count
        if end > len(self.ids):
            for name in _ROW_ARRAYS:
                setattr(self, name, c.grown(getattr(self, name), max(end, 16)))
        self.ids[first:end] = np.arange(first_id, first_id + count)
        self.ordinals[first:end] = np.arange(self.next_ordinal, self.next_ordinal + count)
        # A clock that steps back must not disorder them.
        self.born[first:end] = max(now, self.born[first - 1]) if first else now
        self.alive[first:end] = True
        if keys is not None:
            self.keys[first:end] = keys
            ids = {key: row for row, key in enumerate(keys, first_id) if key is not None}
            self.id_of_key.update(ids)
            self._label_memory += key_memory(ids)
        self.size = end
        self.rows += count
        self.added += count
        self.next_ordinal += count
        return np.arange(first, end)

    def write(self, field: str, slots: Ints | slice, cells: Ints) -> Ints:
        """Returns the cells replaced. A slice is for rows that have just been added, and so have none."""
        if field not in self.columns:
            self.columns[field] = Column()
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
            lost |= column.cells[slots][:, ADDRESS] == c.LOST
        self.lost_rows += int(lost.sum() - self.lost[slots].sum())
        self.lost[slots] = lost

    def merge_tags(self, slots: Ints | slice, tags: Sequence[Tag | None], sizes: list[int]) -> None:
        old_tags = self.tags[slots].tolist()
        if any(old_tags):
            tags = [old | new if old and new else old or new for old, new in zip(old_tags, tags)]
            sizes = tag_sizes(tags)
        self.set_tags(slots, tags, sizes)

    def set_tags(self, slots: Ints | slice, tags: Sequence[Tag | None], sizes: list[int]) -> None:
        """`sizes` are the `tag_sizes` of the tags."""
        self._count_tags(self.tag_sizes[slots].tolist(), -1)
        self.tags[slots] = [tag or None for tag in tags]
        self.tag_sizes[slots] = sizes
        self._count_tags(sizes, 1)

    def _count_tags(self, sizes: list[int], sign: int) -> None:
        self._label_memory += sign * tag_memory(sizes)
        self.large_tag_bytes += sign * large_tag_bytes(sizes)

    def remove(self, slots: Ints, now: float) -> list[Ints]:
        """Clears distinct live rows, and returns their cells."""
        removed = [column.erase(slots) for column in self.columns.values()]
        self.columns = {field: column for field, column in self.columns.items() if column.count}
        if self._label_memory:
            keys = [key for key in self.keys[slots].tolist() if key is not None]
            for key in keys:
                del self.id_of_key[key]
            self._label_memory -= key_memory(keys)
            self._count_tags(self.tag_sizes[slots].tolist(), -1)
            self.keys[slots] = self.tags[slots] = None
            self.tag_sizes[slots] = 0
        self.rows -= len(slots)
        self.rows_with_fields -= int(np.count_nonzero(self.holds_field[slots]))
        self.lost_rows -= int(np.count_nonzero(self.lost[slots]))
        self.alive[slots] = self.lost[slots] = self.holds_field[slots] = False
        if not self.lost_rows:
            self.lost_on.clear()
        self.cleared_at = now
        self.touch(slots)
        return removed

    def compact_if_sparse(self) -> bool:
        if self.size - self.rows <= self.rows + 1024:
            return False
        kept = self.live_slots()
        for name in _ROW_ARRAYS:
            setattr(self, name, getattr(self, name)[kept])
        self.size = self.rows
        self.id_of_key = dict(self.id_of_key)  # a dict shrinks only when it is copied
        for column in self.columns.values():
            column.cells.renumber(kept)
        for task in self.tasks.values():
            self._compact_task(task, kept)
        self.ready_sets.clear()
        self.recent_ready_sets.clear()
        self._log = NOTHING
        self._log_used = 0
        return True

    def _compact_task(self, task: Task, kept: Ints) -> None:
        for table in task.tables:
            table.renumber(kept)
        task.unconsumed_slot = None
        batches = task.batches
        for (rank, index), ids in list(batches.ids.items()):
            if not len(self.surviving(ids)):
                batches.forget((rank, index))
                batches.forgotten[rank] = max(index, batches.forgotten.get(rank, -1))

    # The log of changes

    @property
    def log_position(self) -> int:
        return self._log_start + self._log_used

    def touch(self, slots: Ints) -> None:
        if not self.recent_ready_sets:  # it is empty only when there are no ready sets at all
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

    def snapshot(self) -> PartitionSnapshot:
        live = self.live_slots()
        columns = {}
        for field, column in self.columns.items():
            slots, cells = column.cells.entries()
            if len(slots) == len(live):
                columns[field] = c.pack(cells)
            else:
                columns[field] = c.pack_sparse(cells, live.searchsorted(slots), len(live))
        return PartitionSnapshot(
            added=self.added,
            next_ordinal=self.next_ordinal,
            ids=self.ids[live].tobytes(),
            ordinals=self.ordinals[live].tobytes(),
            born=self.born[live].tobytes(),
            keys=self.keys[live].tolist(),
            tags=self.tags[live].tolist(),
            columns=columns,
            tasks={name: task.snapshot(live) for name, task in self.tasks.items()},
            lost_on=sorted(self.lost_on),
        )

    @classmethod
    def from_snapshot(cls, name: str, image: PartitionSnapshot) -> "Partition":
        """Raises ValueError or IndexError if the image's parts don't agree."""
        ids = c.ints(image.ids)
        ordinals = c.ints(image.ordinals)
        keys = [key for key in image.keys if key is not None]
        in_order = c.ascending(ids, 1 << 62) and c.ascending(ordinals, image.next_ordinal)
        one_each = len(ordinals) == len(image.keys) == len(image.tags) == len(ids)
        if not in_order or not one_each or len(set(keys)) < len(keys):
            raise ValueError(f"the rows of {name!r} don't agree")

        self = cls(name)
        self.append(0, len(ids), None, 0)
        used = slice(0, len(ids))
        self.added = image.added
        self.next_ordinal = image.next_ordinal
        self.lost_on = set(image.lost_on)
        self.ids[used] = ids
        self.ordinals[used] = ordinals
        self.born[used] = np.frombuffer(image.born)
        self.keys[used] = image.keys
        self.id_of_key = {key: row for key, row in zip(image.keys, ids.tolist()) if key is not None}
        self._label_memory = key_memory(keys)
        self.set_tags(used, image.tags, tag_sizes(image.tags))
        for field, packed in image.columns.items():
            slots, cells = c.unpack_present(packed)
            if not len(slots) or slots[-1] >= len(ids) or (cells[:, SIZE:] < 0).any():
                raise ValueError(f"the cells of {field!r} are malformed")
            self.write(field, slots, cells)
            self.holds_field[slots] = True
            self.lost[slots[cells[:, ADDRESS] == c.LOST]] = True
        self.rows_with_fields = int(np.count_nonzero(self.holds_field))
        self.lost_rows = int(np.count_nonzero(self.lost))
        self.tasks = {task: Task.from_snapshot(saved, ids) for task, saved in image.tasks.items()}
        return self

    def check_invariants(self) -> None:
        live = self.live_slots()
        assert self.rows == len(live) and not self.alive[self.size :].any()
        assert (np.diff(self.ids[: self.size]) > 0).all() and (np.diff(self.ordinals[: self.size]) > 0).all()
        assert self.id_of_key == {k: i for k, i in zip(self.keys[live], self.ids[live].tolist()) if k is not None}
        sizes = tag_sizes(self.tags.tolist())
        assert self.tag_sizes.tolist() == sizes and self.large_tag_bytes == large_tag_bytes(sizes)
        assert self._label_memory == tag_memory(sizes) + key_memory(self.id_of_key)
        held = np.zeros(len(self.ids), bool)
        lost = np.zeros(len(self.ids), bool)
        for column in self.columns.values():
            slots, cells = column.cells.entries()
            assert column.count == len(cells) > 0 and column.nbytes == c.weight(cells)
            differs = (cells[:, SHAPE:] != cells[0, SHAPE:]).any(axis=0)
            assert column.varying == sum(1 << axis for axis in differs.nonzero()[0].tolist())
            held[slots] = True
            lost[slots] |= cells[:, ADDRESS] == c.LOST
        assert (held == self.holds_field).all() and not (held & ~self.alive).any() and (lost == self.lost).all()
        assert self.rows_with_fields == held.sum() and self.lost_rows == lost.sum()
        for task in self.tasks.values():
            assert (np.isin(task.state[live], (TAKEN, LEASED)) == (task.grant[live] != 0)).all()
        for ready_set in list(self.ready_sets.values()):
            ready_set.check_invariants()
