"""Turning stored values into text, cut to what a table could show. `rows` lays the result out."""

import itertools
import json
from typing import Any

import numpy as np

from tqctl.formats import json_safe
from tqctl.output.rows import RowPreview
from transfer_queue.admin import Batch, raw_cells

_MOST_CHARACTERS = 400
_MOST_NUMBERS = 100


def previews(batch: Batch, allow_pickle: bool) -> list[RowPreview]:
    rows = [RowPreview(key, "", {}) for key in batch.keys or [None] * batch.size]
    for row, tag in zip(rows, batch.tags or []):
        if tag:
            row.tag = _value_text(tag)

    for name, column in batch.columns.items():
        having_field = itertools.compress(zip(rows, column.tolist(allow_pickle)), column.present)
        for (row, value), cell in zip(having_field, raw_cells(column)):
            if cell.type.dtype:
                row.fields[name] = _tensor_text(value, cell.type.dtype)
            else:
                row.fields[name] = _value_text(value)
    return rows


def _tensor_text(value: Any, dtype: str) -> str:
    """For example, "int64[3] 1 2 3". A scalar is just its number."""
    array = np.asarray(value)
    if array.ndim == 0:
        return str(array)
    numbers = " ".join(_number_text(number) for number in array.flat[:_MOST_NUMBERS].tolist())
    shown = f"{dtype}{list(array.shape)} {numbers}"[:_MOST_CHARACTERS]
    if array.size > _MOST_NUMBERS:
        shown += " …"
    return shown


def _number_text(number: object) -> str:
    if isinstance(number, float | complex):
        return f"{number:.4g}"
    return str(number)


def _value_text(value: Any) -> str:
    whole = json_safe(value)
    if not isinstance(whole, str):
        whole = json.dumps(whole, ensure_ascii=False)
    if len(whole) > _MOST_CHARACTERS:
        return whole[:_MOST_CHARACTERS] + "…"
    return str(whole)
