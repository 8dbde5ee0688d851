"""The order in which waiting puts go on: first come, first served, within the line for each limit."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from transfer_queue.controller.explain.stalls import Stalls
from transfer_queue.controller.parked import Caller, Parked, Wait, WaitingRoom
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.state import State
from transfer_queue.errors import CapacityError
from transfer_queue.protocol import messages as m

# If no row is cleared for this long, the first in line may be waiting for rows that only those behind it can bring.
_STALL_SECONDS = 30.0


class WaitingLine(NamedTuple):
    limit: Literal["memory", "max_bytes", "rows", "tags", "controller"]
    partition: str | None = None  # for max_bytes
    # 0 for new rows, more for rows that are further on. Those have lines of their own, so new rows never block them.
    stage: int = 0


_NEW_ROWS_FOR_MEMORY = WaitingLine("memory")


class Lines:
    def __init__(self, state: State, waiting: WaitingRoom, stalls: Stalls) -> None:
        self._state = state
        self._waiting = waiting
        self._stalls = stalls
        self._lines: set[WaitingLine] = set()  # those that may have a call in them

    def wait_in(self, line: WaitingLine, partition: str, size: int, sentence: str) -> Wait:
        self._lines.add(line)
        return Wait(
            [topics.anything(partition), topics.ROOM],
            lambda: self._stalls.of_put(partition, sentence, store_wide=line.partition is None),
            CapacityError,
            role="writer",
            partitions=[partition],
            queue=line,
            size=size,
        )

    def must_give_way(self, lines: Iterable[WaitingLine], caller: Caller, size: int) -> bool:
        """Whether another put is ahead of this one in any of the lines."""
        for first in self._firsts(lines):
            may_overtake = size < first.wait.size and self._is_stalled(first)
            if first.caller != caller and not may_overtake:
                return True
        return False

    def for_memory(self, from_stage: int = 0) -> list[WaitingLine]:
        return [line for line in self._lines if line.limit == "memory" and line.stage >= from_stage]

    def anybody_waits(self, lines: Iterable[WaitingLine]) -> bool:
        return any(self._firsts(lines))

    def room_is_wanted(self, partition: str) -> bool:
        """Whether a put waits for room that clearing rows of this partition would make."""
        return self.anybody_waits(line for line in self._lines if line.partition in (None, partition))

    def forget_empty(self) -> None:
        self._lines &= self._waiting.queues.keys()

    def try_again(self) -> None:
        """Tries the first of each line and, where that one has stalled, the smaller puts behind it."""
        for first in self._firsts(self._lines):
            self._waiting.wake_call(first)
            if self._is_stalled(first):
                for call in self._waiting.queues[first.queue]:
                    if call.wait.size < first.wait.size:
                        self._waiting.wake_call(call)

    def commits_to_drop(self) -> list[Parked]:
        """Parked commits whose bytes must make way, because another partition or a later stage needs the memory.

        A commit that waits for `max_bytes`, say, has its bytes on the units already. Its client writes them again.
        """
        needy = self._calls_in(self.for_memory())
        if not needy:
            return []
        holding = self._calls_in(line for line in self._lines if line.limit != "memory")
        holding.sort(key=lambda call: call.order, reverse=True)  # the latest to come go first
        shortfall = max(call.wait.size for call in needy)
        only_for = _only_partition_in_need(needy)
        dropped = []
        for call in holding:
            commit = call.request
            # New rows of the commit's own partition would only come to wait behind it.
            would_help = shortfall > 0 and call.wait.partitions[0] != only_for
            if would_help and type(commit) is m.Commit and commit.can_write_again:
                dropped.append(call)
                shortfall -= sum(stored.size for stored in commit.extents)
        return dropped

    def _calls_in(self, lines: Iterable[WaitingLine]) -> list[Parked]:
        return [call for line in lines for call in self._waiting.queues.get(line, ())]

    def _firsts(self, lines: Iterable[WaitingLine]) -> Iterator[Parked]:
        return filter(None, map(self._waiting.first, lines))

    def _is_stalled(self, first: Parked) -> bool:
        line = first.wait.queue
        assert isinstance(line, WaitingLine)
        cleared_at = self._state.cleared_at
        if line.partition is not None:
            cleared_at = self._state.partition_or_empty(line.partition).cleared_at
        patience = min(_STALL_SECONDS, (first.deadline - first.since) / 2)
        return self._state.now - max(first.since, cleared_at) > patience


def _only_partition_in_need(needy: list[Parked]) -> str | None:
    """The partition, if all these puts are of new rows for the same one."""
    if any(call.queue != _NEW_ROWS_FOR_MEMORY for call in needy):
        return None
    partitions = {call.wait.partitions[0] for call in needy}
    if len(partitions) > 1:
        return None
    return partitions.pop()
