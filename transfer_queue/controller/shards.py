"""Dealing several partitions to the ranks of one task, a step at a time.

The first rank to ask for a step deals it for all. Deals are remembered, so every rank sees the same
steps, a restarted one finds its rows waiting, and a loader can go back to a saved step.
"""

import secrets
from collections.abc import Hashable

import numpy as np

from transfer_queue.controller import changes as ch
from transfer_queue.controller.partition import CONSUMED, DEALT, FIRST_LEASE, FRESH
from transfer_queue.controller.ready import ReadySet, Want
from transfer_queue.controller.store import Store
from transfer_queue.controller.takes import Choice, Granted, Takes
from transfer_queue.controller.waiting import Wait
from transfer_queue.errors import EndOfStream, InvalidRequest, LeaseLost, StorageKeyNotFoundError
from transfer_queue.wire import cells as c
from transfer_queue.wire import messages as m
from transfer_queue.wire.cells import Ints
from transfer_queue.wire.image import Plan


class Shards:
    def __init__(self, store: Store, takes: Takes) -> None:
        self._store, self._takes = store, takes

    def open(self, request: m.OpenShards) -> m.Opened:
        store, sharding = self._store, request.sharding
        if not sharding.sources or request.rank >= sharding.world:
            raise InvalidRequest(f"rank {request.rank} is outside a world of {sharding.world}, or there is no source")
        if sharding.weights is not None and len(sharding.weights) != len(sharding.sources):
            raise InvalidRequest("there must be one weight for each source")
        self._want(sharding, sharding.sources[0])
        plan = store.plans.get(sharding.task)
        plan_id, step = request.resume or (secrets.randbits(62), 0)
        if plan is None or plan.sharding != sharding or (request.resume and (plan.id != plan_id or plan.end < step)):
            # Whatever is not consumed is dealt anew: rows may come again, but none is skipped.
            store.record(ch.StartPlan(plan_id, sharding, step))
            plan = store.plans[sharding.task]
        unfinished = self._unfinished_steps(plan)
        if request.resume:
            for earlier in unfinished[unfinished < step].tolist():
                self._confirm(plan, earlier, request.rank)
        else:
            step = int(unfinished[0]) if len(unfinished) else plan.end
        return m.Opened(plan.id, plan.first, step, self._end(plan))

    def take(self, request: m.TakeShard, client: int) -> Granted | Wait:
        plan = self._store.plans.get(request.task)
        if plan is None or plan.id != request.plan:
            raise LeaseLost(f"the sources of {request.task!r} were cleared or reset, or another loader has taken over")
        if request.rank >= plan.sharding.world or request.step > plan.end:
            raise InvalidRequest(f"rank {request.rank} can't take step {request.step}")
        if request.step == plan.end and (wait := self._deal(plan)):
            return wait
        name, ids = plan.deals[request.step - plan.first] if request.step >= plan.first else ("", b"")
        partition = self._store.partitions.get(name)
        if partition is None or not len(everyone := partition.surviving(ids)):
            raise StorageKeyNotFoundError(f"the rows of step {request.step} of {request.task!r} have been cleared")
        mine = partition.surviving(self._share(plan, ids, request.rank).tobytes())
        given = np.resize(mine if len(mine) else everyone, max(plan.sharding.count, len(mine)))
        granted = self._takes.grant(
            Choice(partition, given, mine), request.task, plan.sharding.fields, client, True, None
        )
        granted.rows.repeated = len(given) - len(mine)
        return granted

    def _want(self, sharding: m.Sharding, source: str) -> Want:
        want = self._takes.want(source, sharding.task, sharding.fields, sharding.count)
        if want.builtin is None or want.builtin.may_be_short:
            raise InvalidRequest(
                f"ShardedLoader needs equal batches, which {type(want.sampler).__name__} doesn't promise"
            )
        want.count, want.ceiling = sharding.count * sharding.world, FRESH
        return want

    def _share(self, plan: Plan, ids: bytes, rank: int) -> Ints:
        sampler = self._want(plan.sharding, "").builtin
        groups = c.ints(ids).reshape(-1, sampler.group_size if sampler else 1)
        return np.array_split(groups, plan.sharding.world)[rank].ravel()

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
                self._store.record(ch.Deal(want.task, source, choice.partition.ids[choice.given].tobytes()))
                return None
            else:
                choice.partition.touch(choice.given)  # a picker counts on hearing again of rows that it gave
        if not waits:
            raise ending
        topics: list[Hashable] = [topic for wait in waits for topic in wait.topics]
        topics += [(source, "task", plan.sharding.task) for source in plan.sharding.sources]
        return Wait(topics, waits[0].why, role="reader")

    def _unfinished_steps(self, plan: Plan) -> Ints:
        steps = [c.NOTHING]
        for source in plan.sharding.sources:
            deals = [(step, ids) for step, (name, ids) in enumerate(plan.deals, plan.first) if name == source]
            if deals and (partition := self._store.partitions.get(source)) and partition.size:
                slots, found = partition.find(c.ints(b"".join(ids for _, ids in deals)))
                state = partition.task(plan.sharding.task).state[slots]
                of_row = np.repeat([step for step, _ in deals], [len(ids) // 8 for _, ids in deals])
                steps.append(of_row[found & ((state == DEALT) | (state >= FIRST_LEASE))])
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
