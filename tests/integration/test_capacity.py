"""Which puts wait, in what order they go on, and that a full store can always finish its rows."""

import itertools
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import eventually, intact, numbered
from support.disks import fill_up, mounted

import transfer_queue as tq

KIB = 1 << 10
MIB = 1 << 20
TWO_HOSTS = [("127.0.0.1", []), ("127.0.0.2", [])]


def blob(size, rows=1):
    return {"x": torch.zeros(rows, size // rows, dtype=torch.uint8)}


def fill(size, partition="p"):
    """Puts rows until one has to wait, and returns their keys."""
    keys = []
    with pytest.raises(tq.CapacityError):
        for number in itertools.count():
            tq.kv_batch_put([f"k{number}"], partition, blob(size), timeout=0.7)
            keys.append(f"k{number}")
    return keys


def add_a_field(keys, size):
    for key in keys:
        tq.kv_put(key, "p", {"later": torch.zeros(size, dtype=torch.uint8)}, timeout=10)


def await_writers(store, count):
    eventually(lambda: store.admin.status().waiting_writers == count)


LIMITS = {
    "memory": ({"memory_per_host": "16MiB", "num_data_storage_units": 1}, {}),
    "max_bytes": ({}, {"max_bytes": 12 * MIB}),
    "rows": ({"total_storage_size": 24}, {}),
}


@pytest.fixture(params=LIMITS)
def limited(request, start_store):
    """A store whose partition `p` holds about 24 rows of 512 KiB."""
    storage, partition = LIMITS[request.param]
    store = start_store(**storage)
    store.client.configure_partition("p", **partition)
    return store


def test_small_puts_do_not_pass_a_large_one_that_waits(limited):
    keys = fill(512 * KIB)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(limited.client.put, blob(3 * MIB, rows=6), partition_id="p", timeout=20)
        await_writers(limited, 1)
        tq.kv_clear(keys[:2], "p")
        with pytest.raises(tq.CapacityError):
            limited.client.put(blob(512 * KIB), partition_id="p", timeout=1)
        small = pool.submit(limited.client.put, blob(512 * KIB), partition_id="p")
        await_writers(limited, 2)
        tq.kv_clear(keys[2:6], "p")
        last_of_large = max(large.result().global_indexes)
        tq.kv_clear(keys[6:], "p")
        assert small.result().global_indexes[0] > last_of_large


def test_a_small_put_goes_ahead_once_no_room_has_come_for_long(limited):
    """The trainer may need that very row before it can clear any."""
    keys = fill(512 * KIB)
    tq.kv_clear(keys[:2], "p")
    with ThreadPoolExecutor() as pool:
        large = pool.submit(limited.client.put, blob(3 * MIB, rows=6), partition_id="p", timeout=5)
        await_writers(limited, 1)
        limited.client.put(blob(512 * KIB), partition_id="p")
        tq.kv_clear(keys[2:], "p")
        assert large.result().size == 6


def test_rows_can_be_finished_after_a_host_is_lost_and_its_unit_returns_on_the_other(start_store):
    store = start_store(hosts=TWO_HOSTS, replicas=2, memory_per_host="32MiB")
    keys = fill(256 * KIB)
    store.destroy("unit-1")
    store._places["unit-1"] = TWO_HOSTS[0]
    store.start("unit-1")
    eventually(lambda: {unit.host for unit in store.admin.status().units} == {"127.0.0.1"})
    with pytest.raises(tq.CapacityError):  # which also gives repairs the time to take the reserve, if they would
        tq.kv_batch_put(["new"], "p", blob(256 * KIB), timeout=2)
    add_a_field(keys[:8], 128 * KIB)
    tq.kv_clear(keys[: len(keys) * 2 // 3], "p")
    eventually(lambda: store.admin.status().healthy)


def test_a_full_spill_disk_leaves_the_reserve_and_room_on_the_disk(start_store, testnet, tmp_path):
    with mounted(tmp_path / "disk", mib=32) as disk:
        store = start_store(memory_per_host="32MiB", ssd_offload={"enabled": True, "path": str(disk)})
        keys = fill(256 * KIB)
        assert sum(unit.spilled for unit in store.admin.status().units) > 16 * MIB
        add_a_field(keys[:8], 256 * KIB)
        (disk / "journal").write_bytes(bytes(4 * MIB))


def test_a_slow_save_gives_back_the_memory_that_it_has_saved(start_store, tmp_path):
    store = start_store(memory_per_host="64MiB")
    fill(MIB)
    half_saved = threading.Event()
    go_on = threading.Event()

    def slow_disk(done, total):
        if done > total / 2:
            half_saved.set()
            go_on.wait()

    with ThreadPoolExecutor() as pool:
        save = pool.submit(tq.save_checkpoint, tmp_path, progress=slow_disk)
        try:
            assert half_saved.wait(30)
            store.client.clear_partition("p")
            tq.kv_batch_put(["next"], "p", blob(8 * MIB), timeout=5)
        finally:
            go_on.set()
        save.result()


@pytest.mark.parametrize("mib", [16, 26])
def test_a_unit_drains_into_its_own_share_of_the_host(start_store, mib):
    store = start_store({"client": {"placement": "spread"}}, memory_per_host="40MiB")
    meta = tq.BatchMeta.concat(store.client.put(numbered(n, 1, MIB), partition_id="p") for n in range(mib))
    store.admin.drain("unit-1")
    assert [(unit.id, unit.capacity) for unit in store.admin.status().units] == [("unit-0", 40 * MIB)]
    assert intact(store.client.get_data(meta)) == list(range(mib))


def test_copies_made_on_one_host_while_the_other_was_silent_are_moved_apart(start_store):
    store = start_store(hosts=TWO_HOSTS, num_data_storage_units=4, replicas=2)
    for unit in ("unit-0", "unit-2"):
        store.processes[unit].send_signal(signal.SIGSTOP)
    eventually(lambda: sum(unit.alive for unit in store.admin.status().units) == 2)
    meta = store.client.put(numbered(0, 8, MIB), partition_id="p")
    assert any("on 2 hosts" in problem for problem in store.admin.status().problems)
    for unit in ("unit-0", "unit-2"):
        store.processes[unit].send_signal(signal.SIGCONT)
    eventually(lambda: store.admin.status().healthy)
    store.destroy("unit-1")
    store.destroy("unit-3")
    assert intact(store.client.get_data(meta)) == list(range(8))


def large_tag(number):
    return {"text": "x" * 500_000, "number": number}


@pytest.mark.parametrize("limit", ["max_bytes", "memory_per_host"])
def test_large_tags_count_as_bytes_and_meet_the_limits(start_store, limit):
    store = start_store(memory_per_host="16MiB" if limit == "memory_per_host" else None)
    store.client.configure_partition("p", max_bytes=12 * MIB if limit == "max_bytes" else None)
    with pytest.raises(tq.CapacityError, match="full"):
        for number in range(100):
            tq.kv_put(f"k{number}", "p", tag=large_tag(number), timeout=0.2)
    assert 11 * MIB < store.admin.partition("p").bytes == store.admin.status().bytes <= 12 * MIB
    tq.kv_put("k0", "p", {"x": torch.zeros(100_000)}, {"status": "done"}, timeout=1)
    assert store.admin.clear("p", ["k0", "k1"]).bytes > 1_400_000
    tq.kv_put("again", "p", tag=large_tag(0), timeout=1)


def test_the_controllers_memory_is_counted_and_limited(start_store):
    store = start_store({"controller": {"max_memory": "8MiB"}})
    batches = []
    with pytest.raises(tq.CapacityError, match=r"controller\.max_memory"):
        for first in range(0, 100_000, 1000):
            keys = [f"key-{number}" for number in range(first, first + 1000)]
            tq.kv_batch_put(keys, "p", tags=[{"status": "new"}] * 1000, timeout=0.2)
            batches.append(keys)
    status = store.admin.status().controller
    assert 5 * MIB < status.memory <= status.max_memory == 8 * MIB
    tq.kv_batch_put(batches[0], "p", numbered(0, 1000), [{"status": "done"}] * 1000, timeout=1)
    with pytest.raises(tq.CapacityError, match="too full to start the task"):
        for task in range(2000):
            store.client.get_meta(["n"], 1000, "p", task_name=f"task-{task}")
    store.client.clear_partition("p")
    tq.kv_batch_put(batches[0], "p", tags=[{}] * 1000, timeout=1)


def test_a_controller_whose_disk_is_full_pauses_says_why_and_goes_on(start_store, testnet, tmp_path, monkeypatch):
    with mounted(tmp_path / "disk", mib=4) as disk:
        monkeypatch.setattr(tempfile, "tempdir", str(disk))
        store = start_store()
        tq.kv_put("precious", "p", {"x": torch.arange(5)})
        with store.client.consume(["x"], 1, "p", "train"):
            filler = fill_up(disk)
            acknowledged = []
            with pytest.raises(tq.TimedOut, match="No space left"):
                for number in range(1000):
                    tq.kv_put(f"k{number}", "p", tag={"n": number}, timeout=1)
                    acknowledged.append(f"k{number}")
            with pytest.raises(tq.TimedOut, match="No space left"):
                tq.TransferQueueClient("late", store.info).get_partition_list(timeout=1)
            filler.unlink()
        store.kill("controller")
        store.start("controller")
        assert tq.kv_batch_get("precious", "p")["x"][0].tolist() == [0, 1, 2, 3, 4]
        assert tq.kv_list("p")["p"].keys() >= set(acknowledged)


def test_a_journal_that_is_removed_is_written_again(start_store):
    store = start_store()
    tq.kv_put("a", "p", tag={"n": 1})
    for path in store.folder("controller").iterdir():
        path.unlink()
    eventually(lambda: (store.folder("controller") / "snapshot").exists())
    tq.kv_put("b", "p", tag={"n": 2})
    store.kill("controller")
    store.start("controller")
    assert list(tq.kv_list("p")["p"]) == ["a", "b"]
