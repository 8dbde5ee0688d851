"""Calls that can't be served yet.

Parked calls stand in queues. Only the first of a queue is filed under the topics that could unblock it, and only it is
tried again, so a change costs the same however many calls wait behind it.
"""

import heapq
import itertools
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transfer_queue.controller.state.slices import Work
from transfer_queue.controller.state.topics import KeyWritten, Topic
from transfer_queue.errors import TimedOut, TransferQueueError
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.reports import Stall


class Caller(NamedTuple):
    """Names one call."""

    client: int
    seq: int


@dataclass(slots=True)
class Wait:
    """What a handler returns in place of a reply."""

    topics: list[Topic]  # the call is tried again when any of these is announced
    why: Callable[[], Stall] | str  # a function, where working it out takes time
    error: type[TransferQueueError] = TimedOut  # what the call fails with at its deadline
    role: str | None = None  # reader or writer, for the calls that `tqctl why` shows
    partitions: Sequence[str] = ()  # those that it shows them under
    queue: Hashable = None  # calls that name one queue are served in order; None waits alone
    goes_first: bool = False  # it joins its queue at the front
    size: int = 0  # for a put, how much of the limit it needs
    recheck: Callable[[], "Wait | None"] | None = None  # cheaper than trying: gives None if a try is worth it
    ends_when_woken: bool = False  # the announcement is all that it waits for
    answer: bytes | None = None  # it has been served already, and gets this when it is woken or at its deadline
    keeps: object = None  # a ready set that must last as long as the wait

    def failure(self, waited: float) -> TransferQueueError:
        reason = self.why
        if not isinstance(reason, str):
            reason = reason().sentence
        return self.error(f"gave up after {waited:.3g} s: {reason}")


@dataclass(slots=True)
class Job:
    """Long work, part done."""

    work: Work[object]
    due: float  # when it next has something to do
    rows_put: int  # into the store, by the time of its last slice


@dataclass(slots=True, eq=False)
class Parked:
    caller: Caller
    request: m.Request
    since: float
    deadline: float
    wait: Wait
    order: int = 0  # among all calls, by when it was parked
    job: Job | None = None  # while it has one, it is neither tried again nor timed out

    @property
    def queue(self) -> Hashable:
        if self.wait.queue is None:
            return self.caller
        return self.wait.queue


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

    def first(self, queue: Hashable) -> Parked | None:
        calls = self.queues.get(queue)
        if not calls:
            return None
        return next(iter(calls))

    # Coming and going

    def add(self, call: Parked) -> None:
        call.order = next(self._orders)
        self._by_client.setdefault(call.caller.client, {})[call.caller.seq] = call
        self._count += 1
        self._join_queue(call)
        # A call that leaves keeps its entry in the heap, so the heap is rebuilt once most entries are of such calls.
        if len(self._deadlines) > 2 * self._count + 64:
            self._deadlines = [(other.deadline, other.order, other) for other in self if other is not call]
            heapq.heapify(self._deadlines)
        self.watch_deadline(call)

    def watch_deadline(self, call: Parked) -> None:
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

    def remove(self, caller: Caller) -> None:
        calls = self._by_client.get(caller.client)
        if not calls or caller.seq not in calls:
            return
        call = calls.pop(caller.seq)
        if not calls:
            del self._by_client[caller.client]
        self._count -= 1
        self._due.pop(call.order, None)
        self._leave_queue(call)

    def remove_client(self, client: int) -> None:
        for seq in list(self._by_client.get(client, ())):
            self.remove(Caller(client, seq))

    # Trying again

    def wake(self, topics: Iterable[Topic]) -> None:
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
            order = heapq.heappop(self._due_orders)
            if order in self._due:  # else it has left since it was woken
                return self._due.pop(order)
        return None

    @property
    def next_deadline(self) -> float:
        if not self._deadlines:
            return math.inf
        deadline, _, _ = self._deadlines[0]
        return deadline

    def expired(self, now: float) -> Iterator[Parked]:
        """Gives each call once, unless `watch_deadline` is called for it again."""
        while self.next_deadline <= now:
            _, _, call = heapq.heappop(self._deadlines)
            if self.has(call) and call.job is None:
                yield call

    def has(self, call: Parked) -> bool:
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
        follower = self.first(call.queue)
        if follower:
            self._file(follower)
            self.wake_call(follower)
        else:
            del self.queues[call.queue]

    def _file(self, call: Parked) -> None:
        """Makes the call's topics wake it."""
        for topic in set(call.wait.topics):
            self._firsts_by_topic[topic].add(call)
            if type(topic) is KeyWritten:
                self.watched_keys[topic.partition] += 1

    def _unfile(self, call: Parked) -> None:
        for topic in set(call.wait.topics):
            self._firsts_by_topic[topic].discard(call)
            if not self._firsts_by_topic[topic]:
                del self._firsts_by_topic[topic]
            if type(topic) is KeyWritten:
                self.watched_keys[topic.partition] -= 1
                if not self.watched_keys[topic.partition]:
                    del self.watched_keys[topic.partition]
