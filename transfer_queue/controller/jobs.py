"""Serving a call whose work is long, and giving each such call its slices in turn.

`state/slices.py` says how a handler asks for this. The call is parked, with a `Job`, and answered when that ends.
"""

import contextlib
import functools
import logging
import math
from collections import Counter, deque
from collections.abc import Callable
from types import GeneratorType

import msgspec

from transfer_queue.controller.parked import Job, Parked, Wait, WaitingRoom
from transfer_queue.controller.state import slices
from transfer_queue.controller.state.slices import Encoded, TooLong, Work
from transfer_queue.controller.state.state import State
from transfer_queue.errors import TimedOut, TransferQueueError
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.child import ChildFailed, Forker

Handle = Callable[[], object]  # runs one call's handler

_FORKS_TRIED = 2
# A client waits a second past its deadline. The reason for a timeout is left out if finding it takes this long.
_SECONDS_TO_EXPLAIN = 0.5


class Jobs:
    def __init__(self, state: State, waiting: WaitingRoom, counters: Counter[str], log: logging.Logger) -> None:
        self._state = state
        self._waiting = waiting
        self._counters = counters
        self._log = log
        self._calls: deque[Parked] = deque()
        self._forker = Forker()

    # Taking turns

    def add(self, call: Parked, job: Job) -> None:
        call.job = job
        self._calls.append(call)

    @property
    def next_due(self) -> float:
        if not self._calls:
            return math.inf
        return min(call.job.due for call in self._calls if call.job)

    def pop_next(self) -> tuple[Parked, Job] | None:
        """The call whose turn it is. The jobs of calls that have been given up end here."""
        while self._calls:
            call = self._calls.popleft()
            job = call.job
            assert job is not None
            if self._waiting.has(call):
                call.job = None
                return call, job
            job.work.close()
        return None

    def keep_house(self) -> None:
        self._forker.is_free()

    def start(self, work: Work[object]) -> Job:
        return Job(work, self._state.now, self._counters["rows_put"])

    def advance(self, job: Job) -> object:
        """Does a slice. Returns the job if there is more to do, and otherwise what its work returns."""
        # Large puts could add rows faster than single slices get through them, so the job does twice as many as came.
        put_meanwhile = self._counters["rows_put"] - job.rows_put
        job.rows_put += put_meanwhile
        try:
            for _ in range(1 + 2 * put_meanwhile // slices.ROWS):
                idle_seconds = next(job.work)
                if idle_seconds:
                    break
        except StopIteration as end:
            return end.value
        job.due = self._state.now + idle_seconds
        return job

    # Kinds of work

    def serving(self, handle: Handle) -> Work[object]:
        """For a handler that has raised `NotYet` or `TooLong`."""
        failed_forks = 0
        while failed_forks < _FORKS_TRIED:
            try:
                return (yield from _whole(handle))
            except TooLong:
                pass
            if not self._forker.is_free():
                yield from self._forker.await_turn()
                continue  # The fork must follow the handler at once, since that may have held extents for the reply.
            try:
                return (yield from self._from_a_child(handle))
            except ChildFailed as error:
                self._log.warning("a long read starts again: %s", error)
                failed_forks += 1
        return (yield from slices.retried(functools.partial(self._with_no_limit, handle)))

    def is_behind_another(self, request: m.Request, order: float) -> bool:
        """Whether a take that has waited longer is still finding out if it can have the rows that this one wants."""
        if not self._calls or type(request) is not m.Take:
            return False
        for call in self._calls:
            other = call.request
            has_waited_longer = call.wait.role is not None and call.order < order and self._waiting.has(call)
            if has_waited_longer and type(other) is m.Take and _rows_wanted(other) == _rows_wanted(request):
                return True
        return False

    def serving_in_order(self, handle: Handle, request: m.Request, order: float) -> Work[object]:
        """Each slice of this take's job is done only while no other is ahead of it."""
        serving = self.serving(handle)
        with contextlib.closing(serving):
            while True:
                while self.is_behind_another(request, order):
                    yield 0
                try:
                    yield next(serving)
                except StopIteration as end:
                    return end.value

    def timing_out(self, wait: Wait, waited: float) -> Work[object]:
        """For a call whose reason for waiting takes long to find."""
        give_up_at = self._state.now + _SECONDS_TO_EXPLAIN
        explaining = slices.retried(lambda: wait.failure(waited))
        while self._state.now < give_up_at:
            try:
                yield next(explaining)
            except StopIteration as end:
                raise end.value from None
        raise TimedOut(f"gave up after {waited:.3g} s: too few rows are ready")

    def _with_no_limit(self, handle: Handle) -> object:
        self._state.may_pause = True
        try:
            return handle()
        finally:
            self._state.may_pause = False

    def _from_a_child(self, handle: Handle) -> Work[Encoded]:
        def compute() -> tuple[bytes, bytes]:
            self._counters.clear()
            self._state.may_pause = True
            try:
                reply = encode(slices.at_once(_whole(handle)))
            except TransferQueueError as error:
                return encode((m.Error.of(error), {})), b""
            return encode((None, dict(self._counters))), reply

        outcome, reply = yield from self._forker.run(compute, parts=2)
        failure, counted = msgspec.msgpack.decode(b"".join(outcome), type=tuple[m.Error | None, dict[str, int]])
        if failure:
            raise failure.error()
        self._counters.update(counted)
        return Encoded(reply)


def _rows_wanted(take: m.Take) -> tuple[str, str]:
    return take.partition, take.task


def _whole(handle: Handle) -> Work[object]:
    reply = yield from slices.retried(handle)
    if isinstance(reply, GeneratorType):
        reply = yield from reply
    return reply
