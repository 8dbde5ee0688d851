"""`kv_list`. It notes where the labels of its rows are at one instant, and then copies them out, a slice at a time."""

from typing import NamedTuple

import numpy as np

from transfer_queue.controller.state import slices
from transfer_queue.controller.state.labels import FrozenLabels
from transfer_queue.controller.state.matches import Matches
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.slices import Encoded, Work
from transfer_queue.controller.state.state import State
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Bools
from transfer_queue.protocol.values import dict_header, encode

# Copying a label takes about this many times less than decoding and testing it.
_COPIES_FOR_A_TEST = 8
_SHARE_OF_AN_EMPTY_PAGE = 1 / 64  # of a slice


class _Listing(NamedTuple):
    name: str
    is_listed: Bools  # by slot
    labels: FrozenLabels


def list_keys(state: State, request: m.ListKeys) -> Work[Encoded]:
    """The reply is a dict of partitions, each with a dict from keys to tags."""
    if _has_filter(request):
        yield from _prepare_filters(state, request)
    listings = yield from slices.retried(lambda: [_listing(its, request) for its in _partitions(state, request)])

    pieces = [dict_header(len(listings))]
    share_of_slice = 0.0
    for listing in listings:
        pieces.append(encode(listing.name) + dict_header(int(np.count_nonzero(listing.is_listed))))
        step = listing.labels.slots_in_a_page
        for first in range(0, len(listing.is_listed), step):
            if share_of_slice >= 1:
                share_of_slice = 0
                yield 0
            positions = listing.is_listed[first : first + step].nonzero()[0]
            pieces.append(listing.labels.joined(first, positions))
            share_of_slice += max(len(positions) / step, _SHARE_OF_AN_EMPTY_PAGE)
    return Encoded(pieces)


def _has_filter(request: m.ListKeys) -> bool:
    return bool(request.where or request.prefix)


def _partitions(state: State, request: m.ListKeys) -> list[Partition]:
    if request.partition is None:
        return list(state.partitions.values())
    if request.partition in state.partitions:
        return [state.partitions[request.partition]]
    return []


def _matches(partition: Partition, request: m.ListKeys) -> Matches:
    return Matches.of(partition, request.where, request.prefix or "")


def _prepare_filters(state: State, request: m.ListKeys) -> Work[None]:
    """Many small partitions add up to long work too."""
    rows_read = 0
    for partition in _partitions(state, request):
        if not partition.id_of_key.count:
            continue
        matches = _matches(partition, request)
        if rows_read > slices.ROWS:
            rows_read = 0
            yield 0
        rows_read += matches.backlog
        yield from matches.catch_up(request.limit)


def _listing(partition: Partition, request: m.ListKeys) -> _Listing:
    if not partition.id_of_key.count:
        is_listed = np.zeros(0, bool)
    elif _has_filter(request):
        matches = _matches(partition, request)
        matches.catch_up_now(request.limit)
        is_listed = matches.mask()
    else:
        everything = slice(0, partition.size)
        is_listed = partition.alive[everything] & partition.labels.has_key(everything)
    if request.limit is not None and request.limit < np.count_nonzero(is_listed):
        first_left_out = c.first_marked(is_listed, request.limit + 1)[-1]
        is_listed = is_listed[:first_left_out]
    rows_in_a_slice = _COPIES_FOR_A_TEST * partition.rows_in_a_slice()
    return _Listing(partition.name, is_listed, partition.labels.frozen(rows_in_a_slice))
