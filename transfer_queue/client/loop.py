"""The async driver of operations, and the merging of small puts that are in flight on one loop."""

import asyncio
import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from transfer_queue.client import device_scope
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.steps import (
    LONGEST_WAIT,
    Begin,
    MergeablePut,
    Op,
    Point,
    Sending,
    Step,
    Wait,
    blocking,
    rename,
    run,
)
from transfer_queue.errors import OutOfResources
from transfer_queue.protocol.limits import EXTENT_BYTES
from transfer_queue.runtime.workers import latecomers, steppers

P = ParamSpec("P")
T = TypeVar("T")

_MERGED_BYTES = 4 * EXTENT_BYTES
_MERGED_PUTS = 1024
_NO_DEADLINE = Deadline(math.inf)


@dataclass(slots=True)
class _Done:
    value: Any = None
    error: BaseException | None = None


class _Run:
    """One call, which a worker thread may be advancing when its caller gives up."""

    def __init__(self, op: Op[Any]) -> None:
        self._op = op
        self._lock = threading.Lock()  # held while the operation runs
        self._device_scope = device_scope.capture()
        self.deadline = _NO_DEADLINE
        self.cancelled = False
        self.abort: Callable[[], None] | None = None  # of the request that was sent last

    def advance(self, value: Any = None, error: BaseException | None = None, on_loop: bool = False) -> Step | _Done:
        """Runs the operation to the next step that needs the driver. On the loop, that is the very next."""
        step: Step | _Done
        with self._lock:
            try:
                with self._device_scope:
                    step = self._next_step(value, error, on_loop)
            except StopIteration as done:
                step = _Done(done.value)
            except BaseException as raised:  # noqa: BLE001 - raised in the caller's task
                step = _Done(error=raised)
        if self.cancelled:
            self.cancel()
        return step

    def _next_step(self, value: Any, error: BaseException | None, on_loop: bool) -> Step:
        # `abort` is set before `cancelled` is read, and `cancel` does the reverse. So a request is aborted or unsent.
        while not self.cancelled:
            step = self._op.send(value) if error is None else self._op.throw(error)
            value = error = None
            if type(step) is Sending:
                self.abort = step.abort
            elif type(step) is Begin:
                self.deadline = step.deadline
            elif step is not Point.CHECK:
                return step
            if on_loop:
                return step
        raise asyncio.CancelledError

    def cancel(self) -> None:
        self.cancelled = True
        if self.abort:
            self.abort()
        if self._lock.acquire(blocking=False):  # else `advance` does this as it leaves
            try:
                self._op.close()
            finally:
                self._lock.release()


class _NextStep(asyncio.Future[Any]):
    """What a call's task waits on. The call is cancelled inside `task.cancel()`, and not a turn of the loop later."""

    call: _Run

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop, call: _Run) -> "_NextStep":
        future = cls(loop=loop)
        future.call = call
        return future

    def cancel(self, msg: Any = None) -> bool:
        self.call.cancel()
        return super().cancel(msg)

    def resolve(self, step: Step | _Done | None) -> None:
        if not self.done():
            self.set_result(step)


def _on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[T], None], argument: T) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(callback, argument)


def _in_thread(
    loop: asyncio.AbstractEventLoop, work: Callable[[], T], then: Callable[[T], None], deadline: Deadline
) -> None:
    unclaimed = threading.Lock()
    timer: asyncio.TimerHandle | None = None

    def job() -> None:
        if unclaimed.acquire(blocking=False):
            _on_loop(loop, finish, work())

    def finish(result: T) -> None:
        if timer:
            timer.cancel()
        then(result)

    if steppers.is_saturated:
        # Every thread may be waiting for a silent server. An overdue call needs one only for long enough to fail.
        timer = loop.call_later(min(deadline.last_moment - time.monotonic(), LONGEST_WAIT), latecomers.submit, job)
    steppers.submit(job)


async def _wait(loop: asyncio.AbstractEventLoop, call: _Run, step: Wait) -> None:
    woken = _NextStep.of(loop, call)
    timer = loop.call_later(step.seconds, woken.resolve, None)
    wake = functools.partial(_on_loop, loop, woken.resolve, None)
    try:
        if step.bell:
            step.bell.listen(wake)
        await woken
    finally:
        timer.cancel()
        if step.bell:
            step.bell.forget(wake)


async def drive(op: Op[T]) -> T:
    loop = asyncio.get_running_loop()
    call = _Run(op)
    try:
        step = call.advance(on_loop=True)
        if type(step) is Begin and step.merges_on is not None:
            step = await _Merger.of(loop, step.merges_on).submit(call)
        while not isinstance(step, _Done):
            if step is Point.HANDOVER:
                step = call.advance(on_loop=True)
                continue
            if type(step) is Wait:
                await _wait(loop, call, step)
            next_step = _NextStep.of(loop, call)
            _in_thread(loop, call.advance, next_step.resolve, call.deadline)
            step = await next_step
    except BaseException:
        call.cancel()
        raise
    if step.error is not None:
        raise step.error
    return step.value  # type: ignore[no-any-return]


def awaitable(operation: Callable[P, Op[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await drive(operation(*args, **kwargs))

    rename(call, operation, "async_")
    return call


def both(operation: Callable[P, Op[T]]) -> tuple[Callable[P, T], Callable[P, Coroutine[Any, Any, T]]]:
    return blocking(operation), awaitable(operation)


class _Merger:
    """Puts that arrive while one flush is under way go together in the next, so a lone put waits for nothing.

    The flush keeps the merger alive, and the merger keeps its puts' tasks alive, even if the program does not.
    """

    _flushing: "weakref.WeakValueDictionary[Hashable, _Merger]" = weakref.WeakValueDictionary()

    def __init__(self, loop: asyncio.AbstractEventLoop, name: Hashable) -> None:
        self._loop = loop
        self._name = name
        self._queued: list[_NextStep] = []
        self._flushing[name] = self
        loop.call_soon(self._flush)

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop, connection: Hashable) -> "_Merger":
        name = id(loop), connection
        return cls._flushing.get(name) or cls(loop, name)

    def submit(self, call: _Run) -> _NextStep:
        self._queued.append(_NextStep.of(self._loop, call))
        return self._queued[-1]

    def _flush(self) -> None:
        futures = self._queued
        self._queued = []
        if not futures:
            del self._flushing[self._name]
            return

        def finish(steps: list[Step | _Done]) -> None:
            for future, step in zip(futures, steps):
                future.resolve(step)
            self._loop.call_soon(self._flush)

        calls = [future.call for future in futures]
        try:
            _in_thread(self._loop, lambda: _advance_together(calls), finish, calls[0].deadline)
        except OutOfResources:
            finish([Point.CHECK] * len(calls))  # each then meets the error itself


def _advance_together(calls: list[_Run]) -> list[Step | _Done]:
    """Gives each call's next step. One that is left at its `MergeablePut` goes on alone."""
    steps = [call.advance() for call in calls]
    offers = {position: step for position, step in enumerate(steps) if type(step) is MergeablePut}
    for group in _groups(offers):
        members = [calls[position] for position in group]
        if members[-1].deadline.is_overdue:  # an earlier group met a silent server; alone, they fail side by side
            continue
        op = offers[group[-1]].together([offers[position].payload for position in group])
        try:
            results = run(op, on_sending=functools.partial(_share_request, members))
        except Exception as error:  # noqa: BLE001 - raised in each member
            for position in group:
                steps[position] = calls[position].advance(error=error)
        else:
            for position, result in zip(group, results or ()):
                steps[position] = calls[position].advance(result)
    return steps


def _share_request(members: list[_Run], sending: Sending) -> None:
    """One member's cancellation aborts the merged request. Its answer then tells the others whether to go alone."""
    for member in members:
        member.abort = sending.abort
    if any(member.cancelled for member in members):
        sending.abort()


@dataclass(slots=True)
class _Group:
    positions: list[int] = field(default_factory=list)
    keys: set[str | None] = field(default_factory=set)
    nbytes: int = 0

    def has_room_for(self, offer: MergeablePut) -> bool:
        return self.keys.isdisjoint(offer.keys) and self.nbytes <= _MERGED_BYTES and len(self.positions) < _MERGED_PUTS


def _groups(offers: dict[int, MergeablePut]) -> Iterator[list[int]]:
    """In the order of their first members."""
    groups: list[_Group] = []
    filling: dict[Hashable, _Group] = {}
    for position, offer in offers.items():
        group = filling.get(offer.group)
        if group is None or not group.has_room_for(offer):
            group = filling[offer.group] = _Group()
            groups.append(group)
        group.positions.append(position)
        group.keys.update(offer.keys)
        group.nbytes += offer.nbytes
    return (group.positions for group in groups)
