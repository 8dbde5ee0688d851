"""An open Parquet file: what its footer says, and its rows as Arrow tables. `parquet_import.py` makes chunks of it."""

from collections.abc import Generator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tqctl.formats import parquet_batches


class ParquetInput:
    """Reads the footer of `source`, which is an open pyarrow file. The caller closes that."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._metadata = pq.read_metadata(source)
        self._groups = [self._metadata.row_group(number) for number in range(self._metadata.num_row_groups)]
        self.rows = sum(group.num_rows for group in self._groups)  # Some writers leave the footer's own total wrong.
        self._file = parquet_batches.open_file(source, self._metadata)
        self.schema = self._file.schema_arrow
        # Parquet stores each member of a struct as a column of its own, a leaf. These are each column's leaves.
        self._leaves: dict[str, list[int]] = {}
        for leaf, path in enumerate(self._file.reader.column_paths):
            self._leaves.setdefault(path[0], []).append(leaf)

    def tables(self, names: list[str] | None = None, int96_unit: str = "us") -> Generator[Any, None, None]:
        """Yields the rows of these columns, or of all. The caller must close the generator, to stop its threads."""
        return parquet_batches.read_tables(self._source, self._metadata, names, int96_unit)

    def has_int96(self, name: str) -> bool:
        leaves = self._leaves.get(name, [])
        return any(self._metadata.schema.column(leaf).physical_type == "INT96" for leaf in leaves)

    def may_hold_nulls(self, name: str) -> bool:
        """Returns False only if the footer's statistics say that the column has no null at any depth."""
        for number, group in enumerate(self._groups):
            if group.num_rows <= 0:
                continue
            # If a column's entry in the footer is damaged, `group.column` ends the process. Reading a row first
            # raises an error instead.
            first_rows = self._file.iter_batches(1, [number], [name], use_threads=False)
            next(first_rows, None)
            for leaf in self._leaves[name]:
                statistics = group.column(leaf).statistics
                counts_nulls = statistics is not None and statistics.has_null_count
                if not counts_nulls or statistics.null_count:
                    return True
        return False


class NanosecondReading:
    """A second reading of the columns that hold INT96 timestamps, for `arrow_values.plain_values_with_int96`.

    Its tables end at other rows than those of the main reading, so it keeps the rows that are left over.
    """

    def __init__(self, file: ParquetInput) -> None:
        self._names = [name for name in file.schema.names if file.has_int96(name)]
        self._tables = file.tables(self._names, "ns")
        self._left_over: list[Any] = []

    def next_rows(self, rows: int) -> dict[str, Any]:
        """Returns this many further rows of each such column."""
        if not self._names:
            return {}
        while sum(map(len, self._left_over)) < rows:
            self._left_over.append(next(self._tables))
        table = pa.concat_tables(self._left_over)
        self._left_over = [table.slice(rows)]
        return {name: table[name].slice(0, rows) for name in self._names}

    def close(self) -> None:
        self._tables.close()
