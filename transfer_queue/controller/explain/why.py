"""`tqctl why`: everything that is waiting or stuck, in one partition or in all."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable

from transfer_queue.controller.explain.stalls import Stalls, losses
from transfer_queue.controller.parked import Parked, WaitingRoom
from transfer_queue.controller.state import slices
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import ReadySet
from transfer_queue.controller.state.state import State
from transfer_queue.errors import StorageKeyNotFoundError
from transfer_queue.protocol.reports import MOST_STALLS, Stall


class Why:
    def __init__(
        self, state: State, waiting: WaitingRoom, stalls: Stalls, describe_client: Callable[[int], str]
    ) -> None:
        self._state = state
        self._waiting = waiting
        self._stalls = stalls
        self._describe_client = describe_client

    def explain(self, only: str) -> list[Stall]:
        """`only` is a partition's name, or empty for all."""
        slots = self._state.slots
        if only:
            slots = self._state.partition_or_empty(only).size
        self._state.read_aside(slots > slices.ARRAY_ROWS)
        stalls = [self._stall_of(calls) for calls in self._alike_calls(only)]
        if only and not stalls and only not in self._state.partitions:
            raise StorageKeyNotFoundError(f"partition {only!r} not found")
        for partition in self._state.partitions.values():
            if only in ("", partition.name) and len(stalls) < MOST_STALLS:
                stalls += self._idle_stalls(partition, stalls)
        return stalls

    def _alike_calls(self, only: str) -> list[list[Parked]]:
        """The parked readers and writers, with those that wait for the same thing together."""
        alike: defaultdict[Hashable, list[Parked]] = defaultdict(list)
        for call in self._waiting:
            wait = call.wait
            if wait.role and (not only or only in wait.partitions):
                alike[call.queue, wait.partitions[0]].append(call)
        return list(itertools.islice(alike.values(), MOST_STALLS))

    def _stall_of(self, calls: list[Parked]) -> Stall:
        first = calls[0]
        wait = first.wait
        if isinstance(wait.why, str):
            stall = Stall.of_call(wait.partitions[0], wait.role or "", wait.why, [])
        else:
            stall = wait.why()
        stall.client = self._describe_client(first.caller.client)
        stall.callers = len(calls)
        stall.waited = self._state.now - first.since
        return stall

    def _idle_stalls(self, partition: Partition, found: list[Stall]) -> list[Stall]:
        """What is stuck in the partition although no call is parked for it, and that `found` doesn't tell of."""
        known = [stall for stall in found if stall.partition == partition.name]
        stalls = self._stuck_tasks(partition, {stall.task for stall in known})
        explained = {cause.kind for stall in known + stalls for cause in stall.causes}
        for cause in losses(partition, partition.lost[: partition.size]) + self._stalls.unread(partition):
            if cause.kind not in explained:
                sentence = f"of the rows of {partition.name!r}, {cause.sentence}"
                stalls.append(Stall.of_call(partition.name, "reader", sentence, [cause]))
        for stall in stalls:
            stall.callers = 0
        return stalls

    def _stuck_tasks(self, partition: Partition, parked: set[str | None]) -> list[Stall]:
        """Tasks that poll, or have timed out: their last take would fail now, for want of rows that exist."""
        stalls = []
        for name, task in itertools.islice(partition.tasks.items(), MOST_STALLS):
            spec = task.last_take
            if spec is None or name in parked or ReadySet.of(partition, spec).picker.available >= spec.count:
                continue
            stall = self._stalls.of_take(spec)
            if any(cause.rows for cause in stall.causes):
                stalls.append(stall)
        return stalls
