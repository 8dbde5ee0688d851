"""Finding the rows of a large clear, a slice at a time, so that they are just those that it names when it lands."""

from collections import deque
from collections.abc import Iterator

import msgspec
import numpy as np

from transfer_queue.controller.state import slices
from transfer_queue.controller.state.index import Index
from transfer_queue.controller.state.keys import MISSING, KeyIndex
from transfer_queue.controller.state.labels import LARGE_TAG
from transfer_queue.controller.state.partition import Partition
from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import KIND, SIZE, Bools, Ints
from transfer_queue.protocol.where import compile_where

_decode_keys = msgspec.msgpack.Decoder(list[m.Name]).decode
# Finding a row by its id takes about this many times less than by its key.
_IDS_FOR_A_KEY = 4


def bytes_of(partition: Partition, slots: Ints) -> Ints:
    """For each row, its share of the partition's `nbytes`."""
    sizes = partition.labels.tag_sizes(slots)
    sizes[sizes <= LARGE_TAG] = 0
    for column in partition.columns.values():
        cells = column.cells[slots]
        sizes += cells[:, SIZE] // np.maximum(c.shared_by(cells[:, KIND]), 1)
    return sizes


class RowsToClear(Index):
    """It first looks up the keys or ids that the request names, and then scans those rows and any that are newer."""

    def __init__(self, partition: Partition, request: m.Clear) -> None:
        self._keys = KeyIndex()  # as a set: a key may get a new row after it has been looked up
        self._request = request
        self._selections = [rows for rows in request.rows if rows.partition == partition.name]
        self._matches = compile_where(request.where or {})
        super().__init__(partition, reads_labels=True)

    def __del__(self) -> None:
        if self._keys.count > slices.ROWS_AT_ONCE:
            slices.leftovers.append(self._keys.empty())

    def _forget(self) -> None:
        self.is_chosen: Bools = np.zeros(0, bool)
        self.nbytes = 0  # of the chosen rows
        self._bytes: Ints = c.NOTHING  # by slot
        self._is_named: Bools = np.zeros(0, bool)
        self._first_new_slot = self.partition.size
        self._names_all = any(rows.keys is None and rows.ids is None for rows in self._selections)
        self._pages = deque(self._pages_of_request())
        self._make_room()

    def _pages_of_request(self) -> Iterator[msgspec.Raw | tuple[m.Selection, slice]]:
        yield from self._request.key_pages
        for rows in self._selections:
            count = len(rows.keys or ())
            step = slices.ROWS
            if rows.keys is None:
                count = len(c.ints(rows.ids or b""))
                step *= _IDS_FOR_A_KEY
            for first in range(0, count, step):
                yield rows, slice(first, first + step)

    def has_caught_up(self, enough: int | None = None) -> bool:
        return not self._pages and super().has_caught_up(enough)

    def do_a_slice(self, enough: int | None = None) -> None:
        self._make_room()
        if not self._pages:
            super().do_a_slice()
            return
        rows = self._decoded(self._pages.popleft())
        if rows.keys is not None:
            self._keys.add(rows.keys, range(len(rows.keys)))
        slots, exists = self.partition.select(rows)
        self._is_named[slots[exists]] = True
        if not self._pages:  # the scan has yet to start, so what the log has by now is no news
            self._log_position = self.partition.log.end

    def _decoded(self, page: msgspec.Raw | tuple[m.Selection, slice]) -> m.Selection:
        if isinstance(page, msgspec.Raw):
            try:
                return m.Selection(self.partition.name, _decode_keys(page))
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise InvalidRequest(f"a key is wrong or past a limit: {error}") from error
        rows, part = page
        if rows.keys is not None:
            return m.Selection(rows.partition, rows.keys[part])
        return m.Selection(rows.partition, ids=c.ints(rows.ids or b"")[part].tobytes())

    def _make_room(self) -> None:
        size = self.partition.size
        self.is_chosen = c.grown(self.is_chosen, size)
        self._bytes = c.grown(self._bytes, size)
        self._is_named = c.grown(self._is_named, size)

    def _candidates(self, slots: slice) -> Bools:
        if self._names_all:
            return self.partition.alive[slots]
        is_candidate = self._is_named[slots].copy()
        is_candidate[max(0, self._first_new_slot - slots.start) :] = True
        return is_candidate

    def _update(self, slots: Ints) -> None:
        partition = self.partition
        is_chosen = partition.alive[slots]
        if not self._names_all:
            self._note_new_keys(slots[slots >= self._first_new_slot])
            is_chosen &= self._is_named[slots]
        if self._request.only_lost:
            is_chosen &= partition.lost[slots]
        if self._request.where:
            is_chosen[is_chosen] = partition.matching(slots[is_chosen], self._matches)
        sizes = bytes_of(partition, slots) * is_chosen
        self.nbytes += int(sizes.sum() - self._bytes[slots].sum())
        self._bytes[slots] = sizes
        self.is_chosen[slots] = is_chosen

    def _note_new_keys(self, slots: Ints) -> None:
        if not self._keys.count:
            return
        slots = slots[self.partition.labels.has_key(slots)]
        keys = [key for key in self.partition.labels.keys(slots) if key is not None]
        self._is_named[slots] |= np.array(self._keys.find(keys), np.int64) != MISSING
