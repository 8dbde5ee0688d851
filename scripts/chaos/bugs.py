"""Bugs to plant in the clients, to show that the checker finds them.

Each wraps a public call, so that it behaves as it would on a faulty store, whatever is inside.
"""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transfer_queue as tq

BUGS: dict[str, Callable[[], None]] = {}


def bug(plant: Callable[[], None]) -> Callable[[], None]:
    BUGS[plant.__name__] = plant
    return plant


def instead_of(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function or a method with one that gets the original as its first argument."""
    original = getattr(owner, name)

    def replace(faulty: Callable[..., Any]) -> None:
        setattr(owner, name, lambda *args, **options: faulty(original, *args, **options))

    return replace


@bug
def put_field_by_field() -> None:
    @instead_of(tq, "kv_batch_put")
    def put(original: Any, keys: list[str], partition: str, batch: Any, tags: Any = None) -> None:
        for field in list(batch.keys()):
            original(keys, partition, batch.select(field), tags)
            time.sleep(0.005)


@bug
def read_a_wrong_byte() -> None:
    reads = itertools.count(1)

    @instead_of(tq, "kv_batch_get")
    def get(original: Any, *args: Any) -> Any:
        batch = original(*args)
        if next(reads) % 10 == 0:
            for column in batch.values():
                column.values()[-1] ^= 1
        return batch


@bug
def cache_listings() -> None:
    @instead_of(tq, "kv_list")
    @functools.cache
    def list_keys(original: Any, *args: Any, **options: Any) -> Any:
        return original(*args, **options)


@bug
def forget_acknowledgements() -> None:
    leases = itertools.count(1)

    @instead_of(tq.TransferQueueClient, "consume")
    @contextlib.contextmanager
    def consume(original: Any, *args: Any, **options: Any) -> Iterator[Any]:
        with contextlib.suppress(InterruptedError), original(*args, **options) as leased:
            yield leased
            if next(leases) % 3 == 0:
                raise InterruptedError


@bug
def drop_lost_rows_silently() -> None:
    @instead_of(tq, "kv_batch_get")
    def get(original: Any, *args: Any) -> Any:
        try:
            return original(*args)
        except tq.RowsLost as error:
            raise tq.StorageKeyNotFoundError("there is no such key") from error


@bug
def ignore_timeouts() -> None:
    @instead_of(tq, "kv_clear")
    def clear(original: Any, *args: Any) -> None:
        original(*args, timeout=60)


@bug
def land_cancelled_clears_late() -> None:
    stragglers = []

    async def straggle(original: Any, *args: Any) -> None:
        await asyncio.sleep(0.02)
        with contextlib.suppress(tq.TransferQueueError):
            await original(*args)

    @instead_of(tq, "async_kv_clear")
    async def clear(original: Any, *args: Any) -> None:
        stragglers.append(asyncio.create_task(straggle(original, *args)))
        await asyncio.shield(stragglers[-1])


@bug
def keep_the_rows_of_cancelled_takes() -> None:
    @instead_of(tq.TransferQueueClient, "async_get_meta")
    async def take(original: Any, *args: Any, **options: Any) -> Any:
        meta = await original(*args, **options)
        await asyncio.sleep(0.2)
        return meta


@bug
def spoil_the_checkpoint_when_a_save_fails() -> None:
    @instead_of(tq, "save_checkpoint")
    def save(original: Any, folder: Path, **options: Any) -> None:
        if (folder / "metadata.json").exists():
            (folder / "metadata.json").unlink()
            raise tq.UnitUnavailable("the checkpoint was not saved")
        original(folder, **options)
