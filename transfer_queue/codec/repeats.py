"""A batch that names a key more than once, as a trainer's does when it was padded by repeating rows."""

from typing import Any

from transfer_queue.codec.batch import Batch
from transfer_queue.codec.columns import Column
from transfer_queue.codec.tensors import build_tensor
from transfer_queue.errors import FieldError, InvalidRequest, some
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.equality import same_value
from transfer_queue.protocol.values import Tag, unwrap


def without_repeats(batch: Batch) -> Batch:
    """Each key's first row. Raises if a later row of that key has other values. The tags must be wrapped."""
    assert batch.keys is not None
    first_rows: dict[str | None, int] = {}
    repeats = []
    for row, key in enumerate(batch.keys):
        first = first_rows.setdefault(key, row)
        if first != row:
            repeats.append((key, first, row))
    kept = list(first_rows.values())
    distinct = Batch(len(kept), {}, list(first_rows))

    if batch.tags is not None:
        for key, first, row in repeats:
            if names := _differing_names(batch.tags[first], batch.tags[row]):
                raise InvalidRequest(
                    f"duplicated key {key!r} has different tags for {some(names)} in rows {first} and {row}"
                )
        distinct.tags = [batch.tags[row] for row in kept]

    for field, column in batch.columns.items():
        joined = column.joined()
        for key, first, row in repeats:
            if not _same_cell(joined, first, row):
                raise FieldError(
                    f"duplicated key {key!r} has different values of field {field!r} in rows {first} and {row}"
                )
        distinct.columns[field] = joined.select(kept)
    return distinct


def _differing_names(one: Tag, other: Tag) -> list[Any]:
    one = unwrap(one)
    other = unwrap(other)
    return [
        name for name in one | other if name not in one or name not in other or not same_value(one[name], other[name])
    ]


def _same_cell(column: Column, first: int, second: int) -> bool:
    one, other = column.cells[[first, second]].tolist()
    if one[c.KIND :] == other[c.KIND :] and _bytes_of(column, one) == _bytes_of(column, other):
        return True
    # Equal values may differ in their bytes: two NaNs may, and so may dicts whose keys are in another order.
    pair = column.select([first, second])
    if not pair.present.all():
        return False
    return same_value(*pair.tolist(allow_pickle=True, tensor=build_tensor))


def _bytes_of(column: Column, cell: list[int]) -> bytes:
    start = cell[c.ADDRESS]
    return column.data[start : start + cell[c.SIZE]].tobytes()
