"""Turns stored values into plain Python values and into JSON, for exports and for rows that a command prints."""

import base64
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from transfer_queue.admin import Batch, Column, Unopened, type_name


def as_plain(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    """Returns the value as lists, dicts and scalars. A part that has no such form becomes `otherwise(part)`."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Mapping):
        return {name: as_plain(item, otherwise) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item, otherwise) for item in value]
    if isinstance(value, complex):
        return [float(value.real), float(value.imag)]
    simpler = _simplified(value)
    if type(simpler) is type(value):
        return otherwise(value)
    return as_plain(simpler, otherwise)


def _simplified(value: Any) -> Any:
    """Returns an array, a dataclass or the like in builtin types. A value that has no such form comes back as it is."""
    if isinstance(value, Unopened):
        return value
    try:
        if hasattr(value, "tolist"):
            return value.tolist()
        return msgspec.to_builtins(value)
    except TypeError:
        return value


def json_safe(value: Any) -> Any:
    """Returns the value in a form that strict JSON can hold. For example, NaN becomes "NaN", and bytes base64."""
    if type(value) is float and not math.isfinite(value):
        return json.dumps(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is bytes:
        return {"base64": base64.b64encode(value).decode()}
    if _is_array_of_finite_numbers(value):
        return value.tolist()  # This saves a call for each number.
    if type(value) is list:
        return list(map(json_safe, value))
    if type(value) is dict:
        return {str(name): json_safe(item) for name, item in value.items()}
    return json_safe(as_plain(value, _placeholder))


def _is_array_of_finite_numbers(value: Any) -> bool:
    if type(value) is not np.ndarray:
        return False
    is_real = value.dtype.kind in "biuf"  # These stand for bool, int, unsigned int and float.
    return is_real and bool(np.isfinite(value).all())


def _placeholder(value: Any) -> str:
    if isinstance(value, Unopened):
        return str(value)
    return f"<{type_name(value)}>"


def json_fields(columns: Mapping[str, Column], size: int, allow_pickle: bool = False) -> list[dict[str, Any]]:
    """Returns a dict for each of the `size` rows, with the fields that the row has."""
    rows: list[dict[str, Any]] = [{} for _ in range(size)]
    for name, column in columns.items():
        values = column.joined().tolist(allow_pickle)
        for row, is_present, value in zip(rows, column.present, values):
            if is_present:
                row[name] = json_safe(value)
    return rows


def json_rows(batch: Batch, allow_pickle: bool = False) -> list[dict[str, Any]]:
    """Returns a dict with "key", "tag" and "fields" for each row. It holds only what strict JSON can."""
    keys = batch.keys or [None] * batch.size
    tags = batch.tags or [{}] * batch.size
    rows = json_fields(batch.columns, batch.size, allow_pickle)
    return [{"key": key, "tag": json_safe(tag), "fields": fields} for key, tag, fields in zip(keys, tags, rows)]
