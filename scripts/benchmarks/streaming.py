"""Waiting readers, samplers over a backlog, and the streaming loader."""

import asyncio
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from typing import Any

import ray
import torch
from harness import main, median, start_store, timed
from tensordict import TensorDict

import transfer_queue as tq

Results = Iterator[tuple[Any, ...]]


def rows(count: int, width: int = 8) -> TensorDict:
    return TensorDict({"ids": torch.randint(99, (count, width))}, [count])


def waking() -> Results:
    from transfer_queue.cluster.standalone import Standalone

    def read() -> None:
        for _ in range(300):
            client.get_data(client.get_meta(["ids"], 1, "p", task_name="t"))
            sender.send(time.perf_counter())

    with Standalone() as store:
        client, (receiver, sender) = tq.TransferQueueClient("bench", store.info), multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=read).start()
        delays, row = [], rows(1)
        for _ in range(300):
            time.sleep(0.005)
            client.put(row, partition_id="p")
            returned = time.perf_counter()
            delays.append(receiver.recv() - returned)
        yield "from a put returning to a waiting reader having the data", statistics.median(delays)


def samplers() -> Results:
    from transfer_queue.cluster.standalone import Standalone

    by_task = {
        "sequential": tq.SequentialSampler(),
        "groups": tq.GRPOGroupNSampler(8),
        "groups by tag": tq.GRPOGroupNSampler(8, group_by="group"),
        "rank-aware": tq.RankAwareSampler(),
        "balanced": tq.SeqlenBalancedSampler(8, dp_size=2),
        "token budget": tq.TokenBudgetSampler("ids", 512),
        "priority": tq.PrioritySampler("total_lengths"),
    }
    with Standalone({"controller": {"samplers": by_task}}) as store:
        client, takes = tq.TransferQueueClient("bench", store.info), {}
        for size in (10_000, 1_000_000):
            for first in range(0, size, 10_000):
                meta = client.put(rows(10_000), partition_id=str(size))
                meta.update_custom_meta(
                    [{"group": n // 8, "total_lengths": n * 7919 % 4093} for n in range(first, first + 10_000)]
                )
                client.set_custom_meta(meta)
        for task in by_task:
            for batch in range(60):
                for size in (10_000, 1_000_000):
                    config = {"dp_rank": 0, "batch_index": batch}
                    started = time.perf_counter()
                    meta = client.get_meta(["ids"], 64, str(size), task_name=task, sampling_config=config)
                    takes.setdefault((task, size), []).append(time.perf_counter() - started)
                    assert meta.size == 64
        for (task, size), seconds in takes.items():
            yield f"a take of 64 from {size:,} rows, {task}", statistics.median(seconds)


def parked() -> Results:
    from transfer_queue.cluster.standalone import Standalone

    async def measure() -> tuple[float, float]:
        alone, beside, row = [], [], rows(1)
        for _ in range(5):
            alone.append(median(lambda: client.put(row, partition_id="p"), 300))
            wants = (client.async_get_meta(["ids", f"other{n}"], 1, "p", task_name=f"t{n % 8}") for n in range(1000))
            takes = list(map(asyncio.create_task, wants))
            while store.admin.status().waiting_readers < 1000:
                await asyncio.sleep(0.05)
            beside.append(median(lambda: client.put(row, partition_id="p"), 300))
            for take in takes:
                take.cancel()
            while store.admin.status().waiting_readers:
                await asyncio.sleep(0.05)
        return statistics.median(alone), statistics.median(beside)

    with Standalone() as store:
        client = tq.TransferQueueClient("bench", store.info)
        alone, beside = asyncio.run(measure())
        yield "a small put", alone
        yield "a small put beside 1,000 parked takes on other fields", beside


def loader() -> Results:
    start_store(sampler=tq.RankAwareSampler, polling_mode=True)
    config = ray.get(ray.get_actor("TransferQueueController", namespace="transfer_queue").get_config.remote())
    for batch_size, micro, width in ((64, 64, 1024), (64, 8, 1024), (256, 32, 8192)):
        name, rates = f"batches of {batch_size} x {width * 8 >> 10} KiB in {batch_size // micro} parts", []
        for partition in (f"{name}-{n}" for n in range(3)):
            tq.get_client().put(rows(4096, width), partition_id=partition)
            dataset = tq.StreamingDataset(config, batch_size, micro, ["ids"], partition, "t", 0, True)
            seen: list[int] = []
            seconds = timed(lambda d=dataset, s=seen: s.extend(len(batch) for batch, _ in tq.StreamingDataLoader(d)))
            assert sum(seen) == 4096
            rates.append(4096 / seconds)
            tq.get_client().clear_partition(partition)
        yield f"StreamingDataLoader, {name}", statistics.median(rates), "rows/s"


if __name__ == "__main__":
    main([loader], [waking, samplers, parked])
