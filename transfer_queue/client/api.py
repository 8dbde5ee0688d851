"""The public client.

Each call is written once, as an operation such as `_put`. The end of the class makes `put` and `async_put` from that.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from transfer_queue.checks import as_batch_size, as_fields, as_ids, as_keys, as_limit, as_name, as_names
from transfer_queue.client import handwired
from transfer_queue.client.connection import Connection
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.asynchronous import both, drive
from transfer_queue.client.drivers.blocking import run
from transfer_queue.client.drivers.steps import Marker, Op
from transfer_queue.client.metas import as_meta, batch_meta, empty_meta, note_written, rows_of
from transfer_queue.client.put import put, put_rows
from transfer_queue.client.row_set import RowSet
from transfer_queue.client.session import Session
from transfer_queue.client.takes import Lease, Where, describe_take, take, take_lease
from transfer_queue.client.tensordicts import encode, make_decoder, read_meta
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.decode import Padding
from transfer_queue.codec.encode import DataParser
from transfer_queue.errors import InvalidRequest
from transfer_queue.metadata import BatchMeta
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import ZMQServerInfo
from transfer_queue.protocol.limits import MAX_BATCH_SIZE, MAX_PUT_ROWS
from transfer_queue.protocol.tags import wrap_tags
from transfer_queue.protocol.where import wrap_where

RowFlags = (
    tuple[torch.Tensor, torch.Tensor] | tuple[None, None]
)  # Row ids and flags, or Nones if there is no partition.

_LONGEST_CLIENT_NAME = 200


class AsyncTransferQueueClient:
    """One client may be shared by threads and event loops, and keeps working after `fork`."""

    def __init__(
        self,
        client_id: str,
        controller_info: ZMQServerInfo,
        zmq_io_threads: int | None = None,
        zmq_max_sockets: int | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are any of the `client.*` keys. The two ZMQ arguments are accepted and not needed."""
        if not isinstance(controller_info, ZMQServerInfo):
            raise InvalidRequest(f"controller_info must come from process_zmq_server_info, not {controller_info!r}")
        self.client_id = client_id
        self.controller_info = controller_info
        self._explicit_settings = handwired.checked_settings(settings)
        name = str(client_id)[:_LONGEST_CLIENT_NAME]
        self.connection = Connection(controller_info.endpoint, name, {"layout": "auto", **self._explicit_settings})

    def initialize_storage_manager(self, manager_type: str, config: Any) -> None:
        """Introduces the units in `config` to the controller. Any number of clients may repeat it."""
        self.connection.override(handwired.client_settings(manager_type, config) | self._explicit_settings)
        run(handwired.introduce_units(self.connection, config))

    def close(self) -> None:
        self.connection.close()

    # Writing

    def _put(
        self,
        data: Any,
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        data_parser: DataParser | None = None,
        *,
        timeout: float | None = None,
    ) -> Op[BatchMeta]:
        """Adds rows to a partition or, with `metadata`, adds or replaces fields on those rows."""
        if metadata is None and partition_id is None:
            raise InvalidRequest("partition_id must be provided if metadata is not given")
        may_merge = metadata is None and data_parser is None
        session, deadline = yield from self.connection.open(timeout, may_merge)

        if metadata is not None:
            batch = encode(data, data_parser, as_meta(metadata).size, deadline)
            if batch.size != metadata.size:
                raise InvalidRequest(f"the data has {batch.size} rows, but the metadata has {metadata.size}")
            yield from _update_rows(session, metadata, batch, deadline)
            return metadata

        batch = encode(data, data_parser, None, deadline)
        partition = as_name(partition_id, "partition_id")
        if not batch.size:
            return empty_meta(data, batch.columns)
        written = yield from put_rows(session, partition, batch, deadline)
        meta = BatchMeta(c.ints(written.ids).tolist(), [partition] * batch.size, epoch=written.epoch)
        note_written(meta, batch, [written])
        return meta

    def _set_custom_meta(self, metadata: BatchMeta, *, timeout: float | None = None) -> Op[None]:
        """Merges into the rows' tags the keys that have changed since the metadata was fetched."""
        session, deadline = yield from self.connection.open(timeout)
        yield from _update_rows(session, metadata, Batch(as_meta(metadata).size, {}), deadline)

    # Taking

    def _get_meta(
        self,
        data_fields: Sequence[str],
        batch_size: int,
        partition_id: str,
        mode: str = "fetch",
        task_name: str | None = None,
        sampling_config: Mapping[str, Any] | None = None,
        *,
        where: Where = None,
        timeout: float | None = None,
    ) -> Op[BatchMeta]:
        """Takes rows that have these fields and that the task has not had, waiting until there are enough.

        `force_fetch` lists all rows instead, and consumes none. `insert` reserves new, empty rows.
        """
        if mode == "fetch":
            request = describe_take(data_fields, batch_size, partition_id, task_name, sampling_config, where)
            return (yield from take(self.connection, request, timeout))
        fields = as_fields(data_fields)
        partition = as_name(partition_id, "partition_id")
        if mode == "force_fetch":
            return (yield from self._list_rows(partition, fields, where, timeout))
        if mode == "insert" and where is None:
            return (yield from self._insert_rows(partition, fields, as_batch_size(batch_size, MAX_PUT_ROWS), timeout))
        raise InvalidRequest(f"mode must be fetch, force_fetch or insert (which takes no where), not {mode!r}")

    def _list_rows(self, partition: str, fields: list[str], where: Where, timeout: float | None) -> Op[BatchMeta]:
        all_rows = m.Selection(partition)
        request = m.Locate([all_rows], fields, with_extents=False, with_labels=True, where=wrap_where(where))
        located: m.Located = yield from self.connection.call(request, m.Located, timeout)
        return batch_meta(located.rows[0])

    def _insert_rows(self, partition: str, fields: list[str], count: int, timeout: float | None) -> Op[BatchMeta]:
        commit = m.Commit([m.Put(m.Selection(partition), count)])
        (written,) = yield from self.connection.call(commit, list[m.Written], timeout)
        absent_cells = c.pack(np.zeros((count, c.SHAPE), np.int64))
        return batch_meta(m.Rows(partition, written.epoch, written.ids, dict.fromkeys(fields, absent_cells)))

    def _consume(
        self,
        data_fields: Sequence[str],
        batch_size: int,
        partition_id: str,
        task_name: str,
        sampling_config: Mapping[str, Any] | None = None,
        *,
        where: Where = None,
        max_attempts: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Op[Lease]:
        """Takes and reads a batch under a lease: `with client.consume(...) as (batch, meta)`.

        Leaving normally acknowledges the rows. After an exception, or the death of this process, they are handed out
        again, until they have had `max_attempts`. `options` are those of `get_data`.
        """
        request = describe_take(data_fields, batch_size, partition_id, task_name, sampling_config, where)
        session, deadline = yield from self.connection.open(timeout)
        if max_attempts is None:
            max_attempts = session.settings.max_attempts
        request.lease = True
        request.wait = True
        request.max_attempts = as_limit(1, "max_attempts", max_attempts, MAX_BATCH_SIZE)
        return (yield from take_lease(session, request, deadline, **options))

    @contextlib.contextmanager
    @functools.wraps(_consume, assigned=["__doc__"])
    def consume(self, *args: Any, **kwargs: Any) -> Iterator[tuple[TensorDict, BatchMeta]]:
        lease = run(self._consume(*args, **kwargs))
        try:
            yield lease.batch, lease.meta
        except BaseException as error:
            lease.give_back(error)
            raise
        run(lease.acknowledge())

    @contextlib.asynccontextmanager
    @functools.wraps(_consume, assigned=["__doc__"])
    async def async_consume(self, *args: Any, **kwargs: Any) -> AsyncIterator[tuple[TensorDict, BatchMeta]]:
        lease = await drive(self._consume(*args, **kwargs))
        try:
            yield lease.batch, lease.meta
            await drive(lease.acknowledge())
        except BaseException as error:
            lease.give_back(error)
            raise

    # Reading

    def _get_data(
        self,
        metadata: BatchMeta,
        *,
        layout: str | None = None,
        padding_value: Padding | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> Op[TensorDict]:
        """The current values of the metadata's fields and rows, in that order."""
        session, deadline = yield from self.connection.open(timeout)
        decoder = make_decoder(session, layout, padding_value, device)
        batch = yield from read_meta(session, as_meta(metadata), decoder, deadline)
        if metadata.grants and metadata.grants.receipts:
            # The controller may clear these rows once it hears that they were read. So it is told only when the caller
            # is sure to get them.
            ids = np.array(metadata.global_indexes, np.int64).tobytes()
            has_read = m.HasRead(sorted(metadata.grants.receipts), ids, metadata.field_names, metadata.epoch)
            yield Marker.HANDOVER
            session.notify(has_read)
        return batch

    # Keys

    def _kv_retrieve_meta(
        self, keys: Sequence[str] | str, partition_id: str, create: bool = False, *, timeout: float | None = None
    ) -> Op[BatchMeta]:
        """The keys' rows, in that order, with the fields that all have. Empty if none of the keys exists."""
        rows = m.Selection(as_name(partition_id, "partition_id"), as_keys(keys))
        session, deadline = yield from self.connection.open(timeout)
        if create:
            distinct = list(dict.fromkeys(rows.keys or ()))
            commit = m.Commit([m.Put(m.Selection(rows.partition, distinct), len(distinct))])
            yield from session.call(commit, list[m.Written], deadline)
        locate = m.Locate([rows], with_extents=False, with_labels=True, none_is_fine=True)
        located: m.Located = yield from session.call(locate, m.Located, deadline)
        return batch_meta(located.rows[0], common_only=True)

    def _kv_retrieve_keys(
        self, global_indexes: Iterable[int] | int, partition_id: str, *, timeout: float | None = None
    ) -> Op[list[str | None]]:
        """Each row's key; None for a row that has none, or is gone."""
        ids = as_ids(global_indexes)
        if not ids:
            raise InvalidRequest("Received an empty list as global_indexes.")
        (rows,) = RowSet.of_ids(ids, [as_name(partition_id, "partition_id")], epoch=None).selections
        return (yield from self.connection.call(m.KeysOf(rows), list[str | None], timeout))

    def _kv_list(
        self,
        partition_id: str | None = None,
        *,
        where: Where = None,
        prefix: str | None = None,
        limit: int | None = None,
        timeout: float | None = None,
    ) -> Op[dict[str, dict[str, dict[Any, Any]]]]:
        """`{partition: {key: tag}}`, oldest key first. `limit` is for each partition."""
        request = m.ListKeys(partition=None, where=wrap_where(where))
        if partition_id is not None:
            request.partition = as_name(partition_id, "partition_id")
        if prefix is not None:
            request.prefix = as_name(prefix, "prefix")
        if limit is not None:
            request.limit = as_limit(0, "limit", limit)
        return (yield from self.connection.call(request, Any, timeout))  # type: ignore[no-any-return]

    # Partitions

    def _clear_samples(self, metadata: BatchMeta, *, timeout: float | None = None) -> Op[None]:
        """Removes these rows. What is already gone is no error."""
        if as_meta(metadata).size:
            request = m.Clear(rows_of(metadata).selections, epoch=metadata.epoch)
            yield from self.connection.call(request, m.Amount, timeout)

    def _clear_partition(self, partition_id: str, *, timeout: float | None = None) -> Op[None]:
        """Removes the partition, with its rows, consumption, seal and settings."""
        yield from self.connection.call(m.ClearPartition(as_name(partition_id, "partition_id")), m.Amount, timeout)

    def _get_partition_list(self, *, timeout: float | None = None) -> Op[list[str]]:
        return (yield from self.connection.call(m.ListPartitions(), list[str], timeout))

    def _seal(self, partition_id: str, *, timeout: float | None = None) -> Op[None]:
        """No more rows will come. Readers get the last short batch, then EndOfStream. Fields may still be added."""
        yield from self.connection.call(m.Seal(as_name(partition_id, "partition_id")), None, timeout)

    def _configure_partition(
        self,
        partition_id: str,
        ttl: float | None = None,
        max_bytes: int | None = None,
        clear_when_consumed_by: Sequence[str] | None = None,
        *,
        replicas: int | None = None,
        timeout: float | None = None,
    ) -> Op[None]:
        """Replaces the partition's settings: a lifetime for rows, a limit that makes puts wait, automatic clearing.

        With `replicas=1`, later puts into the partition make only one copy, whatever the store's own setting is.
        """
        request = m.Configure(as_name(partition_id, "partition_id"))
        if ttl is not None:
            if not (isinstance(ttl, int | float) and ttl > 0):
                raise InvalidRequest(f"ttl must be a positive number of seconds, not {ttl!r}")
            request.ttl = float(ttl)
        if max_bytes is not None:
            request.max_bytes = as_limit(1, "max_bytes", max_bytes)
        if replicas is not None:
            if replicas != 1:
                raise InvalidRequest(f"a partition's replicas must be 1, or None for the store's own, not {replicas!r}")
            request.replicas = 1
        request.clear_when_consumed_by = as_names(clear_when_consumed_by or [], "task")
        yield from self.connection.call(request, None, timeout)

    def _reset_consumption(
        self, partition_id: str, task_name: str | None = None, *, timeout: float | None = None
    ) -> Op[bool]:
        """Hands the rows out again, to one task or to all."""
        request = m.Reset(as_name(partition_id, "partition_id"), task=None)
        if task_name is not None:
            request.task = as_name(task_name, "task_name")
        yield from self.connection.call(request, None, timeout)
        return True

    def _get_production_status(
        self, data_fields: Sequence[str], partition_id: str, *, timeout: float | None = None
    ) -> Op[RowFlags]:
        """The rows' ids, and a rows × fields matrix of 0 and 1."""
        request = m.Progress(as_name(partition_id, "partition_id"), as_names(data_fields, "field"))
        return (yield from self._row_flags(request, (len(request.fields),), timeout))

    def _get_consumption_status(
        self, task_name: str, partition_id: str, *, timeout: float | None = None
    ) -> Op[RowFlags]:
        """The rows' ids, and a 0 or 1 for each."""
        request = m.Progress(as_name(partition_id, "partition_id"), task=as_name(task_name, "task_name"))
        return (yield from self._row_flags(request, (), timeout))

    def _check_production_status(
        self, data_fields: Sequence[str], partition_id: str, *, timeout: float | None = None
    ) -> Op[bool]:
        """Whether every row has all these fields."""
        request = m.Progress(as_name(partition_id, "partition_id"), as_names(data_fields, "field"), summary=True)
        return (yield from self.connection.call(request, bool, timeout))

    def _check_consumption_status(self, task_name: str, partition_id: str, *, timeout: float | None = None) -> Op[bool]:
        """Whether the task has consumed every row."""
        request = m.Progress(as_name(partition_id, "partition_id"), task=as_name(task_name, "task_name"), summary=True)
        return (yield from self.connection.call(request, bool, timeout))

    def _row_flags(self, request: m.Progress, row_shape: tuple[int, ...], timeout: float | None) -> Op[RowFlags]:
        reply = yield from self.connection.call(request, tuple[bytearray, bytearray] | None, timeout)
        if reply is None:
            return None, None
        ids = np.frombuffer(reply[0], np.int64)
        flags = np.frombuffer(reply[1], np.int8)
        return torch.from_numpy(ids), torch.from_numpy(flags.reshape(len(ids), *row_shape))

    put, async_put = both(_put)
    set_custom_meta, async_set_custom_meta = both(_set_custom_meta)
    get_meta, async_get_meta = both(_get_meta)
    get_data, async_get_data = both(_get_data)
    kv_retrieve_meta, async_kv_retrieve_meta = both(_kv_retrieve_meta)
    kv_retrieve_keys, async_kv_retrieve_keys = both(_kv_retrieve_keys)
    kv_list, async_kv_list = both(_kv_list)
    clear_samples, async_clear_samples = both(_clear_samples)
    clear_partition, async_clear_partition = both(_clear_partition)
    get_partition_list, async_get_partition_list = both(_get_partition_list)
    seal, async_seal = both(_seal)
    configure_partition, async_configure_partition = both(_configure_partition)
    reset_consumption, async_reset_consumption = both(_reset_consumption)
    get_production_status, async_get_production_status = both(_get_production_status)
    get_consumption_status, async_get_consumption_status = both(_get_consumption_status)
    check_production_status, async_check_production_status = both(_check_production_status)
    check_consumption_status, async_check_consumption_status = both(_check_consumption_status)


class TransferQueueClient(AsyncTransferQueueClient):
    """The same client under another name. Both classes have every call, blocking and async."""


def _update_rows(session: Session, meta: BatchMeta, batch: Batch, deadline: Deadline) -> Op[None]:
    """Puts the batch's fields, and the tags that have changed in the meta, to the meta's rows."""
    changed_tags = meta.changed_tags()
    if changed_tags:
        batch.tags = wrap_tags(changed_tags)
    else:
        batch.tags = None
    has_changes = bool(batch.columns or batch.tags)
    if not batch.size or not has_changes:
        return
    written = yield from put(session, rows_of(meta), batch, deadline)
    meta.mark_tags_stored()
    if batch.columns:
        note_written(meta, batch, written)
