"""Converts values to the type that the user chose for their column with `tqctl put --type`."""

import json
import math
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any

from tqctl.formats.arrays import EXACT_IN_FLOAT64, INT64_LIMIT
from tqctl.formats.file_error import FileError
from tqctl.formats.json_decoders import decoder
from tqctl.formats.plain_values import json_safe


def convert(value: Any, column: str, chosen: str, place: str) -> Any:
    """Returns the value in the chosen type. It refuses a value that has no equal in that type, such as 1.5 for int."""
    try:
        return _CONVERTERS[chosen](value)
    except (ValueError, RecursionError) as error:
        cause = f"{value!r:.80} in {column!r} can't be read as {chosen}"
        raise FileError(cause, "Correct that value, or choose another --type.", place) from error


def _as_text(value: Any) -> str:
    if type(value) is bytes:
        return value.decode()
    safe = json_safe(value)
    if type(safe) is str:
        return safe
    return json.dumps(safe, ensure_ascii=False)


def _as_json(value: Any) -> Any:
    if type(value) is str:
        return decoder.decode(value)
    return value


def _as_int(value: Any) -> Any:
    if _is_list(value):
        return list(map(_as_int, _as_json(value)))
    number = _as_decimal(value)
    is_in_range = number.is_finite() and -INT64_LIMIT <= number < INT64_LIMIT
    if not is_in_range or number != int(number):
        raise ValueError("not an integer of 64 bits")
    return int(number)


def _as_float(value: Any) -> Any:
    if _is_list(value):
        return list(map(_as_float, _as_json(value)))
    if type(value) is float:
        return value
    number = _as_decimal(value)
    rounded = float(number)
    if number.is_finite() and not math.isfinite(rounded):
        raise ValueError("too large")
    is_large_integer = type(value) is int and abs(value) > EXACT_IN_FLOAT64
    if is_large_integer and rounded != value:
        raise ValueError("it would be rounded")
    return rounded


def _is_list(value: Any) -> bool:
    """Whether the value is a list, or text that starts like a JSON list."""
    if type(value) is str:
        return value.lstrip().startswith("[")
    return type(value) is list


def _as_decimal(value: Any) -> Decimal:
    """Returns the exact number, so that the caller can tell whether a conversion would change it."""
    if type(value) not in (bool, int, float, str):
        raise ValueError("not a number")
    try:
        return Decimal(value)
    except InvalidOperation as error:
        raise ValueError("not a number") from error


_CONVERTERS: dict[str, Callable[[Any], Any]] = {"text": _as_text, "int": _as_int, "float": _as_float, "json": _as_json}
