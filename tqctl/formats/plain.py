"""Stored values as plain Python values, and as JSON."""

import base64
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from tqctl.formats.common import joined
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.columns import Column
from transfer_queue.protocol.values import Unopened, type_name


def plain(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    """The value as lists, dicts and scalars. `otherwise` gets each part that has no such form."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Mapping):
        return {key: plain(item, otherwise) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, otherwise) for item in value]
    if isinstance(value, complex):
        return [float(value.real), float(value.imag)]
    if isinstance(value, Unopened):
        return otherwise(value)
    try:
        simpler = value.tolist() if hasattr(value, "tolist") else msgspec.to_builtins(value)
    except TypeError:
        return otherwise(value)
    return otherwise(value) if type(simpler) is type(value) else plain(simpler, otherwise)


def json_safe(value: Any) -> Any:
    if type(value) is float and not math.isfinite(value):
        return json.dumps(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is bytes:
        return {"base64": base64.b64encode(value).decode()}
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and np.isfinite(value).all():
        return value.tolist()
    if type(value) is list:
        return list(map(json_safe, value))
    if type(value) is dict:
        return {str(key): json_safe(item) for key, item in value.items()}
    return json_safe(plain(value, lambda part: str(part) if isinstance(part, Unopened) else f"<{type_name(part)}>"))


def json_fields(columns: Mapping[str, Column], size: int, allow_pickle: bool = False) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(size)]
    for name, column in columns.items():
        for row, present, value in zip(rows, column.present, joined(column).tolist(allow_pickle)):
            if present:
                row[name] = json_safe(value)
    return rows


def json_rows(batch: Batch, allow_pickle: bool = False) -> list[dict[str, Any]]:
    """`{"key", "tag", "fields"}` for each row, holding only what strict JSON can."""
    keys, tags = batch.keys or [None] * batch.size, batch.tags or [{}] * batch.size
    fields = json_fields(batch.columns, batch.size, allow_pickle)
    return [{"key": key, "tag": json_safe(tag), "fields": row} for key, tag, row in zip(keys, tags, fields)]
