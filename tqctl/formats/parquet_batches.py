"""Decodes a Parquet file in batches of about `BATCH_BYTES`.

The footer doesn't tell how large the rows are: a prompt that thousands of them share is stored once. So rows whose
size varies are decoded a few at a time, measured, and gathered into batches.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tqctl.formats.arrow_values import decoded_size, has_dictionary
from tqctl.formats.common import BATCH_BYTES, BATCH_ROWS

_ROWS_AT_A_TIME = 64  # of those whose size varies
_THREADS = 2
_BATCHES_AHEAD = 8  # of each thread


class Span(NamedTuple):
    """A run of row groups that is worth a thread."""

    groups: list[int]
    batch_rows: int  # the most that a batch should have, going by the footer


def open_file(source: Any, metadata: Any, int96_unit: str = "us") -> Any:
    # Without a buffer size, or with pre-buffering, a whole row group is held in memory.
    return pq.ParquetFile(
        source,
        metadata=metadata,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


def tables(
    source: Any, metadata: Any, names: list[str] | None = None, int96_unit: str = "us"
) -> Generator[Any, None, None]:
    """The rows in order, as Arrow tables, while threads decode those that follow."""
    spans = [_tables_of_span(source, metadata, span, names, int96_unit) for span in _spans(metadata)]
    with ExitStack() as stack:
        lanes = [_Lane(spans[number::_THREADS], stack) for number in range(_THREADS)]
        for lane in islice(cycle(lanes), len(spans)):
            while (table := lane.take()) is not None:
                yield table


class _Lane:
    """A thread that decodes some spans, one after the other. None marks the end of each."""

    def __init__(self, spans: list[Iterator[Any]], stack: ExitStack) -> None:
        self._thread = ThreadPoolExecutor(1)
        stack.callback(self._thread.shutdown, cancel_futures=True)
        self._tables = chain.from_iterable(chain(span, [None]) for span in spans)
        self._ahead: deque[Future[Any]] = deque()
        for _ in range(_BATCHES_AHEAD):
            self._ask()

    def _ask(self) -> None:
        self._ahead.append(self._thread.submit(next, self._tables, None))

    def take(self) -> Any:
        self._ask()
        return self._ahead.popleft().result()


def _spans(metadata: Any) -> Iterator[Span]:
    groups = []
    span_size = 0
    batch_rows = BATCH_ROWS
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        if group.num_rows <= 0:
            continue
        group_size = max(group.total_byte_size, 8 * group.num_columns * group.num_rows)
        groups.append(number)
        span_size += group_size
        batch_rows = min(batch_rows, 1 + BATCH_BYTES * group.num_rows // max(group_size, 1))
        if span_size >= 4 * BATCH_BYTES:
            yield Span(groups, batch_rows)
            groups = []
            span_size = 0
            batch_rows = BATCH_ROWS
    if groups:
        yield Span(groups, batch_rows)


def _tables_of_span(source: Any, metadata: Any, span: Span, names: list[str] | None, int96_unit: str) -> Iterator[Any]:
    gathered: list[Any] = []
    rows = 0
    size = 0
    for piece, piece_size in _pieces(open_file(source, metadata, int96_unit), span, names):
        if gathered and (rows + len(piece) > span.batch_rows or size + piece_size > BATCH_BYTES):
            yield pa.Table.from_batches(gathered)
            gathered = []
            rows = 0
            size = 0
        gathered.append(piece)
        rows += len(piece)
        size += piece_size
    if gathered:
        yield pa.Table.from_batches(gathered)


def _pieces(file: Any, span: Span, names: list[str] | None) -> Iterator[tuple[Any, int]]:
    """Record batches that are no larger than a batch, or else are one row, each with its size."""
    kinds = file.schema_arrow.types
    rows = span.batch_rows
    if not all(map(pa.types.is_primitive, kinds)):
        rows = min(rows, _ROWS_AT_A_TIME)
    # Arrow can't give a dictionary inside a list or a struct in a piece that straddles two row groups.
    runs = [span.groups]
    if any(map(has_dictionary, kinds)):
        runs = [[group] for group in span.groups]
    for groups in runs:
        for piece in file.iter_batches(rows, groups, names, use_threads=False):
            yield from _halved(piece)


def _halved(piece: Any) -> Iterator[tuple[Any, int]]:
    size = sum(map(decoded_size, piece.columns))
    if size <= BATCH_BYTES or len(piece) == 1:
        # A piece also keeps alive its own copy of a whole dictionary, or the other half of what it was cut from.
        yield piece, max(size, piece.get_total_buffer_size())
    else:
        half = len(piece) // 2
        yield from _halved(piece.slice(0, half))
        yield from _halved(piece.slice(half))
