"""Servers that die, stop or leave."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support import eventually, intact, numbered

import transfer_queue as tq

MIB = 1 << 20


def restart(store, name):
    store.kill(name)
    store.start(name)


def suspend(store, name):
    """The signal lands a moment after it is sent."""
    process = psutil.Process(store.processes[name].pid)
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)


def holders(store):
    return [unit.id for unit in store.admin.status().units if unit.bytes]


def test_a_killed_controller_comes_back_with_everything_and_calls_in_flight_finish(start_store):
    store = start_store()
    client = store.client
    tq.kv_batch_put(list("abcdef"), "p", numbered(0, 6, 64), [{"v": (1, 2)}] * 6)
    tq.kv_put("b", "p", tag={"w": 2})
    tq.kv_clear("a", "p")
    taken = client.get_meta(["n", "blob"], 2, "p", task_name="t")
    with ThreadPoolExecutor() as pool, client.consume(["n"], 2, "p", "t"):
        parked = pool.submit(client.get_meta, ["n", "blob"], 2, "p", task_name="t")
        eventually(lambda: store.admin.status().waiting_readers)
        store.kill("controller")
        with open(next(store.folder("controller").glob("journal-*")), "ab") as journal:
            journal.write(b"\x40\0\0\0torn")
        put = pool.submit(tq.kv_batch_put, ["g"], "p", numbered(6, 1, 64))
        store.start("controller")
        assert put.result().keys == ["g"] and intact(client.get_data(parked.result())) == [5, 6]
    restart(store, "controller")
    assert intact(client.get_data(taken)) == [1, 2] and client.check_consumption_status("t", "p")
    assert tq.kv_list("p")["p"]["b"] == {"v": (1, 2), "w": 2}


def test_puts_take_effect_once_across_restarts_and_snapshots(start_store):
    store, done = start_store(), threading.Event()

    def write(first):
        count = 0
        while not done.is_set():
            store.client.put(numbered(first + count, 1), partition_id="p")
            count += 1
        return range(first, first + count)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, first) for first in (0, 1_000_000)]
        for rows in (300, 1200, 2300, 2600):
            eventually(lambda rows=rows: store.admin.status().rows > rows, 100)
            restart(store, "controller")
        done.set()
    stored = store.client.get_data(store.client.get_meta(["n"], 1, "p", mode="force_fetch"))["n"]
    assert sorted(stored.tolist()) == [n for writer in writers for n in writer.result()]


def test_with_no_answer_a_put_is_of_unknown_outcome_and_a_take_is_undone(start_store):
    store = start_store()
    store.client.put(numbered(0, 2), partition_id="p")
    suspend(store, "controller")
    with pytest.raises(tq.OutcomeUnknown):
        store.client.put(numbered(0, 3, 64), partition_id="q", timeout=0.1)
    with pytest.raises(TimeoutError, match="controller"):
        store.client.get_meta(["n"], 2, "p", task_name="t", timeout=0.1)
    store.processes["controller"].send_signal(signal.SIGCONT)
    assert store.client.get_meta(["n"], 2, "p", task_name="t").size == 2
    if "q" in store.client.get_partition_list():
        assert intact(store.client.get_data(store.client.get_meta(["n", "blob"], 3, "q", task_name="t"))) == [0, 1, 2]


def test_a_dead_units_rows_are_named_and_new_puts_carry_on(start_store):
    store = start_store({"controller": {"unit_lost_after": 4}})
    tq.kv_batch_put(["a", "b"], "p", numbered(0, 2, 64))
    (victim,) = holders(store)
    store.destroy(victim)
    tq.kv_batch_put(["c"], "p", numbered(2, 1, 64))
    with pytest.raises(tq.RowsLost, match=f"{victim}.*'a', 'b'"):
        tq.kv_batch_get(["a", "b", "c"], "p")
    assert store.admin.status().missing_units == [victim]
    store.start(victim)
    store.client.seal("p")
    with pytest.warns(UserWarning, match="2 were lost"):
        assert [intact(batch) for batch, _ in tq.ShardedLoader("p", ["n", "blob"], 1, "t", 0, 1)] == [[2]]
    tq.kv_batch_put(["a"], "p", numbered(0, 1, 64))
    assert store.admin.clear("p", lost=True).rows == 1
    assert intact(tq.kv_batch_get(list(tq.kv_list("p")["p"]), "p")) == [0, 2]
    eventually(lambda: store.admin.status().healthy)
    arenas = [region for region in psutil.Process().memory_maps(grouped=False) if "transfer-queue-arena" in region.path]
    assert len(arenas) <= 2


def test_with_two_copies_on_two_hosts_nothing_is_lost_as_units_die_in_turn(start_store, testnet):
    store = start_store(hosts=testnet, replicas=2, num_data_storage_units=4)
    meta = store.client.put(numbered(0, 30, MIB), partition_id="p")
    for victim in ("unit-0", "unit-1", "unit-2", "unit-3"):
        old = store.processes[victim].pid
        store.destroy(victim)
        assert intact(store.client.get_data(meta)) == list(range(30))
        store.start(victim)
        eventually(
            lambda old=old: (status := store.admin.status()).healthy and old not in [unit.pid for unit in status.units]
        )
    units = store.admin.status().units
    first, second = (sum(unit.bytes for unit in units if unit.host == host) for host, _ in testnet)
    assert 30 * MIB < first == second < 60 * MIB  # a move can leave an extent up to half dead


def test_a_stopped_unit_is_passed_over_and_keeps_its_rows(start_store):
    store = start_store()
    before = store.client.put(numbered(0, 2, 64), partition_id="p")
    (victim,) = holders(store)
    suspend(store, victim)
    assert intact(store.client.get_data(store.client.put(numbered(2, 2, 64), partition_id="p"))) == [2, 3]
    with pytest.raises(tq.UnitUnavailable, match=victim):
        store.client.get_data(before, timeout=1)
    store.processes[victim].send_signal(signal.SIGCONT)
    assert intact(store.client.get_data(before)) == [0, 1]


def test_a_unit_that_was_given_up_returns_empty(start_store):
    store = start_store({"controller": {"unit_lost_after": 2}}, num_data_storage_units=1)
    meta = store.client.put(numbered(0, 2, 64), partition_id="p")
    suspend(store, "unit-0")
    eventually(lambda: store.admin.status().lost_rows == 2)
    store.processes["unit-0"].send_signal(signal.SIGCONT)
    assert intact(store.client.get_data(store.client.put(numbered(2, 2, 64), partition_id="p"))) == [2, 3]
    with pytest.raises(tq.RowsLost):
        store.client.get_data(meta)


def test_a_get_that_races_overwrites_and_a_drain_sees_whole_rows(start_store):
    store, keys, done = start_store(num_data_storage_units=3), list("abcdefgh"), threading.Event()
    tq.kv_batch_put(keys, "p", numbered(0, 8, MIB))
    still = store.client.put(numbered(0, 40, MIB), partition_id="still")

    def overwrite():
        for version in range(1, 10_000):
            tq.kv_batch_put(keys, "p", numbered(8 * version, 8, MIB))
            if done.is_set():
                return

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(overwrite)
        draining = pool.submit(lambda: [store.admin.drain(unit) for unit in ("unit-0", "unit-2")])
        try:
            for reads in range(10_000):
                numbers = intact(tq.kv_batch_get(keys, "p"))
                assert numbers == list(range(numbers[0], numbers[0] + 8))
                if draining.done() and reads > 20:
                    break
        finally:
            done.set()
        writer.result(), draining.result()
    assert [unit.id for unit in store.admin.status().units] == ["unit-1"]
    assert intact(store.client.get_data(still)) == list(range(40))
    with pytest.raises(ValueError, match="too few units"):
        store.admin.drain("unit-1")


def test_a_long_get_is_not_starved_by_a_row_that_keeps_changing(start_store):
    store, keys, done = start_store(), list(map(str, range(200))), threading.Event()
    tq.kv_batch_put(keys, "p", numbered(0, 200, MIB))

    def overwrite():
        while not done.is_set():
            tq.kv_batch_put(["0"], "p", numbered(0, 1, MIB))

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(overwrite)
        try:
            for _ in range(3):
                assert intact(tq.kv_batch_get(keys, "p", timeout=5)) == list(range(200))
        finally:
            done.set()
        writer.result()
    store.client.clear_partition("p")
    eventually(lambda: not any(unit.used for unit in store.admin.status().units))


def test_calls_ride_out_a_cut_link(start_store, testnet):
    store = start_store(hosts=testnet)
    client = tq.TransferQueueClient("spreading", store.info, placement="spread")
    meta = client.put(numbered(0, 16, MIB), partition_id="p")
    subprocess.run([*testnet[1][1], "ip", "link", "set", "eth0", "down"], check=True)
    try:
        assert torch.equal(client.get_data(client.put(numbered(0, 16, MIB), partition_id="q"))["n"], torch.arange(16))
    finally:
        subprocess.run([*testnet[1][1], "ip", "link", "set", "eth0", "up"], check=True)
    eventually(lambda: store.admin.status().healthy)
    assert intact(client.get_data(meta)) == list(range(16))
    client.close()
