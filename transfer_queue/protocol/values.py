"""Python values on the wire: msgpack where it gives back exactly what went in, else pickle.

In a tag, a pickled value is a msgpack extension that the controller passes on unopened.
"""

import enum
import operator
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from transfer_queue.errors import FieldError, InvalidRequest, WrongType
from transfer_queue.protocol.limits import MAX_DEPTH, MAX_TAG_BYTES

Tag = dict[Any, Any]
encode = msgspec.msgpack.Encoder().encode

_ALWAYS_PLAIN = frozenset({type(None), bool, float})
_MAX_PLAIN_LENGTH = 1 << 29  # msgpack counts bytes in 32 bits


@dataclass(frozen=True)
class Unopened:
    """Stands for a pickled value, for a reader that does not load pickles."""

    type: str
    bytes: int

    def __str__(self) -> str:
        return f"<pickled {self.type}, {self.bytes:,} bytes>"


class _Pickled(msgspec.Struct, array_like=True):
    type: str
    stand_in: Any  # what the controller compares, such as the number in a numpy scalar
    data: bytes


def is_plain(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind is str:
        return len(value) < _MAX_PLAIN_LENGTH and (value.isascii() or is_text(value))
    if kind is int:
        return -(1 << 63) <= value < 1 << 64  # type: ignore[no-any-return]
    if kind in _ALWAYS_PLAIN:
        return True
    if depth < MAX_DEPTH:
        if kind is dict:
            # A plain loop: this is the hot path of every tag.
            for key, item in value.items():  # noqa: SIM110
                if not (is_plain(key, MAX_DEPTH) and is_plain(item, depth + 1)):
                    return False
            return True
        if kind is list:
            return all(is_plain(item, depth + 1) for item in value)
    return kind is bytes and len(value) < _MAX_PLAIN_LENGTH


def is_text(value: str) -> bool:
    """False for a string with lone surrogates, which UTF-8 can't hold."""
    try:
        value.encode()
    except UnicodeEncodeError:
        return False
    return True


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def wrap(value: Any, depth: int = 0) -> Any:
    """The value with each part that is not plain pickled."""
    if is_plain(value, depth):
        return value
    if type(value) in (dict, list) and depth >= MAX_DEPTH:
        raise InvalidRequest(f"a tag or setting is nested more than {MAX_DEPTH} deep")
    if type(value) is list:
        return [wrap(item, depth + 1) for item in value]
    if type(value) is dict and all(is_plain(key) for key in value):
        return {key: wrap(item, depth + 1) for key, item in value.items()}
    from transfer_queue.protocol import pickles

    try:
        data = pickles.dumps(value)
    except (pickle.PicklingError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"a {type_name(value)} can't be pickled: {error}") from error
    return Ext(1, encode(_Pickled(type_name(value), _stand_in(value), data)))


def _stand_in(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    elif _holds_one_item(value):
        value = value.item()
    elif isinstance(value, tuple):
        value = [_stand_in(item) for item in value]
    elif isinstance(value, int | str) and not is_plain(value):
        value = str(value)
    return value if is_plain(value) else None


def _holds_one_item(value: Any) -> bool:
    if not hasattr(value, "item") or getattr(value, "is_nested", False):  # a nested tensor may have no shape
        return False
    return getattr(value, "shape", None) in ((), (1,))


def _tag_key(key: Any) -> Any:
    """A numpy or enum key counts as its value."""
    if is_plain(key):
        return key
    if type(plain := _stand_in(key)) not in (str, int):
        raise WrongType(f"a tag's keys must be strings or integers, not {key!r:.80}")
    return plain


def _wrap_entry(key: Any, value: Any) -> Any:
    try:
        return wrap(value, 1)
    except FieldError as error:  # a tensor that can't be stored
        raise FieldError(f"the value of {key!r}: {error}") from error


def wrap_tags(tags: Sequence[Mapping[Any, Any] | None]) -> list[Tag]:
    wrapped = []
    for tag in tags:
        if type(tag) is not dict:
            if tag is not None and not isinstance(tag, Mapping):
                raise WrongType(f"a tag must be a dict, not {type_name(tag)}")
            tag = dict(tag or {})
        if not is_plain(tag):
            tag = {_tag_key(key): _wrap_entry(key, value) for key, value in tag.items()}
        wrapped.append(tag)
    if len(encode(wrapped)) > MAX_TAG_BYTES and any(len(encode(tag)) > MAX_TAG_BYTES for tag in wrapped):
        raise InvalidRequest(f"a tag is larger than {MAX_TAG_BYTES:,} bytes; store large values in a field")
    return wrapped


def load_pickled(code: int, data: Any) -> Any:
    from transfer_queue.protocol import pickles

    return pickles.loads(msgspec.msgpack.decode(data, type=_Pickled).data)


def leave_pickled(code: int, data: Any) -> Any:
    pickled = msgspec.msgpack.decode(data, type=_Pickled)
    return Unopened(pickled.type, len(pickled.data)) if pickled.stand_in is None else pickled.stand_in


def unwrap(value: Any) -> Any:
    return msgspec.msgpack.decode(encode(value), ext_hook=load_pickled)


def comparable(value: Any) -> Any:
    """A tag's value as the controller sees it."""
    return leave_pickled(value.code, value.data) if type(value) is Ext else value


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPERATORS = (*_COMPARISONS, "in", "not in")


def compile_where(where: Mapping[Any, Any]) -> Callable[[Tag | None], bool]:
    """A test of tags. A tag that lacks a key, or whose value can't be compared, does not match."""
    tests = []
    for key, wanted in where.items():
        if type(wanted) is not dict:
            wanted = {"==": wanted}
        if not wanted:
            raise InvalidRequest(f"where: the condition on {key!r} is empty")
        for name, operand in wanted.items():
            if name in _COMPARISONS:
                tests.append((key, _comparison(key, name, operand)))
            elif name in _OPERATORS:
                tests.append((key, _membership(key, name, operand)))
            else:
                raise InvalidRequest(f"where: unknown operator {name!r} on {key!r}; use {', '.join(_OPERATORS)}")

    def matches(tag: Tag | None) -> bool:
        try:
            for key, test in tests:
                if not tag or key not in tag or not test(tag[key]):
                    return False
        except TypeError:
            return False
        return True

    return matches


def _comparison(key: Any, name: str, operand: Any) -> Callable[[Any], Any]:
    operand = comparable(operand)
    if type(operand) is list:
        operand = [comparable(item) for item in operand]
    has_no_order = operand is None or type(operand) is dict
    if type(operand) is Unopened or (has_no_order and name not in ("==", "!=")):
        raise InvalidRequest(f"where: {key!r} can't be compared with {operand}")
    compare = _COMPARISONS[name]
    return lambda value: compare(comparable(value), operand)


def _membership(key: Any, name: str, options: Any) -> Callable[[Any], bool]:
    options = comparable(options)
    if type(options) is not list:
        raise InvalidRequest(f"where: {name!r} on {key!r} needs a list")
    members = {_as_member(option) for option in options}
    if name == "in":
        return lambda value: _as_member(value) in members
    return lambda value: _as_member(value) not in members


def _as_member(value: Any) -> Hashable:
    """A value with no plain form, such as a UUID, is told from others by its pickle."""
    plain = comparable(value)
    if type(plain) is Unopened:
        return _hashable(value)
    return _hashable(plain)


def _hashable(value: Any) -> Hashable:
    """Two results are equal just when the values are, so 1, 1.0 and True stay equal, within lists and dicts too."""
    kind = type(value)
    if kind is list:
        return list, tuple(map(_hashable, value))
    if kind is dict:
        return dict, frozenset((key, _hashable(item)) for key, item in value.items())
    if kind is Ext:
        return Ext, bytes(value.data)
    return value  # type: ignore[no-any-return]


def wrap_where(where: Mapping[Any, Any] | None) -> Tag | None:
    if where is None:
        return None
    if not isinstance(where, Mapping):
        raise InvalidRequest(f"where must be a dict such as {{'status': 'done'}}, not {where!r}")

    def listed(wanted: Any) -> Any:
        if not isinstance(wanted, Mapping):
            return wanted
        return {name: list(v) if isinstance(v, set | frozenset | range | tuple) else v for name, v in wanted.items()}

    (wrapped,) = wrap_tags([{key: listed(wanted) for key, wanted in where.items()}])
    compile_where(wrapped)
    return wrapped
