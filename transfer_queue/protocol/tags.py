"""Wraps tags and other small values of a user's for the controller, and unwraps them again.

Wrapping replaces each part that is not plain with a msgpack extension that holds its pickle. The controller passes
those on unopened. So that it can still compare them, each comes with a plain stand-in if it has one. For example, the
stand-in of `np.float32(0.5)` is 0.5.
"""

import enum
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from transfer_queue.errors import FieldError, InvalidRequest, WrongType
from transfer_queue.protocol.limits import MAX_DEPTH, MAX_TAG_BYTES
from transfer_queue.protocol.values import Unopened, encode, is_plain, type_name

Tag = dict[Any, Any]

_PICKLE_EXTENSION = 1  # the code of our one msgpack extension


class _Pickled(msgspec.Struct, array_like=True):
    """What the msgpack extension for a pickled value holds."""

    type: str
    stand_in: Any  # what the controller compares, such as the number in a numpy scalar
    data: bytes


def wrap(value: Any, depth: int = 0) -> Any:
    """Makes a value fit for msgpack, by pickling each part of it that is not plain."""
    if is_plain(value, depth):
        return value
    if type(value) in (dict, list) and depth >= MAX_DEPTH:
        raise InvalidRequest(f"a tag or setting is nested more than {MAX_DEPTH} deep")
    if type(value) is list:
        return [wrap(item, depth + 1) for item in value]
    if type(value) is dict and all(map(is_plain, value)):
        return {name: wrap(item, depth + 1) for name, item in value.items()}
    return _pickled(value)


def _pickled(value: Any) -> Ext:
    from transfer_queue.protocol import pickles  # imported late, because it loads numpy and cloudpickle

    try:
        data = pickles.dumps(value)
    except (pickle.PicklingError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"a {type_name(value)} can't be pickled: {error}") from error
    return Ext(_PICKLE_EXTENSION, encode(_Pickled(type_name(value), _stand_in(value), data)))


def _stand_in(value: Any) -> Any:
    """A plain value that can be compared in place of this one, or None if there is no such value."""
    if isinstance(value, enum.Enum):
        value = value.value
    elif _holds_one_item(value):
        value = value.item()
    elif isinstance(value, tuple):
        value = [_stand_in(item) for item in value]
    elif isinstance(value, int | str) and not is_plain(value):
        value = str(value)
    if is_plain(value):
        return value
    return None


def _holds_one_item(value: Any) -> bool:
    if not hasattr(value, "item") or getattr(value, "is_nested", False):  # a nested tensor may have no shape
        return False
    return getattr(value, "shape", None) in ((), (1,))


def wrap_tags(tags: Sequence[Mapping[Any, Any] | None]) -> list[Tag]:
    """Checks a user's tags, and wraps each for the controller. None counts as an empty tag."""
    wrapped = []
    for tag in tags:
        if type(tag) is not dict:
            tag = _as_dict(tag)
        if not is_plain(tag):
            tag = {_plain_name(name): _wrap_entry(name, value) for name, value in tag.items()}
        wrapped.append(tag)
    _check_sizes(wrapped)
    return wrapped


def _as_dict(tag: object) -> Tag:
    if tag is None:
        return {}
    if not isinstance(tag, Mapping):
        raise WrongType(f"a tag must be a dict, not {type_name(tag)}")
    return dict(tag)


def _plain_name(name: Any) -> Any:
    """The name of a tag's entry. A numpy scalar or an enum counts as its value."""
    if is_plain(name):
        return name
    plain = _stand_in(name)
    if type(plain) not in (str, int):
        raise WrongType(f"a tag's keys must be strings or integers, not {name!r:.80}")
    return plain


def _wrap_entry(name: Any, value: Any) -> Any:
    try:
        return wrap(value, depth=1)
    except FieldError as error:  # it holds a tensor that can't be stored
        raise FieldError(f"the value of {name!r}: {error}") from error


def _check_sizes(tags: list[Tag]) -> None:
    # All the tags together are usually within the limit, which saves encoding each one alone.
    if len(encode(tags)) <= MAX_TAG_BYTES:
        return
    if any(len(encode(tag)) > MAX_TAG_BYTES for tag in tags):
        raise InvalidRequest(f"a tag is larger than {MAX_TAG_BYTES:,} bytes; store large values in a field")


def load_pickled(code: int, data: Any) -> Any:
    """The `ext_hook` of a msgpack decoder that loads pickled values."""
    from transfer_queue.protocol import pickles  # imported late, because it loads numpy and cloudpickle

    return pickles.loads(msgspec.msgpack.decode(data, type=_Pickled).data)


def leave_pickled(code: int, data: Any) -> Any:
    """The `ext_hook` of a msgpack decoder that loads no pickle. It gives the value's stand-in, or an `Unopened`."""
    pickled = msgspec.msgpack.decode(data, type=_Pickled)
    if pickled.stand_in is None:
        return Unopened(pickled.type, len(pickled.data))
    return pickled.stand_in


def unwrap(value: Any) -> Any:
    """Undoes `wrap`. The result is a copy that shares nothing with the argument."""
    return msgspec.msgpack.decode(encode(value), ext_hook=load_pickled)


def comparable(value: Any) -> Any:
    """A wrapped value as the controller compares it, without loading any pickle."""
    if type(value) is Ext:
        return leave_pickled(value.code, value.data)
    return value
