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

encode = msgspec.msgpack.Encoder().encode

_ALWAYS_PLAIN = frozenset({type(None), bool, float})
_MAX_PLAIN_LENGTH = 1 << 29  # msgpack counts bytes in 32 bits
_MIN_PLAIN_INT = -(1 << 63)
_MAX_PLAIN_INT = (1 << 64) - 1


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


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPERATORS = (*_COMPARISONS, "in", "not in")


def wrap_where(where: Mapping[Any, Any] | None) -> Tag | None:
    """Checks a user's `where`, and wraps it for the controller as a tag is wrapped."""
    if where is None:
        return None
    if not isinstance(where, Mapping):
        raise InvalidRequest(f"where must be a dict such as {{'status': 'done'}}, not {where!r}")
    conditions = {name: _with_lists(condition) for name, condition in where.items()}
    (wrapped,) = wrap_tags([conditions])
    compile_where(wrapped)  # raises here, in the caller's process, if a condition is malformed
    return wrapped


def _with_lists(condition: Any) -> Any:
    """Turns a condition such as {"in": {1, 2}} into {"in": [1, 2]}, which needs no pickle."""
    if not isinstance(condition, Mapping):
        return condition
    listed = {}
    for symbol, operand in condition.items():
        if isinstance(operand, set | frozenset | range | tuple):
            operand = list(operand)
        listed[symbol] = operand
    return listed


def compile_where(where: Mapping[Any, Any]) -> Callable[[Tag | None], bool]:
    """Makes a function that says whether a tag meets all the conditions of a wrapped `where`.

    A tag does not match if it lacks an entry that a condition names, or if that entry's value can't be compared.
    """
    tests = []
    for name, condition in where.items():
        for test in _tests_of(name, condition):
            tests.append((name, test))

    def matches(tag: Tag | None) -> bool:
        try:
            for name, test in tests:
                if not tag or name not in tag or not test(tag[name]):
                    return False
        except TypeError:
            return False
        return True

    return matches


def _tests_of(name: Any, condition: Any) -> list[Callable[[Any], Any]]:
    """A test of the entry's value for each operator in its condition. A bare value stands for `==`."""
    if type(condition) is not dict:
        condition = {"==": condition}
    if not condition:
        raise InvalidRequest(f"where: the condition on {name!r} is empty")
    tests = []
    for symbol, operand in condition.items():
        if symbol in _COMPARISONS:
            tests.append(_comparison(name, symbol, operand))
        elif symbol in _OPERATORS:
            tests.append(_membership(name, symbol, operand))
        else:
            raise InvalidRequest(f"where: unknown operator {symbol!r} on {name!r}; use {', '.join(_OPERATORS)}")
    return tests


def _comparison(name: Any, symbol: str, operand: Any) -> Callable[[Any], Any]:
    operand = comparable(operand)
    if type(operand) is list:
        operand = [comparable(item) for item in operand]
    needs_order = symbol not in ("==", "!=")
    has_no_order = operand is None or type(operand) is dict
    if type(operand) is Unopened or (needs_order and has_no_order):
        raise InvalidRequest(f"where: {name!r} can't be compared with {operand}")
    compare = _COMPARISONS[symbol]
    return lambda value: compare(comparable(value), operand)


def _membership(name: Any, symbol: str, options: Any) -> Callable[[Any], bool]:
    options = comparable(options)
    if type(options) is not list:
        raise InvalidRequest(f"where: {symbol!r} on {name!r} needs a list")
    members = {_as_member(option) for option in options}
    if symbol == "in":
        return lambda value: _as_member(value) in members
    return lambda value: _as_member(value) not in members


def _as_member(value: Any) -> Hashable:
    """The value in a form that a set can hold. One with no stand-in, such as a UUID, is known by its pickle."""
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
