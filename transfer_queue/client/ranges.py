"""The arithmetic of a read: which bytes of which extents go where, and in which requests. Nothing here does I/O.

A get may have a million cells, so everything works on whole arrays.
"""

import itertools
from typing import NamedTuple

import numpy as np

from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.limits import EXTENT_BITS, EXTENT_BYTES, FRAME_BYTES
from transfer_queue.runtime.buffers import Buffer, copy_ranges

# A *place* says where a range goes. It is a buffer's index, followed by an offset of this many bits.
BUFFER_BITS = 44

# Each range counts as this many more bytes, so that a request for many tiny ranges is still one that a unit accepts.
_RANGE_COST = 160
_LARGEST_FOR_ONE_THREAD = 4 * EXTENT_BYTES


class Ranges(NamedTuple):
    """Byte ranges of extents, and where each is to be copied. Every array has one entry for each range."""

    extent: Ints  # An index into the list of extents that goes with these ranges.
    offset: Ints
    size: Ints
    buffer: Ints  # An index into the list of buffers.
    buffer_offset: Ints

    def select(self, which: Ints | slice) -> "Ranges":
        return Ranges(*(array[which] for array in self))

    def renumbered(self) -> tuple[list[int], "Ranges"]:
        """Returns the extents that these ranges use, and the same ranges with indexes into that shorter list."""
        used, indexes = _number_runs(self.extent)
        return used, self._replace(extent=indexes)


def plan_ranges(addresses: Ints, sizes: Ints, places: Ints) -> tuple[list[int], Ranges]:
    """Returns the ids of the extents to read, and the fewest ranges that each lie in one extent, in address order.

    At least one of the sizes must be above zero.
    """
    if not sizes.all():
        has_bytes = sizes > 0
        addresses = addresses[has_bytes]
        sizes = sizes[has_bytes]
        places = places[has_bytes]

    # Ranges that follow each other both in the store and in the buffer become one.
    if len(sizes) > 1:
        gap_in_store = addresses[1:] != (addresses + sizes)[:-1]
        gap_in_buffer = places[1:] != (places + sizes)[:-1]
        firsts = c.edges(gap_in_store | gap_in_buffer)[:-1]
        addresses = addresses[firsts]
        sizes = np.add.reduceat(sizes, firsts)
        places = places[firsts]

    # A range that runs on into the next extent is cut there.
    origins, cut_addresses, sizes = c.cut(addresses, sizes)
    if origins is not None:
        places = places[origins] + cut_addresses - addresses[origins]
    addresses = cut_addresses

    if len(sizes) > 1:
        order = addresses.argsort()
        addresses = addresses[order]
        sizes = sizes[order]
        places = places[order]

    extent_ids, indexes = _number_runs(addresses >> EXTENT_BITS)
    return extent_ids, Ranges(
        extent=indexes,
        offset=addresses % EXTENT_BYTES,
        size=sizes,
        buffer=places >> BUFFER_BITS,
        buffer_offset=places % (1 << BUFFER_BITS),
    )


def split_into_requests(ranges: Ranges, unit_of_extent: Ints, for_one_thread: bool = False) -> list[Ranges]:
    """Splits the ranges into requests that each go to one unit, and ask for at most two extents' worth of bytes.

    One thread that copies from shared memory does best with few requests, so those may be larger.
    """
    units = unit_of_extent[ranges.extent]
    if not c.uniform(unit_of_extent):
        order = units.argsort(kind="stable")
        ranges = ranges.select(order)
        units = units[order]
    costs = ranges.size + _RANGE_COST
    if costs.sum() <= FRAME_BYTES:
        edges = c.runs(units)
    elif for_one_thread:
        portions = costs.cumsum() // _LARGEST_FOR_ONE_THREAD
        edges = c.edges((units[1:] != units[:-1]) | (portions[1:] != portions[:-1]))
    else:
        edges = _edges_of_large_requests(ranges.extent, units, costs)
    requests = [ranges.select(slice(first, end)) for first, end in itertools.pairwise(edges.tolist())]
    # Consecutive extents are on different units, so in address order the threads work on the units side by side.
    return sorted(requests, key=lambda request: request.extent[0])


def split_for_frames(request: Ranges) -> list[Ranges]:
    """A request that was meant for shared memory may be more than a unit will send at once."""
    if int(request.size.sum()) + _RANGE_COST * len(request.size) <= 2 * EXTENT_BYTES:
        return [request]
    return split_into_requests(request, np.zeros(request.extent[-1] + 1, np.int64))


def _edges_of_large_requests(extents: Ints, units: Ints, costs: Ints) -> Ints:
    """The position of each request's first range, followed by the number of ranges."""
    # An extent of which much is wanted gets a request of its own, since a unit can send that without gathering it.
    goes_alone = np.bincount(extents, costs)[extents] >= FRAME_BYTES
    starts_unit = units[1:] != units[:-1]
    starts_extent = extents[1:] != extents[:-1]
    borders_lone_extent = starts_extent & (goes_alone[1:] | goes_alone[:-1])
    groups = c.edges(starts_unit | borders_lone_extent)

    # Within a group, a new request starts after each extent's worth of cost.
    cost_before_range = c.starts(costs)
    cost_before_group = cost_before_range[groups[:-1]].repeat(np.diff(groups))
    request_in_group = (cost_before_range - cost_before_group) // EXTENT_BYTES
    return c.runs(cost_before_group + request_in_group)  # The sum differs from each request to the next.


def _number_runs(values: Ints) -> tuple[list[int], Ints]:
    """For [7, 7, 9], returns [7, 9] and [0, 0, 1]."""
    edges = c.runs(values)
    distinct = values[edges[:-1]].tolist()
    return distinct, np.arange(len(distinct)).repeat(edges[1:] - edges[:-1])


def scatter(source: memoryview, starts: Ints, sizes: Ints, buffers: list[Buffer], indexes: Ints, offsets: Ints) -> None:
    """Copies each range of the source to an offset in the buffer that has its index."""
    if len(buffers) == 1 or c.uniform(indexes):
        copy_ranges(buffers[indexes[0]], offsets, source, starts, sizes)
        return
    order = indexes.argsort(kind="stable")
    starts = starts[order]
    sizes = sizes[order]
    indexes = indexes[order]
    offsets = offsets[order]
    for first, end in itertools.pairwise(c.runs(indexes).tolist()):
        copy_ranges(buffers[indexes[first]], offsets[first:end], source, starts[first:end], sizes[first:end])
