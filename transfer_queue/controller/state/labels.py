"""How much keys and tags weigh, as data and in the controller's memory."""

from collections.abc import Collection, Sequence

from transfer_queue.protocol.messages import Tag
from transfer_queue.protocol.values import encode

# A tag of more bytes than this counts as data, as a field does. A smaller one is part of the row's bookkeeping.
LARGE_TAG = 1024

# About what the controller spends beyond the bytes themselves. A test holds their sum to what tracemalloc sees.
_KEY_OVERHEAD = 130
_TAG_OVERHEAD = 240


def tag_sizes(tags: Sequence[Tag | None]) -> list[int]:
    """Each tag's bytes as msgpack; 0 for an empty one."""
    return [len(encode(tag)) if tag else 0 for tag in tags]


def large_tag_bytes(sizes: list[int]) -> int:
    if max(sizes, default=0) <= LARGE_TAG:
        return 0
    return sum(size for size in sizes if size > LARGE_TAG)


def tag_memory(sizes: list[int]) -> int:
    tags = len(sizes) - sizes.count(0)
    return sum(sizes) + _TAG_OVERHEAD * tags


def key_memory(keys: Collection[str]) -> int:
    return sum(map(len, keys)) + _KEY_OVERHEAD * len(keys)
