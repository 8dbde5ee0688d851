"""Making grants, and the requests that settle them. `state/apply/grants.py` describes the kinds."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from transfer_queue.controller.handlers.lookup import describe_rows, is_stale
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import CONSUMED, FRESH, BatchName
from transfer_queue.errors import LeaseLost
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints

# A taker that has gone may have passed its metadata on, so the rows of its receipt stay for another process to read:
_UNREAD_SECONDS = 60.0
_UNREAD_SECONDS_WHEN_FULL = 1.0  # if a put waits for their room
_LEAST_GRANTS_TO_SWEEP = 64


class Choice(NamedTuple):
    """The rows chosen for a take.

    The two differ when a user's sampler hands a row out without consuming it, when a second process asks for a batch
    that the first holds, and when a loader repeats rows to fill a step.
    """

    partition: Partition
    given: Ints  # the slots that the reply names
    granted: Ints  # the slots that the grant holds


class Granted(NamedTuple):
    """A reply, and how to take it back if the client never gets it."""

    rows: m.Rows
    undo: ch.Undo | None


class GrantKeeper:
    def __init__(self, state: State, counters: Counter[str]) -> None:
        self._state = state
        self._deployment = state.deployment
        self._counters = counters
        self._sweep_at = _LEAST_GRANTS_TO_SWEEP

    def grant(
        self,
        kind: ch.GrantKind,
        choice: Choice,
        task: str,
        fields: Sequence[str],
        client: int,
        max_attempts: int = 0,
        batch: BatchName | None = None,
    ) -> Granted:
        """Every take ends here."""
        state = self._state
        partition = choice.partition
        # The reply comes first, because consuming rows may clear them.
        rows = describe_rows(state, partition, choice.given, fields)
        if partition.labels.nbytes and partition.labels.has_tag(choice.given).any():
            rows.tags = partition.labels.tags_to_send(choice.given)
        self._counters["rows_taken"] += len(choice.given)

        grant_id = self._deployment.next_grant
        ids = partition.ids_of(choice.granted)
        record(state, ch.Grant(kind, client, partition.name, task, ids, state.now, list(fields), max_attempts, batch))
        if kind == "outright":
            return Granted(rows, undo=ch.Mark(partition.name, task, ids, FRESH))
        if kind == "receipt":
            rows.receipt = grant_id
        else:
            rows.lease = grant_id
        return Granted(rows, undo=m.Settle(grant_id, "untried"))

    def undo(self, undo: ch.Undo) -> None:
        """Takes back rows whose taker never got them."""
        if isinstance(undo, m.Settle):
            self.give_back(undo)
            return
        partition = self._state.partitions.get(undo.partition)
        if partition is None:
            return
        slots = partition.surviving(undo.ids)
        slots = slots[partition.task(undo.task).state[slots] == CONSUMED]  # a reset may have come between
        if len(slots):
            record(self._state, ch.Mark(undo.partition, undo.task, partition.ids_of(slots), FRESH))

    # Leases and steps

    def acknowledge(self, request: m.Settle) -> None:
        """`Settle` as a call, whose caller learns whether it still held the rows."""
        if request.grant not in self._deployment.grants:
            raise LeaseLost("the lease ended before it was acknowledged: its rows are handed out again")
        loss = self._loss_of(request.grant)
        if loss:
            record(self._state, m.Settle(request.grant, "untried"))
            raise loss
        record(self._state, request)

    def give_back(self, notice: m.Settle) -> None:
        """`Settle` as a notice, which may come more than once."""
        if notice.grant in self._deployment.grants:
            record(self._state, notice)

    def check_held(self, leases: Iterable[int]) -> None:
        """A write through a lease's metadata is fine while the lease lasts, and once it has been acknowledged."""
        for lease in leases:
            if lease in self._deployment.lost_leases:
                raise LeaseLost("nothing was written: the lease on these rows has ended, and they are handed out again")
            if lease in self._deployment.grants and (loss := self._loss_of(lease)):
                raise loss

    def any_leased(self, partition: str, task: str) -> bool:
        leases = self._state.grants_of(partition, task, ("lease", "step"))
        return any(len(self._state.held_by(lease)) for lease in leases)

    def _loss_of(self, grant_id: int) -> LeaseLost | None:
        """A lease that has not been settled can still lose its rows, to a reset."""
        grant = self._deployment.grants[grant_id]
        # A step is rightly granted twice when processes share a rank, and reset when another rank ends first.
        if grant.kind != "lease":
            return None
        surviving = self._state.partition_or_empty(grant.partition).surviving(grant.ids)
        if len(self._state.held_by(grant_id)) == len(surviving):
            return None
        return LeaseLost(f"rows of {grant.partition!r} leased to {grant.task!r} were handed out again meanwhile")

    # Receipts

    def note_read(self, notice: m.HasRead) -> None:
        if is_stale(self._state, notice.epoch):
            return
        for receipt in notice.receipts:
            grant = self._deployment.grants.get(receipt)
            if grant and grant.kind == "receipt":
                record(self._state, ch.NoteRead(receipt, notice.ids, notice.fields))

    def end_abandoned_receipts(self, room_is_wanted: Callable[[str], bool]) -> None:
        for receipt, last_used in list(self._deployment.abandoned_receipts.items()):
            patience = _UNREAD_SECONDS
            if room_is_wanted(self._deployment.grants[receipt].partition):
                patience = _UNREAD_SECONDS_WHEN_FULL
            if self._state.now - last_used > patience:
                record(self._state, m.Settle(receipt, "done"))

    def sweep_empty_receipts(self) -> None:
        """Nobody settles a receipt whose rows were cleared or reset. This looks for them when the grants double."""
        grants = self._deployment.grants
        if len(grants) < self._sweep_at:
            return
        for grant_id, grant in list(grants.items()):
            if grant.kind == "receipt" and not len(self._state.held_by(grant_id)):
                record(self._state, m.Settle(grant_id, "done"))
        self._sweep_at = 2 * len(grants) + _LEAST_GRANTS_TO_SWEEP
