"""Where a caller's TensorDicts meet the client's columns of bytes. `codec` does the converting itself."""

import functools
import time
from typing import Any

from tensordict import TensorDict

from transfer_queue.checks import as_name
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.steps import Op
from transfer_queue.client.get import LocatedColumns, get
from transfer_queue.client.metas import empty_columns, rows_of
from transfer_queue.client.session import Session
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.decode import Decoder, Padding
from transfer_queue.codec.encode import DataParser, encode_batch
from transfer_queue.errors import InvalidRequest, StorageKeyNotFoundError, some
from transfer_queue.metadata import BatchMeta
from transfer_queue.protocol.limits import MAX_FIELDS


def encode(data: Any, parser: DataParser | None, size: int | None, deadline: Deadline) -> Batch:
    """Turns a put's data into columns of bytes. The time that this takes does not count against the deadline."""
    started = time.monotonic()
    batch = encode_batch(data, parser, size)
    deadline.excuse(started)
    if len(batch.columns) > MAX_FIELDS:
        raise InvalidRequest(f"a put has {len(batch.columns):,} fields; the limit is {MAX_FIELDS:,}")
    batch.columns = {as_name(field, "a field's name"): column for field, column in batch.columns.items()}
    return batch


def make_decoder(
    session: Session, layout: str | None = None, padding_value: Padding | None = None, device: Any = None
) -> Decoder:
    """A decoder with a get's options, and the client's settings for those that were not given."""
    settings = session.settings
    if layout is None:
        layout = settings.layout
    if padding_value is None:
        padding_value = settings.padding_value
    return Decoder(layout, padding_value, device, settings.ragged_axis)


def read_meta(session: Session, meta: BatchMeta, decoder: Decoder, deadline: Deadline) -> Op[TensorDict]:
    """Gets the meta's fields of the meta's rows. Every row must have every one of them."""
    fields = meta.field_names
    if not meta.size or not fields:
        return decoder.empty(empty_columns(meta))
    require_all = functools.partial(_require_all, meta, fields)
    batch = yield from get(session, rows_of(meta), fields, deadline, require_all, decoder.allocate)
    return decoder.decode(batch)


def _require_all(meta: BatchMeta, fields: list[str], located: LocatedColumns) -> LocatedColumns:
    for field in fields:
        if field not in located:
            lacking = list(range(meta.size))
        elif not located[field].kinds.all():
            lacking = (located[field].kinds == 0).nonzero()[0].tolist()
        else:
            continue
        row_ids = [meta.global_indexes[position] for position in lacking]
        partition = meta.partition_ids[lacking[0]]
        raise StorageKeyNotFoundError(f"field {field!r} not found in rows {some(row_ids)} of {partition!r}")
    return located
