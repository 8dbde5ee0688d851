"""Keeps the rows of an export on disk, because most formats must know every field before they write the first row."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np

from tqctl.formats.chunks import KEY, RESERVED, TAG
from tqctl.formats.file_error import FileError
from tqctl.formats.plain_values import as_plain
from transfer_queue.admin import (
    DTYPE_SIZES,
    Batch,
    CellType,
    Column,
    Unopened,
    cell_types,
    is_plain,
    tensor_column,
    type_name,
)


class Spool:
    """Saves all the batches when it is made. A format's writer can then iterate over them as often as it needs.

    The batches that come back all have the same columns, with keys and tags as two of them, and hold no pickles.
    """

    def __init__(
        self, path: Path, batches: Iterable[Batch], allow_pickle: bool, types_if_empty: Mapping[str, CellType]
    ) -> None:
        """If there are no rows, the export has the fields in `types_if_empty`, each with that type of cell."""
        self.rows = 0
        # For each column, this has the types of its cells. Keys and tags are entered now so that they come first.
        self.cell_types: dict[str, set[CellType]] = {KEY: set(), TAG: set()}
        self._path = path
        self._saved: list[tuple[int, list[str]]] = []  # Each batch's number of rows, and the names of its columns.

        with path.open("wb") as file:
            for batch in batches:
                self._save(batch, file, allow_pickle)

        if self.rows:
            self.cell_types = {name: types for name, types in self.cell_types.items() if types}
        else:
            self.cell_types = {KEY: {CellType()}}
            for name, cell_type in types_if_empty.items():
                _refuse_reserved_name(name)
                self.cell_types[name] = {cell_type}

    def _save(self, batch: Batch, file: BinaryIO, allow_pickle: bool) -> None:
        names = []
        for name, column in _columns(batch, allow_pickle):
            if not column.present.any():
                continue
            self.cell_types.setdefault(name, set()).update(cell_types(column))
            np.save(file, column.cells)
            np.save(file, np.frombuffer(column.joined().data, np.uint8))
            names.append(name)
        if batch.size:
            self._saved.append((batch.size, names))
            self.rows += batch.size

    def __iter__(self) -> Iterator[Batch]:
        with self._path.open("rb") as file:
            for size, names in self._saved:
                saved = {name: _load_column(file) for name in names}
                columns = {}
                for name in self.cell_types:
                    if name in saved:
                        columns[name] = saved[name]
                    else:
                        columns[name] = Column.absent(size).joined()
                yield Batch(size, columns)


def _load_column(file: BinaryIO) -> Column:
    table = np.load(file)
    data = np.load(file)
    return Column(table, [data.data])


def _columns(batch: Batch, allow_pickle: bool) -> Iterator[tuple[str, Column]]:
    """Yields the keys, the tags and each field as a column without pickles."""
    if batch.keys:
        has_key = [key is not None for key in batch.keys]
        yield KEY, _plain_column("a key", batch.keys, has_key)
    if batch.tags:
        has_tag = [bool(tag) for tag in batch.tags]
        yield TAG, _plain_column("a tag", batch.tags, has_tag)
    for name, column in batch.columns.items():
        _refuse_reserved_name(name)
        if any(cell_type.is_pickle for cell_type in cell_types(column)):
            column = _without_pickles(f"field {name!r}", column.joined(), allow_pickle)
        yield name, column


def _plain_column(what: str, values: Iterable[Any], present: list[bool]) -> Column:
    plain = [_plain_value(what, value) for value in compress(values, present)]
    return Column.objects(plain).spread(np.array(present))


def _refuse_reserved_name(field: str) -> None:
    if field.startswith(RESERVED) or field == "__metadata__":  # Safetensors keeps the latter for itself.
        raise FileError(f"the field name {field!r} is reserved in files", "Choose the other fields with --field.")


def _without_pickles(what: str, column: Column, allow_pickle: bool) -> Column:
    """Turns pickled numpy arrays into tensors, and other pickled values into plain ones. Tensors stay as they are."""
    rows = []
    values = column.tolist(allow_pickle, _column_of_one_tensor)
    for value in compress(values, column.present):
        if isinstance(value, Column):
            rows.append(value)
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.name in DTYPE_SIZES:
            rows.append(Column.dense(np.asarray(value)[np.newaxis]))
        else:
            rows.append(Column.objects([_plain_value(what, value)]))
    return Column.concat(rows).spread(column.present)


def _column_of_one_tensor(data: memoryview, dtype: str, shape: tuple[int, ...]) -> Column:
    return tensor_column(data, dtype, np.array([shape], np.int64))


def _plain_value(what: str, value: Any) -> Any:
    """Returns the value as plain data, or refuses it. `what` names it in the error: for example, "a tag"."""
    if is_plain(value):
        return value
    plain = as_plain(value, otherwise=partial(_refuse, what))
    if not is_plain(plain):
        _refuse(what, plain)
    return plain


def _refuse(what: str, value: Any) -> NoReturn:
    if isinstance(value, Unopened):
        hint = "Pass --allow-pickle if you trust its writer, or choose other fields with --field."
        raise FileError(f"{what} holds a pickled {value.type}", hint)
    hint = "Choose other fields with --field, or save a checkpoint."
    raise FileError(f"{what} holds a {type_name(value)}, which has no form as plain data", hint)
