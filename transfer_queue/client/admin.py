"""The operator's client, which `tqctl` is built on.

It imports neither torch nor Ray, so that a command starts quickly. The methods that move rows import what needs numpy
only when they are called.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from transfer_queue.checks import as_name, as_names
from transfer_queue.client.clearing import clear_request
from transfer_queue.client.connection import Connection
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.blocking import run
from transfer_queue.client.session import Session
from transfer_queue.errors import FieldError, StorageKeyNotFoundError, TimedOut, some
from transfer_queue.net.pools import Disconnected
from transfer_queue.protocol import messages as m
from transfer_queue.protocol import reports as r
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import MAX_COUNT
from transfer_queue.protocol.tags import wrap_tags

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from transfer_queue.client.checkpoint import Folder, Progress, Summary
    from transfer_queue.client.get import LocatedColumns
    from transfer_queue.codec.batch import Batch

T = TypeVar("T")

# Rows are read in batches of about this many bytes, and at most this many rows.
_BATCH_BYTES = 32 << 20
_BATCH_ROWS = 1 << 16

_NO_LIMIT = 1 << 30  # As a number of rows, or of attempts.
_DRAIN_POLL_SECONDS = 0.25
_UNDO_DRAIN_SECONDS = 5.0


@dataclasses.dataclass
class Reach:
    """How this process gets to a unit."""

    seconds: float | None  # The time of a round trip, or None if the unit does not answer.
    same_host: bool
    shared_memory: bool


@dataclasses.dataclass
class Reading:
    """Some rows and their size. Iterating over `batches` reads them in order, a few tens of MiB at a time."""

    rows: int
    bytes: int
    batches: "Iterator[Batch]"


class Admin:
    """Inspects and manages a deployment. Its calls all block."""

    def __init__(self, controller: Endpoint, name: str = "tqctl", allow_pickle: bool = False, **settings: Any) -> None:
        """Connects on first use. `settings` are any of the `client.*` keys, such as `timeout`."""
        self.connection = Connection(controller, name, settings, allow_pickle, is_operator=True)

    @classmethod
    def of(cls, connection: Connection) -> "Admin":
        """An Admin that shares a client's connection."""
        admin = cls.__new__(cls)
        admin.connection = connection
        return admin

    def close(self) -> None:
        self.connection.close()

    def _call(self, request: m.Request, reply: "TypeForm[T]", timeout: float | None = None) -> T:
        return run(self.connection.call(request, reply, timeout))

    # Looking

    def status(self) -> r.Status:
        return self._call(m.Inspect("status"), r.Status)

    def partitions(self) -> list[r.PartitionSummary]:
        return self._call(m.Inspect("partitions"), list[r.PartitionSummary])

    def partition(self, name: str) -> r.PartitionStatus:
        return self._call(m.Inspect("partition", as_name(name, "partition")), r.PartitionStatus)

    def sample(self, partition: str, row: str | int) -> r.SampleStatus:
        """Describes one row, given its key or its id."""
        request = m.Inspect("sample", as_name(partition, "partition"))
        if isinstance(row, str):
            request.key = as_name(row, "key")
        else:
            request.row = row
        return self._call(request, r.SampleStatus)

    def clients(self) -> list[r.ClientStatus]:
        """The clients that are attached from other processes."""
        return self._call(m.ListClients(), list[r.ClientStatus])

    def why(self, partition: str | None = None) -> list[r.Stall]:
        """Explains what is keeping calls waiting, in one partition or in all."""
        return self._call(m.Inspect("why", as_name(partition or "", "partition")), list[r.Stall])

    def config(self) -> dict[str, Any]:
        return self._call(m.Inspect("config"), dict[str, Any])

    def logs(self, timeout: float = 2.0) -> dict[str, list[str] | None]:
        """The lines of the controller and of each unit; None for one that does not answer."""
        logs: dict[str, list[str] | None] = {"controller": self._call(m.Inspect("log"), list[str])}
        session, _ = run(self.connection.open(None))
        for unit in session.roster.values():
            check = functools.partial(Deadline(timeout).check, unit.endpoint)
            try:
                logs[unit.endpoint.name] = session.unit_client(unit).ask(m.ReadLog(), list[str], check)
            except (Disconnected, TimedOut):
                logs[unit.endpoint.name] = None
        return logs

    def reach(self, timeout: float = 2.0) -> dict[str, Reach]:
        """Tries each unit from this process."""
        session, _ = run(self.connection.open(None))
        return {unit.endpoint.name: _reach(session, unit, timeout) for unit in session.roster.values()}

    # Rows

    def put_batches(self, batches: "Iterable[Batch]", partition: str) -> m.Amount:
        """All of the batches become visible at once, or none does. Only one is in this process's memory at a time."""
        from transfer_queue.client.put import put_batches

        session, deadline = run(self.connection.open(None))
        return run(put_batches(session, as_name(partition, "partition"), map(_checked_batch, batches), deadline))

    def read(
        self,
        partition: str,
        rows: Sequence[str] | int | None = None,
        fields: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> Reading:
        """Reads these keys, the row with this id, or all rows, consuming none. Rows may lack some of the fields."""
        selection = m.Selection(as_name(partition, "partition"))
        if isinstance(rows, int):
            selection.ids = rows.to_bytes(8, "little")
        elif rows is not None:
            selection.keys = as_names(rows, "key")
        names = _optional_names(fields, "field")
        return self._reading(self._list(selection, names, limit), names)

    @contextlib.contextmanager
    def consume(
        self, partition: str, task: str, fields: Sequence[str] | None = None, limit: int | None = None
    ) -> Iterator[Reading]:
        """Leases the rows that are ready for the task now. They count as consumed only if the block ends normally."""
        selection = m.Selection(as_name(partition, "partition"))
        needed = list(self._list(selection, _optional_names(fields, "field"), limit=0).columns)
        take = m.Take(
            partition=selection.partition,
            task=as_name(task, "task"),
            fields=needed,
            count=min(limit or _NO_LIMIT, _NO_LIMIT),
            lease=True,
            max_attempts=_NO_LIMIT,
            whatever_is_ready=True,
        )
        if limit == 0:
            rows = m.Rows(partition, epoch=0)
        else:
            rows = self._call(take, m.Rows)
        try:
            yield self._reading(rows, needed)
            if rows.lease is not None:
                self._call(m.Settle(rows.lease, "done"), None)
        except BaseException:
            if rows.lease is not None:
                self.connection.session.notify(m.Settle(rows.lease, "untried"))
            raise

    def _list(self, selection: m.Selection, fields: list[str] | None, limit: int | None) -> m.Rows:
        """The ids and cells of the selected rows. Raises FieldError for a field that the partition does not have."""
        if limit is not None:
            limit = min(limit, MAX_COUNT)
        rows: m.Rows = self._call(m.Locate([selection], fields, with_extents=False, limit=limit), m.Located).rows[0]
        unknown = [field for field in fields or () if field not in rows.columns]
        if unknown:
            raise FieldError(f"field {some(unknown)} not found in partition {selection.partition!r}")
        return rows

    def _reading(self, rows: m.Rows, fields: list[str] | None) -> Reading:
        from transfer_queue.client.get import get
        from transfer_queue.client.row_set import RowSet
        from transfer_queue.protocol import cells as c

        session, deadline = run(self.connection.open(None))
        ids = c.ints(rows.ids)
        # Each row costs its bytes, and a little more, so that a batch of tiny rows has at most `_BATCH_ROWS`.
        costs = ids.copy()
        costs.fill(_BATCH_BYTES // _BATCH_ROWS)
        nbytes = 0
        for packed in rows.columns.values():
            positions, cells = c.unpack_present(packed)
            costs[positions] += cells[:, c.SIZE]
            nbytes += c.weight(cells)
        edges = []
        if len(ids):
            edges = c.runs(c.starts(costs) // _BATCH_BYTES).tolist()

        def batches() -> "Iterator[Batch]":
            for first, end in itertools.pairwise(edges):
                its_rows = RowSet([m.Selection(rows.partition, ids=ids[first:end].tobytes())], epoch=rows.epoch)
                deadline.renew()
                yield run(get(session, its_rows, fields, deadline, _fields_that_some_row_has, with_labels=True))

        return Reading(len(ids), nbytes, batches())

    def clear(
        self,
        partition: str,
        keys: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        dry_run: bool = False,
        lost: bool = False,
    ) -> m.Amount:
        """`lost` selects the rows that were lost. With no selection, removes the partition itself."""
        name = as_name(partition, "partition")
        has_selection = keys is not None or where is not None or lost
        if not has_selection and not dry_run:
            return self._call(m.ClearPartition(name), m.Amount)
        request = clear_request(name, keys, where)
        request.dry_run = dry_run
        request.only_lost = lost
        return self._call(request, m.Amount)

    def save_checkpoint(
        self,
        folder: "Folder",
        metadata: Mapping[str, Any] | None = None,
        progress: "Progress | None" = None,
        skip_lost: bool = False,
    ) -> "Summary":
        from transfer_queue.client import checkpoint

        return checkpoint.save(self.connection, folder, metadata, math.inf, progress, skip_lost)

    def load_checkpoint(self, folder: "Folder", progress: "Progress | None" = None) -> "Summary":
        from transfer_queue.client import checkpoint

        return checkpoint.load(self.connection, folder, math.inf, progress)

    # Units

    def await_units(self, names: Sequence[str], timeout: float | None = None) -> None:
        """Waits until the units with these names serve, and at least one unit does."""
        self._call(m.AwaitUnits(list(names)), None, timeout)

    def await_start(self) -> None:
        """Waits until the deployment has the units that it starts with, if another process is still starting it."""
        self._call(m.AwaitUnits([], until_started=True), None)

    def drain(self, unit: str, progress: Callable[[int], None] = lambda left: None, timeout: float = 60.0) -> None:
        """Moves everything off the unit and removes it from service, or on failure puts it back. Its process stays.

        `progress` is given the bytes that are left. The drain fails if none of them moves for `timeout` seconds.
        """
        status = self.status()
        names = [known.id for known in status.units]
        if unit not in names and unit not in status.missing_units:
            raise StorageKeyNotFoundError(f"unit {unit!r} not found; there are {some(names, 20)}")
        try:
            self._await_drained(unit, progress, timeout)
        except BaseException:
            self._call(m.Drain(unit, start=False), None, _UNDO_DRAIN_SECONDS)
            raise

    def _await_drained(self, unit: str, progress: Callable[[int], None], timeout: float) -> None:
        least_left = math.inf
        give_up_at = math.inf
        while True:
            with contextlib.suppress(TimedOut):
                self._call(m.Drain(unit), None, _DRAIN_POLL_SECONDS)
                return
            left = sum(known.bytes for known in self.status().units if known.id == unit)
            progress(left)
            if left < least_left:
                least_left = left
                give_up_at = time.monotonic() + timeout
            elif time.monotonic() > give_up_at:
                raise TimedOut(f"{unit} still holds {left:,} bytes, and none has moved for {timeout:.0f} s")

    def announce_shutdown(self, timeout: float = 2.0) -> None:
        """Makes every client's calls fail at once, instead of waiting for the controller to come back."""
        self._call(m.Shutdown(), None, timeout)


def _reach(session: Session, unit: m.UnitEntry, timeout: float) -> Reach:
    unit_client = session.unit_client(unit)
    check = functools.partial(Deadline(timeout).check, unit.endpoint)
    try:
        unit_client.ask(m.Ping(), None, check)  # The first request also connects, so the second is the one timed.
        started = time.monotonic()
        unit_client.ask(m.Ping(), None, check)
        seconds = time.monotonic() - started
        shares_memory = unit_client.arena(check) is not None
    except (Disconnected, TimedOut):
        return Reach(seconds=None, same_host=session.is_near(unit), shared_memory=False)
    return Reach(seconds, same_host=session.is_near(unit), shared_memory=shares_memory)


def _optional_names(values: Sequence[str] | None, what: str) -> list[str] | None:
    if values is None:
        return None
    return as_names(values, what)


def _checked_batch(batch: "Batch") -> "Batch":
    """A copy of the batch with its names checked and its tags wrapped, as a put needs them."""
    columns = {as_name(field, "a field's name"): column for field, column in batch.columns.items()}
    checked = dataclasses.replace(batch, columns=columns)
    if batch.keys:
        checked.keys = [_optional_key(key) for key in batch.keys]
    if batch.tags:
        checked.tags = wrap_tags(batch.tags)
    return checked


def _optional_key(key: str | None) -> str | None:
    if key is None:
        return None
    return as_name(key, "key")


def _fields_that_some_row_has(located: "LocatedColumns") -> "LocatedColumns":
    return {field: column for field, column in located.items() if column.kinds.any()}
