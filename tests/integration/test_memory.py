"""The byte budget, spilling, compaction, and giving memory back."""

import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import eventually, intact, numbered
from support.disks import mounted
from tensordict import TensorDict

import transfer_queue as tq
from transfer_queue.runtime import libc
from transfer_queue.unit.arena import PAGE, Arena

MIB = 1 << 20


def arena_bytes(store):
    """What the kernel holds for the units' arenas."""
    units = [process.pid for name, process in store.processes.items() if name != "controller"]
    files = [path for pid in units for path in Path(f"/proc/{pid}/fd").iterdir() if "memfd" in str(path.resolve())]
    return 512 * sum({path.stat().st_ino: path.stat().st_blocks for path in files}.values())


def used(store):
    return sum(unit.used + unit.spilled for unit in store.admin.status().units)


def test_allocations_never_overlap_and_pages_are_accounted_exactly():
    rng, space, held = random.Random(0), Arena(libc.memfd_create("test"), 8 * MIB), {}
    for step in range(3000):
        if held and rng.random() < 0.48:
            start = rng.choice(list(held))
            space.free(start, held.pop(start), 0)
        elif (start := space.allocate(size := rng.choice([1, 64, 5000, 300_000]), space.capacity)) is not None:
            assert all(start + size <= other or other + length <= start for other, length in held.items())
            held[start] = size
        if step % 100 == 0:
            pages = {page for at, size in held.items() for page in range(at // PAGE, (at + size - 1) // PAGE + 1)}
            space.trim(1)
            assert space.used == space.resident == len(pages) * PAGE == os.fstat(space.descriptor).st_blocks * 512
    os.close(space.descriptor)


def test_a_full_store_makes_new_rows_wait_but_lets_old_ones_finish(start_store):
    store = start_store(memory_per_host="64MiB")
    client, metas = store.client, []
    with pytest.raises(tq.CapacityError, match="never fit"):
        client.put(numbered(0, 80, MIB), partition_id="p")
    with pytest.raises(tq.CapacityError, match="the store is full"):
        for first in range(0, 100, 3):
            metas.append(client.put(numbered(first, 3, MIB), partition_id="p", timeout=2))
    assert 36 <= store.admin.partition("p").rows == 3 * len(metas) <= 48
    with ThreadPoolExecutor() as pool:
        producer = pool.submit(client.put, numbered(500, 6, MIB), partition_id="p")
        eventually(lambda: store.admin.status().waiting_writers)
        client.put(TensorDict({"more": torch.ones(3, MIB // 2)}, [3]), metas[0])
        assert not producer.done()
        client.clear_samples(tq.BatchMeta.concat(metas[:4], validate=False))
        assert intact(client.get_data(producer.result())) == list(range(500, 506))
    assert arena_bytes(store) <= 64 * MIB


def test_a_store_that_spills_takes_and_returns_ten_times_its_budget(start_store, tmp_path):
    store = start_store(memory_per_host="256MiB", ssd_offload={"enabled": True, "path": str(tmp_path)})
    units = [psutil.Process(store.processes[name].pid) for name in ("unit-0", "unit-1")]
    metas, peaks = [], []

    def measure():
        peaks.append((arena_bytes(store), max(unit.memory_info().rss - unit.memory_info().shared for unit in units)))

    for first in range(0, 2560, 64):
        metas.append(store.client.put(numbered(first, 64, MIB), partition_id="p"))
        measure()
    for first, meta in zip(range(0, 2560, 64), metas):
        assert intact(store.client.get_data(meta)) == list(range(first, first + 64))
        measure()
    some = random.Random(0).sample(range(2560), 50)
    assert intact(store.client.get_data(tq.BatchMeta.concat(metas).select_samples(some))) == some
    arenas, private = map(max, zip(*peaks))
    assert arenas <= 256 * MIB and private <= 100 * MIB
    store.client.clear_partition("p")
    eventually(lambda: not used(store))


def test_memory_follows_live_rows_and_goes_back_to_the_system(start_store):
    store = start_store(keep_warm=0)
    metas = [store.client.put(numbered(first, 256, 32 << 10), partition_id="p") for first in range(0, 2048, 256)]
    for meta in metas:
        store.client.clear_samples(meta[1:])
    kept = tq.BatchMeta.concat([meta[0] for meta in metas])

    def compacted():
        assert intact(store.client.get_data(kept)) == list(range(0, 2048, 256))
        return arena_bytes(store) < MIB

    eventually(compacted)


def test_a_results_memory_is_not_used_again_while_any_view_of_it_lives(client):
    kept = []
    for first in range(0, 80, 8):
        meta = client.put(numbered(first, 8, 64 << 10), partition_id="p")
        blob = client.get_data(meta, layout="auto" if first % 16 else "jagged")["blob"]
        kept.append(blob[3][:2].numpy() if first % 3 else blob[3][:2])
        del blob
        client.get_data(meta)
    assert [int(view[0]) for view in kept] == [(first + 3) * 1_000_003 for first in range(0, 80, 8)]


def test_what_a_dead_writer_never_committed_is_freed(start_store):
    store = start_store()

    def batches():
        yield tq.Batch(8, {"x": tq.Column.dense(np.ones((8, 4 * MIB), np.uint8))})
        eventually(lambda: used(store))
        os._exit(0)

    writer = multiprocessing.get_context("fork").Process(target=lambda: store.admin.put_batches(batches(), "p"))
    writer.start()
    writer.join()
    assert writer.exitcode == 0
    eventually(lambda: not used(store))
    assert store.client.get_partition_list() == []


def test_puts_that_wait_for_one_partition_leave_the_memory_to_others(start_store):
    store = start_store(memory_per_host=32 * MIB)
    client = store.client
    client.configure_partition("p", max_bytes=3 * MIB, clear_when_consumed_by=["t"])
    with ThreadPoolExecutor(16) as pool:
        puts = [pool.submit(client.put, numbered(2 * n, 2, MIB), partition_id="p") for n in range(16)]
        eventually(lambda: store.admin.status().waiting_writers == 15)
        client.put(numbered(0, 8, MIB), partition_id="other", timeout=10)
        read = [intact(client.get_data(client.get_meta(["n", "blob"], 2, "p", task_name="t"))) for _ in puts]
    assert sorted(read) == [[2 * n, 2 * n + 1] for n in range(16)] and all(put.result() for put in puts)


def test_a_stage_that_runs_ahead_in_a_full_store_leaves_room_for_the_next(start_store):
    client = start_store(memory_per_host=16 * MIB, num_data_storage_units=1).client
    prompts = client.put(numbered(0, 1000, 12_000), partition_id="p")

    def add(field, rows, size, timeout):
        client.put(TensorDict({field: torch.zeros(len(rows), size // 4)}, [len(rows)]), rows, timeout=timeout)

    with pytest.raises(tq.CapacityError):
        for row in prompts:
            add("response", row, 16_000, 0.2)
    add("log_probs", client.get_meta(["response"], 4, "p", task_name="t"), 16_000, 5)
    assert client.get_meta(["log_probs"], 4, "p", task_name="train").size == 4


def test_a_few_small_survivors_do_not_keep_every_page_in_use(start_store):
    store = start_store(num_data_storage_units=1)
    for number in range(600):
        tq.kv_batch_put([f"k{number}"], "rollouts", numbered(number, 1, 4000))
        tq.kv_batch_put([f"k{number}"], "metrics", numbered(number, 1, 8))
    eventually(lambda: used(store) > 2 * MIB)
    store.client.clear_partition("rollouts")

    def repacked():
        assert intact(tq.kv_batch_get([f"k{number}" for number in range(600)], "metrics")) == list(range(600))
        return used(store) < 400_000

    eventually(repacked, 15)


def test_pages_that_cannot_be_given_back_are_still_counted(testnet, tmp_path):
    with mounted(tmp_path / "memory", "ramfs") as folder, open(folder / "arena", "w+b") as file:  # it punches no holes
        space = Arena(file.fileno(), 8 * MIB)
        space.free(space.allocate(4 * MIB, space.capacity), 4 * MIB, 0)
        space.trim(1)
        assert (space.used, space.resident) == (0, 4 * MIB)


def test_a_drain_passes_no_bytes_through_the_controller(start_store):
    store = start_store({"client": {"placement": "spread"}})
    store.client.put(numbered(0, 1, 200 * MIB), partition_id="p")
    store.admin.drain("unit-1")
    status = Path(f"/proc/{store.processes['controller'].pid}/status").read_text()
    peak = next(int(line.split()[1]) << 10 for line in status.splitlines() if line.startswith("VmHWM"))
    assert peak < 150 * MIB
