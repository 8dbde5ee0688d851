"""`ShardedLoader`'s takes: dealing several partitions to the ranks of one task, a step at a time.

The first rank to ask for a step deals it for all. The plan remembers each step's rows, so every rank sees the same
steps, and a restarted rank finds its rows waiting. `loader_plan` starts plans, and finds a loader's place in one.
"""

from collections import OrderedDict

import numpy as np

from transfer_queue.controller.handlers.choosing import Chooser
from transfer_queue.controller.handlers.grants import Choice, Granted, GrantKeeper
from transfer_queue.controller.handlers.rank_batches import take_from_batches
from transfer_queue.controller.parked import Caller, Wait
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import TakeSpec
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import DEALT, FRESH
from transfer_queue.errors import EndOfStream, InvalidRequest, LeaseLost, StorageKeyNotFoundError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.snapshot import Plan

_LENGTHS_KEPT = 1024


def due_at(steps_dealt: int, weight: float) -> float:
    """When a source's next step is due, on a scale that all sources share. A heavier source's steps come closer."""
    return (steps_dealt + 0.5) / weight


class LoaderSteps:
    def __init__(self, state: State, chooser: Chooser, grants: GrantKeeper) -> None:
        self._state = state
        self._chooser = chooser
        self._grants = grants
        # By plan id, for a rank that reaches the end after a faster one has cleared or reset the sources.
        self._length_of_ended: OrderedDict[int, int] = OrderedDict()

    def take(self, request: m.TakeStep, caller: Caller) -> Granted | Wait:
        plan = self._plan_of(request)
        if request.rank >= plan.spec.world or request.step > plan.end:
            raise InvalidRequest(f"rank {request.rank} can't take step {request.step}")
        if request.step == plan.end:
            wait = self._deal(plan)
            if wait:
                return wait
        choice = self._rows_of_step(plan, request.step, request.rank)
        granted = self._grants.grant("step", choice, request.task, plan.spec.fields, caller.client)
        granted.rows.repeated = len(choice.given) - len(choice.granted)
        return granted

    def _plan_of(self, request: m.TakeStep) -> Plan:
        for plan in self._state.plans:
            if plan.id == request.plan and plan.spec.task == request.task:
                return plan
        if self._length_of_ended.get(request.plan) == request.step:
            raise EndOfStream(f"{request.task!r} has had its last step")
        raise LeaseLost(f"the sources of {request.task!r} were cleared or reset, or another loader has taken over")

    # What `loader_plan` needs too

    def step_spec(self, plan_spec: m.PlanSpec, source: str) -> TakeSpec:
        """A take of one whole step, for all ranks."""
        spec = self._chooser.spec(source, plan_spec.task, plan_spec.fields, plan_spec.count)
        if spec.builtin is None or spec.builtin.may_be_short:
            sampler = type(spec.sampler).__name__
            raise InvalidRequest(f"ShardedLoader needs equal batches, which {sampler} doesn't promise")
        spec.count = plan_spec.count * plan_spec.world
        spec.takes_dealt = False
        spec.waits_for_leases = False  # a failed step's rows go back to that step, and so make no new one
        return spec

    def share_of(self, plan: Plan, step_ids: bytes, rank: int) -> Ints:
        """The ids of the rank's rows in a step: whole groups, and as many as each other rank's, give or take one."""
        groups = c.ints(step_ids).reshape(-1, self._group_size(plan))
        return np.array_split(groups, plan.spec.world)[rank].ravel()

    def open_sources(self, plan: Plan) -> list[str]:
        """The sources that may have more rows, with the one that is furthest behind its share first."""
        sources = plan.spec.sources
        weights = dict(zip(sources, plan.spec.weights or [1.0] * len(sources)))
        remaining = [name for name in sources if name not in plan.ended or name in self._state.partitions]
        return sorted(remaining, key=lambda name: due_at(plan.counts.get(name, 0), weights[name]))

    def _group_size(self, plan: Plan) -> int:
        sampler = self.step_spec(plan.spec, "").builtin
        assert sampler is not None
        return sampler.group_size

    # Dealing

    def _deal(self, plan: Plan) -> Wait | None:
        """Adds a step to the plan, from the first source that has one. Raises EndOfStream if none ever will."""
        waits: list[Wait] = []
        endings: list[EndOfStream] = []
        for source in self.open_sources(plan):
            spec = self.step_spec(plan.spec, source)
            try:
                choice = self._chooser.choose(spec)
            except EndOfStream as ending:
                endings.append(ending)
                continue
            if isinstance(choice, Choice):
                if self._deal_if_wanted(plan, spec, choice):
                    return None
                continue
            waits.append(choice)
            if plan.spec.weights:  # the mix must hold, so the other sources wait too
                break
        if waits:
            return _wait_for_any(plan, waits)
        self._note_length(plan)
        raise _most_telling(endings)

    def _deal_if_wanted(self, plan: Plan, spec: TakeSpec, choice: Choice) -> bool:
        """A source's last, short step is dropped unless the loader pads."""
        partition = choice.partition
        if len(choice.given) < spec.count and not plan.spec.pad:
            partition.touch(choice.given)  # a picker counts on hearing again of rows that it gave
            return False
        take_from_batches(self._state, spec, choice)
        record(self._state, ch.Deal(spec.task, partition.name, partition.ids_of(choice.given)))
        return True

    def _note_length(self, plan: Plan) -> None:
        self._length_of_ended[plan.id] = plan.end
        if len(self._length_of_ended) > _LENGTHS_KEPT:
            self._length_of_ended.popitem(last=False)

    # A rank's rows

    def _rows_of_step(self, plan: Plan, step: int, rank: int) -> Choice:
        """The rank's rows, repeated to fill a batch. It borrows if it has none, and gets none if nobody has any."""
        cleared = StorageKeyNotFoundError(f"the rows of step {step} of {plan.spec.task!r} have been cleared")
        if step < plan.first:
            raise cleared
        source, ids = plan.deals[step - plan.first]
        partition = self._state.partitions.get(source)
        share = self.share_of(plan, ids, rank)
        if partition is None or (len(share) and not len(partition.surviving(ids))):
            raise cleared

        everyones = self._readable(plan, partition, c.ints(ids))
        mine = self._readable(plan, partition, share)
        if len(mine):
            return Choice(partition, np.resize(mine, max(plan.spec.count, len(mine))), granted=mine)
        if len(everyones):
            return Choice(partition, np.resize(everyones, plan.spec.count), granted=mine)
        return Choice(partition, mine, granted=mine)

    def _readable(self, plan: Plan, partition: Partition, ids: Ints) -> Ints:
        """The slots of these rows. A group that has lost a row leaves the step, and is named at the stream's end."""
        slots, exists = partition.find(ids)
        if not partition.lost_rows:
            return slots[exists]
        task = partition.task(plan.spec.task)
        size = self._group_size(plan)
        is_lost = exists & partition.lost[slots] & ~task.consumed(slots)
        in_broken_group = is_lost.reshape(-1, size).any(axis=1).repeat(size)
        still_dealt = in_broken_group & exists & (task.state[slots] == DEALT)
        if still_dealt.any():
            record(self._state, ch.Mark(partition.name, plan.spec.task, ids[still_dealt].tobytes(), FRESH))
        return slots[exists & ~in_broken_group]


def _wait_for_any(plan: Plan, waits: list[Wait]) -> Wait:
    awaited = [topic for wait in waits for topic in wait.topics]
    # Another rank may deal the step first.
    awaited += [topics.task_changed(source, plan.spec.task) for source in plan.spec.sources]
    return Wait(awaited, waits[0].why, role="reader", partitions=plan.spec.sources, keeps=waits)


def _most_telling(endings: list[EndOfStream]) -> EndOfStream:
    """One that names rows that were left out, if any does."""
    for ending in reversed(endings):
        if ending.left_out:
            return ending
    if endings:
        return endings[-1]
    return EndOfStream("the sources have been cleared")
