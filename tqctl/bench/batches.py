"""Makes the batch that every mode moves, and reads it in two ways: a quick pass that is timed, and a checksum."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from tensordict import NonTensorData, TensorDict

from tqctl.bench.workload import STRING_BYTES, Workload


def make(workload: Workload, client: int, round_number: int) -> TensorDict:
    """Returns one client's share of the rows. The values differ in each round, but ragged rows keep their lengths."""
    rows = workload.rows_of(client)
    lengths = np.random.default_rng(client).integers(1, workload.seq_length + 1, rows)
    offsets = offsets_of(lengths)
    numbers = np.random.default_rng([client, round_number])
    letters = random.Random(f"{client} {round_number}")

    columns: dict[str, Any] = {}
    for index, field in enumerate(workload.field_names):
        holds_strings = index % 2 == 1
        if holds_strings:
            strings = [letters.randbytes(STRING_BYTES // 2).hex() for _ in range(rows)]
            columns[field] = NonTensorData(strings, batch_size=[rows])
        elif workload.ragged:
            columns[field] = jagged(numbers.random(lengths.sum(), np.float32), offsets)
        else:
            columns[field] = torch.from_numpy(numbers.random((rows, workload.seq_length), np.float32))
    return TensorDict(columns, batch_size=[rows])


def offsets_of(lengths: NDArray[np.int64]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))


def jagged(values: NDArray[Any], offsets: torch.Tensor) -> torch.Tensor:
    """Returns a nested tensor that shares the values' memory."""
    lengths = offsets.diff()
    return torch.nested.nested_tensor_from_jagged(
        torch.from_numpy(values), offsets, min_seqlen=int(lengths.min()), max_seqlen=int(lengths.max())
    )


def touch(batch: TensorDict) -> None:
    """Reads every byte, so that memory which was only mapped pays for its page faults."""
    for _, data in _bytes_of_fields(batch):
        data.max()


def size(batch: TensorDict) -> int:
    return sum(len(data) for _, data in _bytes_of_fields(batch))


def digest(batches: Sequence[TensorDict]) -> str:
    """Returns a checksum of each field's name, type, row lengths and bytes."""
    hasher = xxhash.xxh3_128()
    for batch in batches:
        for field, data in _bytes_of_fields(batch):
            outline = (field, _type_and_lengths(batch.get(field)))
            hasher.update(repr(outline).encode())
            hasher.update(data.data)
    return hasher.hexdigest()


def _bytes_of_fields(batch: TensorDict) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    for field in sorted(batch.keys()):
        yield field, _bytes_of(batch.get(field))


def _bytes_of(column: Any) -> NDArray[np.uint8]:
    if not isinstance(column, torch.Tensor):
        text = "".join(_strings(column))
        return np.frombuffer(text.encode(), np.uint8)
    if column.is_nested:
        column = column.values()
    data: NDArray[np.uint8] = column.numpy().reshape(-1).view(np.uint8)
    return data


def _type_and_lengths(column: Any) -> Any:
    if not isinstance(column, torch.Tensor):
        return list(map(len, _strings(column)))
    if column.is_nested:
        return column.dtype, column.offsets().tolist()  # type: ignore[attr-defined]
    return column.dtype, tuple(column.shape)


def _strings(column: Any) -> Any:
    """Returns a field's strings. Ray gives back the one list that was written, and the store a stack of rows."""
    if isinstance(column, NonTensorData):
        return column.data
    return column.tolist()
