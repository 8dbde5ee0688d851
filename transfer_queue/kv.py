"""The key-value calls, on the client that `init` made. Each is also offered as `async_…`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tensordict import TensorDict

from transfer_queue.checks import as_fields, as_keys, as_name, as_names
from transfer_queue.client.access import MOST_MERGED_ROWS, Described, Target
from transfer_queue.client.api import Where, encode
from transfer_queue.client.loop import both
from transfer_queue.client.steps import Op
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.layouts import Padding
from transfer_queue.codec.repeats import without_repeats
from transfer_queue.codec.tensors import DataParser, row_as_columns
from transfer_queue.errors import FieldError, InvalidRequest, WrongType, some
from transfer_queue.interface import get_client
from transfer_queue.metadata import KVBatchMeta
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.values import unwrap, wrap_tags, wrap_where

Tag = Mapping[Any, Any]


def _kv_put(
    key: str,
    partition_id: str,
    fields: Any = None,
    tag: Tag | None = None,
    data_parser: DataParser | None = None,
    *,
    timeout: float | None = None,
) -> Op[KVBatchMeta]:
    """Adds or replaces fields of one row, and merges its tag. `fields` is a dict of values or a one-row TensorDict."""
    if isinstance(fields, Mapping) and not hasattr(fields, "batch_size"):
        fields = row_as_columns(fields)
    return _kv_batch_put([key], partition_id, fields, None if tag is None else [tag], data_parser, timeout=timeout)


def _kv_batch_put(
    keys: Sequence[str],
    partition_id: str,
    fields: Any = None,
    tags: Sequence[Tag] | None = None,
    data_parser: DataParser | None = None,
    *,
    timeout: float | None = None,
) -> Op[KVBatchMeta]:
    """Adds or replaces fields of these rows, and merges their tags, all at once.

    A key may be repeated if its rows are equal. It is then written once, and is in the result once.
    """
    if isinstance(keys, set | frozenset):
        raise WrongType("keys must be in the order of their rows, so not a set")
    keys, partition = as_keys(keys), as_name(partition_id, "partition_id")
    may_merge = data_parser is None and len(keys) <= MOST_MERGED_ROWS
    access, deadline = yield from get_client().connection.open(timeout, may_merge)
    if fields is None and tags is None:
        raise InvalidRequest("Please provide at least one parameter of fields or tag.")
    batch = Batch(len(keys), {}) if fields is None else encode(fields, data_parser, len(keys), deadline)
    if batch.size != len(keys):
        raise InvalidRequest(
            f"`keys` with length {len(keys)} does not match the `fields` TensorDict with batch_size {batch.size}"
        )
    if tags is not None:
        if isinstance(tags, Mapping) or not isinstance(tags, Iterable):
            raise WrongType(f"tags must be a list with a dict for each key, not {type(tags).__name__}")
        if len(tags := list(tags)) != len(keys):
            raise InvalidRequest(f"keys with length {len(keys)} does not match length of tags {len(tags)}")
        batch.tags = wrap_tags(tags)
    batch.keys = keys
    distinct_keys = list(dict.fromkeys(keys))
    if len(distinct_keys) < len(keys):
        batch = without_repeats(batch)
    written = yield from access.put_rows(partition, batch, deadline)
    common = sorted(field for field, present in written.fields.items() if present is None or 0 not in present)
    # The store sends the tags back only if they differ from those that it was given.
    merged = written.tags or unwrap(batch.tags) or [None] * batch.size
    return KVBatchMeta(distinct_keys, [tag or {} for tag in merged], partition, common)


def _kv_batch_get(
    keys: Sequence[str] | str,
    partition_id: str,
    select_fields: Sequence[str] | str | None = None,
    *,
    strict: bool = False,
    layout: str | None = None,
    padding_value: Padding | None = None,
    device: Any = None,
    timeout: float | None = None,
) -> Op[TensorDict]:
    """These rows, in this order, with the selected fields that all of them have.

    Leaving out a field warns; with `strict`, it is an error. So is selecting a field that no row has, unless some
    other field is returned.
    """
    client = get_client()
    access, deadline = yield from client.connection.open(timeout)
    decoder = client.decoder(access, layout, padding_value, device)
    names, partition = as_keys(keys), as_name(partition_id, "partition_id")
    selected = None if select_fields is None else as_fields(select_fields)
    in_no_row: list[str] = []
    in_some_rows: list[str] = []  # for each such field, a sentence that names the keys without it

    def complete(described: Described) -> Described:
        in_no_row.clear()
        in_some_rows.clear()
        kept = {}
        for field in described if selected is None else selected:
            present = described[field][0][:, c.KIND] if field in described else c.NOTHING
            if np.count_nonzero(present) == len(names):
                kept[field] = described[field]
            elif present.any():
                lacking = [key for key, kind in zip(names, present.tolist()) if not kind]
                in_some_rows.append(_not_in(field, lacking, partition))
            elif selected is not None:
                in_no_row.append(field)
        if strict or (in_no_row and not kept):
            reasons = in_some_rows + [_not_in(field, names, partition) for field in in_no_row]
            if reasons:
                raise _not_ready(reasons)
        return kept

    target = Target([m.Selection(partition, names)])
    batch = yield from access.get(target, selected, deadline, complete, decoder.allocate)
    if not batch.columns:
        meta = yield from client._kv_retrieve_meta(names, partition, timeout=deadline.left)
        if not meta.field_schema:
            raise _not_ready(in_some_rows or [f"keys {some(names)} of {partition!r} share no field"])
    for reason in in_some_rows:
        warnings.warn(f"{reason}, so it is left out of the result", stacklevel=4)
    if in_no_row:
        # This names no keys. Python then shows it once, though a trainer selects its optional fields at every step.
        fields = ", ".join(map(repr, in_no_row))
        warnings.warn(f"selected fields that none of the rows has are left out of the result: {fields}", stacklevel=4)
    return decoder.decode(batch)


def _not_in(field: str, keys: list[str], partition: str) -> str:
    return f"field {field!r} is not in keys {some(keys)} of {partition!r}"


def _not_ready(reasons: list[str]) -> FieldError:
    return FieldError(f"Some fields are not ready in all the requested keys: {'; '.join(reasons)}")


def _kv_batch_get_by_meta(
    meta: KVBatchMeta, select_fields: Sequence[str] | str | None = None, **options: Any
) -> Op[TensorDict]:
    """Reads the meta's keys and fields, or some of those fields. `options` are those of `kv_batch_get`."""
    if not isinstance(meta, KVBatchMeta):
        raise WrongType(f"meta must be a KVBatchMeta, not {type(meta).__name__}")
    if meta.partition_id is None:
        raise InvalidRequest("Must provide partition_id in the input KVBatchMeta.")
    fields = meta.fields if select_fields is None else as_fields(select_fields)
    if unknown := [field for field in fields or () if field not in (meta.fields or ())]:
        raise FieldError(
            f"Some fields assigned in select_fields not found in the metadata: {some(unknown)}; it has {meta.fields}"
        )
    return _kv_batch_get(meta.keys, meta.partition_id, fields, **options)


def _kv_list(partition_id: str | None = None, **options: Any) -> Op[dict[str, dict[str, dict[Any, Any]]]]:
    """`{partition: {key: tag}}`, oldest key first. It takes `where=`, `prefix=`, `limit=` and `timeout=`."""
    return get_client()._kv_list(partition_id, **options)


def _kv_clear(
    keys: Sequence[str] | str | None = None,
    partition_id: str | None = None,
    *,
    where: Where = None,
    timeout: float | None = None,
) -> Op[None]:
    """Removes these keys, those of them that match `where`, or with no keys all rows that match."""
    if keys is None and not where:
        raise InvalidRequest("kv_clear needs keys or a where; clear_partition removes everything")
    rows = m.Selection(as_name(partition_id, "partition_id"), None if keys is None else as_names(keys, "key"))
    yield from get_client().connection.call(m.Clear([rows], wrap_where(where)), m.Amount, timeout)


def _kv_wait(
    keys: Sequence[str] | str,
    partition_id: str,
    fields: Sequence[str] | str | None = None,
    where: Where = None,
    *,
    timeout: float | None = None,
) -> Op[KVBatchMeta]:
    """Waits until all these keys exist, have the fields, and have tags that match."""
    names, partition = list(dict.fromkeys(as_keys(keys))), as_name(partition_id, "partition_id")
    request = m.AwaitRows(partition, names, as_fields(fields or []), wrap_where(where))
    rows: m.Rows = yield from get_client().connection.call(request, m.Rows, timeout)
    common = sorted(field for field, cells in rows.columns.items() if c.unpack(cells)[:, c.KIND].all())
    return KVBatchMeta(names, [tag or {} for tag in rows.tags or ()], partition, common)


kv_put, async_kv_put = both(_kv_put)
kv_batch_put, async_kv_batch_put = both(_kv_batch_put)
kv_batch_get, async_kv_batch_get = both(_kv_batch_get)
kv_batch_get_by_meta, async_kv_batch_get_by_meta = both(_kv_batch_get_by_meta)
kv_list, async_kv_list = both(_kv_list)
kv_clear, async_kv_clear = both(_kv_clear)
kv_wait, async_kv_wait = both(_kv_wait)
