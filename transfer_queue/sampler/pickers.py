"""Indexes over ready rows. Each is told of changes, so that a pick costs O(batch) whatever the backlog.

A row is known by its slot: its position among the partition's rows, oldest first.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np

from transfer_queue.protocol.cells import NOTHING, Bools, Ints, Objects, grown
from transfer_queue.protocol.values import Unopened, comparable, encode


class Rows(Protocol):
    size: int
    ordinals: Ints  # how many rows were added before each
    tags: Objects

    def lengths(self, field: str, slots: Ints) -> Ints: ...


def tag_values(rows: Rows, slots: Ints, key: str) -> list[Any]:
    return [comparable(tag.get(key)) if tag else None for tag in rows.tags[slots].tolist()]


def as_number(value: Any, default: float) -> float:
    return value if isinstance(value, int | float) and value == value else default


def _label(value: Any) -> Hashable:
    """A value with no plain form, such as a UUID, is told from others by its pickle."""
    plain = comparable(value)
    if type(plain) is Unopened or (type(plain) is list and None in plain):
        return encode(value)
    return encode(plain) if type(plain) in (list, dict) else plain


class SlotSet:
    def __init__(self) -> None:
        self.mask: Bools = np.zeros(0, bool)
        self.count = 0
        self._lowest = 0

    def assign(self, slots: Ints, member: Bools) -> None:
        """`slots` ascend."""
        if not len(slots):
            return
        self.mask = grown(self.mask, int(slots[-1]) + 1)
        joining = int(np.count_nonzero(member))
        self.count += joining - int(np.count_nonzero(self.mask[slots]))
        self.mask[slots] = member
        if joining:
            self._lowest = min(self._lowest, int(slots[member.argmax()]))

    def first(self, count: int) -> Ints:
        count, window = min(count, self.count), 2 * count
        if not count:
            return NOTHING
        self._lowest += int(self.mask[self._lowest :].argmax())
        while len(found := self.mask[self._lowest : self._lowest + window].nonzero()[0]) < count:
            window *= 4
        return found[:count] + self._lowest


class Oldest:
    """Oldest first; the base of the other pickers."""

    _MASKS = 1
    _BYTES_PER_READY_ROW = 0

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.ready = SlotSet()

    @property
    def nbytes(self) -> int:
        """About how much memory the index takes."""
        return self.ready.mask.nbytes * self._MASKS + self.ready.count * self._BYTES_PER_READY_ROW

    def update(self, slots: Ints, ready: Bools) -> None:
        self.ready.assign(slots, ready)

    @property
    def available(self) -> int:
        """How many rows could be handed out."""
        return self.ready.count

    def pick(self, count: int, last: bool) -> Ints:
        """A batch, or nothing. The last of a stream may be short."""
        return self._best(min(count, self.available)) if last or self.available >= count else NOTHING

    def with_groups(self, marked: Bools) -> Bools:
        """The marked rows, and those that can't go without them."""
        return marked

    def shares_a_group(self, slot: int, others: Ints) -> bool:
        return False

    def stranded(self) -> Ints:
        """Ready rows whose group is not whole."""
        return NOTHING

    def _best(self, count: int) -> Ints:
        return self.ready.first(count)


class OrderedGroups(Oldest):
    """A group is the rows added as numbers k·n … k·n+n-1."""

    _MASKS = 2

    def __init__(self, rows: Rows, size: int) -> None:
        super().__init__(rows)
        self._size, self._whole = size, SlotSet()

    def update(self, slots: Ints, ready: Bools) -> None:
        super().update(slots, ready)
        ordinals, size = self.rows.ordinals[: self.rows.size], self._size
        self.ready.mask = grown(self.ready.mask, len(ordinals))
        groups = np.unique(ordinals[slots] // size)
        # Members that still exist lie in the `size` slots from the group's first.
        candidates = ordinals.searchsorted(groups * size)[:, None] + np.arange(size)
        inside = np.minimum(candidates, len(ordinals) - 1)
        member = (candidates < len(ordinals)) & (ordinals[inside] // size == groups[:, None])
        whole = (member & self.ready.mask[inside]).all(axis=1)
        self._whole.assign(candidates[member], whole.repeat(size)[member.ravel()])

    @property
    def available(self) -> int:
        return self._whole.count

    def with_groups(self, marked: Bools) -> Bools:
        groups = self.rows.ordinals[: len(marked)] // self._size
        return np.isin(groups, groups[marked])

    def shares_a_group(self, slot: int, others: Ints) -> bool:
        ordinals = self.rows.ordinals
        return bool((ordinals[others] // self._size == ordinals[slot] // self._size).any())

    def stranded(self) -> Ints:
        slots = self.ready.mask.nonzero()[0]
        return slots[~self._whole.mask[slots]]

    def _best(self, count: int) -> Ints:
        return self._whole.first(count)


class TaggedGroups(Oldest):
    """A group is `size` rows with one value of a tag. Groups go in the order in which they became whole."""

    _BYTES_PER_READY_ROW = 200

    def __init__(self, rows: Rows, size: int, key: str) -> None:
        super().__init__(rows)
        self._size, self._key = size, key
        self._group_of: dict[int, Hashable] = {}
        self._members: dict[Hashable, dict[int, None]] = {}
        self._whole: OrderedDict[Hashable, None] = OrderedDict()
        self._available = 0

    def update(self, slots: Ints, ready: Bools) -> None:
        super().update(slots, ready)
        for slot, is_ready, group in zip(slots.tolist(), ready.tolist(), self._labels(slots)):
            old, new = self._group_of.get(slot), group if is_ready else None
            if old != new:
                if old is not None:
                    self._leave(slot, old)
                if new is not None:
                    self._enter(slot, new)

    def _enter(self, slot: int, group: Hashable) -> None:
        self._group_of[slot] = group
        members = self._members.setdefault(group, {})
        members[slot] = None
        if len(members) % self._size == 0:
            self._available += self._size
            self._whole[group] = None

    def _leave(self, slot: int, group: Hashable) -> None:
        members = self._members[group]
        if len(members) % self._size == 0:
            self._available -= self._size
        del self._group_of[slot], members[slot]
        if len(members) < self._size:
            self._whole.pop(group, None)
        if not members:
            del self._members[group]

    def _labels(self, slots: Ints) -> list[Hashable]:
        return [_label(tag.get(self._key)) if tag else None for tag in self.rows.tags[slots].tolist()]

    @property
    def available(self) -> int:
        return self._available

    def with_groups(self, marked: Bools) -> Bools:
        groups = set(self._labels(marked.nonzero()[0])) - {None}
        if not groups:
            return marked
        in_group: Bools = np.fromiter(map(groups.__contains__, self._labels(np.arange(len(marked)))), bool)
        return marked | in_group

    def shares_a_group(self, slot: int, others: Ints) -> bool:
        (group,) = self._labels(np.array([slot]))
        return group is not None and group in self._labels(others)

    def stranded(self) -> Ints:
        return np.setdiff1d(self.ready.mask.nonzero()[0], self._best(self._available), assume_unique=True)

    def _best(self, count: int) -> Ints:
        slots: list[int] = []
        for group in self._whole:
            if len(slots) >= count:
                break
            members = self._members[group]
            slots += sorted(itertools.islice(members, min(len(members) // self._size * self._size, count - len(slots))))
        return np.array(slots, np.int64)


class Highest(Oldest):
    """The highest value of a tag first, then oldest; rows without a number there go last."""

    _BYTES_PER_READY_ROW = 200

    def __init__(self, rows: Rows, key: str) -> None:
        super().__init__(rows)
        self._key = key
        self._heap: list[tuple[float, int]] = []  # an entry counts only while `_entries` has it
        self._entries: dict[int, tuple[float, int]] = {}

    def update(self, slots: Ints, ready: Bools) -> None:
        super().update(slots, ready)
        entries, heap = self._entries, self._heap
        for slot in slots[~ready].tolist():
            entries.pop(slot, None)
        joining = slots[ready]
        for slot, value in zip(joining.tolist(), tag_values(self.rows, joining, self._key)):
            entry = (-as_number(value, -np.inf), slot)
            if entries.get(slot) != entry:
                entries[slot] = entry
                heapq.heappush(heap, entry)
        if len(heap) > 2 * len(entries) + 1024:
            self._heap = sorted(entries.values())

    def _best(self, count: int) -> Ints:
        # The rows picked are about to be granted or, failing that, to be announced again by `update`.
        slots: list[int] = []
        while len(slots) < count:
            entry = heapq.heappop(self._heap)
            if self._entries.get(entry[1]) is entry:
                del self._entries[entry[1]]
                slots.append(entry[1])
        return np.array(slots, np.int64)


class WithinBudget(Oldest):
    """Oldest first, until the next row would pass the budget. A longer row goes alone."""

    def __init__(self, rows: Rows, field: str, budget: int) -> None:
        super().__init__(rows)
        self._field, self._budget = field, budget

    def pick(self, count: int, last: bool) -> Ints:
        window = min(count, 256)
        while True:
            slots = self.ready.first(window)
            totals = self.rows.lengths(self._field, slots).cumsum()
            if len(slots) and totals[-1] >= self._budget:
                return slots[: max(1, int(totals.searchsorted(self._budget, "right")))]
            if len(slots) < window or window == count:
                return slots if last or len(slots) == count else NOTHING
            window = min(count, 4 * window)
