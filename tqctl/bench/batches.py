"""The batch that every mode moves, and the two ways of reading it: a quick pass, and a checksum."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from tensordict import NonTensorData, TensorDict

from tqctl.bench.plan import STRING_BYTES, Workload


def make(workload: Workload, client: int, serial: int) -> TensorDict:
    """One client's share of the rows. The values follow from `serial`; the lengths are the same every time."""
    rows = workload.rows_of(client)
    lengths = np.random.default_rng(client).integers(1, workload.seq_length + 1, rows)
    offsets = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
    numbers, letters = np.random.default_rng([client, serial]), random.Random(f"{client} {serial}")

    def column(index: int) -> Any:
        if index % 2:
            return NonTensorData([letters.randbytes(STRING_BYTES // 2).hex() for _ in range(rows)], batch_size=[rows])
        if not workload.ragged:
            return torch.from_numpy(numbers.random((rows, workload.seq_length), np.float32))
        return torch.nested.nested_tensor_from_jagged(
            torch.from_numpy(numbers.random(lengths.sum(), np.float32)),
            offsets,
            min_seqlen=int(lengths.min()),
            max_seqlen=int(lengths.max()),
        )

    return TensorDict({field: column(index) for index, field in enumerate(workload.field_names)}, batch_size=[rows])


def touch(batch: TensorDict) -> None:
    """Reads every byte, so that memory which was only mapped pays for its page faults."""
    for _, content in _contents(batch):
        content.max()


def size(batch: TensorDict) -> int:
    return sum(len(content) for _, content in _contents(batch))


def digest(batch: TensorDict) -> str:
    """Covers each field's name, type, row lengths and bytes."""
    hasher = xxhash.xxh3_128()
    for field, content in _contents(batch):
        hasher.update(repr((field, _outline(batch.get(field)))).encode())
        hasher.update(content.data)
    return hasher.hexdigest()


def _contents(batch: TensorDict) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    for field in sorted(batch.keys()):
        column = batch.get(field)
        if isinstance(column, torch.Tensor):
            yield field, (column.values() if column.is_nested else column).numpy().reshape(-1).view(np.uint8)
        else:
            yield field, np.frombuffer("".join(_strings(column)).encode(), np.uint8)


def _outline(column: Any) -> Any:
    if not isinstance(column, torch.Tensor):
        return list(map(len, _strings(column)))
    return column.dtype, column.offsets().tolist() if column.is_nested else tuple(column.shape)  # type: ignore[attr-defined]


def _strings(column: Any) -> Any:
    """Ray returns the one list that was written, and the store a stack of rows."""
    return column.data if isinstance(column, NonTensorData) else column.tolist()
