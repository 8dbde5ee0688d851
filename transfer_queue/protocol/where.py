"""The `where` argument, which selects rows by their tags.

For example, {"status": "done", "version": {">=": 3}} has two conditions, and a row's tag must meet both. The client
calls `wrap_where` and sends the result. The controller calls `compile_where` on it, and tests each row's tag.
"""

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from msgspec.msgpack import Ext

from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol.tags import Tag, comparable, wrap_tags
from transfer_queue.protocol.values import Unopened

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
