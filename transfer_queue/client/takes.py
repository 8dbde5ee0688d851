"""Takes rows for a task, with or without a lease. `get_meta`, `consume` and the loaders are built on this."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDict

from transfer_queue.checks import as_batch_size, as_fields, as_name
from transfer_queue.client.connection import Connection
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.steps import Backoff, Begin, Marker, Op
from transfer_queue.client.metas import batch_meta
from transfer_queue.client.session import Session
from transfer_queue.client.tensordicts import make_decoder, read_meta
from transfer_queue.errors import FieldError, InvalidRequest, StorageKeyNotFoundError
from transfer_queue.metadata import BatchMeta
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.tags import wrap_tags
from transfer_queue.protocol.where import wrap_where

Where = Mapping[str, Any] | None


class Lease:
    """Rows that have been taken and read. They go back to their task unless they are acknowledged."""

    batch: TensorDict
    meta: BatchMeta

    def __init__(self, session: Session, number: int, timeout: float) -> None:
        self._session = session
        self._number = number
        self._timeout = timeout

    def acknowledge(self) -> Op[None]:
        """Marks the rows as consumed."""
        try:
            deadline = Deadline(self._timeout)
            yield Begin(deadline)
            yield from self._session.call(m.Settle(self._number, "done"), None, deadline)
        except BaseException:
            self.give_back()
            raise

    def give_back(self, error: BaseException | None = None) -> None:
        """Lets the rows be handed out again. This does nothing if the lease has been settled already.

        Only an Exception uses up one of their attempts. Being cancelled or interrupted says nothing against the rows.
        """
        if isinstance(error, Exception):
            self._session.notify(m.Settle(self._number, "failed"))
        else:
            self._session.notify(m.Settle(self._number, "untried"))


def describe_take(
    fields: Any, batch_size: Any, partition: Any, task: Any, sampling_config: Any, where: Where = None
) -> m.Take:
    """Checks a caller's arguments, and makes the request."""
    if task is None:
        raise InvalidRequest("task_name is required to take rows")
    request = m.Take(
        partition=as_name(partition, "partition_id"),
        task=as_name(task, "task_name"),
        fields=as_fields(fields),
        count=as_batch_size(batch_size),
        where=wrap_where(where),
    )
    if sampling_config:
        (request.config,) = wrap_tags([sampling_config])
    return request


def take(connection: Connection, request: m.Take, timeout: float | None) -> Op[BatchMeta]:
    rows: m.Rows = yield from connection.call(request, m.Rows, timeout)
    return batch_meta(rows, taken=True)


def take_lease(session: Session, request: m.Take | m.TakeStep, deadline: Deadline, **options: Any) -> Op[Lease]:
    """Takes rows under a lease, and reads them. `options` are those of `get_data`."""
    decoder = make_decoder(session, **options)
    tries = Backoff(deadline)
    while True:
        rows: m.Rows = yield from session.call(request, m.Rows, tries.deadline)
        assert rows.lease is not None
        lease = Lease(session, rows.lease, deadline.seconds)
        try:
            deadline.renew()
            yield Marker.STOP_IF_CANCELLED  # The take's handover ran on the caller's loop, and the read must not.
            lease.meta = batch_meta(rows, taken=True)
            lease.batch = yield from read_meta(session, lease.meta, decoder, deadline)
            if isinstance(request, m.TakeStep):
                _describe_step(lease.meta, rows)
            yield Marker.HANDOVER
            return lease
        except BaseException as error:
            # Of the errors of a read, only a FieldError is the rows' own fault, and uses up an attempt.
            if isinstance(error, FieldError):
                lease.give_back(error)
            else:
                lease.give_back()
            # A TTL, or a clear of stale rows, may come between the take and the read. Other rows are then taken.
            were_cleared = isinstance(error, StorageKeyNotFoundError)
            if not were_cleared or not (yield from tries.pause()):
                raise


def _describe_step(meta: BatchMeta, rows: m.Rows) -> None:
    """Tells a loader's user where a step's rows came from, and which of them only fill a short step."""
    fresh = meta.size - rows.repeated
    meta.extra_info["source"] = rows.partition
    meta.extra_info["repeated"] = [False] * fresh + [True] * rows.repeated
