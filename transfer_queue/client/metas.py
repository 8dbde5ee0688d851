"""Makes a BatchMeta from the controller's replies, and the rows of a request from a BatchMeta."""

from collections.abc import Collection
from typing import Any

import numpy as np

from transfer_queue.client.row_set import RowSet
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.encode import columns_of, empty_column
from transfer_queue.codec.schema import schema_of
from transfer_queue.errors import WrongType
from transfer_queue.metadata import BatchMeta, Grants
from transfer_queue.metadata.schema import describe_column
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m

_EMPTY_COLUMN = "empty_column"


def as_meta(meta: Any) -> BatchMeta:
    if not isinstance(meta, BatchMeta):
        raise WrongType(f"metadata must be a BatchMeta, not {type(meta).__name__}")
    return meta


def empty_meta(data: Any, fields: Collection[str]) -> BatchMeta:
    """The result of a put of no rows. Nothing is stored, so the meta itself carries an empty column of each field."""
    values, _ = columns_of(data)
    schema = {}
    for field, value in values.items():
        if field in fields:
            column = empty_column(value)
            schema[field] = describe_column(column) | {_EMPTY_COLUMN: column}
    return BatchMeta([], [], schema)


def empty_columns(meta: BatchMeta) -> dict[str, Any]:
    """The columns that `empty_meta` put in this meta, if it made it."""
    columns = {}
    for field, schema in sorted(meta.field_schema.items()):
        if _EMPTY_COLUMN in schema:
            columns[field] = schema[_EMPTY_COLUMN]
    return columns


def rows_of(meta: BatchMeta) -> RowSet:
    rows = RowSet.of_ids(meta.global_indexes, meta.partition_ids, meta.epoch)
    if meta.grants:
        rows.leases = sorted(meta.grants.leases)
    return rows


def batch_meta(rows: m.Rows, taken: bool = False, common_only: bool = False) -> BatchMeta:
    """The meta of these rows. A row counts as ready if it was taken, or if it has all of the meta's fields.

    With `common_only`, the meta has only the fields that every row has.
    """
    ids = c.ints(rows.ids).tolist()
    if not ids:
        return BatchMeta()

    schema = {}
    ready = np.ones(len(ids), np.int8)
    for field, packed in rows.columns.items():
        cells = c.unpack(packed)
        if not taken:
            present = cells[:, c.KIND] != c.ABSENT
            if common_only and not present.all():
                continue
            ready &= present
        schema[field] = schema_of(cells, packed.varying)

    status = None
    if schema or taken:
        status = ready
    tags = None
    if any(rows.tags or ()):
        tags = rows.tags
    meta = BatchMeta(ids, [rows.partition] * len(ids), schema, status, custom_meta=tags, epoch=rows.epoch)
    meta.mark_tags_stored()
    meta.grants = _grants_of(rows)
    return meta


def _grants_of(rows: m.Rows) -> Grants | None:
    if rows.lease is not None:
        return Grants(leases=frozenset([rows.lease]))
    if rows.receipt is not None:
        return Grants(receipts=frozenset([rows.receipt]))
    return None


def note_written(meta: BatchMeta, batch: Batch, written: list[m.Written]) -> None:
    """Adds to the meta the fields that have just been put to its rows."""
    for field, column in batch.columns.items():
        varying = max(part.varying.get(field, 0) for part in written)
        meta.field_schema[field] = schema_of(column.cells, varying)
    meta.production_status = np.ones(meta.size, np.int8)
