"""The client. Each call is written once, and offered both blocking and as `async_…`."""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from transfer_queue.checks import as_batch_size, as_fields, as_ids, as_keys, as_limit, as_name, as_names
from transfer_queue.client import handwired
from transfer_queue.client.access import Access, Described, Target
from transfer_queue.client.connection import Connection
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.loop import both, drive
from transfer_queue.client.metas import as_meta, batch_meta, empty_columns, empty_meta, note_written, target_of
from transfer_queue.client.steps import Backoff, Begin, Op, Point, run
from transfer_queue.codec.batch import Batch
from transfer_queue.codec.layouts import Decoder, Padding
from transfer_queue.codec.tensors import DataParser, encode_batch
from transfer_queue.errors import FieldError, InvalidRequest, StorageKeyNotFoundError, some
from transfer_queue.metadata import BatchMeta
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import ZMQServerInfo
from transfer_queue.protocol.limits import MAX_BATCH_SIZE, MAX_FIELDS, MAX_PUT_ROWS
from transfer_queue.protocol.values import wrap_tags, wrap_where

Where = Mapping[str, Any] | None
Status = tuple[torch.Tensor, torch.Tensor] | tuple[None, None]


def encode(data: Any, parser: DataParser | None, size: int | None, deadline: Deadline) -> Batch:
    started = time.monotonic()
    batch = encode_batch(data, parser, size)
    deadline.excuse(started)
    if len(batch.columns) > MAX_FIELDS:
        raise InvalidRequest(f"a put has {len(batch.columns):,} fields; the limit is {MAX_FIELDS:,}")
    batch.columns = {as_name(field, "a field's name"): column for field, column in batch.columns.items()}
    return batch


class Lease:
    """Rows that have been read, and that go back to their task unless they are acknowledged."""

    def __init__(self, access: Access, number: int, timeout: float) -> None:
        self._access, self._number, self._timeout = access, number, timeout
        self.batch: TensorDict
        self.meta: BatchMeta

    def acknowledge(self) -> Op[None]:
        try:
            deadline = Deadline(self._timeout)
            yield Begin(deadline)
            yield from self._access.call(m.Settle(self._number, "done"), None, deadline)
        except BaseException:
            self.give_back()
            raise

    def give_back(self, error: BaseException | None = None) -> None:
        """Being cancelled or interrupted says nothing against the rows, so only an Exception uses up an attempt."""
        self._access.session.notify(m.Settle(self._number, "failed" if isinstance(error, Exception) else "untried"))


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
        self.client_id, self.controller_info = client_id, controller_info
        self._explicit = handwired.checked_settings(settings)
        self.connection = Connection(
            controller_info.endpoint, str(client_id)[:200], {"layout": "auto", **self._explicit}
        )

    def initialize_storage_manager(self, manager_type: str, config: Any) -> None:
        """Introduces the units in `config` to the controller. Any number of clients may repeat it."""
        self.connection.override(handwired.client_settings(manager_type, config) | self._explicit)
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
        access, deadline = yield from self.connection.open(timeout, may_merge=metadata is None and data_parser is None)
        batch = encode(data, data_parser, None if metadata is None else as_meta(metadata).size, deadline)
        if metadata is not None:
            if batch.size != metadata.size:
                raise InvalidRequest(f"the data has {batch.size} rows, but the metadata has {metadata.size}")
            return (yield from self._update(access, metadata, batch, deadline))
        partition = as_name(partition_id, "partition_id")
        if not batch.size:
            return empty_meta(data, batch.columns)
        written = yield from access.put_rows(partition, batch, deadline)
        meta = BatchMeta(c.ints(written.ids).tolist(), [partition] * batch.size, epoch=written.epoch)
        return note_written(meta, batch, [written])

    @staticmethod
    def _update(access: Access, metadata: BatchMeta, batch: Batch, deadline: Deadline) -> Op[BatchMeta]:
        changes = metadata.changed_tags()
        batch.tags = changes and wrap_tags(changes)
        if batch.size and (batch.columns or batch.tags):
            written = yield from access.put(target_of(metadata), batch, deadline)
            metadata.mark_tags_stored()
            if batch.columns:
                note_written(metadata, batch, written)
        return metadata

    def _set_custom_meta(self, metadata: BatchMeta, *, timeout: float | None = None) -> Op[None]:
        """Merges into the rows' tags the keys that have changed since the metadata was fetched."""
        access, deadline = yield from self.connection.open(timeout)
        yield from self._update(access, metadata, Batch(as_meta(metadata).size, {}), deadline)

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
            take = self.describe_take(data_fields, batch_size, partition_id, task_name, sampling_config, where)
            return (yield from self.take(take, timeout))
        fields, partition = as_fields(data_fields), as_name(partition_id, "partition_id")
        if mode == "force_fetch":
            listing = m.Locate(
                [m.Selection(partition)], fields, with_extents=False, with_labels=True, where=wrap_where(where)
            )
            located: m.Located = yield from self.connection.call(listing, m.Located, timeout)
            return batch_meta(located.rows[0])
        if mode != "insert" or where is not None:
            raise InvalidRequest(f"mode must be fetch, force_fetch or insert (which takes no where), not {mode!r}")
        batch_size = as_batch_size(batch_size, MAX_PUT_ROWS)
        commit = m.Commit([m.Put(m.Selection(partition), batch_size)])
        (written,) = yield from self.connection.call(commit, list[m.Written], timeout)
        unwritten = {field: c.pack(np.zeros((batch_size, c.SHAPE), np.int64)) for field in fields}
        return batch_meta(m.Rows(partition, written.epoch, written.ids, unwritten))

    @staticmethod
    def describe_take(fields: Any, size: Any, partition: Any, task: Any, config: Any, where: Where) -> m.Take:
        if task is None:
            raise InvalidRequest("task_name is required to take rows")
        names = as_name(partition, "partition_id"), as_name(task, "task_name")
        plain_config = wrap_tags([config])[0] if config else {}
        return m.Take(*names, as_fields(fields), as_batch_size(size), plain_config, wrap_where(where))

    def take(self, request: m.Take, timeout: float | None) -> Op[BatchMeta]:
        rows: m.Rows = yield from self.connection.call(request, m.Rows, timeout)
        return batch_meta(rows, taken=True)

    def lease(self, access: Access, request: m.Take | m.TakeStep, deadline: Deadline, **options: Any) -> Op[Lease]:
        decoder = self.decoder(access, **options)
        tries = Backoff(deadline)
        while True:
            rows: m.Rows = yield from access.call(request, m.Rows, tries.deadline)
            assert rows.lease is not None
            lease = Lease(access, rows.lease, deadline.seconds)
            try:
                deadline.renew()
                yield Point.CHECK
                lease.meta = batch_meta(rows, taken=True)
                lease.batch = yield from self._read_meta(access, lease.meta, decoder, deadline)
                if isinstance(request, m.TakeStep):
                    repeated = [False] * (lease.meta.size - rows.repeated) + [True] * rows.repeated
                    lease.meta.extra_info.update(source=rows.partition, repeated=repeated)
                yield Point.HANDOVER
                return lease
            except BaseException as error:
                lease.give_back(error if isinstance(error, FieldError) else None)
                # A TTL, or a clear of stale rows, may come between the take and the read.
                if not isinstance(error, StorageKeyNotFoundError) or not (yield from tries.pause()):
                    raise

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
        take = self.describe_take(data_fields, batch_size, partition_id, task_name, sampling_config, where)
        access, deadline = yield from self.connection.open(timeout)
        if max_attempts is None:
            max_attempts = access.settings.max_attempts
        take.lease = True
        take.wait = True
        take.max_attempts = as_limit(1, "max_attempts", max_attempts, MAX_BATCH_SIZE)
        return (yield from self.lease(access, take, deadline, **options))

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

    @staticmethod
    def decoder(
        access: Access, layout: str | None = None, padding_value: Padding | None = None, device: Any = None
    ) -> Decoder:
        settings = access.settings
        padding = settings.padding_value if padding_value is None else padding_value
        return Decoder(settings.layout if layout is None else layout, padding, device, settings.ragged_axis)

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
        access, deadline = yield from self.connection.open(timeout)
        decoder = self.decoder(access, layout, padding_value, device)
        batch = yield from self._read_meta(access, as_meta(metadata), decoder, deadline)
        if metadata.grants and metadata.grants.receipts:
            ids = np.array(metadata.global_indexes, np.int64).tobytes()
            has_read = m.HasRead(sorted(metadata.grants.receipts), ids, metadata.field_names, metadata.epoch)
            yield Point.HANDOVER
            access.session.notify(has_read)
        return batch

    @staticmethod
    def _read_meta(access: Access, meta: BatchMeta, decoder: Decoder, deadline: Deadline) -> Op[TensorDict]:
        fields = meta.field_names
        if not (meta.size and fields):
            return decoder.empty(empty_columns(meta))

        def require_all(described: Described) -> Described:
            for field in fields:
                if field not in described or not described[field][0][:, c.KIND].all():
                    lacking = (
                        (described[field][0][:, c.KIND] == 0).nonzero()[0] if field in described else range(meta.size)
                    )
                    rows = some([meta.global_indexes[row] for row in lacking])
                    raise StorageKeyNotFoundError(
                        f"field {field!r} not found in rows {rows} of {meta.partition_ids[lacking[0]]!r}"
                    )
            return described

        return decoder.decode((yield from access.get(target_of(meta), fields, deadline, require_all, decoder.allocate)))

    # Keys

    def _kv_retrieve_meta(
        self, keys: Sequence[str] | str, partition_id: str, create: bool = False, *, timeout: float | None = None
    ) -> Op[BatchMeta]:
        """The keys' rows, in that order, with the fields that all have. Empty if none of the keys exists."""
        rows = m.Selection(as_name(partition_id, "partition_id"), as_keys(keys))
        access, deadline = yield from self.connection.open(timeout)
        if create:
            distinct = list(dict.fromkeys(rows.keys or ()))
            commit = m.Commit([m.Put(m.Selection(rows.partition, distinct), len(distinct))])
            yield from access.call(commit, list[m.Written], deadline)
        locate = m.Locate([rows], with_extents=False, with_labels=True, none_is_fine=True)
        located: m.Located = yield from access.call(locate, m.Located, deadline)
        return batch_meta(located.rows[0], common_only=True)

    def _kv_retrieve_keys(
        self, global_indexes: Iterable[int] | int, partition_id: str, *, timeout: float | None = None
    ) -> Op[list[str | None]]:
        """Each row's key; None for a row that has none, or is gone."""
        if not (ids := as_ids(global_indexes)):
            raise InvalidRequest("Received an empty list as global_indexes.")
        (rows,) = Target.of_ids(ids, [as_name(partition_id, "partition_id")], None).rows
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
        request = m.ListKeys(
            None if partition_id is None else as_name(partition_id, "partition_id"),
            wrap_where(where),
            None if prefix is None else as_name(prefix, "prefix"),
            None if limit is None else as_limit(0, "limit", limit),
        )
        return (yield from self.connection.call(request, Any, timeout))  # type: ignore[no-any-return]

    # Partitions

    def _clear_samples(self, metadata: BatchMeta, *, timeout: float | None = None) -> Op[None]:
        """Removes these rows. What is already gone is no error."""
        if as_meta(metadata).size:
            yield from self.connection.call(m.Clear(target_of(metadata).rows, epoch=metadata.epoch), m.Amount, timeout)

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
        timeout: float | None = None,
    ) -> Op[None]:
        """Replaces the partition's settings: a lifetime for rows, a limit that makes puts wait, automatic clearing."""
        if ttl is not None and not (isinstance(ttl, int | float) and ttl > 0):
            raise InvalidRequest(f"ttl must be a positive number of seconds, not {ttl!r}")
        limit = None if max_bytes is None else as_limit(1, "max_bytes", max_bytes)
        tasks = as_names(clear_when_consumed_by or [], "task")
        request = m.Configure(as_name(partition_id, "partition_id"), ttl and float(ttl), limit, tasks)
        yield from self.connection.call(request, None, timeout)

    def _reset_consumption(
        self, partition_id: str, task_name: str | None = None, *, timeout: float | None = None
    ) -> Op[bool]:
        """Hands the rows out again, to one task or to all."""
        task = None if task_name is None else as_name(task_name, "task_name")
        yield from self.connection.call(m.Reset(as_name(partition_id, "partition_id"), task), None, timeout)
        return True

    def _get_production_status(
        self, data_fields: Sequence[str], partition_id: str, *, timeout: float | None = None
    ) -> Op[Status]:
        """The rows' ids, and a rows × fields matrix of 0 and 1."""
        request = m.Progress(as_name(partition_id, "partition_id"), as_names(data_fields, "field"))
        return (yield from self._progress(request, (len(request.fields),), timeout))

    def _get_consumption_status(self, task_name: str, partition_id: str, *, timeout: float | None = None) -> Op[Status]:
        """The rows' ids, and a 0 or 1 for each."""
        request = m.Progress(as_name(partition_id, "partition_id"), task=as_name(task_name, "task_name"))
        return (yield from self._progress(request, (), timeout))

    def _check_production_status(
        self, data_fields: Sequence[str], partition_id: str, *, timeout: float | None = None
    ) -> Op[bool]:
        request = m.Progress(as_name(partition_id, "partition_id"), as_names(data_fields, "field"), summary=True)
        return (yield from self.connection.call(request, bool, timeout))

    def _check_consumption_status(self, task_name: str, partition_id: str, *, timeout: float | None = None) -> Op[bool]:
        request = m.Progress(as_name(partition_id, "partition_id"), task=as_name(task_name, "task_name"), summary=True)
        return (yield from self.connection.call(request, bool, timeout))

    def _progress(self, request: m.Progress, row_shape: tuple[int, ...], timeout: float | None) -> Op[Status]:
        reply = yield from self.connection.call(request, tuple[bytearray, bytearray] | None, timeout)
        if reply is None:
            return None, None
        ids, flags = np.frombuffer(reply[0], np.int64), np.frombuffer(reply[1], np.int8)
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
    """The same client: both names have every call in both forms."""
