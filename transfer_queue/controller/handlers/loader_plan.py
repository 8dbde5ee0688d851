"""Dealing several partitions to the ranks of one task, a step at a time.

The first rank to ask for a step deals it for all. Deals are remembered, so every rank sees the same
steps, a restarted one finds its rows waiting, and a loader can go back to a saved step.
"""

import itertools
import secrets
from collections import OrderedDict, deque
from collections.abc import Hashable

import numpy as np

from transfer_queue.controller.handlers.take import Choice, Granted, Takes
from transfer_queue.controller.parked import Caller, Wait
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import ReadySet, TakeSpec
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import CONSUMED, DEALT, FRESH, LEASED
from transfer_queue.errors import EndOfStream, InvalidRequest, LeaseLost, StorageKeyNotFoundError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.snapshot import Plan

_ENDS_KEPT = 1024


def _is_inherited(plan: Plan, step: int) -> bool:
    """Whether the step was dealt for a loader with other arguments, so that its rows must be dealt anew."""
    first_of_its_own = plan.end - sum(plan.counts.values())
    return not plan.sharding.cycle and plan.first <= step < first_of_its_own


def _can_resume(plan: Plan, plan_id: int, step: int) -> bool:
    return plan.id == plan_id and step <= plan.end and not _is_inherited(plan, step)


class Shards:
    def __init__(self, store: State, takes: Takes) -> None:
        self._store, self._takes = store, takes
        # Each plan's length, for a rank that gets there after a faster one has cleared or reset the sources.
        self._ends: OrderedDict[int, int] = OrderedDict()
        # A loader may be asked its length, and so start a plan, before it is given a position in the last one.
        self._replaced: deque[Plan] = deque(maxlen=4)

    def open(self, request: m.OpenPlan) -> m.OpenedPlan:
        store, sharding = self._store, request.sharding
        if not sharding.sources or request.rank >= sharding.world:
            raise InvalidRequest(f"rank {request.rank} is outside a world of {sharding.world}, or there is no source")
        if sharding.weights is not None and len(sharding.weights) != len(sharding.sources):
            raise InvalidRequest("there must be one weight for each source")
        self._want(sharding, sharding.sources[0])
        plan = store.plan_for(sharding.task, sharding.sources[0])
        plan_id, step = request.resume or (secrets.randbits(62), 0)
        if plan is None or plan.sharding != sharding or (request.resume and not _can_resume(plan, plan_id, step)):
            plan = self._start(plan_id, sharding, step)
        unfinished = self._unfinished_steps(plan)
        if request.resume:
            for earlier in unfinished[unfinished < step].tolist():
                self._confirm(plan, earlier, request.rank)
        else:
            step = int(unfinished[0]) if len(unfinished) else plan.end
        return m.OpenedPlan(plan.id, plan.first, step, self._end(plan))

    def take(self, request: m.TakeStep, caller: Caller) -> Granted | Wait:
        plan = next((p for p in self._store.plans if (p.id, p.sharding.task) == (request.plan, request.task)), None)
        if plan is None and self._ends.get(request.plan) == request.step:
            raise EndOfStream(f"{request.task!r} has had its last step")
        if plan is None:
            raise LeaseLost(f"the sources of {request.task!r} were cleared or reset, or another loader has taken over")
        if request.rank >= plan.sharding.world or request.step > plan.end:
            raise InvalidRequest(f"rank {request.rank} can't take step {request.step}")
        if request.step == plan.end and (wait := self._deal(plan)):
            return wait
        choice = self._rows_of_step(plan, request.step, request.rank)
        granted = self._takes.grant(choice, request.task, plan.sharding.fields, caller.client, "step")
        granted.rows.repeated = len(choice.given) - len(choice.consumed)
        return granted

    def _start(self, plan_id: int, sharding: m.PlanSpec, step: int) -> Plan:
        """Whatever is not consumed is dealt anew: rows may come again, but none is skipped."""
        store = self._store
        replaced = [
            plan
            for plan in store.plans
            if plan.sharding.task == sharding.task
            and (plan.sharding != sharding or (plan.id == plan_id and _is_inherited(plan, step)))
        ]
        past: list[tuple[str, bytes]] = []
        old = next((plan for plan in (*replaced, *reversed(self._replaced)) if plan.id == plan_id), None)
        if old and old.sharding.task == sharding.task:
            for number, (name, ids) in enumerate(old.deals, old.first):
                if name in store.partitions and name in sharding.sources:
                    store.record(ch.Mark(name, sharding.task, ids, CONSUMED if number < step else FRESH))
            if old.first <= step <= old.end:  # a loader may yet go further back
                past = old.deals[: step - old.first]
        if sharding.cycle:
            past = self._consumed_steps(sharding)
        self._replaced += [plan for plan in replaced if plan.id != plan_id]
        store.record(ch.StartPlan(plan_id, sharding, step, past))
        return store.plans[-1]

    def _consumed_steps(self, sharding: m.PlanSpec) -> list[tuple[str, bytes]]:
        """Rows consumed before the plan began, as steps, so that its later passes have every row."""
        steps = []
        for source, weight in zip(sharding.sources, sharding.weights or itertools.repeat(1.0)):
            want = self._want(sharding, source)
            if want.builtin and (partition := self._store.partitions.get(source)):
                slots, picker = partition.live_slots(), want.builtin.picker(partition)
                picker.update(slots, partition.task(want.task).consumed(slots) & partition.having(want.fields, slots))
                picks = picker.pick(picker.available, last=True)
                for number, at in enumerate(range(0, len(picks), want.count)):
                    if len(ids := partition.ids[picks[at : at + want.count]]) == want.count or sharding.pad:
                        steps.append(((number + 0.5) / weight, source, ids.tobytes()))
        return [(source, ids) for _, source, ids in sorted(steps, key=lambda step: step[0])]

    def _rows_of_step(self, plan: Plan, step: int, rank: int) -> Choice:
        """The rank's rows, repeated to fill a batch. It borrows if it has none, and gets none if nobody has any."""
        name, ids = plan.deals[step - plan.first] if step >= plan.first else ("", b"")
        share, partition = self._share(plan, ids, rank), self._store.partitions.get(name)
        if partition is None or (len(share) and not len(partition.surviving(ids))):
            raise StorageKeyNotFoundError(f"the rows of step {step} of {plan.sharding.task!r} have been cleared")
        everyone = self._readable(plan, partition, c.ints(ids))
        mine = self._readable(plan, partition, share)
        size = max(plan.sharding.count, len(mine)) if len(everyone) else 0
        return Choice(partition, np.resize(mine if len(mine) else everyone, size), mine)

    def _readable(self, plan: Plan, partition: Partition, ids: Ints) -> Ints:
        """Groups that lost a row before it was consumed leave the step, and are named at the end of the stream."""
        slots, found = partition.find(ids)
        if partition.lost_rows:
            task, size = partition.task(plan.sharding.task), self._group_size(plan)
            broken = (found & partition.lost[slots] & ~task.consumed(slots)).reshape(-1, size).any(axis=1).repeat(size)
            if (dealt := broken & found & (task.state[slots] == DEALT)).any():
                self._store.record(ch.Mark(partition.name, plan.sharding.task, ids[dealt].tobytes(), FRESH))
            found &= ~broken
        return slots[found]

    def _want(self, sharding: m.PlanSpec, source: str) -> TakeSpec:
        want = self._takes.want(source, sharding.task, sharding.fields, sharding.count)
        if want.builtin is None or want.builtin.may_be_short:
            raise InvalidRequest(
                f"ShardedLoader needs equal batches, which {type(want.sampler).__name__} doesn't promise"
            )
        want.count = sharding.count * sharding.world
        want.takes_dealt = False
        want.waits_for_leases = False
        return want

    def _group_size(self, plan: Plan) -> int:
        sampler = self._want(plan.sharding, "").builtin
        return sampler.group_size if sampler else 1

    def _share(self, plan: Plan, ids: bytes, rank: int) -> Ints:
        return np.array_split(c.ints(ids).reshape(-1, self._group_size(plan)), plan.sharding.world)[rank].ravel()

    def _open_sources(self, plan: Plan) -> list[str]:
        """Those furthest behind their share first."""
        sources = plan.sharding.sources
        weights = dict(zip(sources, plan.sharding.weights or [1.0] * len(sources)))
        remaining = [name for name in sources if name not in plan.ended or name in self._store.partitions]
        return sorted(remaining, key=lambda name: (plan.counts.get(name, 0) + 0.5) / weights[name])

    def _deal(self, plan: Plan) -> Wait | None:
        waits: list[Wait] = []
        ending = EndOfStream("the sources have been cleared")
        for source in self._open_sources(plan):
            want = self._want(plan.sharding, source)
            try:
                choice = self._takes.choose(want)
            except EndOfStream as end:
                ending = end if end.left_out or not ending.left_out else ending
                continue
            if isinstance(choice, Wait):
                waits.append(choice)
                if plan.sharding.weights:  # the mix must hold, so the other sources wait too
                    break
            elif len(choice.given) == want.count or plan.sharding.pad:
                self._takes.take_from_batches(want, choice)
                self._store.record(ch.Deal(want.task, source, choice.partition.ids[choice.given].tobytes()))
                return None
            else:
                choice.partition.touch(choice.given)  # a picker counts on hearing again of rows that it gave
        if not waits:
            self._ends[plan.id] = plan.end
            if len(self._ends) > _ENDS_KEPT:
                self._ends.popitem(last=False)
            raise ending
        topics: list[Hashable] = [topic for wait in waits for topic in wait.topics]
        topics += [(source, "task", plan.sharding.task) for source in plan.sharding.sources]
        return Wait(topics, waits[0].why, role="reader", partition=waits[0].partition, keeps=waits)

    def _unfinished_steps(self, plan: Plan) -> Ints:
        steps = [c.NOTHING]
        for source in plan.sharding.sources:
            deals = [(step, ids) for step, (name, ids) in enumerate(plan.deals, plan.first) if name == source]
            if deals and (partition := self._store.partitions.get(source)) and partition.size:
                slots, found = partition.find(c.ints(b"".join(ids for _, ids in deals)))
                state = partition.task(plan.sharding.task).state[slots]
                of_row = np.repeat([step for step, _ in deals], [len(ids) // 8 for _, ids in deals])
                steps.append(of_row[found & ~partition.lost[slots] & ((state == DEALT) | (state == LEASED))])
        return np.unique(np.concatenate(steps))

    def _confirm(self, plan: Plan, step: int, rank: int) -> None:
        """The rank had this step before it saved its position, even if it died before saying so."""
        if step >= plan.first and (deal := plan.deals[step - plan.first])[0] in self._store.partitions:
            self._store.record(
                ch.Mark(deal[0], plan.sharding.task, self._share(plan, deal[1], rank).tobytes(), CONSUMED)
            )

    def _end(self, plan: Plan) -> int | None:
        end = plan.end
        for source in self._open_sources(plan):
            if not self._store.policy(source).sealed:
                return None
            if partition := self._store.partitions.get(source):
                want = self._want(plan.sharding, source)
                ready = ReadySet.of(partition, want)
                rows = ready.picker.available
                if (unfinished := ready.unfinished()).any():
                    rows += int((ready.picker.with_groups(unfinished) & ready.untaken(slice(partition.size))).sum())
                end += -(-rows // want.count) if plan.sharding.pad else rows // want.count
        return end
