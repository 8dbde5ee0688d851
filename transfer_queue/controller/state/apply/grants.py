"""Handing rows out, and settling them. Every row that a task gets, it gets by a grant.

A grant has a holder, which is a client, and a kind, which says how it is settled:

| kind     | made by                      | its rows are | consumed when              | if its holder dies         |
|----------|------------------------------|--------------|----------------------------|----------------------------|
| outright | get_meta                     | CONSUMED     | it is made                 | nothing changes            |
| receipt  | get_meta, with self-clearing | TAKEN        | its fields have been read  | its rows are consumed soon |
| lease    | consume                      | LEASED       | the holder acknowledges it | each row uses an attempt   |
| step     | ShardedLoader                | LEASED       | the holder acknowledges it | its rows are DEALT again   |

A lease or a step fails when its holder dies, and `_give_back` says where its rows go. `controller/sessions.py` says
when a holder counts as dead. The times for a receipt are in `handlers/grants.py`.
"""

import numpy as np

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply.rows import clear_if_consumed
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import CONSUMED, DEALT, FRESH, LEASED, SET_ASIDE, TAKEN
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Bools, Ints

_STATE_WHILE_HELD = {"receipt": TAKEN, "lease": LEASED, "step": LEASED}
_LOST_LEASES_KEPT = 1 << 16


def set_row_state(state: State, partition: Partition, task: str, slots: Ints, new: int, grant_id: int = 0) -> None:
    """The only place where a row's state for a task changes. A grant that held the rows holds them no longer."""
    partition.task(task).set_state(slots, new, grant_id)
    partition.touch(slots)
    if new == SET_ASIDE:  # other tasks stop waiting for its fields
        state.announced.add(topics.anything(partition.name))
    else:
        state.announced.add(topics.task_changed(partition.name, task))
    if new == CONSUMED:
        clear_if_consumed(state, partition, slots)


def mark(state: State, change: ch.Mark) -> None:
    partition = state.partitions[change.partition]
    set_row_state(state, partition, change.task, partition.surviving(change.ids), change.state)


def grant(state: State, change: ch.Grant) -> None:
    partition = state.partitions[change.partition]
    slots = partition.surviving(change.ids)
    if change.kind == "outright":  # it is settled already, so there is nothing to keep
        set_row_state(state, partition, change.task, slots, CONSUMED)
        return
    grant_id = state.deployment.next_grant
    state.deployment.next_grant += 1
    state.deployment.grants[grant_id] = change
    set_row_state(state, partition, change.task, slots, _STATE_WHILE_HELD[change.kind], grant_id)


def settle(state: State, change: m.Settle) -> None:
    settled = state.deployment.grants[change.grant]
    slots = state.held_by(change.grant)
    forget_grant(state, change.grant)
    if change.verdict != "done":
        _remember_as_lost(state, change.grant)
    partition = state.partitions.get(settled.partition)
    if partition is None:
        return
    if change.verdict == "done":
        set_row_state(state, partition, settled.task, slots, CONSUMED)
        return
    _give_back(state, partition, settled, slots)
    if change.verdict == "failed" and settled.kind == "lease":
        _use_an_attempt(state, partition, settled, slots)


def holder_has_gone(state: State, client: int) -> None:
    for grant_id, held in list(state.deployment.grants.items()):
        if held.client != client:
            continue
        if held.kind == "receipt":  # it may have passed its metadata on, for another process to read
            state.deployment.abandoned_receipts.setdefault(grant_id, state.now)
        else:
            settle(state, m.Settle(grant_id, "failed"))


def holder_has_returned(state: State, client: int) -> None:
    """It was only cut off. Its leases have failed, but its receipts wait for it again."""
    deployment = state.deployment
    for receipt in list(deployment.abandoned_receipts):
        if deployment.grants[receipt].client == client:
            del deployment.abandoned_receipts[receipt]


def forget_grant(state: State, grant_id: int) -> None:
    del state.deployment.grants[grant_id]
    state.deployment.fields_read.pop(grant_id, None)
    state.deployment.abandoned_receipts.pop(grant_id, None)


def _remember_as_lost(state: State, grant_id: int) -> None:
    """So that a late put through the grant's metadata is refused."""
    lost = state.deployment.lost_leases
    lost[grant_id] = None
    if len(lost) > 2 * _LOST_LEASES_KEPT:
        state.deployment.lost_leases = dict.fromkeys(list(lost)[_LOST_LEASES_KEPT:])


def _give_back(state: State, partition: Partition, ended: ch.Grant, slots: Ints) -> None:
    """Rows of a loader's step or of a rank's batch are kept for it, as DEALT. Any others are FRESH again."""
    batches = partition.task(ended.task).batches
    new = FRESH
    if ended.kind == "step" and state.plan_for(ended.task, ended.partition):
        new = DEALT
    elif ended.batch is not None and len(slots) and batches.ids.get(ended.batch):
        new = DEALT
        batches.returned.add(ended.batch)
    set_row_state(state, partition, ended.task, slots, new)


def _use_an_attempt(state: State, partition: Partition, lease: ch.Grant, slots: Ints) -> None:
    """A row that has used all its attempts is set aside, so that it can't fail consumers for ever."""
    task = partition.task(lease.task)
    attempts = task.attempts[slots].astype(np.int64) + 1
    task.attempts[slots] = attempts
    spent = slots[attempts >= lease.max_attempts]
    if len(spent):
        set_row_state(state, partition, lease.task, spent, SET_ASIDE)


def note_read(state: State, change: ch.NoteRead) -> None:
    """A row under a receipt is consumed once every field that the taker asked for has been read."""
    receipt = state.deployment.grants[change.receipt]
    partition = state.partitions.get(receipt.partition)
    if partition is None:
        forget_grant(state, change.receipt)
        return
    held = state.held_by(change.receipt)
    finished = _fully_read(state, change, partition.ids[held])
    if finished.all():
        forget_grant(state, change.receipt)
    elif change.receipt in state.deployment.abandoned_receipts:  # somebody is still reading
        state.deployment.abandoned_receipts[change.receipt] = state.now
    set_row_state(state, partition, receipt.task, held[finished], CONSUMED)


def _fully_read(state: State, change: ch.NoteRead, held_ids: Ints) -> Bools:
    """Which of the receipt's rows this read completes. A read of only some fields is added to those before it."""
    receipt = state.deployment.grants[change.receipt]
    just_read: Bools = np.ones(len(held_ids), bool)
    if change.ids != receipt.ids:
        just_read = np.isin(held_ids, c.ints(change.ids))
    if set(change.fields).issuperset(receipt.fields):
        return just_read
    finished = just_read.copy()
    ids_read = state.deployment.fields_read.setdefault(change.receipt, {})
    for field in receipt.fields:
        was_read = np.isin(held_ids, c.ints(ids_read.get(field, b"")))
        if field in change.fields:
            was_read |= just_read
            ids_read[field] = held_ids[was_read].tobytes()
        finished &= was_read
    return finished
