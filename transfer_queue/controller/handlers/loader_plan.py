"""Opening a `ShardedLoader`: finding or starting its plan, and its place in that plan.

A loader's saved state is a plan's id and a step. Going back to one deals the rows after it anew if need be, so rows
may come again, but none is skipped.
"""

import itertools
import math
import secrets
from collections import deque

import numpy as np

from transfer_queue.controller.handlers.loader_steps import LoaderSteps, due_at
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import ReadySet, TakeSpec
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import CONSUMED, DEALT, FRESH, LEASED
from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.snapshot import Plan

Dealt = tuple[str, bytes]  # a step: its source, and its rows' ids

_REPLACED_PLANS_KEPT = 4


class LoaderPlans:
    def __init__(self, state: State, steps: LoaderSteps) -> None:
        self._state = state
        self._steps = steps
        # A loader may be asked its length, and so start a plan, before it is given a position in the last one.
        self._replaced: deque[Plan] = deque(maxlen=_REPLACED_PLANS_KEPT)

    def open(self, request: m.OpenPlan) -> m.OpenedPlan:
        self._check(request)
        plan = self._plan_for(request)
        unfinished = self._unfinished_steps(plan)
        if request.resume:
            _, step = request.resume
            for earlier in unfinished[unfinished < step].tolist():
                self._confirm(plan, earlier, request.rank)
        else:
            step = int(unfinished.min(initial=plan.end))
        return m.OpenedPlan(plan.id, plan.first, step, self._length(plan))

    def _check(self, request: m.OpenPlan) -> None:
        spec = request.spec
        if not spec.sources or request.rank >= spec.world:
            raise InvalidRequest(f"rank {request.rank} is outside a world of {spec.world}, or there is no source")
        if spec.weights is not None and len(spec.weights) != len(spec.sources):
            raise InvalidRequest("there must be one weight for each source")
        self._steps.step_spec(spec, spec.sources[0])  # which checks the sampler

    def _plan_for(self, request: m.OpenPlan) -> Plan:
        spec = request.spec
        plan = self._state.plan_for(spec.task, spec.sources[0])
        is_same_loader = plan is not None and plan.spec == spec
        if request.resume is None:
            if plan and is_same_loader:
                return plan
            return self._start(secrets.randbits(62), spec, step=0)
        plan_id, step = request.resume
        if plan and is_same_loader and plan.id == plan_id and step <= plan.end and not _is_inherited(plan, step):
            return plan
        return self._start(plan_id, spec, step)

    # Starting a plan

    def _start(self, plan_id: int, spec: m.PlanSpec, step: int) -> Plan:
        replaced = [plan for plan in self._state.plans if _is_replaced(plan, plan_id, spec, step)]
        past: list[Dealt] = []
        for old in (*replaced, *reversed(self._replaced)):
            if old.id == plan_id:
                past = self._take_over(old, spec, step)
                break
        if spec.cycle:
            past = self._consumed_steps(spec)
        self._replaced += [plan for plan in replaced if plan.id != plan_id]
        record(self._state, ch.StartPlan(plan_id, spec, step, past))
        return self._state.plans[-1]

    def _take_over(self, old: Plan, spec: m.PlanSpec, step: int) -> list[Dealt]:
        """The old plan's rows before the step are consumed, and those from it on are fresh. Returns the former."""
        if old.spec.task != spec.task:
            return []
        for number, (source, ids) in enumerate(old.deals, old.first):
            if source in self._state.partitions and source in spec.sources:
                row_state = CONSUMED if number < step else FRESH
                record(self._state, ch.Mark(source, spec.task, ids, row_state))
        if not old.first <= step <= old.end:
            return []
        return old.deals[: step - old.first]  # the loader may yet go further back

    def _consumed_steps(self, spec: m.PlanSpec) -> list[Dealt]:
        """Rows that were consumed before the plan began, as steps, so that its later passes have every row."""
        timed: list[tuple[float, Dealt]] = []
        for source, weight in zip(spec.sources, spec.weights or itertools.repeat(1.0)):
            if source not in self._state.partitions:
                continue
            take = self._steps.step_spec(spec, source)
            ids = _consumed_ids(self._state.partitions[source], take)
            for number, first in enumerate(range(0, len(ids), take.count)):
                step_ids = ids[first : first + take.count]
                if len(step_ids) == take.count or spec.pad:
                    timed.append((due_at(number, weight), (source, step_ids.tobytes())))
        timed.sort(key=lambda pair: pair[0])
        return [step for _, step in timed]

    # The loader's place

    def _unfinished_steps(self, plan: Plan) -> Ints:
        """Ascending: the steps of which some rank has yet to acknowledge its rows."""
        steps = [c.NOTHING]
        for source in plan.spec.sources:
            partition = self._state.partition_or_empty(source)
            ids_by_step = {step: ids for step, (name, ids) in enumerate(plan.deals, plan.first) if name == source}
            if ids_by_step and partition.size:
                steps.append(_steps_with_open_rows(partition, plan.spec.task, ids_by_step))
        return np.unique(np.concatenate(steps))

    def _confirm(self, plan: Plan, step: int, rank: int) -> None:
        """The rank had this step before it saved its position, even if it died before saying so."""
        if step < plan.first:
            return
        source, ids = plan.deals[step - plan.first]
        if source in self._state.partitions:
            share = self._steps.share_of(plan, ids, rank)
            record(self._state, ch.Mark(source, plan.spec.task, share.tobytes(), CONSUMED))

    def _length(self, plan: Plan) -> int | None:
        """The number of the step after the last. It is known only once every source is sealed."""
        length = plan.end
        for source in self._steps.open_sources(plan):
            if not self._state.policy(source).sealed:
                return None
            if source in self._state.partitions:
                take = self._steps.step_spec(plan.spec, source)
                rows = _rows_to_come(self._state.partitions[source], take)
                if plan.spec.pad:
                    length += math.ceil(rows / take.count)
                else:
                    length += rows // take.count
        return length


def _is_inherited(plan: Plan, step: int) -> bool:
    """Whether the step was dealt for a loader with other arguments, so that its rows must be dealt anew."""
    first_of_its_own = plan.end - sum(plan.counts.values())
    return not plan.spec.cycle and plan.first <= step < first_of_its_own


def _is_replaced(plan: Plan, new_id: int, new_spec: m.PlanSpec, step: int) -> bool:
    """Whether a loader may be moving from this plan to the new one."""
    if plan.spec.task != new_spec.task:
        return False
    return plan.spec != new_spec or (plan.id == new_id and _is_inherited(plan, step))


def _consumed_ids(partition: Partition, take: TakeSpec) -> Ints:
    """In the order in which the task's sampler would hand them out."""
    assert take.builtin is not None
    slots = partition.live_slots()
    picker = take.builtin.picker(partition)
    picker.update(slots, partition.task(take.task).consumed(slots) & partition.having(take.fields, slots))
    return partition.ids[picker.pick(picker.available, last=True)]


def _steps_with_open_rows(partition: Partition, task: str, ids_by_step: dict[int, bytes]) -> Ints:
    """A step appears once for each of its rows that is neither acknowledged, cleared nor lost."""
    slots, exists = partition.find(c.ints(b"".join(ids_by_step.values())))
    step_of_row = np.repeat(list(ids_by_step), [len(c.ints(ids)) for ids in ids_by_step.values()])
    is_open = np.isin(partition.task(task).state[slots], (DEALT, LEASED))
    return step_of_row[exists & ~partition.lost[slots] & is_open]


def _rows_to_come(partition: Partition, take: TakeSpec) -> int:
    """Those that are ready, and those that will be once their groups have their fields."""
    ready = ReadySet.of(partition, take)
    rows = ready.picker.available
    unfinished = ready.unfinished()
    if unfinished.any():
        waiting = ready.picker.with_groups(unfinished) & ready.untaken(slice(partition.size))
        rows += int(waiting.sum())
    return rows
