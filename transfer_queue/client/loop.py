"""The async driver of operations, and the merging of small puts that are in flight on one loop."""

import asyncio
import concurrent.futures
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from transfer_queue.client.steps import Offer, Op, Point, Wait, blocking, rename, run
from transfer_queue.client.workers import steppers
from transfer_queue.wire.limits import EXTENT_BYTES

P = ParamSpec("P")
T = TypeVar("T")

_MERGED_BYTES = 4 * EXTENT_BYTES
_MERGED_PUTS = 1024


@dataclass(slots=True)
class _Done:
    value: Any = None
    error: BaseException | None = None


_Step = Point | Wait | Offer | _Done


class _Run:
    """One call, which a worker thread may be advancing when its caller gives up."""

    def __init__(self, op: Op[Any]) -> None:
        self._op, self._lock = op, threading.Lock()
        self.cancelled = False
        # CUDA's current stream belongs to a thread, and copies must follow the caller's work.
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        self._scope = cuda.stream(cuda.current_stream()) if cuda and cuda.is_initialized() else contextlib.nullcontext()

    def advance(self, value: Any = None, error: BaseException | None = None, on_loop: bool = False) -> _Step:
        step: _Step = _Done()
        with self._lock, self._scope:
            try:
                while not self.cancelled:
                    step = self._op.send(value) if error is None else self._op.throw(error)
                    if step is not Point.CHECK or on_loop:
                        break
                    value = error = None
            except StopIteration as done:
                step = _Done(done.value)
            except BaseException as raised:  # noqa: BLE001 - raised in the caller's task
                step = _Done(error=raised)
        if self.cancelled:
            self.cancel()
        return step

    def cancel(self) -> None:
        self.cancelled = True
        if self._lock.acquire(blocking=False):  # else `advance` does this as it leaves
            try:
                self._op.close()
            finally:
                self._lock.release()


def _in_thread(loop: asyncio.AbstractEventLoop, work: Callable[[], T], then: Callable[[T], None]) -> None:
    def job() -> None:
        result = work()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(then, result)

    steppers.submit(job)


def _resolve(future: "asyncio.Future[T]", value: T) -> None:
    if not future.done():
        future.set_result(value)


async def _wait(step: Wait) -> None:
    if step.future is None:
        return await asyncio.sleep(step.seconds)
    waiter = asyncio.wrap_future(step.future)
    try:
        await asyncio.wait([waiter], timeout=step.seconds)
    finally:
        waiter.cancel()


async def drive(op: Op[T], merge: bool = False) -> T:
    loop, call = asyncio.get_running_loop(), _Run(op)
    try:
        step = await _Merger.of(loop).submit(loop, call) if merge else Point.CHECK
        while not isinstance(step, _Done):
            if step is Point.HANDOVER:
                step = call.advance(on_loop=True)
                continue
            if isinstance(step, Wait):
                await _wait(step)
            next_step: asyncio.Future[_Step] = loop.create_future()
            _in_thread(loop, call.advance, lambda reached, future=next_step: _resolve(future, reached))  # type: ignore[misc]
            step = await next_step
    except BaseException:
        call.cancel()
        raise
    if step.error is not None:
        raise step.error
    return step.value  # type: ignore[no-any-return]


def awaitable(operation: Callable[P, Op[T]], merge: bool = False) -> Callable[P, Coroutine[Any, Any, T]]:
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # A put with a deadline of its own must not queue behind others.
        return await drive(operation(*args, **kwargs), merge and kwargs.get("timeout") is None)

    rename(call, operation, "async_")
    return call


def both(operation: Callable[P, Op[T]]) -> tuple[Callable[P, T], Callable[P, Coroutine[Any, Any, T]]]:
    return blocking(operation), awaitable(operation)


class _Merger:
    """Puts that arrive while one flush is under way go together in the next, so a lone put waits for nothing."""

    _of_loop: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Merger]" = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self._queued: weakref.WeakKeyDictionary[asyncio.Future[_Step], _Run] = weakref.WeakKeyDictionary()
        self._flushing = False

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop) -> "_Merger":
        return cls._of_loop.get(loop) or cls._of_loop.setdefault(loop, cls())

    def submit(self, loop: asyncio.AbstractEventLoop, call: _Run) -> "asyncio.Future[_Step]":
        future = loop.create_future()
        self._queued[future] = call  # weakly, or a closed loop would live on through its futures
        if not self._flushing:
            self._flushing = True
            loop.call_soon(self._flush, loop)
        return future

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        futures, calls = list(self._queued), list(self._queued.values())
        self._queued.clear()
        self._flushing = bool(calls)

        def finish(steps: list[_Step]) -> None:
            for future, step in zip(futures, steps):
                _resolve(future, step)
            loop.call_soon(self._flush, loop)

        if calls:
            _in_thread(loop, lambda: _advance_together(calls), finish)


def _advance_together(calls: list[_Run]) -> list[_Step]:
    steps = [call.advance() for call in calls]
    offers = {position: step for position, step in enumerate(steps) if isinstance(step, Offer)}
    for group in _groups(offers):
        members = [calls[position] for position in group]
        op = offers[group[0]].together([offers[position].payload for position in group])
        results, error = None, None
        try:
            results = run(op, lambda members=members: not any(member.cancelled for member in members))  # type: ignore[misc]
        except concurrent.futures.CancelledError:
            pass  # the others go alone
        except Exception as raised:  # noqa: BLE001 - raised in each member
            error = raised
        if results is not None or error is not None:
            for index, position in enumerate(group):
                steps[position] = calls[position].advance(results and results[index], error)
    return steps


def _groups(offers: dict[int, Offer]) -> Iterator[list[int]]:
    filling: dict[Hashable, tuple[list[int], set[str | None], list[int]]] = {}
    for position, offer in offers.items():
        members, keys, size = filling.setdefault(offer.group, ([], set(), [0]))
        if not keys.isdisjoint(offer.keys) or size[0] > _MERGED_BYTES or len(members) == _MERGED_PUTS:
            yield members
            members, keys, size = filling[offer.group] = [], set(), [0]
        members.append(position)
        keys.update(offer.keys)
        size[0] += offer.nbytes
    yield from (members for members, _, _ in filling.values())
