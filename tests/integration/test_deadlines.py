"""Calls that are cancelled, interrupted or out of time, and connections that fail while their servers live.

No test here measures a speed. A call that must give up has 15 s to, where it would otherwise wait a minute or for ever.
"""

import asyncio
import contextlib
import fcntl
import gc
import multiprocessing
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support import eventually, intact, numbered
from support.disks import mounted

import transfer_queue as tq
from transfer_queue.client.drivers.blocking import run
from transfer_queue.protocol import messages as m

MIB = 1 << 20
AMPLE = 15
fork = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@contextlib.contextmanager
def stopped(store, name):
    process = psutil.Process(store.processes[name].pid)
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    try:
        yield process
    finally:
        process.resume()


def used(store):
    return sum(unit.used for unit in store.admin.status().units)


def in_child(action):
    """Runs it in a forked process, which may wreck its own limits and threads."""

    def act():
        torch.set_num_threads(1)  # torch's own threads don't survive a fork
        action()

    child = fork.Process(target=act)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


# Cancellation


def value(version, size):
    return {"v": torch.tensor(version), "x": torch.zeros(size)}


@pytest.mark.parametrize("change", ["put", "merged put", "clear"])
@pytest.mark.parametrize("fault", ["stop", "restart"])
def test_a_cancelled_change_never_undoes_a_later_put(start_store, change, fault):
    store = start_store(num_data_storage_units=1)
    size = 8 if change == "merged put" else 300_000

    async def cancel_then_put(key):
        first = tq.async_kv_clear(key, "p") if change == "clear" else tq.async_kv_put(key, "p", value(1, size))
        task = asyncio.create_task(first)
        await asyncio.sleep(0.2)
        task.cancel()  # and the next call does not even wait for the task to end
        await tq.async_kv_put(key, "p", value(2, size), timeout=30)

    async def main(keys):
        if fault == "restart":
            store.kill("controller")
        with stopped(store, "controller") if fault == "stop" else contextlib.nullcontext():
            calls = asyncio.gather(*map(cancel_then_put, keys))
            await asyncio.sleep(0.5)
        if fault == "restart":
            await asyncio.to_thread(store.start, "controller")
        await calls
        await asyncio.sleep(0.3)  # for a change that would land late

    for round_number in range(2):
        keys = [f"{round_number}-{number}" for number in range(16)]
        asyncio.run(main(keys))
        assert tq.kv_batch_get(keys, "p")["v"].tolist() == [2] * 16


def test_a_cancelled_member_of_a_merged_put_makes_no_other_land_twice(start_store):
    store = start_store(num_data_storage_units=1)

    async def main():
        with stopped(store, "controller") as controller:
            puts = [asyncio.create_task(store.client.async_put(numbered(n, 1), partition_id="p")) for n in range(8)]
            await asyncio.sleep(0.3)
            puts[0].cancel()
            await asyncio.sleep(0.1)
            controller.resume()
        await asyncio.gather(*puts[1:])

    asyncio.run(main())
    stored = store.client.get_data(store.client.get_meta(["n"], 1, "p", mode="force_fetch"))["n"].tolist()
    assert sorted(stored) in (list(range(8)), list(range(1, 8)))


def test_async_puts_that_nobody_keeps_a_reference_to_all_arrive(store):
    async def main():
        for number in range(1000):
            asyncio.create_task(tq.async_kv_put(f"k{number}", "p", {"v": torch.tensor(number)}))  # noqa: RUF006
            if number % 250 == 0:
                await asyncio.sleep(0)
                gc.collect()
        while len(asyncio.all_tasks()) > 1:
            await asyncio.sleep(0.01)

    asyncio.run(main())
    assert len(tq.kv_list("p")["p"]) == 1000


def test_a_client_works_and_leaks_nothing_after_thousands_of_interrupts(start_store):
    store = start_store({"client": {"timeout": 5}}, num_data_storage_units=1)

    def interrupted_often():
        rng = random.Random(0)
        kept = []  # as a debugger keeps their frames
        armed = []

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        tq.kv_put("k", "p", {"x": torch.ones(64)})
        while len(kept) < 6000:
            try:
                try:
                    armed.append(True)
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.00005, 0.001))
                    for _ in range(100):
                        tq.kv_put("k", "p", {"x": torch.ones(64)})
                        tq.kv_batch_get("k", "p", layout="auto")
                finally:
                    armed.clear()
            except (KeyboardInterrupt, TypeError) as error:  # torch turns some into a TypeError
                kept.append(type(error) if len(kept) % 100 else error)
        kept.clear()
        gc.collect()
        tq.get_client().clear_partition("p")
        eventually(lambda: not used(store), AMPLE)  # while this process lives

    in_child(interrupted_often)


def test_what_a_timed_out_put_wrote_is_freed_although_the_controller_restarts(start_store):
    store = start_store(num_data_storage_units=1)
    client = store.client
    client.configure_partition("p", max_bytes=3 * MIB)
    client.put(numbered(0, 2, MIB), partition_id="p")
    with ThreadPoolExecutor() as pool:
        put = pool.submit(client.put, numbered(2, 2, MIB), partition_id="p", timeout=2)
        eventually(lambda: store.admin.status().waiting_writers)
        with stopped(store, "unit-0"):
            with pytest.raises(tq.CapacityError):
                put.result()
            client.get_partition_list()
            store.kill("controller")
            store.start("controller")
    client.clear_partition("p")
    eventually(lambda: store.admin.status().healthy and store.admin.status().units[0].resident, AMPLE)
    eventually(lambda: not used(store), AMPLE)


# Deadlines


async def errors_of(calls):
    """Each call's error, once all have given up."""
    return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), AMPLE)


@pytest.mark.parametrize("fault", ["dead", "stopped"])
def test_async_calls_give_up_on_time_behind_calls_that_may_wait_longer(start_store, fault):
    store = start_store({"client": {"timeout": 1}}, num_data_storage_units=1)
    tq.kv_put("k", "p", {"v": torch.tensor(1)})

    async def main():
        patient = [asyncio.create_task(tq.async_kv_list(timeout=60)) for _ in range(100)]
        await asyncio.sleep(0.1)
        gets = [tq.async_kv_batch_get("k", "p") for _ in range(600)]
        puts = [tq.async_kv_put("k", f"p{number}", {"v": torch.tensor(1)}) for number in range(200)]
        errors = await errors_of(gets + puts)
        assert not any(task.done() for task in patient)
        return errors

    if fault == "dead":
        store.kill("controller")
    with stopped(store, "controller") if fault == "stopped" else contextlib.nullcontext():
        assert all(isinstance(error, tq.TimedOut) for error in asyncio.run(main()))


def test_a_get_gives_up_on_a_stopped_unit_whose_backlog_is_full(start_store):
    store = start_store(num_data_storage_units=1)
    meta = store.client.put(numbered(0, 1), partition_id="p")
    (unit,) = tq.init().backend.SimpleStorage.zmq_info.values()
    newcomer = tq.TransferQueueClient("newcomer", store.info)
    with stopped(store, "unit-0"):
        with pytest.raises(BlockingIOError):
            for _ in range(10_000):
                with socket.socket(socket.AF_UNIX) as caller:
                    caller.setblocking(False)
                    caller.connect("\0" + unit.endpoint.local)
        (error,) = asyncio.run(errors_of([newcomer.async_get_data(meta, timeout=1)]))
    assert isinstance(error, tq.TimedOut | tq.UnitUnavailable) and "unit-0" in str(error)
    newcomer.close()


def test_a_save_or_a_load_waits_for_the_folder_only_until_its_timeout(client, tmp_path):
    tq.save_checkpoint(tmp_path)
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    release = threading.Timer(AMPLE, os.close, [descriptor])
    release.start()
    for call in (tq.save_checkpoint, tq.load_checkpoint):
        with pytest.raises(tq.TimedOut, match="another save or load"):
            call(tmp_path, timeout=0.2)
    release.cancel()
    os.close(descriptor)


@pytest.mark.parametrize("saver", ["finishes", "is killed"])
def test_a_child_forked_during_a_save_does_not_hold_its_folder(client, tmp_path, saver):
    client.put(numbered(0, 1), partition_id="p")
    hold, release = os.pipe()

    def fork_a_worker(done, total):
        if not os.fork():
            os.close(release)
            os.read(hold, 1)
            os._exit(0)
        if saver == "is killed":
            os._exit(0)

    process = fork.Process(target=tq.save_checkpoint, args=(tmp_path,), kwargs={"progress": fork_a_worker})
    process.start()
    eventually(lambda: process.exitcode == 0)
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(tq.save_checkpoint, tmp_path).result(AMPLE)
        finally:
            os.close(release)
            os.close(hold)


def test_a_save_first_removes_what_a_killed_one_left(client, testnet, tmp_path):
    meta = client.put(numbered(0, 16, MIB), partition_id="p")

    def die_part_way(done, total):
        if done > total / 2:
            os._exit(0)

    with mounted(tmp_path / "disk", mib=40) as disk:
        tq.save_checkpoint(disk)
        in_child(lambda: tq.save_checkpoint(disk, progress=die_part_way))
        tq.save_checkpoint(disk)
        tq.load_checkpoint(disk)
    assert intact(client.get_data(client.get_meta(meta.field_names, 16, "p", task_name="t"))) == list(range(16))


# Bad requests


def test_huge_limits_work_huge_batches_are_refused_and_no_lease_is_lost(client):
    client.put(numbered(0, 1), partition_id="p")
    with client.consume(["n"], 1, "p", "t", max_attempts=sys.maxsize, timeout=3):
        assert tq.kv_list("p", limit=sys.maxsize, timeout=3) == {"p": {}}
        client.configure_partition("p", max_bytes=10**30, timeout=3)
        with pytest.raises(tq.InvalidRequest, match="batch_size"):
            client.get_meta(["n"], sys.maxsize, "p", task_name="other", timeout=3)
        with pytest.raises(tq.InvalidRequest, match="batch_size"):
            tq.ShardedLoader("p", ["n"], sys.maxsize, "other", 0, 1)


def test_a_put_of_too_many_rows_is_refused(client):
    with pytest.raises(tq.InvalidRequest, match="16,777,216"):
        client.put({"x": torch.zeros((1 << 24) + 1, dtype=torch.uint8)}, partition_id="p", timeout=3)


def test_a_request_that_the_controller_cannot_read_fails_alone(client):
    client.put(numbered(0, 1), partition_id="p")
    with client.consume(["n"], 1, "p", "t"), pytest.raises(tq.InvalidRequest):
        run(client.connection.call(m.ListKeys("p", limit=-1), object, 3))


# Connections


@contextlib.contextmanager
def dropping_packets(testnet, ports, direction):
    """Drops what this host's connections send, or what they are sent. New connections have other ports."""
    host, match = (testnet[0][1], "sport") if direction == "requests" else (testnet[1][1], "dport")
    rules = [["ipproto", "tcp", match, str(port), "blackhole"] for port in ports]
    for rule in rules:
        subprocess.run([*host, "ip", "rule", "add", *rule], check=True)
    try:
        yield
    finally:
        for rule in rules:
            subprocess.run([*host, "ip", "rule", "del", *rule], check=True)


@pytest.mark.parametrize("direction", ["requests", "replies"])
def test_puts_and_gets_reconnect_when_packets_are_dropped_on_open_connections(start_store, testnet, direction):
    store = start_store({"client": {"timeout": AMPLE}}, hosts=testnet)
    store.admin.drain("unit-0")

    def round_trip(client, width, meta=None):
        meta = meta or client.put(numbered(0, 1, width), partition_id="p")
        assert intact(client.get_data(meta)) == [0]
        return meta

    cases = [(width, first) for width in (64, 200_000, 20 * MIB) for first in ("put", "get")]
    clients = [tq.TransferQueueClient("test", store.info) for _ in cases]
    metas = [round_trip(client, width) for client, (width, _) in zip(clients, cases)]
    connections = psutil.Process().net_connections("tcp")
    ports = [each.laddr.port for each in connections if each.raddr and each.raddr.ip == testnet[1][0]]
    with dropping_packets(testnet, ports, direction), ThreadPoolExecutor(len(cases)) as pool:
        trips = [
            pool.submit(round_trip, client, width, meta if first == "get" else None)
            for client, meta, (width, first) in zip(clients, metas, cases)
        ]
        assert all(trip.result() for trip in trips)
    for client in clients:
        client.close()


@pytest.mark.parametrize("transport", ["auto", "zmq"])
def test_a_client_that_is_out_of_descriptors_says_so_and_keeps_its_lease(store, client, transport):
    meta = client.put(numbered(0, 2, MIB), partition_id="q")
    client.put(numbered(0, 1), partition_id="p")

    def with_few_to_spare():
        failures = 0
        with tq.get_client().consume(["n"], 1, "p", "t"):
            for spare in range(24):
                other = tq.TransferQueueClient("starved", store.info, transport=transport, timeout=5)
                resource.setrlimit(resource.RLIMIT_NOFILE, (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
                hoard = []
                with contextlib.suppress(OSError):
                    while True:
                        hoard.append(os.open(os.devnull, os.O_RDONLY))
                for _ in range(spare):
                    os.close(hoard.pop())
                for call in (lambda o=other: o.get_data(meta), lambda o=other: o.put(numbered(0, 2, MIB), None, "q")):
                    try:
                        call()
                    except tq.TransferQueueError as error:
                        assert "file descriptors" in str(error), error
                        failures += 1
                for descriptor in hoard:
                    os.close(descriptor)
                other.close()
        assert 2 <= failures < 48

    client.get_data(meta)  # so that nothing is left to import
    in_child(with_few_to_spare)


def test_a_client_that_is_out_of_address_space_says_so(store, client):
    meta = client.put(numbered(0, 2, MIB), partition_id="p")

    def cramped():
        tq.get_client().get_partition_list()
        limit = psutil.Process().memory_info().vms + 512 * MIB  # less than an arena
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for call in (
            lambda: client.get_data(meta, timeout=3),
            lambda: client.put(numbered(0, 2, MIB), None, "p", timeout=3),
        ):
            with pytest.raises(tq.TransferQueueError, match="address space"):
                call()

    in_child(cramped)
