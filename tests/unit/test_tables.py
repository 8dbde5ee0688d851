"""A SlotTable against a dict, in both of its forms."""

import random
from collections import Counter

import numpy as np
import pytest

from transfer_queue.controller.state.tables import SlotTable
from transfer_queue.protocol.cells import SHAPE


def as_slots(numbers):
    return np.array(list(numbers), np.int64)


class TableAndDict:
    def __init__(self, seed, width):
        self.random = random.Random(seed)
        self.width = width
        self.table = SlotTable(np.int64, width)
        self.values = {}
        self.span = self.random.choice([40, 600, 3000])

    @property
    def form(self):
        return "plain" if self.table._listed is None else "listed"

    def expected(self, slots):
        zero = 0 if self.width is None else [0] * self.width
        return [self.values.get(slot, zero) for slot in slots]

    def pick_slots(self):
        """In no order. Some have a value, and some lie past the table's end."""
        slots = set(self.random.sample(range(self.span), self.random.choice([0, 1, 3, 20])))
        slots.update(self.random.sample(sorted(self.values), min(3, len(self.values))))
        return self.random.sample(sorted(slots), len(slots))

    def pick_range(self):
        first = self.random.randrange(self.span)
        return range(first, first + self.random.choice([1, 5, 150]))

    def new_values(self, slots):
        for slot in slots:
            number = self.random.randint(1, 999)
            self.values[slot] = number if self.width is None else list(range(number, number + self.width))
        return np.array(self.expected(slots), np.int64)

    def set_slots(self):
        slots = self.pick_slots()
        self.table[as_slots(slots)] = self.new_values(slots)

    def set_range(self):
        slots = self.pick_range()
        self.table[slots.start : slots.stop] = self.new_values(slots)

    def erase(self):
        slots = self.random.choice([self.pick_slots(), self.pick_slots(), list(self.values)[1:]])
        self.table.erase(as_slots(slots))
        for slot in slots:
            self.values.pop(slot, None)

    def renumber(self):
        kept = [slot for slot in range(self.span) if self.random.random() < 0.8]
        source = self.table
        self.table = SlotTable(np.int64, self.width)
        self.table.copy_from(source, as_slots(kept), np.arange(len(kept)))
        self.values = {new: self.values[old] for new, old in enumerate(kept) if old in self.values}

    def widen(self):
        if self.width is not None:
            self.width += 1
            self.table.widen(self.width)
            self.values = {slot: [*cell, 0] for slot, cell in self.values.items()}

    def check(self):
        slots = [*self.pick_slots(), 10**6]
        assert self.table[as_slots(slots)].tolist() == self.expected(slots)
        some = self.pick_range()
        assert self.table[some.start : some.stop].tolist() == self.expected(some)
        assert self.table[: some.stop].tolist() == self.expected(range(some.stop))
        self.check_entries(self.table.entries(), sorted(self.values))
        self.check_entries(self.table.entries(some.start, some.stop), [slot for slot in some if slot in self.values])
        assert not (self.table.is_untouched and self.values)

    def check_entries(self, entries, expected_slots):
        slots, values = entries
        assert slots.tolist() == expected_slots
        assert values.tolist() == self.expected(expected_slots)
        values[...] = -1  # they are copies, so this must change nothing
        slots[...] = -1


@pytest.mark.parametrize("width", [None, SHAPE])
def test_a_table_agrees_with_a_dict(width):
    operations = ["set_slots", "set_range", "erase", "renumber", "widen"]
    seen = Counter()
    for seed in range(60):
        pair = TableAndDict(seed, width)
        for operation in pair.random.choices(operations, weights=[6, 3, 4, 1, 1], k=30):
            form = pair.form
            getattr(pair, operation)()
            pair.check()
            seen[operation, form] += 1
            seen[form, pair.form] += 1
    assert all(seen[operation, form] for operation in operations for form in ("plain", "listed"))
    assert seen["plain", "listed"] and seen["listed", "plain"]
