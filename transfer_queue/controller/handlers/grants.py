"""Requests about grants: rows that have been handed out, and that their holder has yet to settle.

- A lease is made by `consume`, and ends when it is acknowledged. If its holder fails, the rows go back to the task.
- A step is a `ShardedLoader`'s lease. If its holder fails, the rows go back to that step.
- A receipt is made by `get_meta` in a partition that clears consumed rows, and ends when the fields asked for have been
  read. If its holder goes, the rows are cleared a little later.
"""

from collections.abc import Callable, Iterable

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import CONSUMED, FRESH
from transfer_queue.errors import LeaseLost
from transfer_queue.protocol import messages as m

# A taker that has gone may have passed its metadata on, so its rows stay for another process to read:
_UNREAD_SECONDS = 60.0
_UNREAD_SECONDS_WHEN_FULL = 1.0  # if a put waits for their room


class Grants:
    def __init__(self, store: State) -> None:
        self._store = store
        self._books = store.books
        self._sweep_at = 64  # grants

    def settle(self, request: m.Settle) -> None:
        if request.lease not in self._books.grants:
            raise LeaseLost("the lease ended before it was acknowledged: its rows are handed out again")
        if loss := self._loss_of(request.lease):
            self._store.record(m.Settle(request.lease, "untried"))
            raise loss
        self._store.record(request)

    def release(self, notice: m.Settle) -> None:
        if notice.lease in self._books.grants:
            self._store.record(notice)

    def check_held(self, leases: Iterable[int]) -> None:
        """A write through a lease's metadata is fine while the lease lasts, and once it has been acknowledged."""
        for lease in leases:
            if lease in self._books.lost_leases:
                raise LeaseLost("nothing was written: the lease on these rows has ended, and they are handed out again")
            if lease in self._books.grants and (loss := self._loss_of(lease)):
                raise loss

    def _loss_of(self, grant_id: int) -> LeaseLost | None:
        grant = self._books.grants[grant_id]
        partition = self._store.partitions.get(grant.partition)
        # A step is rightly granted twice when processes share a rank, and reset when another rank ends first.
        if partition is None or grant.kind != "lease":
            return None
        if (partition.task(grant.task).grant[partition.surviving(grant.ids)] == grant_id).all():
            return None
        return LeaseLost(f"rows of {grant.partition!r} leased to {grant.task!r} were handed out again meanwhile")

    def undo(self, undo: ch.Mark | m.Settle) -> None:
        """Takes back rows whose taker never got them."""
        if isinstance(undo, m.Settle):
            self.release(undo)
        elif partition := self._store.partitions.get(undo.partition):
            slots = partition.surviving(undo.ids)
            slots = slots[partition.task(undo.task).state[slots] == CONSUMED]
            if len(slots):
                self._store.record(ch.Mark(undo.partition, undo.task, partition.ids[slots].tobytes(), FRESH))

    def note_read(self, notice: m.HasRead) -> None:
        if notice.epoch not in (None, self._books.epoch):
            return
        for receipt in notice.receipts:
            grant = self._books.grants.get(receipt)
            if grant and grant.kind == "receipt":
                self._store.record(ch.Read(receipt, notice.ids, notice.fields))

    def keep_house(self, is_short_of: Callable[[str], bool]) -> None:
        books = self._books
        for receipt, since in list(books.abandoned_receipts.items()):
            age = self._store.now - since
            is_needed = age > _UNREAD_SECONDS_WHEN_FULL and is_short_of(books.grants[receipt].partition)
            if is_needed or age > _UNREAD_SECONDS:
                self._store.record(m.Settle(receipt, "done"))
        if len(books.grants) >= self._sweep_at:
            # Nobody settles a receipt whose rows were cleared or reset before they were read.
            for grant_id, grant in list(books.grants.items()):
                if grant.kind == "receipt" and not len(self._store.held_by(grant_id)):
                    self._store.record(m.Settle(grant_id, "done"))
            self._sweep_at = 2 * len(books.grants) + 64
