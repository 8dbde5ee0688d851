"""Pickers: indexes over the ready rows of a partition, from which a built-in sampler's batches are picked.

The controller tells a picker of each row that changes (`update`), so a pick costs O(batch) whatever the backlog.
A picker knows a row by its slot: its position in the partition's arrays, where the oldest row comes first.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Generator, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from transfer_queue.protocol.cells import NOTHING, Bools, Ints, first_marked, grown
from transfer_queue.protocol.tags import comparable
from transfer_queue.protocol.values import Unopened, encode

_WINDOW_GROWTH = 4  # a search that finds too little looks this many times as far
_FIRST_BUDGET_WINDOW = 256  # rows
_STALE_ENTRIES_ALLOWED = 1024  # in a heap, besides one for each live entry


class PickableRows(Protocol):
    """What a picker reads of a partition. The arrays are indexed by slot."""

    size: int
    ordinals: Ints  # how many rows were added to the partition before each

    def tags(self, slots: Ints) -> Sequence[Any]:
        """Each row's tag, which is empty or None if it has none."""

    def lengths(self, field: str, slots: Ints) -> Ints: ...


def tag_values(rows: PickableRows, slots: Ints, name: str) -> list[Any]:
    """Returns each row's value of one entry of its tag, or None where it has none."""
    return [comparable(tag.get(name)) if tag else None for tag in rows.tags(slots)]


def as_number(value: Any, default: float) -> float:
    if isinstance(value, int | float) and value == value:  # only NaN differs from itself
        return value
    return default


def _group_label(value: Any) -> Hashable:
    """Returns a hashable stand-in for a tag's value. Rows whose labels are equal are in one group."""
    plain = comparable(value)
    # A value with no plain form, such as a UUID, is told from others by its pickle.
    lacks_plain_form = type(plain) is Unopened or (type(plain) is list and None in plain)
    if lacks_plain_form:
        return encode(value)
    if type(plain) in (list, dict):
        return encode(plain)
    label: Hashable = plain
    return label


def _lengthen(by_slot: list[Any], slots: Ints) -> None:
    """A dict would need none of this, but a large one pauses to rebuild itself as it grows."""
    if len(slots):
        by_slot += [None] * (int(slots[-1]) + 1 - len(by_slot))


class SlotSet:
    """A set of slots that finds its lowest members without reading the whole mask."""

    def __init__(self) -> None:
        self.mask: Bools = np.zeros(0, bool)
        self.count = 0
        self._lowest = 0  # no member is below this slot

    def assign(self, slots: Ints, member: Bools) -> None:
        """Adds the slots for which `member` is true, and removes the others. `slots` must ascend."""
        if not len(slots):
            return
        self.mask = grown(self.mask, int(slots[-1]) + 1)
        members_now = int(np.count_nonzero(member))
        members_before = int(np.count_nonzero(self.mask[slots]))
        self.count += members_now - members_before
        self.mask[slots] = member
        if members_now:
            self._lowest = min(self._lowest, int(slots[member.argmax()]))

    def first(self, count: int) -> Ints:
        """Returns the lowest `count` members, or all if there are fewer."""
        slots = first_marked(self.mask[self._lowest :], min(count, self.count)) + self._lowest
        if len(slots):
            self._lowest = int(slots[0])
        return slots


class Oldest:
    """Picks the oldest rows first. It is also the base of the other pickers."""

    # Whether it reads the rows' tags. Only such a picker may pick a row before an older one.
    READS_TAGS = False
    # For `nbytes`: how many masks the picker keeps, and about how much else for each ready row.
    _MASKS = 1
    _BYTES_PER_READY_ROW = 0

    def __init__(self, rows: PickableRows) -> None:
        self.rows = rows
        self.ready = SlotSet()

    @property
    def nbytes(self) -> int:
        """About how much memory the index takes."""
        return self.ready.mask.nbytes * self._MASKS + self.ready.count * self._BYTES_PER_READY_ROW

    def nbytes_for(self, rows: int) -> int:
        """About how much it would take with this many rows, all ready."""
        return rows * (self._MASKS + self._BYTES_PER_READY_ROW)

    def update(self, slots: Ints, ready: Bools) -> None:
        """Learns that these rows have changed, and whether each is ready now. `slots` must ascend."""
        self.ready.assign(slots, ready)

    @property
    def available(self) -> int:
        """How many rows could be handed out."""
        return self.ready.count

    def pick(self, count: int, last: bool) -> Ints:
        """Returns the slots of a batch, or none if too few rows are available. The `last` of a stream may be short."""
        available = self.available
        if available < count and not last:
            return NOTHING
        return self._best(min(count, available))

    def with_groups(self, marked: Bools) -> Bools:
        """Given a mask over the slots, returns one that also marks the rest of each marked row's group."""
        return marked

    def shares_a_group(self, slot: int, others: Ints) -> bool:
        """Whether the row is in one group with any of the others."""
        return False

    def stranded(self) -> Ints:
        """Returns the ready rows whose group is not whole."""
        return NOTHING

    def taking_apart(self, objects: int) -> Generator[float, None, None]:
        """Frees this many of the picker's objects at each step. It can't be used afterwards."""
        for container in self._containers():
            while container:
                for _ in range(min(objects, len(container))):
                    if isinstance(container, dict):
                        container.popitem()
                    else:
                        container.pop()
                yield 0

    def _containers(self) -> list[list[Any] | dict[Any, Any]]:
        """Those that have an object for each row."""
        return []

    def _best(self, count: int) -> Ints:
        """Returns the `count` rows that go first. That many are available."""
        return self.ready.first(count)


class OrderedGroups(Oldest):
    """Picks whole groups of consecutive rows, oldest first.

    With a size of 4, the first four rows ever added to the partition are a group, the next four another, and so on.
    """

    _MASKS = 2

    def __init__(self, rows: PickableRows, size: int) -> None:
        super().__init__(rows)
        self._size = size
        self._whole = SlotSet()  # the rows of the groups in which every row is ready

    def update(self, slots: Ints, ready: Bools) -> None:
        super().update(slots, ready)
        size = self._size
        ordinals = self.rows.ordinals[: self.rows.size]
        self.ready.mask = grown(self.ready.mask, len(ordinals))
        changed_groups = np.unique(ordinals[slots] // size)

        # The matrices below have a line for each changed group. Those of its rows that still exist lie in the `size`
        # slots from its first. If it lacks some, the rest of those slots are another group's, or past the end.
        candidates = ordinals.searchsorted(changed_groups * size)[:, None] + np.arange(size)
        exists = candidates < len(ordinals)
        clipped = np.minimum(candidates, len(ordinals) - 1)
        is_member = exists & (ordinals[clipped] // size == changed_groups[:, None])

        is_whole = (is_member & self.ready.mask[clipped]).all(axis=1)
        self._whole.assign(candidates[is_member], is_whole.repeat(size)[is_member.ravel()])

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
        is_ready = self.ready.mask
        is_whole: Bools = grown(self._whole.mask, len(is_ready))[: len(is_ready)]
        return (is_ready & ~is_whole).nonzero()[0]

    def _best(self, count: int) -> Ints:
        return self._whole.first(count)


class TaggedGroups(Oldest):
    """Picks whole groups of `size` rows with one value of a tag, in the order in which they became whole.

    More rows than `size` may have the same value. Each `size` of them then make a group.
    """

    READS_TAGS = True
    _BYTES_PER_READY_ROW = 200

    def __init__(self, rows: PickableRows, size: int, tag_name: str) -> None:
        super().__init__(rows)
        self._size = size
        self._tag_name = tag_name
        # These cover only ready rows. A dict whose values are None is a set that keeps its order.
        self._group_of: list[Hashable] = []  # each slot's label, or None
        self._members: dict[Hashable, dict[int, None]] = {}  # each label's slots
        self._whole: OrderedDict[Hashable, None] = OrderedDict()  # the labels that have at least `size` slots
        self._available = 0

    def update(self, slots: Ints, ready: Bools) -> None:
        super().update(slots, ready)
        _lengthen(self._group_of, slots)
        for slot, is_ready, group in zip(slots.tolist(), ready.tolist(), self._labels(slots)):
            if not is_ready:
                group = None
            old_group = self._group_of[slot]
            if old_group == group:
                continue
            if old_group is not None:
                self._leave(slot, old_group)
            if group is not None:
                self._enter(slot, group)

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
        self._group_of[slot] = None
        del members[slot]
        if len(members) < self._size:
            self._whole.pop(group, None)
        if not members:
            del self._members[group]

    def _containers(self) -> list[list[Any] | dict[Any, Any]]:
        return [self._group_of, self._whole, self._members]

    def _labels(self, slots: Ints) -> list[Hashable]:
        """Returns each row's label. It is None for a row that lacks the tag, and so is in no group."""
        return [_group_label(tag.get(self._tag_name)) if tag else None for tag in self.rows.tags(slots)]

    @property
    def available(self) -> int:
        return self._available

    def with_groups(self, marked: Bools) -> Bools:
        groups = set(self._labels(marked.nonzero()[0])) - {None}
        if not groups:
            return marked
        labels = self._labels(np.arange(len(marked)))
        in_group: Bools = np.fromiter(map(groups.__contains__, labels), bool)
        return marked | in_group

    def shares_a_group(self, slot: int, others: Ints) -> bool:
        (group,) = self._labels(np.array([slot]))
        return group is not None and group in self._labels(others)

    def stranded(self) -> Ints:
        ready = self.ready.mask.nonzero()[0]
        in_whole_groups = self._best(self._available)
        return np.setdiff1d(ready, in_whole_groups, assume_unique=True)

    def _best(self, count: int) -> Ints:
        slots: list[int] = []
        for group in self._whole:
            if len(slots) >= count:
                break
            members = self._members[group]
            in_whole_groups = len(members) - len(members) % self._size
            wanted = min(in_whole_groups, count - len(slots))
            slots += sorted(itertools.islice(members, wanted))
        return np.array(slots, np.int64)


class Highest(Oldest):
    """Picks the rows with the highest value of a tag, and the oldest among equals. Rows without a number go last."""

    READS_TAGS = True
    _BYTES_PER_READY_ROW = 200

    def __init__(self, rows: PickableRows, tag_name: str) -> None:
        super().__init__(rows)
        self._tag_name = tag_name
        # An entry is a row's value, negated so that the highest comes first, and its slot. Nothing can be removed from
        # the middle of a heap, so an entry there counts only while it is also the row's entry in `_entries`.
        self._heap: list[tuple[float, int]] = []
        self._entries: list[tuple[float, int] | None] = []  # by slot
        # A heap that was mostly stale. Each update moves a few of its entries that still count into the new one.
        self._old_heap: list[tuple[float, int]] = []

    def update(self, slots: Ints, ready: Bools) -> None:
        super().update(slots, ready)
        entries = self._entries
        _lengthen(entries, slots)
        for slot in slots[~ready].tolist():
            entries[slot] = None
        ready_slots = slots[ready]
        for slot, value in zip(ready_slots.tolist(), tag_values(self.rows, ready_slots, self._tag_name)):
            entry = (-as_number(value, default=-np.inf), slot)
            if entries[slot] != entry:
                entries[slot] = entry
                heapq.heappush(self._heap, entry)
        self._drop_stale_entries(2 * len(slots))

    def _drop_stale_entries(self, most: int) -> None:
        if not self._old_heap and len(self._heap) > 2 * self.ready.count + _STALE_ENTRIES_ALLOWED:
            self._old_heap = self._heap
            self._heap = []
        for _ in range(min(most, len(self._old_heap))):
            entry = self._old_heap.pop()  # a heap without its last entry is still a heap
            _, slot = entry
            if self._entries[slot] is entry:
                heapq.heappush(self._heap, entry)

    def _containers(self) -> list[list[Any] | dict[Any, Any]]:
        return [self._heap, self._old_heap, self._entries]

    def _best(self, count: int) -> Ints:
        """The rows leave the heap. The caller must grant them, or else announce them again with `update`."""
        slots: list[int] = []
        while len(slots) < count:
            heap = self._heap
            if self._old_heap and (not heap or self._old_heap[0] < heap[0]):
                heap = self._old_heap
            entry = heapq.heappop(heap)
            _, slot = entry
            if self._entries[slot] is entry:
                self._entries[slot] = None
                slots.append(slot)
        return np.array(slots, np.int64)


class WithinBudget(Oldest):
    """Picks the oldest rows, until the next would take their lengths past the budget. A longer row goes alone."""

    def __init__(self, rows: PickableRows, field: str, budget: int) -> None:
        super().__init__(rows)
        self._field = field
        self._budget = budget

    def pick(self, count: int, last: bool) -> Ints:
        """A batch is full when it reaches the budget or has `count` rows."""
        # `count` may be far more than fit, so the lengths are read for a growing window of the oldest rows.
        window = min(count, _FIRST_BUDGET_WINDOW)
        while True:
            slots = self.ready.first(window)
            totals = self.rows.lengths(self._field, slots).cumsum()
            if len(slots) and totals[-1] >= self._budget:
                fitting = int(totals.searchsorted(self._budget, "right"))
                return slots[: max(1, fitting)]
            if len(slots) == count:
                return slots
            if len(slots) < window:  # these are all the ready rows, and they don't fill a batch
                if last:
                    return slots
                return NOTHING
            window = min(count, _WINDOW_GROWTH * window)
