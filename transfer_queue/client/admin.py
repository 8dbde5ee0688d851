"""An operator's view of a deployment. It imports neither torch nor Ray, and numpy only to move rows."""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from transfer_queue.checks import as_name, as_names
from transfer_queue.client.connection import Connection
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.steps import run
from transfer_queue.errors import FieldError, StorageKeyNotFoundError, TimedOut, some
from transfer_queue.net.pools import Disconnected
from transfer_queue.protocol import messages as m
from transfer_queue.protocol import reports as r
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import MAX_COUNT
from transfer_queue.protocol.values import wrap_tags, wrap_where

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from transfer_queue.client.checkpoint import Folder, Progress, Summary
    from transfer_queue.codec.batch import Batch

T = TypeVar("T")

_BATCH_BYTES = 32 << 20
_BATCH_ROWS = 1 << 16
_MOST_ROWS = 1 << 30


@dataclasses.dataclass
class Reach:
    """How this process gets to a unit."""

    seconds: float | None  # a round trip; None if it does not answer
    same_host: bool
    shared_memory: bool


@dataclasses.dataclass
class Reading:
    """Some rows, to be read in order, a few tens of MiB at a time."""

    rows: int
    bytes: int
    batches: "Iterator[Batch]"


class Admin:
    def __init__(self, controller: Endpoint, name: str = "tqctl", allow_pickle: bool = False, **settings: Any) -> None:
        """Connects on first use. `settings` are any of the `client.*` keys, such as `timeout`."""
        self.connection = Connection(controller, name, settings, allow_pickle)

    @classmethod
    def of(cls, connection: Connection) -> "Admin":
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
        """By key, or by id."""
        key, row_id = (as_name(row, "key"), None) if isinstance(row, str) else ("", row)
        return self._call(m.Inspect("sample", as_name(partition, "partition"), key, row_id), r.SampleStatus)

    def clients(self) -> list[r.ClientStatus]:
        """The clients that are attached from other processes."""
        return self._call(m.ListClients(), list[r.ClientStatus])

    def why(self, partition: str | None = None) -> list[r.Stall]:
        return self._call(m.Inspect("why", as_name(partition or "", "partition")), list[r.Stall])

    def config(self) -> dict[str, Any]:
        return self._call(m.Inspect("config"), dict[str, Any])

    def logs(self, timeout: float = 2.0) -> dict[str, list[str] | None]:
        """The lines of the controller and of each unit; None for one that does not answer."""
        logs: dict[str, list[str] | None] = {"controller": self._call(m.Inspect("log"), list[str])}
        access, _ = run(self.connection.open(None))
        for member in access.session.roster.values():
            logs[member.endpoint.name] = None
            check = functools.partial(Deadline(timeout).check, member.endpoint)
            with contextlib.suppress(Disconnected, TimedOut):
                logs[member.endpoint.name] = access.transfers.link(member).ask(m.ReadLog(), list[str], check)
        return logs

    def reach(self, timeout: float = 2.0) -> dict[str, Reach]:
        access, _ = run(self.connection.open(None))
        found = {}
        for member in access.session.roster.values():
            link = access.transfers.link(member)
            check = functools.partial(Deadline(timeout).check, member.endpoint)
            reach = found[member.endpoint.name] = Reach(None, member.endpoint.host == access.session.host, False)
            with contextlib.suppress(Disconnected, TimedOut):
                link.ask(m.Ping(), None, check)
                started = time.monotonic()
                link.ask(m.Ping(), None, check)
                reach.seconds, reach.shared_memory = time.monotonic() - started, link.arena(check) is not None
        return found

    # Rows

    def put_batches(self, batches: "Iterable[Batch]", partition: str) -> m.Amount:
        """All of the batches become visible at once, or none does. Only one is in this process's memory at a time."""
        access, deadline = run(self.connection.open(None))

        def checked(batch: "Batch") -> "Batch":
            keys = batch.keys and [key if key is None else as_name(key, "key") for key in batch.keys]
            columns = {as_name(field, "a field's name"): column for field, column in batch.columns.items()}
            return dataclasses.replace(batch, columns=columns, keys=keys, tags=batch.tags and wrap_tags(batch.tags))

        return run(access.put_batches(as_name(partition, "partition"), map(checked, batches), deadline))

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
        names = None if fields is None else as_names(fields, "field")
        return self._reading(self._list(selection, names, limit), names)

    @contextlib.contextmanager
    def consume(
        self, partition: str, task: str, fields: Sequence[str] | None = None, limit: int | None = None
    ) -> Iterator[Reading]:
        """Leases the rows that are ready for the task now. They count as consumed only if the block ends normally."""
        selection, names = (
            m.Selection(as_name(partition, "partition")),
            None if fields is None else as_names(fields, "field"),
        )
        needed = list(self._list(selection, names, 0).columns)
        take = m.Take(selection.partition, as_name(task, "task"), needed, min(limit or _MOST_ROWS, _MOST_ROWS))
        take.lease, take.whatever_is_ready, take.max_attempts = True, True, _MOST_ROWS
        rows: m.Rows = self._call(take, m.Rows) if limit != 0 else m.Rows(partition, 0)
        try:
            yield self._reading(rows, needed)
            if rows.lease is not None:
                self._call(m.Settle(rows.lease, "done"), None)
        except BaseException:
            if rows.lease is not None:
                self.connection.session.notify(m.Settle(rows.lease, "untried"))
            raise

    def _list(self, selection: m.Selection, fields: list[str] | None, limit: int | None) -> m.Rows:
        if limit is not None:
            limit = min(limit, MAX_COUNT)
        rows: m.Rows = self._call(m.Locate([selection], fields, with_extents=False, limit=limit), m.Located).rows[0]
        if unknown := [field for field in fields or () if field not in rows.columns]:
            raise FieldError(f"field {some(unknown)} not found in partition {selection.partition!r}")
        return rows

    def _reading(self, rows: m.Rows, fields: list[str] | None) -> Reading:
        from transfer_queue.client.access import Described, Target
        from transfer_queue.protocol import cells as c

        access, deadline = run(self.connection.open(None))
        ids = c.ints(rows.ids)
        columns = list(map(c.unpack_present, rows.columns.values()))
        costs = ids * 0 + _BATCH_BYTES // _BATCH_ROWS
        for positions, cells in columns:
            costs[positions] += cells[:, c.SIZE]
        edges = c.runs(c.starts(costs) // _BATCH_BYTES).tolist() if len(ids) else []

        def held(described: Described) -> Described:
            return {field: column for field, column in described.items() if column[0][:, c.KIND].any()}

        def batches() -> "Iterator[Batch]":
            for first, end in itertools.pairwise(edges):
                target = Target([m.Selection(rows.partition, ids=ids[first:end].tobytes())], None, rows.epoch)
                deadline.renew()
                yield run(access.get(target, fields, deadline, held, with_labels=True))

        return Reading(len(ids), sum(c.weight(cells) for _, cells in columns), batches())

    def clear(
        self,
        partition: str,
        keys: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        dry_run: bool = False,
        lost: bool = False,
    ) -> m.Amount:
        """`lost` selects the rows that were lost with a unit. With no selection, removes the partition itself."""
        name = as_name(partition, "partition")
        if keys is None and where is None and not (dry_run or lost):
            return self._call(m.ClearPartition(name), m.Amount)
        rows = m.Selection(name, None if keys is None else as_names(keys, "key"))
        return self._call(m.Clear([rows], wrap_where(where), dry_run=dry_run, only_lost=lost), m.Amount)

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
        self._call(m.AwaitUnits(list(names)), None, timeout)

    def drain(self, unit: str, progress: Callable[[int], None] = lambda left: None, timeout: float = 60.0) -> None:
        """Moves everything off the unit and removes it from service, or on failure puts it back. Its process stays."""
        status = self.status()
        if unit not in [*(known.id for known in status.units), *status.missing_units]:
            raise StorageKeyNotFoundError(
                f"unit {unit!r} not found; there are {some([known.id for known in status.units], 20)}"
            )
        least, deadline = math.inf, math.inf
        try:
            while True:
                try:
                    return self._call(m.Drain(unit), None, 0.25)
                except TimedOut:
                    progress(left := sum(known.bytes for known in self.status().units if known.id == unit))
                    if left < least:
                        least, deadline = left, time.monotonic() + timeout
                    elif time.monotonic() > deadline:
                        raise TimedOut(
                            f"{unit} still holds {left:,} bytes, and none has moved for {timeout:.0f} s"
                        ) from None
        except BaseException:
            self._call(m.Drain(unit, start=False), None, 5.0)
            raise

    def announce_shutdown(self, timeout: float = 2.0) -> None:
        """Makes every client's calls fail at once, instead of waiting for the controller to come back."""
        self._call(m.Shutdown(), None, timeout)
