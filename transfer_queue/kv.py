"""The key-value calls, which name rows by their keys and use the client that `init` made.

Each call is written once, as an operation such as `_kv_put`. The end of the file makes `kv_put` and `async_kv_put` from
that.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tensordict import TensorDict

from transfer_queue.checks import as_fields, as_keys, as_name
from transfer_queue.client.clearing import clear_request
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.asynchronous import both
from transfer_queue.client.drivers.steps import Op
from transfer_queue.client.get import LocatedColumns, get
from transfer_queue.client.put import MOST_MERGED_ROWS, put_rows
from transfer_queue.client.row_set import RowSet
from transfer_queue.client.takes import Where
from transfer_queue.client.tensordicts import encode, make_decoder
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.decode import Padding
from transfer_queue.codec.encode import DataParser, row_as_columns
from transfer_queue.codec.repeats import without_repeats
from transfer_queue.errors import FieldError, InvalidRequest, WrongType, some
from transfer_queue.interface import get_client
from transfer_queue.metadata import KVBatchMeta
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.tags import unwrap, wrap_tags
from transfer_queue.protocol.where import wrap_where

Tag = Mapping[Any, Any]

# A warning's frames are `_FieldChooser.warn`, the operation, its driver, the public call, and then the caller.
_CALLERS_FRAME = 5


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
    is_tensordict = hasattr(fields, "batch_size")
    if isinstance(fields, Mapping) and not is_tensordict:
        fields = row_as_columns(fields)
    tags = None
    if tag is not None:
        tags = [tag]
    return _kv_batch_put([key], partition_id, fields, tags, data_parser, timeout=timeout)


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
    keys = as_keys(keys)
    partition = as_name(partition_id, "partition_id")
    may_merge = data_parser is None and len(keys) <= MOST_MERGED_ROWS
    session, deadline = yield from get_client().connection.open(timeout, may_merge)
    batch = _keyed_batch(keys, fields, tags, data_parser, deadline)
    distinct_keys = list(dict.fromkeys(keys))
    if len(distinct_keys) < len(keys):
        batch = without_repeats(batch)

    written = yield from put_rows(session, partition, batch, deadline)
    # The controller sends the tags back only if they differ from those that it was given.
    stored_tags = written.tags or unwrap(batch.tags) or [None] * batch.size
    return KVBatchMeta(distinct_keys, [tag or {} for tag in stored_tags], partition, _fields_in_every_row(written))


def _keyed_batch(keys: list[str], fields: Any, tags: Any, parser: DataParser | None, deadline: Deadline) -> Batch:
    """Encodes the fields and tags, and checks that there is one row of each for every key."""
    if fields is None and tags is None:
        raise InvalidRequest("Please provide at least one parameter of fields or tag.")
    if fields is None:
        batch = Batch(len(keys), {})
    else:
        batch = encode(fields, parser, len(keys), deadline)
    if batch.size != len(keys):
        raise InvalidRequest(
            f"`keys` with length {len(keys)} does not match the `fields` TensorDict with batch_size {batch.size}"
        )
    if tags is not None:
        batch.tags = _as_tags(tags, len(keys))
    batch.keys = keys
    return batch


def _as_tags(tags: Any, count: int) -> list[m.Tag]:
    if isinstance(tags, Mapping) or not isinstance(tags, Iterable):
        raise WrongType(f"tags must be a list with a dict for each key, not {type(tags).__name__}")
    tags = list(tags)
    if len(tags) != count:
        raise InvalidRequest(f"keys with length {count} does not match length of tags {len(tags)}")
    return wrap_tags(tags)


def _fields_in_every_row(written: m.Written) -> list[str]:
    return sorted(field for field, present in written.fields.items() if present is None or 0 not in present)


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
    session, deadline = yield from client.connection.open(timeout)
    decoder = make_decoder(session, layout, padding_value, device)
    keys = as_keys(keys)
    partition = as_name(partition_id, "partition_id")
    selected = None
    if select_fields is not None:
        selected = as_fields(select_fields)

    chooser = _FieldChooser(keys, partition, selected, strict)
    rows = RowSet([m.Selection(partition, keys)])
    batch = yield from get(session, rows, selected, deadline, chooser.choose, decoder.allocate)
    if not batch.columns:
        # An empty result is right only if the rows do share some field, and the caller did not select it.
        meta = yield from client._kv_retrieve_meta(keys, partition, timeout=deadline.left)
        if not meta.field_schema:
            raise _not_ready(chooser.partly_missing or [f"keys {some(keys)} of {partition!r} share no field"])
    chooser.warn()
    return decoder.decode(batch)


class _FieldChooser:
    """Decides which fields a `kv_batch_get` returns, and remembers why it left out the others."""

    def __init__(self, keys: list[str], partition: str, selected: list[str] | None, strict: bool) -> None:
        self._keys = keys
        self._partition = partition
        self._selected = selected
        self._strict = strict
        self.partly_missing: list[str] = []  # For each field that only some rows have, a sentence that names the rest.
        self._wholly_missing: list[str] = []  # The selected fields that no row has.

    def choose(self, located: LocatedColumns) -> LocatedColumns:
        """Returns the fields that every row has. A get that starts again calls this again."""
        self.partly_missing = []
        self._wholly_missing = []
        candidates = self._selected
        if candidates is None:
            candidates = list(located)

        chosen = {}
        for field in candidates:
            kinds = c.NOTHING
            if field in located:
                kinds = located[field].kinds
            if np.count_nonzero(kinds) == len(self._keys):
                chosen[field] = located[field]
            else:
                self._note_missing(field, kinds)

        is_nothing_left = bool(self._wholly_missing) and not chosen
        if self._strict or is_nothing_left:
            self._raise_if_any_is_missing()
        return chosen

    def _note_missing(self, field: str, kinds: c.Ints) -> None:
        if kinds.any():
            lacking = [key for key, kind in zip(self._keys, kinds.tolist()) if not kind]
            self.partly_missing.append(self._not_in(field, lacking))
        elif self._selected is not None:
            self._wholly_missing.append(field)

    def _raise_if_any_is_missing(self) -> None:
        reasons = self.partly_missing + [self._not_in(field, self._keys) for field in self._wholly_missing]
        if reasons:
            raise _not_ready(reasons)

    def warn(self) -> None:
        for reason in self.partly_missing:
            warnings.warn(f"{reason}, so it is left out of the result", stacklevel=_CALLERS_FRAME)
        if self._wholly_missing:
            # This names no keys. So Python shows it only once, though a trainer selects optional fields at every step.
            fields = ", ".join(map(repr, self._wholly_missing))
            message = f"selected fields that none of the rows has are left out of the result: {fields}"
            warnings.warn(message, stacklevel=_CALLERS_FRAME)

    def _not_in(self, field: str, keys: list[str]) -> str:
        return f"field {field!r} is not in keys {some(keys)} of {self._partition!r}"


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
    if select_fields is None:
        return _kv_batch_get(meta.keys, meta.partition_id, meta.fields, **options)
    fields = as_fields(select_fields)
    unknown = [field for field in fields if field not in (meta.fields or ())]
    if unknown:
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
    request = clear_request(as_name(partition_id, "partition_id"), keys, where)
    yield from get_client().connection.call(request, m.Amount, timeout)


def _kv_wait(
    keys: Sequence[str] | str,
    partition_id: str,
    fields: Sequence[str] | str | None = None,
    where: Where = None,
    *,
    timeout: float | None = None,
) -> Op[KVBatchMeta]:
    """Waits until all these keys exist, have the fields, and have tags that match."""
    distinct_keys = list(dict.fromkeys(as_keys(keys)))
    partition = as_name(partition_id, "partition_id")
    request = m.AwaitRows(partition, distinct_keys, as_fields(fields or []), wrap_where(where))
    rows: m.Rows = yield from get_client().connection.call(request, m.Rows, timeout)
    common = sorted(field for field, cells in rows.columns.items() if c.unpack(cells)[:, c.KIND].all())
    return KVBatchMeta(distinct_keys, [tag or {} for tag in rows.tags or ()], partition, common)


kv_put, async_kv_put = both(_kv_put)
kv_batch_put, async_kv_batch_put = both(_kv_batch_put)
kv_batch_get, async_kv_batch_get = both(_kv_batch_get)
kv_batch_get_by_meta, async_kv_batch_get_by_meta = both(_kv_batch_get_by_meta)
kv_list, async_kv_list = both(_kv_list)
kv_clear, async_kv_clear = both(_kv_clear)
kv_wait, async_kv_wait = both(_kv_wait)
