"""Stored values, cut to what a table has room for."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from transfer_queue.codec.batch import Batch
from transfer_queue.protocol import cells as c

_MOST = 400  # characters that any table could show


@dataclass
class Row:
    key: str | None
    tag: str
    fields: dict[str, str]


def previews(batch: Batch, allow_pickle: bool) -> list[Row]:
    keys, tags = batch.keys or [None] * batch.size, batch.tags or [{}] * batch.size
    rows = [Row(key, _text(tag) if tag else "", {}) for key, tag in zip(keys, tags)]
    for name, column in batch.columns.items():
        for row, kind, value in zip(rows, column.cells[:, c.KIND].tolist(), column.tolist(allow_pickle)):
            if kind != c.ABSENT:
                dtype = c.dtype_of(kind)
                row.fields[name] = _tensor(value, dtype) if dtype else _text(value)
    return rows


def _tensor(value: Any, dtype: str) -> str:
    array = np.asarray(value)
    if array.ndim == 0:
        return str(array)
    numbers = [f"{item:.4g}" if isinstance(item, float | complex) else str(item) for item in array.flat[:100].tolist()]
    return f"{dtype}{list(array.shape)} {' '.join(numbers)}"[:_MOST] + " …" * (array.size > len(numbers))


def _text(value: Any) -> str:
    from tqctl.formats.plain import json_safe

    safe = json_safe(value)
    whole = safe if isinstance(safe, str) else json.dumps(safe, ensure_ascii=False)
    return whole if len(whole) <= _MOST else whole[:_MOST] + "…"
