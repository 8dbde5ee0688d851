"""The rows whose tags meet a `where`, or whose keys have a prefix. A poll reads only what has changed since."""

import numpy as np

from transfer_queue.controller.state.index import Index
from transfer_queue.controller.state.partition import Partition
from transfer_queue.protocol.cells import Bools, Ints, grown
from transfer_queue.protocol.messages import Tag
from transfer_queue.protocol.values import encode
from transfer_queue.protocol.where import compile_where
from transfer_queue.sampler.pickers import SlotSet

_KEPT = 16  # for each partition


class Matches(Index):
    def __init__(self, partition: Partition, where: Tag | None, prefix: str | None) -> None:
        self._matches = compile_where(where or {})
        self._prefix = prefix
        super().__init__(partition, reads_labels=True)

    @classmethod
    def of(cls, partition: Partition, where: Tag | None, prefix: str | None = None) -> "Matches":
        """With a prefix, even an empty one, only rows that have keys match. The index may be behind."""
        identity = (encode(where), prefix)
        recent = partition.recent_matches
        self: Matches = recent.pop(identity, None) or cls(partition, where, prefix)
        recent[identity] = self
        if len(recent) > _KEPT:
            del recent[next(iter(recent))]
        return self

    @property
    def nbytes(self) -> int:
        return self.slots.mask.nbytes

    def _forget(self) -> None:
        self.slots = SlotSet()

    def _count(self) -> int:
        return self.slots.count

    def mask(self) -> Bools:
        """A new array that says for every slot whether its row matches."""
        size = self.partition.size
        return grown(self.slots.mask, size)[:size].copy()

    def _update(self, slots: Ints) -> None:
        keys, tags = self.partition.labels.keys_and_tags(slots)
        is_match = np.fromiter(map(self._matches, tags), bool, len(slots))
        prefix = self._prefix
        if prefix is not None:
            is_match &= np.array([key is not None and key.startswith(prefix) for key in keys])
        self.slots.assign(slots, is_match & self.partition.alive[slots])
