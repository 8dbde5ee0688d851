"""Calls that can't be served yet.

Parked calls stand in queues. Only the first of a queue is filed under the topics that could unblock it, and only it is
tried again, so a change costs the same however many calls wait behind it.
"""

import heapq
import itertools
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from transfer_queue.errors import TimedOut, TransferQueueError
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.reports import Stall


class Caller(NamedTuple):
    """Names one call."""

    client: int
    seq: int


class KeyTopic(NamedTuple):
    """A write to the row that has this key."""

    partition: str
    key: str


@dataclass(slots=True)
class Wait:
    """What a handler returns in place of a reply."""

    topics: Collection[Hashable]
    why: Callable[[], Stall] | str
    error: type[TransferQueueError] = TimedOut
    role: str | None = None  # reader or writer
    partition: str | None = None
    queue: Hashable = None  # calls that name one queue are served in order; None waits alone
    goes_first: bool = False  # it joins its queue at the front
    size: int = 0  # for a put, how much of the limit it needs
    recheck: Callable[[], "Wait | None"] | None = None  # cheaper than trying: gives None if a try is worth it
    keeps: object = None  # an index that must last as long as the wait

    def failure(self, waited: float) -> TransferQueueError:
        reason = self.why if isinstance(self.why, str) else self.why().sentence
        return self.error(f"gave up after {waited:.3g} s: {reason}")


@dataclass(slots=True, eq=False)
class Parked:
    caller: Caller
    request: m.Request
    since: float
    deadline: float
    wait: Wait
    order: int = 0

    @property
    def queue(self) -> Hashable:
        return self.caller if self.wait.queue is None else self.wait.queue


class WaitingRoom:
    def __init__(self) -> None:
        self.queues: dict[Hashable, OrderedDict[Parked, None]] = {}
        self.watched_keys: Counter[str] = Counter()  # by partition, how many key topics are waited on
        self._by_client: dict[int, dict[int, Parked]] = {}
        self._count = 0
        self._firsts_by_topic: defaultdict[Hashable, set[Parked]] = defaultdict(set)
        self._due: dict[int, Parked] = {}  # calls to try again, by their order
        self._due_orders: list[int] = []  # a heap
        self._deadlines: list[tuple[float, int, Parked]] = []  # a heap
        self._orders = itertools.count()

    def __iter__(self) -> Iterator[Parked]:
        return itertools.chain.from_iterable(self.queues.values())

    def __len__(self) -> int:
        return self._count

    def first(self, queue: Hashable) -> Parked | None:
        calls = self.queues.get(queue)
        return next(iter(calls)) if calls else None

    # Coming and going

    def add(self, call: Parked) -> None:
        call.order = next(self._orders)
        self._by_client.setdefault(call.caller.client, {})[call.caller.seq] = call
        self._count += 1
        self._join_queue(call)
        if len(self._deadlines) > 2 * self._count + 64:
            self._deadlines = [entry for entry in self._deadlines if self._has(entry[2])]
            heapq.heapify(self._deadlines)
        heapq.heappush(self._deadlines, (call.deadline, call.order, call))

    def refile(self, call: Parked, wait: Wait) -> None:
        """The call was tried, and must go on waiting, perhaps for something else."""
        if wait.queue != call.wait.queue:
            self._leave_queue(call)
            call.wait = wait
            self._join_queue(call)
        elif wait.topics != call.wait.topics and self.first(call.queue) is call:
            self._unfile(call)
            call.wait = wait
            self._file(call)
        else:
            call.wait = wait

    def remove(self, caller: Caller) -> bool:
        calls = self._by_client.get(caller.client)
        if not calls or caller.seq not in calls:
            return False
        call = calls.pop(caller.seq)
        if not calls:
            del self._by_client[caller.client]
        self._count -= 1
        self._due.pop(call.order, None)
        self._leave_queue(call)
        return True

    def remove_client(self, client: int) -> None:
        for seq in list(self._by_client.get(client, ())):
            self.remove(Caller(client, seq))

    # Trying again

    def wake(self, topics: Iterable[Hashable]) -> None:
        if self._firsts_by_topic:
            for topic in topics:
                for call in self._firsts_by_topic.get(topic, ()):
                    self.wake_call(call)

    def wake_call(self, call: Parked) -> None:
        if call.order not in self._due:
            self._due[call.order] = call
            heapq.heappush(self._due_orders, call.order)

    def pop_woken(self) -> Parked | None:
        """The one that has waited longest."""
        while self._due_orders:
            if call := self._due.pop(heapq.heappop(self._due_orders), None):
                return call
        return None

    @property
    def next_deadline(self) -> float:
        return self._deadlines[0][0] if self._deadlines else math.inf

    def pop_expired(self, now: float) -> Iterator[Parked]:
        while self.next_deadline <= now:
            call = heapq.heappop(self._deadlines)[2]
            if self._has(call):
                self.remove(call.caller)
                yield call

    def _has(self, call: Parked) -> bool:
        return self._by_client.get(call.caller.client, {}).get(call.caller.seq) is call

    def _join_queue(self, call: Parked) -> None:
        first = self.first(call.queue)
        calls = self.queues.setdefault(call.queue, OrderedDict())
        calls[call] = None
        if first is None:
            self._file(call)
        elif call.wait.goes_first:
            calls.move_to_end(call, last=False)
            self._unfile(first)
            self._file(call)

    def _leave_queue(self, call: Parked) -> None:
        was_first = self.first(call.queue) is call
        del self.queues[call.queue][call]
        if not was_first:
            return
        self._unfile(call)
        if follower := self.first(call.queue):
            self._file(follower)
            self.wake_call(follower)
        else:
            del self.queues[call.queue]

    def _file(self, call: Parked) -> None:
        for topic in set(call.wait.topics):
            self._firsts_by_topic[topic].add(call)
            if type(topic) is KeyTopic:
                self.watched_keys[topic.partition] += 1

    def _unfile(self, call: Parked) -> None:
        for topic in set(call.wait.topics):
            self._firsts_by_topic[topic].discard(call)
            if not self._firsts_by_topic[topic]:
                del self._firsts_by_topic[topic]
            if type(topic) is KeyTopic:
                self.watched_keys[topic.partition] -= 1
                if not self.watched_keys[topic.partition]:
                    del self.watched_keys[topic.partition]
