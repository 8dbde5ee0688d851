"""The async driver. Worker threads run an operation between its yields, and the event loop does its waiting."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from transfer_queue.client.drivers.async_call import AsyncCall, Finished, NextStep, call_on_loop, run_in_thread
from transfer_queue.client.drivers.blocking import blocking, name_after
from transfer_queue.client.drivers.put_merger import PutMerger
from transfer_queue.client.drivers.steps import Begin, Marker, Op, Sleep

P = ParamSpec("P")
T = TypeVar("T")


async def drive(op: Op[T]) -> T:
    """Runs the operation, and returns its result. Cancelling the task closes the operation."""
    loop = asyncio.get_running_loop()
    call = AsyncCall(op)
    try:
        step = call.advance(on_loop=True)
        if type(step) is Begin and step.merges_on is not None:
            step = await PutMerger.of(loop, step.merges_on).submit(call)
        while not isinstance(step, Finished):
            if step is Marker.HANDOVER:
                step = call.advance(on_loop=True)
                continue
            if type(step) is Sleep:
                await _sleep(loop, call, step)
            next_step = NextStep.of(loop, call)
            run_in_thread(loop, call.advance, next_step.resolve, call.deadline)
            step = await next_step
    except BaseException:
        call.cancel()
        raise
    if step.error is not None:
        raise step.error
    return step.value  # type: ignore[no-any-return]


async def _sleep(loop: asyncio.AbstractEventLoop, call: AsyncCall, step: Sleep) -> None:
    woken = NextStep.of(loop, call)
    timer = loop.call_later(step.seconds, woken.resolve, None)
    wake = functools.partial(call_on_loop, loop, woken.resolve, None)
    try:
        if step.bell:
            step.bell.listen(wake)
        await woken
    finally:
        timer.cancel()
        if step.bell:
            step.bell.forget(wake)


def awaitable(operation: Callable[P, Op[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Makes the async form of a call: `async_put` from `_put`."""

    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await drive(operation(*args, **kwargs))

    name_after(call, operation, "async_")
    return call


def both(operation: Callable[P, Op[T]]) -> tuple[Callable[P, T], Callable[P, Coroutine[Any, Any, T]]]:
    """Makes both forms of a call: `put, async_put = both(_put)`."""
    return blocking(operation), awaitable(operation)
