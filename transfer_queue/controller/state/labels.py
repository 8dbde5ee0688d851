"""The keys and tags of a partition's rows, kept as msgpack, end to end in one array of bytes.

A row's *label* is its key followed by its tag, which is just how a listing sends it. With no Python object for a label,
there is nothing to free or to collect, and a forked child can read them all without copying a page.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, cast

import msgspec
import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import NOTHING, Ints
from transfer_queue.protocol.messages import Tag
from transfer_queue.protocol.values import encode, list_header

# A tag of more bytes than this counts as data, as a field does. A smaller one is part of the row's bookkeeping.
LARGE_TAG = 1024

NO_KEY = encode(None)
NO_TAG = encode({})
_LEAST_SIZE = len(NO_KEY + NO_TAG)

# About what the index of keys spends beyond the characters. A test holds the sum to what tracemalloc sees.
_KEY_OVERHEAD = 120
_LEAST_WASTE_TO_COMPACT = 256 << 10
_FEW_ROWS = 16  # for so few rows, numpy's fixed costs would be more than a loop in Python

_decode = msgspec.msgpack.Decoder().decode

Encoded = bytes | memoryview | Raw  # one value, as msgpack


def encode_tags(tags: Iterable[Tag]) -> list[bytes]:
    return list(map(encode, tags))


def large_tag_bytes(sizes: list[int]) -> int:
    if max(sizes, default=0) <= LARGE_TAG:
        return 0
    return sum(size for size in sizes if size > LARGE_TAG)


def key_memory(keys: int, characters: int) -> int:
    """A key is held twice: in its label, and in the index of keys."""
    return 2 * characters + _KEY_OVERHEAD * keys


class FrozenLabels:
    """The labels as they were at one instant, to be read a page of slots at a time.

    Labels are only ever added to the heap, so it is enough to know where each was. It copies that for a page only when
    one of the page's labels is about to change.
    """

    def __init__(self, labels: "Labels", slots_in_a_page: int) -> None:
        self._labels = labels
        self.slots_in_a_page = slots_in_a_page
        self._saved: dict[int, tuple[Ints, NDArray[np.int32]]] = {}  # by a page's first slot

    def save(self, slots: Ints) -> None:
        for first in set((slots - slots % self.slots_in_a_page).tolist()) - self._saved.keys():
            starts, extra_sizes = self._labels.places(slice(first, first + self.slots_in_a_page))
            self._saved[first] = (starts.copy(), extra_sizes.copy())

    def joined(self, first: int, positions: Ints) -> bytes:
        """The labels at these positions in the page that starts at the slot `first`."""
        page = slice(first, first + self.slots_in_a_page)
        starts, extra_sizes = self._saved.get(first) or self._labels.places(page)
        return self._labels.joined(starts[positions], extra_sizes[positions])


class Labels:
    """The heap starts with the label of a row that has neither key nor tag.

    A size is kept as the bytes beyond the one that no key, or no tag, takes. So such a row has only zeros.
    """

    def __init__(self) -> None:
        self._array = np.frombuffer(NO_KEY + NO_TAG, np.uint8).copy()
        self._heap = self._array.data
        self._used = len(self._array)
        self._starts: Ints = NOTHING
        self._extra_sizes = np.zeros(0, np.int32)
        self._extra_key_sizes = np.zeros(0, np.int32)
        self._frozen: weakref.WeakSet[FrozenLabels] = weakref.WeakSet()
        self.nbytes = 0  # of the labels that rows have now
        self.large_tag_bytes = 0

    def make_room(self, slots: int) -> None:
        self._starts = c.grown(self._starts, slots)
        self._extra_sizes = c.grown(self._extra_sizes, slots)
        self._extra_key_sizes = c.grown(self._extra_key_sizes, slots)

    @property
    def is_wasteful(self) -> bool:
        """Whether most of the heap holds labels that have been replaced or cleared."""
        return self._used > 2 * self.nbytes + _LEAST_WASTE_TO_COMPACT

    # Reading

    def has_key(self, slots: Ints | slice) -> c.Bools:
        return self._extra_key_sizes[slots].astype(bool)

    def has_tag(self, slots: Ints | slice) -> c.Bools:
        has_tag: c.Bools = self._extra_sizes[slots] != self._extra_key_sizes[slots]
        return has_tag

    def tag_sizes(self, slots: Ints | slice) -> Ints:
        sizes: Ints = self._extra_sizes[slots] - self._extra_key_sizes[slots] + np.int64(len(NO_TAG))
        return sizes

    def keys(self, slots: Ints) -> list[str | None]:
        keys: list[str | None] = _decode(_as_list(self.encoded_keys(slots)))
        return keys

    def tags(self, slots: Ints) -> list[Tag]:
        """New dicts. A row that has no tag gets an empty one."""
        _, tags = self.keys_and_tags(slots)
        return tags

    def keys_and_tags(self, slots: Ints) -> tuple[list[str | None], list[Tag]]:
        labels = self.joined(*self.places(slots))
        in_turns = _decode(list_header(2 * len(slots)) + labels)
        return in_turns[0::2], in_turns[1::2]

    def keys_to_send(self, slots: Ints) -> list[Any]:
        """Stands for `keys` in a message, and saves decoding them."""
        return cast(list[Any], Raw(_as_list(self.encoded_keys(slots))))

    def tags_to_send(self, slots: Ints) -> list[Any]:
        """Stands for `tags` in a message, and saves decoding them."""
        return cast(list[Any], Raw(_as_list(self.encoded_tags(slots))))

    def encoded_keys(self, slots: Ints) -> list[memoryview]:
        starts = self._starts[slots]
        return _pieces(self._heap, starts, starts + self._extra_key_sizes[slots] + len(NO_KEY))

    def encoded_tags(self, slots: Ints) -> list[memoryview]:
        starts, extra_sizes = self.places(slots)
        key_ends = starts + self._extra_key_sizes[slots] + len(NO_KEY)
        return _pieces(self._heap, key_ends, starts + extra_sizes + _LEAST_SIZE)

    def places(self, slots: Ints | slice) -> tuple[Ints, NDArray[np.int32]]:
        return self._starts[slots], self._extra_sizes[slots]

    def joined(self, starts: Ints, extra_sizes: NDArray[np.int32]) -> bytes:
        """The labels at these `places`, end to end."""
        ends = starts + extra_sizes + _LEAST_SIZE
        if len(starts) > _FEW_ROWS:  # rows that were written together lie together, and are copied as one
            edges = c.edges(starts[1:] != ends[:-1])
            starts = starts[edges[:-1]]
            ends = ends[edges[1:] - 1]
        return b"".join(_pieces(self._heap, starts, ends))

    def frozen(self, slots_in_a_page: int) -> FrozenLabels:
        frozen = FrozenLabels(self, slots_in_a_page)
        self._frozen.add(frozen)
        return frozen

    # Writing

    def write(self, slots: Ints | slice, keys: Sequence[Encoded], tags: Sequence[Encoded]) -> None:
        """The slots must have no labels."""
        starts = []
        extra_sizes = []
        extra_key_sizes = []
        pieces: list[Any] = []
        end = self._used
        for key, tag in zip(keys, tags):
            size = len(key) + len(tag)
            starts.append(end)
            extra_sizes.append(size - _LEAST_SIZE)
            extra_key_sizes.append(len(key) - len(NO_KEY))
            pieces += key, tag
            end += size
        self._add_to_heap(b"".join(pieces))
        self._starts[slots] = starts
        self._extra_sizes[slots] = extra_sizes
        self._extra_key_sizes[slots] = extra_key_sizes
        if max(extra_sizes, default=0) >= LARGE_TAG:
            self.large_tag_bytes += self.large_tag_bytes_of(slots)

    def set_tags(self, slots: Ints, tags: Sequence[Encoded]) -> None:
        keys = self.encoded_keys(slots)
        self.erase(slots)
        self.write(slots, keys, tags)

    def merge_tags(self, slots: Ints, tags: Sequence[Tag]) -> None:
        self.set_tags(slots, encode_tags(old | new for old, new in zip(self.tags(slots), tags)))

    def erase(self, slots: Ints) -> None:
        if not self.nbytes:
            return
        if self._frozen:
            for frozen in self._frozen:
                frozen.save(slots)
        self.nbytes -= sum(self._extra_sizes[slots].tolist()) + _LEAST_SIZE * int(np.count_nonzero(self._starts[slots]))
        if self.large_tag_bytes:
            self.large_tag_bytes -= self.large_tag_bytes_of(slots)
        self._starts[slots] = 0
        self._extra_sizes[slots] = 0
        self._extra_key_sizes[slots] = 0

    def copy_from(self, source: "Labels", source_slots: Ints, slots: Ints) -> None:
        """The slots must have no labels."""
        has_label = source._starts[source_slots] != 0
        source_slots = source_slots[has_label]
        slots = slots[has_label]
        extra_sizes = source._extra_sizes[source_slots]
        self._starts[slots] = self._used + c.starts(extra_sizes + np.int64(_LEAST_SIZE))
        self._extra_sizes[slots] = extra_sizes
        self._extra_key_sizes[slots] = source._extra_key_sizes[source_slots]
        self._add_to_heap(source.joined(*source.places(source_slots)))
        self.large_tag_bytes += self.large_tag_bytes_of(slots)

    def large_tag_bytes_of(self, slots: Ints | slice) -> int:
        sizes = self.tag_sizes(slots)
        return int(sizes[sizes > LARGE_TAG].sum())

    def _add_to_heap(self, labels: bytes) -> None:
        end = self._used + len(labels)
        if end > len(self._array):
            self._array = c.grown(self._array, end)
            self._heap = self._array.data
        self._heap[self._used : end] = labels
        self._used = end
        self.nbytes += len(labels)

    def check_invariants(self) -> None:
        """For tests."""
        slots = self._starts.nonzero()[0]
        keys, tags = self.keys_and_tags(slots)
        assert keys == self.keys(slots)
        assert self.nbytes == sum(map(len, self.encoded_keys(slots) + self.encoded_tags(slots)))
        assert self.has_tag(slots).tolist() == list(map(bool, tags))
        assert self.large_tag_bytes == large_tag_bytes(list(map(len, encode_tags(tags))))


def _pieces(heap: memoryview, starts: Ints, ends: Ints) -> list[memoryview]:
    return [heap[start:end] for start, end in zip(starts.tolist(), ends.tolist())]


def _as_list(items: list[memoryview]) -> bytes:
    return list_header(len(items)) + b"".join(items)
