"""Checks of a caller's arguments. Each returns the value in the form that is sent, or raises InvalidRequest."""

import array
import numbers
import operator
from collections.abc import Iterable
from typing import Any

from transfer_queue.errors import InvalidRequest, WrongType
from transfer_queue.protocol.limits import MAX_BATCH_SIZE, MAX_COUNT, MAX_NAME_LENGTH
from transfer_queue.protocol.values import is_text

_SHOWN_CHARACTERS = 40
_FEW_NAMES = 4


def as_name(value: Any, what: str) -> str:
    """Checks a key, or the name of a partition, a field or a task. `what` says which, for the error."""
    if not isinstance(value, str):
        raise WrongType(f"{what} must be a string, not {value!r:.80}")
    if len(value) > MAX_NAME_LENGTH:
        raise InvalidRequest(f"{what} {value[:_SHOWN_CHARACTERS]!r}… is longer than {MAX_NAME_LENGTH:,} characters")
    if not value.isascii() and not is_text(value):
        raise InvalidRequest(f"{what} {value!r:.80} is not valid Unicode")
    if type(value) is str:
        return value
    # For a subclass of str, such as an enum's member, this gives its characters, whatever its `__str__` says.
    return "".join(value)


def as_names(values: Any, what: str) -> list[str]:
    """One string stands for a list of one."""
    if isinstance(values, str):
        return [as_name(values, what)]
    if not isinstance(values, Iterable):
        raise WrongType(f"expected a list of {what}s, not {values!r:.80}")
    names = list(values)
    if len(names) > _FEW_NAMES and _are_ordinary_names(names):
        return names
    return [as_name(name, what) for name in names]


def _are_ordinary_names(names: list[Any]) -> bool:
    """Settles the usual case several times faster than a check of each name would."""
    if set(map(type, names)) != {str}:
        return False
    return max(map(len, names)) <= MAX_NAME_LENGTH and all(map(str.isascii, names))


def as_fields(fields: Any) -> list[str]:
    """Returns each field's name once, in the order given."""
    return list(dict.fromkeys(as_names(fields, "field")))


def as_keys(keys: Any) -> list[str]:
    names = as_names(keys, "key")
    if not names:
        raise InvalidRequest("Received an empty list as keys.")
    return names


def as_ids(ids: Any) -> list[int]:
    """One id stands for a list of one."""
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if not isinstance(ids, Iterable):
        ids = [ids]
    try:
        return array.array("q", ids).tolist()
    except (TypeError, OverflowError) as error:
        raise WrongType(f"global_indexes must be 64-bit integers: {error}") from None


def as_seconds(timeout: Any) -> float:
    if not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:  # NaN fails the comparison too.
        raise InvalidRequest(f"timeout must be a number of seconds, not {timeout!r}")
    return float(timeout)


def at_least(least: int, name: str, value: Any) -> int:
    """Checks that the argument called `name` is an integer, and no less than `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidRequest(f"{name} must be an integer, not {value!r}") from None
    if number >= least:
        return number
    if least == 1:
        raise InvalidRequest(f"{name} must be positive, got {number}")
    raise InvalidRequest(f"{name} must be greater than or equal to {least}, got {number}")


def as_limit(least: int, name: str, value: Any, most: int = MAX_COUNT) -> int:
    """A limit too large to reach, such as `sys.maxsize`, means the same as the largest that can be sent."""
    return min(at_least(least, name, value), most)


def as_batch_size(value: Any, most: int = MAX_BATCH_SIZE) -> int:
    size = at_least(1, "batch_size", value)
    if size > most:
        raise InvalidRequest(f"batch_size is {size:,} rows; the limit is {most:,}")
    return size
