"""Decodes a Parquet file into Arrow tables of about `BATCH_BYTES`, each of which becomes one batch.

The footer doesn't tell how large the rows are: a prompt that thousands of them share is stored once. So rows whose
size varies are decoded a few at a time, in pieces, which are measured and gathered into tables.

The file's row groups are divided into spans, and the spans are dealt in turn to threads that decode ahead.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tqctl.formats.arrow_types import has_dictionary
from tqctl.formats.arrow_values import NUMBER_BYTES, decoded_size
from tqctl.formats.chunks import BATCH_BYTES, BATCH_ROWS

_ROWS_PER_PIECE = 64  # This applies to rows whose size varies.
_SPAN_BYTES = 4 * BATCH_BYTES
_READ_BUFFER_BYTES = 1 << 20
_THREADS = 2
_TABLES_AHEAD = 8  # This is how far each thread decodes ahead of the reader.


@dataclass
class _RowGroupSpan:
    """Consecutive row groups that together are large enough to be worth handing to a thread."""

    groups: list[int] = field(default_factory=list)
    size: int = 0
    batch_rows: int = BATCH_ROWS  # The most rows that a table should have, going by the footer.


def open_file(source: Any, metadata: Any, int96_unit: str = "us") -> Any:
    # Without a buffer size, or with pre-buffering, a whole row group is held in memory.
    return pq.ParquetFile(
        source,
        metadata=metadata,
        buffer_size=_READ_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


def read_tables(
    source: Any, metadata: Any, names: list[str] | None = None, int96_unit: str = "us"
) -> Generator[Any, None, None]:
    """Yields the rows in order, while threads decode those that follow. `names` chooses columns; None means all."""
    spans = [_tables_of_span(source, metadata, span, names, int96_unit) for span in _spans(metadata)]
    with ExitStack() as stack:
        threads = [_DecodingThread(spans[number::_THREADS], stack) for number in range(_THREADS)]
        for thread in islice(cycle(threads), len(spans)):
            yield from thread.next_span()


class _DecodingThread:
    """A thread that decodes some spans, one after the other, and stays a few tables ahead of the reader."""

    def __init__(self, spans: list[Iterator[Any]], stack: ExitStack) -> None:
        self._executor = ThreadPoolExecutor(1)
        stack.callback(self._executor.shutdown, cancel_futures=True)
        # None marks the end of each span.
        self._tables = chain.from_iterable(chain(span, [None]) for span in spans)
        self._ahead: deque[Future[Any]] = deque()
        for _ in range(_TABLES_AHEAD):
            self._ask_for_table()

    def next_span(self) -> Iterator[Any]:
        """Yields the tables of this thread's next span."""
        while True:
            self._ask_for_table()
            table = self._ahead.popleft().result()
            if table is None:
                return
            yield table

    def _ask_for_table(self) -> None:
        self._ahead.append(self._executor.submit(next, self._tables, None))


def _spans(metadata: Any) -> Iterator[_RowGroupSpan]:
    span = _RowGroupSpan()
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        if group.num_rows <= 0:
            continue
        # The footer's size is that of the encoded values, which can be far less than they take when decoded.
        size = max(group.total_byte_size, NUMBER_BYTES * group.num_columns * group.num_rows, 1)
        rows_that_fit = 1 + BATCH_BYTES * group.num_rows // size
        span.groups.append(number)
        span.size += size
        span.batch_rows = min(span.batch_rows, rows_that_fit)
        if span.size >= _SPAN_BYTES:
            yield span
            span = _RowGroupSpan()
    if span.groups:
        yield span


def _tables_of_span(
    source: Any, metadata: Any, span: _RowGroupSpan, names: list[str] | None, int96_unit: str
) -> Iterator[Any]:
    """Gathers the span's pieces into tables."""
    gathered: list[Any] = []
    rows = 0
    size = 0
    for piece, piece_size in _pieces(open_file(source, metadata, int96_unit), span, names):
        fits = rows + len(piece) <= span.batch_rows and size + piece_size <= BATCH_BYTES
        if gathered and not fits:
            yield pa.Table.from_batches(gathered)
            gathered = []
            rows = 0
            size = 0
        gathered.append(piece)
        rows += len(piece)
        size += piece_size
    if gathered:
        yield pa.Table.from_batches(gathered)


def _pieces(file: Any, span: _RowGroupSpan, names: list[str] | None) -> Iterator[tuple[Any, int]]:
    """Yields the span's rows in pieces, each with its size. Only a piece of one row can exceed `BATCH_BYTES`."""
    arrow_types = file.schema_arrow.types
    rows = span.batch_rows
    if not all(map(pa.types.is_primitive, arrow_types)):
        rows = min(rows, _ROWS_PER_PIECE)
    # Arrow can't give a dictionary inside a list or a struct in a piece that straddles two row groups.
    runs = [span.groups]
    if any(map(has_dictionary, arrow_types)):
        runs = [[group] for group in span.groups]
    for groups in runs:
        for piece in file.iter_batches(rows, groups, names, use_threads=False):
            yield from _halved(piece)


def _halved(piece: Any) -> Iterator[tuple[Any, int]]:
    """Cuts a piece in halves until each part is small enough, and yields the parts with their sizes."""
    size = sum(map(decoded_size, piece.columns))
    if size <= BATCH_BYTES or len(piece) == 1:
        # A piece also keeps alive its own copy of a whole dictionary, or the other half of what it was cut from.
        yield piece, max(size, piece.get_total_buffer_size())
    else:
        half = len(piece) // 2
        yield from _halved(piece.slice(0, half))
        yield from _halved(piece.slice(half))
