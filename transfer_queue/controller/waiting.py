"""Calls that can't be served yet, each filed under the topics that could change that."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass

from transfer_queue.errors import TimedOut, TransferQueueError
from transfer_queue.wire import messages as m
from transfer_queue.wire.reports import Stall


@dataclass(slots=True)
class Wait:
    """What a handler returns in place of a reply."""

    topics: Collection[Hashable]
    why: Callable[[], Stall] | str
    error: type[TransferQueueError] = TimedOut
    role: str | None = None  # reader or writer
    twin: Hashable = None  # calls with equal twins succeed or fail alike, so one try does for all
    still_blocked: Callable[[], bool] | None = None  # a cheaper test than trying

    def failure(self, waited: float) -> TransferQueueError:
        reason = self.why if isinstance(self.why, str) else self.why().sentence
        return self.error(f"gave up after {waited:.3g} s: {reason}")


@dataclass(slots=True, eq=False)
class Parked:
    client: int
    seq: int
    request: m.Request
    since: float
    deadline: float
    wait: Wait
    order: int = 0


class WaitingRoom:
    def __init__(self) -> None:
        self._calls: dict[tuple[int, int], Parked] = {}
        self._by_topic: defaultdict[Hashable, set[Parked]] = defaultdict(set)
        self._deadlines: list[tuple[float, int, Parked]] = []
        self._orders = itertools.count()

    def __iter__(self) -> Iterator[Parked]:
        return iter(self._calls.values())

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, call: Parked) -> None:
        call.order = next(self._orders)
        self._calls[call.client, call.seq] = call
        self._file(call)
        if len(self._deadlines) > 2 * len(self._calls) + 64:
            self._deadlines = [entry for entry in self._deadlines if self._has(entry[2])]
            heapq.heapify(self._deadlines)
        heapq.heappush(self._deadlines, (call.deadline, call.order, call))

    def refile(self, call: Parked, wait: Wait) -> None:
        if wait.topics == call.wait.topics:
            call.wait = wait
        else:
            self._unfile(call)
            call.wait = wait
            self._file(call)

    def remove(self, client: int, seq: int) -> bool:
        call = self._calls.pop((client, seq), None)
        if call:
            self._unfile(call)
        return call is not None

    def concerned(self, topics: Iterable[Hashable]) -> list[Parked]:
        """Oldest first."""
        calls = {call for topic in topics if topic in self._by_topic for call in self._by_topic[topic]}
        return sorted(calls, key=lambda call: call.order)

    @property
    def next_deadline(self) -> float:
        return self._deadlines[0][0] if self._deadlines else float("inf")

    def pop_expired(self, now: float) -> Iterator[Parked]:
        while self.next_deadline <= now:
            call = heapq.heappop(self._deadlines)[2]
            if self._has(call):
                self.remove(call.client, call.seq)
                yield call

    def _has(self, call: Parked) -> bool:
        return self._calls.get((call.client, call.seq)) is call

    def _file(self, call: Parked) -> None:
        for topic in call.wait.topics:
            self._by_topic[topic].add(call)

    def _unfile(self, call: Parked) -> None:
        for topic in set(call.wait.topics):
            self._by_topic[topic].discard(call)
            if not self._by_topic[topic]:
                del self._by_topic[topic]
