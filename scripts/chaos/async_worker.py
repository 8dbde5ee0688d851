"""The client that has many calls in flight on one event loop, and gives up on some of them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import transfer_queue as tq
from scripts.chaos.history import FIELDS, PAYLOAD, TAG, TWIN
from scripts.chaos.rows import (
    LEASING_TASK,
    OWN_ROWS,
    STREAM,
    TABLE,
    TAKING_TASK,
    keys_of,
    stream_batch,
    stream_stamps,
    table_batch,
    table_stamps,
)
from scripts.chaos.worker import Worker


class AsyncWorker(Worker):
    def run(self) -> None:
        asyncio.run(self._run())

    async def _run(self) -> None:
        # A step that makes many calls rests for longer.
        await asyncio.gather(
            self._repeat(self._put_many_small, rests=10),
            self._repeat(self._change_own_rows, rests=10),
            self._repeat(lambda: self._with_little_patience(self._get(self.some_rows())), rests=4),
            self._repeat(lambda: self._with_little_patience(self._take()), rests=4),
            self._repeat(lambda: self._with_little_patience(self._consume()), rests=4),
        )

    async def _repeat(self, step: Callable[[], Awaitable[None]], rests: int) -> None:
        while self.is_wanted():
            await step()
            await asyncio.sleep(rests * self.rest_seconds())

    async def _with_little_patience(self, call: Coroutine[Any, Any, None]) -> None:
        """Cancels the call unless it is quick: either part-way through its usual course, or once a fault stalls it."""
        patience = self.random.uniform(0.05, 0.3)
        if self.chance(0.5):
            patience = self.random.uniform(0, 0.01)
        task = asyncio.create_task(call)
        await asyncio.wait([task], timeout=patience)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    # Steps

    async def _put_many_small(self) -> None:
        """These are in flight together, so the client merges them. Cancelling some must not touch the others."""
        puts = [self._overwrite(self.some_rows(), self.random.randint(2, 500)) for _ in range(4)]
        puts += [self._append(self.random.randint(1, 3)) for _ in range(3)]
        self.random.shuffle(puts)
        await asyncio.gather(self._with_little_patience(puts[0]), *puts[1:])

    async def _change_own_rows(self) -> None:
        rows = self.random.sample(OWN_ROWS[self.host], 6)
        await asyncio.gather(*(self._give_up_and_go_on([row]) for row in rows))

    async def _give_up_and_go_on(self, rows: list[int]) -> None:
        """Nobody else writes these rows, so a change that lands late stays to be seen."""
        if self.chance(0.15):
            await self._overwrite(rows, self.some_length(), timeout=0.1)
        elif self.chance(0.5):
            await self._with_little_patience(self._overwrite(rows, self.some_length()))
        else:
            await self._with_little_patience(self._clear(rows))
        if self.chance(0.8):
            await self._overwrite(rows, self.random.randint(2, 500))
        await asyncio.sleep(self.rest_seconds())
        await self._get(rows)

    # Calls

    async def _overwrite(self, rows: list[int], length: int, timeout: float | None = None) -> None:
        with self.history.call("put", rows, [PAYLOAD, TWIN, TAG]) as call:
            batch = table_batch(call.stamp, rows, [PAYLOAD, TWIN], length)
            tags = [{"stamp": call.stamp}] * len(rows)
            await tq.async_kv_batch_put(keys_of(rows), TABLE, batch, tags, timeout=timeout)

    async def _clear(self, rows: list[int]) -> None:
        with self.history.call("clear", rows, [*FIELDS, TAG]):
            await tq.async_kv_clear(keys_of(rows), TABLE)

    async def _get(self, rows: list[int]) -> None:
        with self.history.call("get", rows, FIELDS) as call:
            call.seen = table_stamps(await tq.async_kv_batch_get(keys_of(rows), TABLE), rows)

    async def _append(self, count: int) -> None:
        with self.history.call("append", [-1] * count) as call:
            meta = await self.client.async_put(stream_batch(call.stamp, count), partition_id=STREAM)
            call.rows = meta.global_indexes

    async def _take(self) -> None:
        count = self.random.randint(1, 12)
        with self.history.call("take", asked_for=count) as call:
            meta = await self.client.async_get_meta([PAYLOAD], count, STREAM, task_name=TAKING_TASK)
            call.rows = meta.global_indexes

    async def _consume(self) -> None:
        """It may be cancelled as it takes, as it reads, inside the block, or as it acknowledges."""
        count = self.random.randint(1, 6)
        async with contextlib.AsyncExitStack() as block:
            with self.history.call("lease") as lease:
                consuming = self.client.async_consume([PAYLOAD, TWIN], count, STREAM, LEASING_TASK, max_attempts=1000)
                batch, meta = await block.enter_async_context(consuming)
                lease.rows = meta.global_indexes
                lease.seen = stream_stamps(batch)
            if lease.succeeded:
                await asyncio.sleep(self.random.choice([0, 0, 0.1]))
                with self.history.call("acknowledge", lease.rows):
                    await block.aclose()
