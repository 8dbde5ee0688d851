"""An operation is written once, as a generator, and driven either way.

Between its yields an operation does short blocking I/O. It yields when it must wait for something that may take
long, and at the points where giving up matters. The blocking driver runs it on the caller's thread. The async
driver runs the stretches between yields on a worker thread and waits on the loop, so no loop owns a connection,
a large copy stalls no loop, and a parked take holds no thread. Giving up closes the generator.
"""

import concurrent.futures
import enum
import functools
import time
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_WAIT = 1e6


class Point(enum.Enum):
    CHECK = enum.auto()  # go on only if the caller still wants it
    HANDOVER = enum.auto()  # what follows is quick, and runs only if the caller is sure to get the result
    ALONE = enum.auto()  # this put is not one to merge


@dataclass(slots=True)
class Wait:
    """Resume when the future is done, or at the deadline."""

    deadline: float
    future: "concurrent.futures.Future[Any] | None" = None

    @property
    def seconds(self) -> float:
        return max(0.0, min(self.deadline - time.monotonic(), _LONGEST_WAIT))


@dataclass(slots=True)
class Offer:
    """A small put that may be done with others of its group. It is sent its result, or None to do it alone."""

    group: Hashable
    keys: Sequence[str | None]
    nbytes: int
    payload: Any
    together: Callable[[list[Any]], "Op[list[Any] | None]"]


Op = Generator[Point | Wait | Offer, Any, T]


def run(
    op: Op[T], wanted: Callable[[], bool] = lambda: True, alarm: "concurrent.futures.Future[Any] | None" = None
) -> T:
    """Raises CancelledError at the next step once the result is no longer wanted. `alarm` cuts a wait short."""
    try:
        while True:
            step = next(op)
            if type(step) is Wait:
                if futures := [future for future in (step.future, alarm) if future]:
                    concurrent.futures.wait(futures, step.seconds, concurrent.futures.FIRST_COMPLETED)
                else:
                    time.sleep(step.seconds)
            if not wanted():
                raise concurrent.futures.CancelledError
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    finally:
        op.close()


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

    def __init__(self, timeout: float) -> None:
        self.deadline, self._pause = time.monotonic() + timeout, 0.0

    @property
    def left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def pause(self) -> Op[bool]:
        """False once the time is up. The first try again is free."""
        if self._pause and not self.left:
            return False
        if self._pause:
            yield Wait(min(self.deadline, time.monotonic() + self._pause))
        self._pause = min(2 * self._pause + 0.002, 0.25)
        return True
