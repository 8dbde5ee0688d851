"""Says which Python values are plain, which means that msgpack gives back exactly what went in.

A plain value is sent and stored as msgpack. Any other is pickled: by `protocol.tags` in a tag, and by `codec.pickles`
in a field.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import msgspec

from transfer_queue.protocol.limits import MAX_DEPTH

encode = msgspec.msgpack.Encoder().encode

_ALWAYS_PLAIN = frozenset({type(None), bool, float})
_MAX_PLAIN_LENGTH = 1 << 29  # msgpack counts bytes in 32 bits
_MIN_PLAIN_INT = -(1 << 63)
_MAX_PLAIN_INT = (1 << 64) - 1
_FEW_VALUES = 8
# That is enough for chat messages. At every level, a list that contains itself would make the flat list longer.
_LEVELS_FLATTENED = 2

# What msgpack puts in front of a long value: a code for its type, and the number of its items or bytes.
_HEADER = struct.Struct(">BI")


def list_header(items: int) -> bytes:
    return _HEADER.pack(0xDD, items)


def dict_header(items: int) -> bytes:
    return _HEADER.pack(0xDF, items)


def text_header(size: int) -> bytes:
    return _HEADER.pack(0xDB, size)


def bytes_header(size: int) -> bytes:
    return _HEADER.pack(0xC6, size)


@dataclass(frozen=True)
class Unopened:
    """Stands for a pickled value, for a reader that does not load pickles."""

    type: str
    bytes: int

    def __str__(self) -> str:
        return f"<pickled {self.type}, {self.bytes:,} bytes>"


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether msgpack gives back exactly this value. A tuple is not plain, for example: it would come back as a list.

    `depth` is the number of lists and dicts that the value is inside.
    """
    kind = type(value)
    if kind is str:
        return len(value) < _MAX_PLAIN_LENGTH and (value.isascii() or is_text(value))
    if kind is int:
        return _MIN_PLAIN_INT <= value <= _MAX_PLAIN_INT  # type: ignore[no-any-return]
    if kind in _ALWAYS_PLAIN:
        return True
    if kind is bytes:
        return len(value) < _MAX_PLAIN_LENGTH
    return depth < MAX_DEPTH and _is_plain_container(value, depth + 1)


def _is_plain_container(value: Any, item_depth: int) -> bool:
    if type(value) is dict:
        # Every tag passes through here, and a loop is quicker than `all`.
        for name, item in value.items():  # noqa: SIM110
            # At the greatest depth no container is plain, and a name must not be one.
            if not (is_plain(name, MAX_DEPTH) and is_plain(item, item_depth)):
                return False
        return True
    return type(value) is list and all(is_plain(item, item_depth) for item in value)


def are_plain(values: Sequence[Any], depth: int = 0) -> bool:
    """Whether `is_plain` holds for them all. A column's values are usually alike, and are then checked together."""
    if len(values) > _FEW_VALUES:
        kinds = set(map(type, values))
        if kinds == {str} and all(map(str.isascii, values)):
            return max(map(len, values)) < _MAX_PLAIN_LENGTH
        if kinds == {int}:
            return is_plain(min(values)) and is_plain(max(values))
        if kinds == {list} and depth < _LEVELS_FLATTENED:
            return are_plain(list(chain.from_iterable(values)), depth + 1)
        if kinds == {dict} and depth < _LEVELS_FLATTENED:
            names = list(chain.from_iterable(values))
            items = list(chain.from_iterable(map(dict.values, values)))
            return are_plain(names, MAX_DEPTH) and are_plain(items, depth + 1)
    return all(map(is_plain, values, repeat(depth)))


def is_text(value: str) -> bool:
    """False for a string with lone surrogates, which UTF-8 can't hold."""
    try:
        value.encode()
    except UnicodeEncodeError:
        return False
    return True


def type_name(value: object) -> str:
    """The name of the value's type for a message, such as `int` or `numpy.ndarray`."""
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
