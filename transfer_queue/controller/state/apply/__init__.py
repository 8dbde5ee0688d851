"""Carrying out changes. A handler has checked each one already, so none of these functions refuses anything."""

from collections.abc import Callable
from typing import Any

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.apply import batches, checkpoints, extents, grants, rows, sessions
from transfer_queue.controller.state.state import State
from transfer_queue.protocol import messages as m


class Corrupted(BaseException):
    """A change failed part-way. The controller must end, and come back from its journal."""


_APPLY: dict[type, Callable[..., None]] = {
    m.Commit: rows.commit,
    m.ClearPartition: rows.clear_partition,
    m.Seal: rows.seal,
    m.Configure: rows.configure,
    ch.Drop: rows.drop,
    ch.DropMany: rows.drop_many,
    ch.Sweep: rows.sweep,
    ch.SetTags: rows.set_tags,
    ch.StartGroup: rows.start_group,
    ch.Grant: grants.grant,
    ch.NoteRead: grants.note_read,
    ch.Mark: grants.mark,
    m.Settle: grants.settle,
    m.Reset: batches.reset,
    ch.RememberBatch: batches.remember_batch,
    ch.ReturnBatch: batches.return_batch,
    ch.ForgetBatch: batches.forget_batch,
    ch.StartPlan: batches.start_plan,
    ch.Deal: batches.deal,
    ch.SamplerState: batches.update_sampler,
    ch.AddCopies: extents.add_copies,
    ch.DropCopies: extents.drop_copies,
    ch.LoseExtents: extents.lose,
    ch.NameExtents: extents.name_extents,
    ch.Moved: extents.relocate,
    m.Drain: extents.drain,
    m.SetUnitTarget: extents.set_target,
    ch.AddUnit: extents.add_unit,
    ch.UpdateUnit: extents.update_unit,
    ch.RemoveUnit: extents.remove_unit,
    ch.LoadCheckpoint: checkpoints.load,
    ch.OpenSession: sessions.open_session,
    ch.EndSession: sessions.end_session,
}


def record(state: State, change: ch.Change, *prepared: Any) -> None:
    """Applies a change, and notes it for the journal.

    The handler of a commit or a load has done much of the work in checking it, and passes that as `prepared`.
    """
    try:
        _APPLY[type(change)](state, change, *prepared)
    except Exception as error:
        raise Corrupted(f"{type(change).__name__} failed") from error
    state.changes.append(change)


def replay(state: State, entry: ch.Entry) -> None:
    """Applies an entry of the journal, after a restart."""
    state.now = entry.time
    for change in entry.changes:
        record(state, change)
    state.changes.clear()
    state.announced.clear()
    if entry.client is None:
        return
    outcomes = state.deployment.sessions[entry.client].outcomes
    for seq in entry.dropped:
        outcomes.pop(seq, None)
    if entry.outcome:
        outcomes[entry.seq] = entry.outcome
