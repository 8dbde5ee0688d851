"""The rows of an export, held on disk: most formats must know every field before the first row is written."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tqctl.formats.common import KEY, RESERVED, TAG, FileError, joined
from tqctl.formats.plain import plain
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.columns import Column
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.values import Unopened, is_plain, type_name


class Spool:
    """Its batches all have every field, with keys and tags as two more, and hold no pickles."""

    def __init__(self, path: Path, batches: Iterable[Batch], allow_pickle: bool, fields: Mapping[str, int]) -> None:
        """If there are no rows, the export has these `fields`, each with a kind of cell."""
        self.path = path
        self.kinds: dict[str, set[int]] = {KEY: set(), TAG: set()}  # of the cells that are present
        self._contents: list[tuple[int, list[str]]] = []
        with path.open("wb") as file:
            for batch in batches:
                columns = {name: column for name, column in _columns(batch, allow_pickle) if column.present.any()}
                for name, column in columns.items():
                    self.kinds.setdefault(name, set()).update(np.unique(column.cells[column.present, c.KIND]).tolist())
                    np.save(file, column.cells)
                    np.save(file, np.frombuffer(joined(column).data, np.uint8))
                if batch.size:
                    self._contents.append((batch.size, list(columns)))
        self.kinds = {name: kinds for name, kinds in self.kinds.items() if kinds}
        self.rows = sum(size for size, _ in self._contents)
        if not self.rows:
            self.kinds = {KEY: {c.MSGPACK}}
            for name, kind in fields.items():
                _check_name(name)
                self.kinds[name] = {kind}

    def __iter__(self) -> Iterator[Batch]:
        with self.path.open("rb") as file:
            for size, names in self._contents:
                found = {name: Column(np.load(file), [np.load(file).data]) for name in names}
                yield Batch(size, {name: found.get(name) or joined(Column.absent(size)) for name in self.kinds})


def _columns(batch: Batch, allow_pickle: bool) -> Iterator[tuple[str, Column]]:
    if batch.keys:
        keys = [_plain_cell("a key", key) for key in batch.keys if key is not None]
        yield KEY, Column.objects(keys).spread(np.array([key is not None for key in batch.keys]))
    if batch.tags:
        tags = [_plain_cell("a tag", tag) for tag in batch.tags if tag]
        yield TAG, Column.objects(tags).spread(np.array(list(map(bool, batch.tags))))
    for name, column in batch.columns.items():
        _check_name(name)
        pickled = (c.code_of(column.cells[:, c.KIND]) == c.PICKLE).any()
        yield name, _opened(f"field {name!r}", joined(column), allow_pickle) if pickled else column


def _check_name(field: str) -> None:
    if field.startswith(RESERVED) or field == "__metadata__":
        raise FileError(f"the field name {field!r} is reserved in files", "Choose the other fields with --field.")


def _opened(what: str, column: Column, allow_pickle: bool) -> Column:
    cells = []
    values = column.tolist(allow_pickle, lambda data, dtype, shape: Column.of_shape(data, c.CODES[dtype], (1, *shape)))
    for value in (value for value, present in zip(values, column.present) if present):
        if isinstance(value, np.ndarray | np.generic) and c.CODES.get(value.dtype.name, c.ABSENT) > c.PICKLE:
            value = Column.dense(np.asarray(value)[None])
        cells.append(value if isinstance(value, Column) else Column.objects([_plain_cell(what, value)]))
    return Column.concat(cells).spread(column.present)


def _plain_cell(what: str, value: Any) -> Any:
    value = value if is_plain(value) else plain(value, partial(_refuse, what))
    return value if is_plain(value) else _refuse(what, value)


def _refuse(what: str, value: Any) -> NoReturn:
    if isinstance(value, Unopened):
        hint = "Pass --allow-pickle if you trust its writer, or choose other fields with --field."
        raise FileError(f"{what} holds a pickled {value.type}", hint)
    hint = "Choose other fields with --field, or save a checkpoint."
    raise FileError(f"{what} holds a {type_name(value)}, which has no form as plain data", hint)
