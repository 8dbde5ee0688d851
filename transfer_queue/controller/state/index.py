"""Something that is worked out from all of a partition's rows, a slice at a time, while the rows go on changing.

An index scans the slots from the first to the last. Before each slice of that scan, it reads the partition's log, and
looks again at the scanned slots that have changed. So once it has caught up, it is exact for that instant, and keeping
it so costs only as much as changes.
"""

from abc import ABC, abstractmethod

import numpy as np

from transfer_queue.controller.state import slices
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.slices import NotYet, Work
from transfer_queue.protocol.cells import NOTHING, Bools, Ints


class Index(ABC):
    task_name: str | None = None  # if it reads the rows' states for only one task

    def __init__(self, partition: Partition, reads_labels: bool) -> None:
        self.partition = partition
        self._reads_labels = reads_labels
        partition.indexes.add(self)
        self.start_over()

    @abstractmethod
    def _forget(self) -> None:
        """Becomes the index of no rows."""

    @abstractmethod
    def _update(self, slots: Ints) -> None:
        """Looks at these ascending slots, for the first time or again."""

    def _candidates(self, slots: slice) -> Bools:
        """The scan passes over all other rows, so this must be cheap."""
        return self.partition.alive[slots]

    def _count(self) -> int:
        """How many rows it has found, if the scan finds them in the order in which they are wanted."""
        return 0

    def start_over(self) -> None:
        """The partition calls this when so much has changed that the log would not help."""
        self._log_position = self.partition.log.end
        self._scanned = 0
        self._forget()

    @property
    def backlog(self) -> int:
        """At most how many rows it has yet to look at."""
        return self.partition.log.end - self._log_position + self.partition.size - self._scanned

    def has_caught_up(self, enough: int | None = None) -> bool:
        """A caller that wants only the first few rows need not wait for the rest of the scan."""
        if self._log_position < self.partition.log.end:
            return False
        return self._scanned == self.partition.size or self._has(enough)

    def _has(self, enough: int | None) -> bool:
        return enough is not None and self._count() >= enough

    def catch_up(self, enough: int | None = None) -> Work[None]:
        while not self.has_caught_up(enough):
            self.do_a_slice(enough)
            if not self.has_caught_up(enough):
                yield 0

    def catch_up_now(self, enough: int | None = None) -> None:
        """Raises `NotYet` if a slice of the log and a slice of the scan don't do it."""
        if self._has(enough) and not self.has_caught_up(enough):
            self.do_a_slice(enough)
        if not self.has_caught_up(enough):
            self.do_a_slice(enough)
        if not self.has_caught_up(enough):
            raise NotYet(self.catch_up(enough), keeps=self)

    def do_a_slice(self, enough: int | None = None) -> None:
        log = self.partition.log
        if self._log_position < log.start:
            self.start_over()
        rows = slices.ARRAY_ROWS
        if self._reads_labels:
            rows = self.partition.rows_in_a_slice()
        end = min(log.end, self._log_position + rows)
        slots = log.between(self._log_position, end)
        self._log_position = end
        if enough is not None:  # it may well need no more than a few
            rows = min(rows, len(slots) + max(slices.ROWS, 2 * enough))
        if self._scanned < self.partition.size:
            changed = slots[: slots.searchsorted(self._scanned)]
            slots = changed
            if not self._has(enough):
                slots = np.concatenate([changed, self._scan(rows - len(changed))])
        if len(slots):
            self._update(slots)

    def _scan(self, most: int) -> Ints:
        """The next candidates."""
        if not most:
            return NOTHING
        first = self._scanned
        self._scanned = min(self.partition.size, first + slices.ARRAY_ROWS)
        slots = self._candidates(slice(first, self._scanned)).nonzero()[0] + first
        if len(slots) > most:
            self._scanned = int(slots[most])
        return slots[:most]
