"""Between the controller's replies and BatchMeta."""

from collections.abc import Collection
from typing import Any

import numpy as np

from transfer_queue.client.access import Target
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.layouts import schema_of
from transfer_queue.codec.tensors import columns_of, empty_column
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
    """A put of no rows stores nothing, so its meta carries the columns' dtypes and shapes."""
    columns = {field: empty_column(value) for field, value in columns_of(data)[0].items() if field in fields}
    return BatchMeta([], [], {f: describe_column(column) | {_EMPTY_COLUMN: column} for f, column in columns.items()})


def empty_columns(meta: BatchMeta) -> dict[str, Any]:
    return {f: schema[_EMPTY_COLUMN] for f, schema in sorted(meta.field_schema.items()) if _EMPTY_COLUMN in schema}


def target_of(meta: BatchMeta) -> Target:
    target = Target.of_ids(meta.global_indexes, meta.partition_ids, meta.epoch)
    if meta.grants:
        target.leases = sorted(meta.grants.leases)
    return target


def batch_meta(rows: m.Rows, taken: bool = False, common_only: bool = False) -> BatchMeta:
    """A row is ready if it was taken, or has all of the meta's fields. `common_only` drops those that a row lacks."""
    ids = c.ints(rows.ids).tolist()
    if not ids:
        return BatchMeta()
    schema, ready = {}, np.ones(len(ids), np.int8)
    for field, packed in rows.columns.items():
        cells = c.unpack(packed)
        if not taken and not (present := cells[:, c.KIND] != c.ABSENT).all():
            if common_only:
                continue
            ready &= present
        schema[field] = schema_of(cells, packed.varying)
    status = ready if schema or taken else None
    meta = BatchMeta(
        ids,
        [rows.partition] * len(ids),
        schema,
        status,
        None,
        rows.tags if any(rows.tags or ()) else None,
        epoch=rows.epoch,
    )
    meta.mark_tags_stored()
    if rows.lease is not None:
        meta.grants = Grants(leases=frozenset([rows.lease]))
    elif rows.receipt is not None:
        meta.grants = Grants(receipts=frozenset([rows.receipt]))
    return meta


def note_written(meta: BatchMeta, batch: Batch, written: list[m.Written]) -> BatchMeta:
    for field, column in batch.columns.items():
        meta.field_schema[field] = schema_of(column.cells, max(part.varying.get(field, 0) for part in written))
    meta.production_status = np.ones(meta.size, np.int8)
    return meta
