"""Restarting the controller, checkpoints, and whether a long job stays flat."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from harness import main, median, start_store, timed
from tensordict import TensorDict

import transfer_queue as tq

Results = Iterator[tuple[Any, ...]]
MIB = 1 << 20


def admin() -> Any:
    return tq.Admin.of(tq.get_client().connection)


def million_rows() -> Results:
    start_store()
    client, controller = tq.get_client(), psutil.Process(admin().status().controller.pid)
    before = controller.memory_info().rss
    batch = TensorDict({f"f{n}": torch.zeros(10_000, 4) for n in range(4)}, [10_000])
    for first in range(0, 1_000_000, 10_000):
        numbers = range(first, first + 10_000)
        tq.kv_batch_put(
            [f"{n:032x}" for n in numbers], "p", batch, [{"status": "done", "step": n // 1024} for n in numbers]
        )
    client.get_meta(["f0"], 64, "p", task_name="train")
    yield (
        "controller memory for a row with a key, a tag and 4 fields",
        (controller.memory_info().rss - before) / 1e6,
        "bytes",
    )
    try:
        client.get_meta(["reward"], 64, "p", task_name="late", timeout=0)
    except TimeoutError:
        yield "why, on 1,000,000 rows", median(lambda: admin().why("p"), 3)
    yield "inspect partition, on 1,000,000 rows", median(lambda: admin().partition("p"), 3)
    controller.kill()
    yield (
        "from killing that controller to the next take",
        timed(lambda: client.get_meta(["f0"], 64, "p", task_name="train")),
    )
    assert admin().partition("p").tasks["train"].consumed == 128


def checkpoints() -> Results:
    start_store()
    client, batch = tq.get_client(), TensorDict({"x": torch.rand(256, MIB // 4)}, [256])
    for _ in range(8):
        client.put(batch, partition_id="p")
    saves, loads = [], []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            saves.append(timed(lambda folder=folder: tq.save_checkpoint(f"{folder}/saved")))
            os.sync()
            for file in Path(folder).rglob("*"):  # loads are compared from the page cache
                if file.is_file():
                    read_through(file)
            client.clear_partition("p")
            loads.append(timed(lambda folder=folder: tq.load_checkpoint(f"{folder}/saved")))
    assert torch.equal(client.get_data(client.get_meta(["x"], 2048, "p", task_name="t")[2047])["x"][0], batch["x"][255])
    yield "save 2 GiB", statistics.median(saves)
    yield "load 2 GiB", statistics.median(loads)


def read_through(path: Path) -> None:
    with open(path, "rb", buffering=0) as file:
        block = bytearray(4 * MIB)
        while file.readinto(block):
            pass


def plain_file() -> Results:
    data, writes, reads = os.urandom(4 * MIB) * 512, [], []
    target = bytearray(data)
    for _ in range(3):
        with tempfile.NamedTemporaryFile(buffering=0) as file, open(file.name, "r+b") as buffered:
            writes.append(timed(lambda f=buffered: (f.write(data), f.flush(), os.fsync(f.fileno()))))
            buffered.seek(0)
            reads.append(timed(lambda f=buffered: f.readinto(target)))
    yield "a plain file of 2 GiB: write and fsync", statistics.median(writes)
    yield "a plain file of 2 GiB: read", statistics.median(reads)


def long_job() -> Results:
    batch = TensorDict({"ids": torch.randint(99, (256, 512))}, [256])
    for style in ("one partition", "a partition a step"):
        start_store(sampler=tq.GRPOGroupNSampler(4))
        client, status = tq.get_client(), admin().status()
        processes = [psutil.Process(), *(psutil.Process(part.pid) for part in (status.controller, *status.units))]
        for quarter in range(4):
            seconds, journal = [], 0
            for step in range(500 * quarter, 500 * quarter + 500):
                name, keys = "p" if style == "one partition" else f"p{step}", [f"{step}-{n}" for n in range(256)]
                started = time.perf_counter()
                tq.kv_batch_put(keys, name, batch, [{"step": step}] * 256)
                with client.consume(["ids"], 256, name, "reward") as (_, meta):
                    client.put(TensorDict({"reward": torch.ones(256)}, [256]), meta)
                turn = {"dp_rank": 0, "batch_index": step}
                client.get_data(client.get_meta(["ids", "reward"], 256, name, task_name="train", sampling_config=turn))
                tq.kv_clear(keys, name) if style == "one partition" else client.clear_partition(name)
                seconds.append(time.perf_counter() - started)
                journal = max(journal, admin().status().controller.journal_bytes)
            if quarter in (1, 3):
                label = f"{style}, to step {500 * quarter + 500}"
                yield f"{label}: a step", statistics.median(seconds)
                yield f"{label}: memory", sum(process.memory_info().rss for process in processes) / MIB, "MiB"
                yield f"{label}: descriptors", sum(process.num_fds() for process in processes), "open"
                yield f"{label}: largest journal", journal / MIB, "MiB"


if __name__ == "__main__":
    main([], [checkpoints, plain_file, million_rows, long_job])
