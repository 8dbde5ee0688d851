"""Drops the repeated rows of a put that names a key more than once.

A trainer does that when it pads a batch by repeating rows, and then writes fields back under the repeated keys.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from transfer_queue.codec.batch import Batch
from transfer_queue.codec.column import Column
from transfer_queue.codec.tensors import build_tensor
from transfer_queue.errors import FieldError, InvalidRequest, some
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.equality import same_value
from transfer_queue.protocol.tags import Tag, unwrap


class _Repeat(NamedTuple):
    """A row whose key an earlier row of the batch has too."""

    key: str | None
    first_row: int
    row: int

    def __str__(self) -> str:
        return f"rows {self.first_row} and {self.row}"


def without_repeats(batch: Batch) -> Batch:
    """Keeps each key's first row, and raises if a later row of that key differs. The tags must be wrapped already."""
    assert batch.keys is not None
    first_rows: dict[str | None, int] = {}
    repeats = []
    for row, key in enumerate(batch.keys):
        first_row = first_rows.setdefault(key, row)
        if first_row != row:
            repeats.append(_Repeat(key, first_row, row))
    kept = list(first_rows.values())
    distinct = Batch(len(kept), {}, keys=list(first_rows))

    if batch.tags is not None:
        _check_tags(batch.tags, repeats)
        distinct.tags = [batch.tags[row] for row in kept]
    for field, column in batch.columns.items():
        joined = column.joined()
        _check_cells(field, joined, repeats)
        distinct.columns[field] = joined.select(kept)
    return distinct


def _check_tags(tags: Sequence[Tag], repeats: list[_Repeat]) -> None:
    for repeat in repeats:
        names = _differing_names(tags[repeat.first_row], tags[repeat.row])
        if names:
            raise InvalidRequest(f"duplicated key {repeat.key!r} has different tags for {some(names)} in {repeat}")


def _check_cells(field: str, column: Column, repeats: list[_Repeat]) -> None:
    for repeat in repeats:
        if not _same_cell(column, repeat.first_row, repeat.row):
            raise FieldError(f"duplicated key {repeat.key!r} has different values of field {field!r} in {repeat}")


def _differing_names(one: Tag, other: Tag) -> list[Any]:
    one = unwrap(one)
    other = unwrap(other)
    names = []
    for name in one | other:
        in_both = name in one and name in other
        if not in_both or not same_value(one[name], other[name]):
            names.append(name)
    return names


def _same_cell(column: Column, first: int, second: int) -> bool:
    one, other = column.cells[[first, second]].tolist()
    same_kind_and_shape = one[c.KIND :] == other[c.KIND :]
    if same_kind_and_shape and _bytes_of(column, one) == _bytes_of(column, other):
        return True
    # Equal values may differ in their bytes: two NaNs may, and so may dicts whose keys are in another order.
    pair = column.select([first, second])
    if not pair.present.all():
        return False
    return same_value(*pair.tolist(allow_pickle=True, tensor=build_tensor))


def _bytes_of(column: Column, cell: list[int]) -> bytes:
    start = cell[c.ADDRESS]
    return column.data[start : start + cell[c.SIZE]].tobytes()
