"""One async call: how worker threads advance its operation, and how it is cancelled meanwhile.

The async driver and the put merger are both built on this.
"""

import asyncio
import atexit
import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from transfer_queue.client import device_scope
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.steps import EXIT_PATIENCE, LONGEST_SLEEP, Begin, Marker, Op, Sending, Step
from transfer_queue.runtime.workers import latecomers, steppers

T = TypeVar("T")

_NO_DEADLINE = Deadline(math.inf)
_still_running: "set[AsyncCall]" = set()  # Calls that have been cancelled, and that a worker thread has yet to leave.


@dataclass(slots=True)
class Finished:
    """The operation has returned this value, or raised this error."""

    value: Any = None
    error: BaseException | None = None


class AsyncCall:
    """An operation that a worker thread may be advancing at the moment when its caller gives up."""

    def __init__(self, op: Op[Any]) -> None:
        self._op = op
        self._running = threading.Lock()
        self._device_scope = device_scope.capture()
        self.deadline = _NO_DEADLINE
        self.cancelled = False
        self.abort: Callable[[], None] | None = None  # Aborts the request that was sent last.

    def advance(self, value: Any = None, error: BaseException | None = None, on_loop: bool = False) -> Step | Finished:
        """Sends the operation the value or the error, and runs it to the next step that needs the driver.

        On the event loop, it stops at the very next step, since the code after that may block.
        """
        step: Step | Finished
        with self._running:
            try:
                with self._device_scope:
                    step = self._next_step(value, error, on_loop)
            except StopIteration as done:
                step = Finished(done.value)
            except BaseException as raised:  # noqa: BLE001 - raised in the caller's task
                step = Finished(error=raised)
        if self.cancelled:
            self.cancel()
        return step

    def _next_step(self, value: Any, error: BaseException | None, on_loop: bool) -> Step:
        # This sets `abort` and then reads `cancelled`, and `cancel` does the reverse. So however the two threads
        # interleave, the request of a cancelled call is either aborted or never sent.
        while not self.cancelled:
            if error is None:
                step = self._op.send(value)
            else:
                step = self._op.throw(error)
            value = None
            error = None
            if type(step) is Sending:
                self.abort = step.abort
            elif type(step) is Begin:
                self.deadline = step.deadline
            elif step is not Marker.STOP_IF_CANCELLED:
                return step
            if on_loop:
                return step
        raise asyncio.CancelledError

    def cancel(self) -> None:
        """Aborts the request in flight, and closes the operation. Any thread may call this, any number of times."""
        self.cancelled = True
        if self.abort:
            self.abort()
        _still_running.add(self)
        # A running generator can't be closed. In that case, `advance` calls this again as it leaves.
        if self._running.acquire(blocking=False):
            try:
                self._op.close()
            finally:
                self._running.release()
                _still_running.discard(self)

    def wait_until_stopped(self, seconds: float) -> None:
        if self._running.acquire(timeout=seconds):
            self._running.release()


def _wait_for_cancelled_calls() -> None:
    """`asyncio.run` cancels the calls that are left, but doesn't wait for their threads. See `EXIT_PATIENCE`."""
    deadline = Deadline(EXIT_PATIENCE)
    for call in _still_running.copy():
        call.wait_until_stopped(deadline.left)


atexit.register(_wait_for_cancelled_calls)
os.register_at_fork(after_in_child=_still_running.clear)


class NextStep(asyncio.Future[Any]):
    """The future that a call's task waits on.

    `task.cancel()` calls `cancel` here at once, while the task itself would hear of it only a turn of the loop later.
    So the call's request is aborted before the program can make another call.
    """

    call: AsyncCall

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop, call: AsyncCall) -> "NextStep":
        future = cls(loop=loop)
        future.call = call
        return future

    def cancel(self, msg: Any = None) -> bool:
        self.call.cancel()
        return super().cancel(msg)

    def resolve(self, step: Step | Finished | None) -> None:
        if not self.done():
            self.set_result(step)


def call_on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[T], None], argument: T) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
        loop.call_soon_threadsafe(callback, argument)


def run_in_thread(
    loop: asyncio.AbstractEventLoop, work: Callable[[], T], then: Callable[[T], None], deadline: Deadline
) -> None:
    """Runs `work` on a worker thread, and then calls `then` with its result on the loop."""
    claimed = threading.Lock()  # The job may be submitted twice, and only the first thread to get to it runs it.
    timer: asyncio.TimerHandle | None = None

    def job() -> None:
        if claimed.acquire(blocking=False):
            call_on_loop(loop, finish, work())

    def finish(result: T) -> None:
        if timer:
            timer.cancel()
        then(result)

    if steppers.is_saturated:
        # Every thread may be waiting for a silent server. If the job has not started by its deadline, a spare thread
        # runs it, and needs only long enough for it to fail.
        seconds = min(deadline.last_moment - time.monotonic(), LONGEST_SLEEP)
        timer = loop.call_later(seconds, latecomers.submit, job)
    steppers.submit(job)
