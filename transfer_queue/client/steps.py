"""An operation is written once, as a generator, and driven either way.

Between its yields an operation does short blocking I/O. It yields when it must wait for something that may take
long, and at the points where giving up matters. The blocking driver runs it on the caller's thread. The async
driver runs the stretches between yields on a worker thread and waits on the loop, so no loop owns a connection,
a large copy stalls no loop, and a parked take holds no thread. Giving up closes the generator.
"""

import concurrent.futures
import contextlib
import enum
import functools
import queue
import time
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from transfer_queue.client.deadline import Deadline

P = ParamSpec("P")
T = TypeVar("T")

LONGEST_WAIT = 1e6  # seconds; timers refuse infinity


class Bell:
    """Rung once, from any thread. Unlike a Future it has no lock that a KeyboardInterrupt could leave held."""

    def __init__(self) -> None:
        self.has_rung = False
        self._listeners: dict[Callable[[], None], None] = {}

    def ring(self) -> None:
        self.has_rung = True
        for listener in list(self._listeners):
            listener()

    def listen(self, listener: Callable[[], None]) -> None:
        """The listener may be called twice."""
        self._listeners[listener] = None
        if self.has_rung:
            listener()

    def forget(self, listener: Callable[[], None]) -> None:
        self._listeners.pop(listener, None)


class Point(enum.Enum):
    CHECK = enum.auto()  # go on only if the caller still wants it, and not on the loop
    HANDOVER = enum.auto()  # what follows is quick, and runs only if the caller is sure to get the result
    ALONE = enum.auto()  # this put turns out too large to merge


@dataclass(slots=True)
class Begin:
    """An operation's first step. What comes before it runs on the loop, so it must only check arguments."""

    deadline: Deadline
    merges_on: Hashable = None  # for a put that may be merged: its connection


@dataclass(slots=True)
class Sending:
    """A request is about to leave. A caller that gives up from now on must call `abort` before its next call."""

    abort: Callable[[], None]


@dataclass(slots=True)
class Wait:
    """Resume when the bell rings, or at this time."""

    until: float
    bell: Bell | None = None

    @property
    def seconds(self) -> float:
        return max(0.0, min(self.until - time.monotonic(), LONGEST_WAIT))


@dataclass(slots=True)
class MergeablePut:
    """A small put that may be done with others of its group. It is sent its result, or None to do it alone."""

    group: Hashable
    keys: Sequence[str | None]
    nbytes: int
    payload: Any
    together: Callable[[list[Any]], "Op[list[Any] | None]"]


Step = Point | Begin | Sending | Wait | MergeablePut
Op = Generator[Step, Any, T]


def run(op: Op[T], stop: Bell | None = None, on_sending: Callable[[Sending], None] | None = None) -> T:
    """The blocking driver. Once `stop` has rung, it raises CancelledError at the next step."""
    try:
        while True:
            step = next(op)
            if type(step) is Wait:
                _sleep(step.seconds, [bell for bell in (step.bell, stop) if bell])
            elif on_sending and type(step) is Sending:
                on_sending(step)
            if stop and stop.has_rung:
                raise concurrent.futures.CancelledError
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    finally:
        op.close()


def _sleep(seconds: float, bells: list[Bell]) -> None:
    rings: queue.SimpleQueue[None] = queue.SimpleQueue()
    wake = functools.partial(rings.put, None)
    try:
        for bell in bells:
            bell.listen(wake)
        with contextlib.suppress(queue.Empty):
            rings.get(timeout=seconds)
    finally:
        for bell in bells:
            bell.forget(wake)


def rename(public: Callable[..., Any], operation: Callable[..., Any], prefix: str = "") -> None:
    functools.update_wrapper(public, operation)
    public.__name__ = prefix + operation.__name__.lstrip("_")
    public.__qualname__ = operation.__qualname__.removesuffix(operation.__name__) + public.__name__


def blocking(operation: Callable[P, Op[T]]) -> Callable[P, T]:
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return run(operation(*args, **kwargs))

    rename(call, operation)
    return call


class Backoff:
    """Pauses between tries at something that only time can mend."""

    def __init__(self, deadline: Deadline) -> None:
        # A copy: bytes that a failed try moved are no progress.
        self.deadline = deadline.copy()
        self._pause = 0.0

    def pause(self) -> Op[bool]:
        """False once the time is up. The first try again is free."""
        if self._pause:
            if not self.deadline.left:
                return False
            yield Wait(min(self.deadline.at, time.monotonic() + self._pause))
        self._pause = min(2 * self._pause + 0.002, 0.25)
        return True
