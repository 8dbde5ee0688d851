"""One field of a partition: a cell for each row that has it."""

import numpy as np

from transfer_queue.controller.state.tables import SlotTable
from transfer_queue.controller.state.tally import Tally, tally
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import KIND, SHAPE, Bools, Ints
from transfer_queue.protocol.messages import Cells


class CellColumn:
    def __init__(self) -> None:
        self.cells = SlotTable(np.int64, SHAPE)
        self.count = 0
        self.nbytes = 0
        # For each axis, the sum of the cells' lengths and the sum of their squares. These give the variance, which
        # says whether the lengths differ, and unlike a minimum or a maximum they can be updated when a cell goes.
        self._moments: list[list[int]] = []

    def present(self, slots: Ints | slice) -> Bools:
        """Which of these rows have the field."""
        is_present: Bools = self.cells[slots][:, KIND] != c.ABSENT
        return is_present

    def lengths(self, slots: Ints) -> Ints:
        """Each row's length on the axis that it was written ragged on, else the first that varies, else the first.

        A scalar or an object has length 1.
        """
        if self.cells.width == SHAPE:  # no cell has an axis
            return np.ones(len(slots), np.int64)
        cells = self.cells[slots]
        varying = self.varying
        first_varying = max(0, (varying & -varying).bit_length() - 1)  # the lowest bit that is set
        axes = c.nested_axis_of(cells[:, KIND])
        axes[axes < 0] = first_varying
        has_axis = axes < c.rank_of(cells[:, KIND])
        return np.where(has_axis, cells[np.arange(len(slots)), SHAPE + axes], 1)

    def packed(self, slots: Ints) -> Cells:
        """These rows' cells, for a reply. If most rows lack the field, it lists only those that have it."""
        cells = self.cells[slots]
        if self.count * 2 >= len(slots):
            return c.pack(cells, self.varying)
        positions = cells[:, KIND].nonzero()[0]
        return c.pack_sparse(cells[positions], positions, len(slots), self.varying)

    def store(self, slots: Ints | slice, cells: Ints, known_tally: Tally | None = None) -> None:
        """The slots must be empty."""
        if not len(cells):
            return
        self.cells.widen(cells.shape[1])
        self.cells[slots] = c.widen(cells, self.cells.width)
        self._account(len(cells), known_tally or tally(cells), 1)

    def erase(self, slots: Ints) -> Ints:
        """Returns the cells that the slots had."""
        cells = self.cells[slots]
        if not cells[:, KIND].all():
            cells = cells[cells[:, KIND] != c.ABSENT]
        if len(cells):
            self.cells.erase(slots)
            self._account(len(cells), tally(cells), -1)
        return cells

    @property
    def varying(self) -> int:
        """A bit for each axis on which cells differ."""
        bits = 0
        for axis, (total, squares) in enumerate(self._moments):
            if self.count * squares != total**2:
                bits |= 1 << axis
        return bits

    def _account(self, count: int, totals: Tally, sign: int) -> None:
        self.count += sign * count
        self.nbytes += sign * totals.nbytes
        for axis, (total, squares) in enumerate(totals.moments):
            if axis == len(self._moments):
                self._moments.append([0, 0])
            self._moments[axis][0] += sign * total
            self._moments[axis][1] += sign * squares

    def check_invariants(self) -> None:
        """For tests."""
        _, cells = self.cells.entries()
        assert self.count == len(cells) > 0
        assert self.nbytes == c.weight(cells)
        differs = (cells[:, SHAPE:] != cells[0, SHAPE:]).any(axis=0)
        assert self.varying == sum(1 << axis for axis in differs.nonzero()[0].tolist())
