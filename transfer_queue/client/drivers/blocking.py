"""The blocking driver, which runs an operation on the caller's own thread."""

import concurrent.futures
import contextlib
import functools
import queue
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from transfer_queue.client.drivers.steps import Bell, Op, Sending, Sleep

P = ParamSpec("P")
T = TypeVar("T")


def run(op: Op[T], stop: Bell | None = None, on_sending: Callable[[Sending], None] | None = None) -> T:
    """Runs the operation, and returns its result. Once `stop` has rung, it raises CancelledError at the next step."""
    try:
        while True:
            step = next(op)
            if type(step) is Sleep:
                _sleep(step, stop)
            elif on_sending and type(step) is Sending:
                on_sending(step)
            if stop and stop.has_rung:
                raise concurrent.futures.CancelledError
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    finally:
        op.close()


def _sleep(step: Sleep, stop: Bell | None) -> None:
    bells = [bell for bell in (step.bell, stop) if bell is not None]
    rings: queue.SimpleQueue[None] = queue.SimpleQueue()
    wake = functools.partial(rings.put, None)
    try:
        for bell in bells:
            bell.listen(wake)
        with contextlib.suppress(queue.Empty):
            rings.get(timeout=step.seconds)
    finally:
        for bell in bells:
            bell.forget(wake)


def blocking(operation: Callable[P, Op[T]]) -> Callable[P, T]:
    """Makes the blocking form of a call: `put` from `_put`."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return run(operation(*args, **kwargs))

    name_after(call, operation)
    return call


def name_after(public: Callable[..., Any], operation: Callable[..., Any], prefix: str = "") -> None:
    """Gives a public call its operation's docstring and signature, and its name without the underscore."""
    functools.update_wrapper(public, operation)
    public.__name__ = prefix + operation.__name__.lstrip("_")
    public.__qualname__ = operation.__qualname__.removesuffix(operation.__name__) + public.__name__
