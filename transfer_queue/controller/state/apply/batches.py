"""Changes to what is remembered of earlier choices: ranks' batches, loaders' plans, and the state of users' samplers.

These say which rows to hand out when the same thing is asked for again. The handing out is still a grant.
"""

import numpy as np

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply.grants import set_row_state
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import DEALT, FRESH
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.snapshot import Plan, SamplerSnapshot

# Ranks' batches


def remember_batch(state: State, change: ch.RememberBatch) -> None:
    partition = state.partitions[change.partition]
    batches = partition.task(change.task).batches
    batches.remember((change.rank, change.index), change.ids, partition.surviving(change.ids))


def return_batch(state: State, change: ch.ReturnBatch) -> None:
    batches = state.partitions[change.partition].task(change.task).batches
    batches.returned.add((change.rank, change.index))


def forget_batch(state: State, change: ch.ForgetBatch) -> None:
    partition = state.partitions[change.partition]
    task = partition.task(change.task)
    name = (change.rank, change.index)
    slots = partition.surviving(task.batches.ids.get(name, b""))  # a replay may have compacted sooner
    task.batches.forget(name)
    if change.refuse_from_now:
        task.batches.remember(name, b"", c.NOTHING)
    kept_for_it = slots[task.state[slots] == DEALT]
    set_row_state(state, partition, change.task, kept_for_it, FRESH)


def reset(state: State, change: m.Reset) -> None:
    """Makes every row fresh. A rank's batch that is still whole stays, so a second epoch can repeat the first."""
    partition = state.partitions[change.partition]
    for name, task in partition.tasks.items():
        if change.task not in (None, name):
            continue
        for batch, ids in list(task.batches.ids.items()):
            if not ids or not _all_survive(partition, ids):
                task.batches.forget(batch)
        task.batches.returned.clear()
        task.batches.last_forgotten.clear()
        task.reset()
        partition.touch_all(name)
        state.announced.add(topics.task_changed(partition.name, name))
        _end_plan(state, name, change.partition)


def _all_survive(partition: Partition, ids: bytes) -> bool:
    if partition.rows == partition.added:  # no row has ever been cleared
        return True
    _, found = partition.find(c.ints(ids))
    return bool(found.all())


# Loaders' plans


def start_plan(state: State, change: ch.StartPlan) -> None:
    for source in change.spec.sources:
        _end_plan(state, change.spec.task, source)
    state.plans.append(Plan(change.id, change.spec, first=change.step - len(change.past), deals=list(change.past)))


def deal(state: State, change: ch.Deal) -> None:
    plan = state.plan_for(change.task, change.partition)
    assert plan is not None
    plan.deals.append((change.partition, change.ids))
    plan.counts[change.partition] = plan.counts.get(change.partition, 0) + 1
    partition = state.partitions[change.partition]
    set_row_state(state, partition, change.task, partition.surviving(change.ids), DEALT)


def _end_plan(state: State, task: str, source: str) -> None:
    """Its rows become fresh. So do those that its ranks hold, since no other plan has a step for them to return to."""
    plan = state.plan_for(task, source)
    if plan is None:
        return
    state.plans.remove(plan)
    for name in plan.spec.sources:
        if name in state.partitions:
            partition = state.partitions[name]
            dealt = partition.task(task).slots_in(DEALT)
            leased = [state.held_by(step) for step in state.grants_of(name, task, ("step",))]
            set_row_state(state, partition, task, np.concatenate([dealt, *leased]), FRESH)


# Users' samplers


def update_sampler(state: State, change: ch.SamplerState) -> None:
    saved = state.samplers.setdefault(change.task, SamplerSnapshot(change.task, b""))
    if change.state is not None:
        saved.state = change.state
    for rank in change.dropped_ranks:
        del saved.batches[rank]
    for rank, edits in change.batches.items():
        batches = saved.batches.setdefault(rank, {})
        for index, pickled in edits.items():
            if pickled is None:
                del batches[index]
            else:
                batches[index] = pickled
