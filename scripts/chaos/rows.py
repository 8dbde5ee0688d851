"""The rows that the clients write. Every value depends on who wrote it and where, so a cell can be checked alone."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from tensordict import TensorDict

from scripts.chaos.history import FIELDS, GARBAGE, PAYLOAD, TWIN, Seen, key_of

TABLE = "table"
STREAM = "stream"
LEASING_TASK = "train"
TAKING_TASK = "count"

SHARED_ROWS = range(200)
# Only that host's async client writes these.
OWN_ROWS = {"a": range(200, 220), "b": range(220, 240), "c": range(240, 260)}
ALL_ROWS = range(260)

LARGE_LENGTH = 300_000  # two such cells fill more than an extent, and one is too large for a merged put
_SHORT_LENGTH = 8


def keys_of(rows: Sequence[int]) -> list[str]:
    return [key_of(row) for row in rows]


def table_batch(stamp: int, rows: Sequence[int], fields: Sequence[str], payload_length: int = 0) -> TensorDict:
    return _batch([stamp] * len(rows), rows, fields, payload_length)


def stream_batch(first_stamp: int, count: int) -> TensorDict:
    """The writer can't know the rows' ids, so each is written as row 0, with a stamp of its own."""
    return _batch(range(first_stamp, first_stamp + count), [0] * count, [PAYLOAD, TWIN], 64)


def table_stamps(batch: TensorDict, rows: Sequence[int]) -> Seen:
    seen: Seen = {}
    for field, column in batch.items():
        cells = np.split(column.values().numpy(), column.offsets().numpy()[1:-1])
        seen[field] = [_stamp_of(values, row, field) for values, row in zip(cells, rows, strict=True)]
    return seen


def stream_stamps(batch: TensorDict) -> Seen:
    return table_stamps(batch, [0] * len(batch))


def _cell(stamp: int, row: int, field: str, length: int) -> npt.NDArray[np.int64]:
    values = np.arange(length) * (2 * length + 1) + hash((stamp, row, FIELDS.index(field)))
    values[0] = stamp
    return values


def _stamp_of(values: npt.NDArray[np.int64], row: int, field: str) -> int:
    if len(values) < 2:
        return GARBAGE
    stamp = int(values[0])
    if not np.array_equal(values, _cell(stamp, row, field, len(values))):
        return GARBAGE
    return stamp


def _batch(stamps: Sequence[int], rows: Sequence[int], fields: Sequence[str], payload_length: int) -> TensorDict:
    columns = {}
    for field in fields:
        length = _SHORT_LENGTH
        if field == PAYLOAD:
            length = payload_length
        cells = [_cell(stamp, row, field, length) for stamp, row in zip(stamps, rows, strict=True)]
        columns[field] = torch.from_numpy(np.stack(cells))
    return TensorDict(columns, [len(rows)])
