"""The steps that an operation may yield to its driver."""

import enum
import time
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from transfer_queue.client.deadline import Deadline

T = TypeVar("T")

LONGEST_SLEEP = 1e6  # Seconds. Timers refuse infinity.

# Python ends daemon threads as it exits, and if one is inside torch just then, the whole process aborts. So at exit,
# an operation that is still running in the background gets this many seconds to reach its next step and stop.
EXIT_PATIENCE = 5.0

_SHORTEST_PAUSE = 0.002
_LONGEST_PAUSE = 0.25


class Bell:
    """Is rung once, from any thread. Unlike a Future, it has no lock that a KeyboardInterrupt could leave held."""

    def __init__(self) -> None:
        self.has_rung = False
        self._listeners: dict[Callable[[], None], None] = {}

    def ring(self) -> None:
        self.has_rung = True
        for listener in list(self._listeners):
            listener()

    def listen(self, listener: Callable[[], None]) -> None:
        """Calls the listener when the bell rings, or now if it has rung. The listener may be called twice."""
        self._listeners[listener] = None
        if self.has_rung:
            listener()

    def forget(self, listener: Callable[[], None]) -> None:
        self._listeners.pop(listener, None)


class Marker(enum.Enum):
    """The steps that carry no data."""

    # The operation goes on only if the caller still wants it. What follows may block, so it never runs on a loop.
    STOP_IF_CANCELLED = enum.auto()
    # What follows is quick, and must run only if the caller is sure to get the result. So it runs on the caller's loop.
    HANDOVER = enum.auto()
    # This put has turned out too large to merge, so the put merger lets it go on alone.
    TOO_LARGE_TO_MERGE = enum.auto()


@dataclass(slots=True)
class Begin:
    """An operation's first step. The code before it runs on the event loop, so it must only check arguments."""

    deadline: Deadline
    merges_on: Hashable = None  # A put that may be merged with others gives its connection here.


@dataclass(slots=True)
class Sending:
    """A request is about to leave. A caller that gives up from now on must call `abort` before its next call."""

    abort: Callable[[], None]


@dataclass(slots=True)
class Sleep:
    """The operation goes on when the bell rings, or else when `time.monotonic()` reaches `until`."""

    until: float
    bell: Bell | None = None

    @property
    def seconds(self) -> float:
        left = max(0.0, self.until - time.monotonic())
        return min(left, LONGEST_SLEEP)


@dataclass(slots=True)
class MergeablePut:
    """A small put that may be written together with others that have an equal `group`.

    The driver sends the operation its share of the merged put's result, or None if it must do the put itself.
    """

    group: Hashable
    keys: Sequence[str | None]
    nbytes: int
    batch: Any
    # Puts the batches of a whole group. It returns a result for each, or None if each must go alone.
    put_together: Callable[[list[Any]], "Op[list[Any] | None]"]


Step = Marker | Begin | Sending | Sleep | MergeablePut
Op = Generator[Step, Any, T]  # An operation that returns a T.


class Backoff:
    """Makes ever longer pauses between tries at something that only time can mend."""

    def __init__(self, deadline: Deadline) -> None:
        # A try that moves bytes extends the call's deadline. It doesn't extend this copy, so the tries come to an end.
        self.deadline = deadline.copy()
        self._pause = 0.0

    def pause(self) -> Op[bool]:
        """Returns whether there is time for another try. The first time, it returns True at once."""
        if self._pause:
            if not self.deadline.left:
                return False
            yield Sleep(min(self.deadline.at, time.monotonic() + self._pause))
        self._pause = min(2 * self._pause + _SHORTEST_PAUSE, _LONGEST_PAUSE)
        return True
