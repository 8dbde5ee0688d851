"""Takes that name a `dp_rank` and a `batch_index`.

Asking for the same pair again gives the same rows, so that the processes of one rank can share a batch. A row is in
one batch at most. Some samplers choose for all ranks at once, and split the choice: each rank's share is then kept for
it, as DEALT, until it asks.
"""

import dataclasses

from transfer_queue.controller.handlers.choosing import Chooser
from transfer_queue.controller.handlers.grants import Choice
from transfer_queue.controller.parked import Wait
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import ReadySet, TakeSpec
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import DEALT, SET_ASIDE, TAKEN, BatchName, RankBatches
from transfer_queue.errors import EndOfStream, StorageKeyNotFoundError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import Ints
from transfer_queue.sampler.builtin import RankBatch


def choose_for_rank(state: State, chooser: Chooser, spec: TakeSpec, batch: RankBatch) -> Choice | Wait:
    ranks = _ranks(spec)
    if ranks > 1:  # DEALT rows are other ranks' shares, and each rank sees to its own leases
        spec.takes_dealt = False
        spec.waits_for_leases = False
    partition = state.partitions.get(spec.partition)
    if partition is None:
        spec.count *= ranks
        return chooser.choose(spec)
    same_rows = _same_batch_again(state, spec, partition, batch)
    if same_rows is not None:
        return same_rows

    is_split = _release_passed_over(state, spec, partition, batch)
    if is_split:
        spec.count *= ranks
    choice = _choose_new_rows(chooser, spec, partition)
    if isinstance(choice, Wait):  # another process of this rank may make the batch meanwhile
        choice.topics.append(topics.task_changed(spec.partition, spec.task))
        return choice
    take_from_batches(state, spec, choice)
    if is_split:
        return _split(state, spec, batch, choice)
    _remember(state, spec, partition, batch, choice.given)
    return choice


def take_from_batches(state: State, spec: TakeSpec, choice: Choice) -> None:
    """Call it for every new choice. A batch whose rows have been chosen anew can't be asked for again."""
    for name in choice.partition.task(spec.task).batches.having(choice.given):
        _forget(state, spec, name)


def _ranks(spec: TakeSpec) -> int:
    """Among how many ranks the sampler splits a choice."""
    if spec.builtin is None:
        return 1
    return spec.builtin.ranks


def _same_batch_again(state: State, spec: TakeSpec, partition: Partition, batch: RankBatch) -> Choice | None:
    """None if the batch is to be chosen, for the first time or anew."""
    task = partition.task(spec.task)
    if not task.batches.was_given(batch):
        return None
    ids = task.batches.ids.get(batch)
    slots, exists = partition.find(c.ints(ids or b""))
    if not ids or not exists.all():
        if (task.state[slots[exists]] == DEALT).any():
            record(state, ch.ReturnBatch(spec.partition, spec.task, batch.rank, batch.batch))
        raise _batch_is_gone(spec, batch, was_cleared=ids != b"")
    row_states = task.state[slots]
    if _ranks(spec) == 1 and (row_states == SET_ASIDE).any():  # else a rank that retries would fail for ever
        _forget(state, spec, batch)
        return None
    # Rows that another process holds under a lease stay its own. Those under a receipt pass to the latest to ask.
    is_free = (row_states <= DEALT) | (row_states == TAKEN)
    return Choice(partition, given=slots, granted=slots[is_free])


def _batch_is_gone(spec: TakeSpec, batch: RankBatch, was_cleared: bool) -> StorageKeyNotFoundError:
    fate = "cleared" if was_cleared else "handed out again"
    return StorageKeyNotFoundError(
        f"batch {batch.batch} of rank {batch.rank} in {spec.partition!r} was given out, and rows of it have been"
        f" {fate} since; use a new batch_index, or call reset_consumption"
    )


def _release_passed_over(state: State, spec: TakeSpec, partition: Partition, batch: RankBatch) -> bool:
    """Frees the rows of the rank's failed batches that it has moved on from. Returns whether to split the new one."""
    ranks = _ranks(spec)
    is_split = ranks > 1 and _can_split(partition.task(spec.task).batches, ranks, batch.batch)
    passed_over = _passed_over(partition, spec.task, batch)
    if ranks > 1 and passed_over and state.policy(spec.partition).sealed:
        # The other ranks may have reached the end and gone, so this one has its rows again, a batch at a time.
        is_split = False
        passed_over = passed_over[:1]
    for name in passed_over:
        _forget(state, spec, name)
    return is_split


def _passed_over(partition: Partition, task_name: str, batch: RankBatch) -> list[BatchName]:
    task = partition.task(task_name)
    passed_over = []
    for name in sorted(task.batches.returned):
        rank, index = name
        row_states = task.state[partition.surviving(task.batches.ids[name])]
        if not (row_states == DEALT).any():
            # It has been tried again. `returned` only says where to look, so this needs no entry in the journal.
            task.batches.returned.remove(name)
        elif rank == batch.rank and index < batch.batch:
            passed_over.append(name)
    return passed_over


def _can_split(batches: RankBatches, ranks: int, index: int) -> bool:
    """Whether each rank will come for a share of this batch. If not, each that asks has a batch chosen for it alone."""
    if any(batches.was_given((rank, index)) for rank in range(ranks)):
        return False
    # A rank that had no share of the batch before this one may have found the stream ended there.
    had_the_last = [batches.was_given((rank, index - 1)) for rank in range(ranks)]
    return all(had_the_last) or not any(had_the_last)


def _choose_new_rows(chooser: Chooser, spec: TakeSpec, partition: Partition) -> Choice | Wait:
    """Rows that are kept for a rank's second try go to another rank only if it would otherwise have none."""
    if spec.takes_dealt and partition.task(spec.task).batches.returned:
        only_fresh = dataclasses.replace(spec, takes_dealt=False)
        choice = chooser.full_batch(only_fresh, partition, ReadySet.of(partition, only_fresh, spec.enough))
        if choice is not None:
            return choice
    return chooser.choose(spec)


def _split(state: State, spec: TakeSpec, batch: RankBatch, choice: Choice) -> Choice:
    """Keeps a share for each rank, and returns that of the rank that asks."""
    assert spec.builtin is not None
    partition = choice.partition
    shares = spec.builtin.split(partition, choice.given)
    record(state, ch.Mark(partition.name, spec.task, partition.ids_of(choice.given), DEALT))
    for rank, slots in enumerate(shares):
        if len(slots):
            _remember(state, spec, partition, (rank, batch.batch), slots)
    mine = shares[batch.rank]
    if not len(mine):
        raise EndOfStream(f"the last rows of {partition.name!r} went to other ranks")
    return Choice(partition, given=mine, granted=mine)


def _remember(state: State, spec: TakeSpec, partition: Partition, name: BatchName, slots: Ints) -> None:
    rank, index = name
    record(state, ch.RememberBatch(partition.name, spec.task, rank, index, partition.ids_of(slots)))


def _forget(state: State, spec: TakeSpec, name: BatchName) -> None:
    rank, index = name
    # A batch that was split among ranks can't be chosen anew for one of them.
    record(state, ch.ForgetBatch(spec.partition, spec.task, rank, index, refuse_from_now=_ranks(spec) > 1))
