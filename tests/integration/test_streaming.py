"""Waiting, leases and the end of a stream, through the client."""

import asyncio
import multiprocessing
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import eventually, numbered

import transfer_queue as tq

fork = multiprocessing.get_context("fork")


def waiting(store, readers=1):
    eventually(lambda: store.admin.status().waiting_readers == readers)


def test_a_reader_that_asks_first_is_woken_by_the_put(store, client):
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(client.get_meta, ["n"], 2, "p", task_name="t")
        waiting(store)
        assert client.get_partition_list() == []
        client.put(numbered(0, 2), partition_id="p")
        assert client.get_data(reader.result())["n"].tolist() == [0, 1]


def test_hundreds_of_parked_takes_hold_up_nothing(store, client):
    async def main():
        takes = [asyncio.create_task(client.async_get_meta(["n"], 1, "p", task_name="t")) for _ in range(300)]
        await asyncio.to_thread(waiting, store, 300)
        client.put(numbered(0, 300), partition_id="p")
        return await asyncio.gather(*takes)

    assert len({meta.global_indexes[0] for meta in asyncio.run(main())}) == 300


def test_a_take_cancelled_at_any_moment_loses_no_row(client):
    async def main():
        rng, taken = random.Random(0), []
        for step in range(150):
            if step % 2:
                client.put(numbered(step, 1), partition_id="p")
            take = asyncio.create_task(client.async_get_meta(["n"], 1, "p", task_name="t"))
            await asyncio.sleep(rng.random() / 2000 * (step % 3))
            if not step % 2:
                client.put(numbered(step, 1), partition_id="p")
            take.cancel()
            taken += [
                meta for meta in await asyncio.gather(take, return_exceptions=True) if isinstance(meta, tq.BatchMeta)
            ]
        return taken

    taken = asyncio.run(main())
    assert len(taken) < 150
    taken.append(client.get_meta(["n"], 150 - len(taken), "p", task_name="t"))
    assert sorted(client.get_data(tq.BatchMeta.concat(taken))["n"].tolist()) == list(range(150))


def test_an_exception_hands_the_rows_out_again_until_they_are_set_aside(store, client):
    client.put(numbered(0, 4), partition_id="p")
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), client.consume(["n"], 2, "p", "t", max_attempts=2) as (batch, _):
            assert batch["n"].tolist() == [0, 1]
            raise ZeroDivisionError

    async def rest():
        async with client.async_consume(["n"], 2, "p", "t") as (batch, _):
            assert store.admin.partition("p").tasks["t"].leased == 2
            return batch["n"].tolist()

    assert asyncio.run(rest()) == [2, 3]
    task = store.admin.partition("p").tasks["t"]
    assert (task.ready, task.leased, task.consumed, task.set_aside) == (0, 0, 2, 2)


def test_a_late_acknowledgement_raises(client):
    client.put(numbered(0, 2), partition_id="p")
    with pytest.raises(tq.LeaseLost), client.consume(["n"], 2, "p", "t"):
        client.reset_consumption("p")


def test_a_dead_readers_rows_come_back_even_if_its_child_lives_on(client):
    client.put(numbered(0, 2), partition_id="p")
    hold, release = os.pipe()

    def die_holding():
        os.close(release)
        with client.consume(["n"], 2, "p", "t"):
            if not os.fork():
                os.read(hold, 1)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)

    reader = fork.Process(target=die_holding)
    reader.start()
    eventually(lambda: reader.exitcode is not None)
    with client.consume(["n"], 2, "p", "t") as (batch, _):
        assert batch["n"].tolist() == [0, 1]
    os.close(release)
    os.close(hold)


def test_where_prefix_and_limit_select_by_tag(client):
    keys = [f"{'ab'[n % 2]}{n}" for n in range(6)]
    tags = [{"version": np.int64(n), "status": "done" if n else "failed"} for n in range(5)] + [{"version": "x"}]
    tq.kv_batch_put(keys, "p", numbered(0, 6), tags)
    fresh = {"status": "done", "version": {">=": 2}}
    assert list(tq.kv_list("p", where=fresh, prefix="a")["p"]) == ["a2", "a4"]
    assert list(tq.kv_list("p", where={"version": {"in": (1, "x")}}, limit=1)["p"]) == ["b1"]
    assert client.get_data(client.get_meta(["n"], 3, "p", task_name="t", where=fresh))["n"].tolist() == [2, 3, 4]
    tq.kv_clear(None, "p", where={"version": {"<": 2}})
    tq.kv_clear(["a2", "b3"], "p", where={"version": 3})
    assert list(tq.kv_list("p")["p"]) == ["a2", "a4", "b5"]
    with pytest.raises(ValueError, match="unknown operator"):
        tq.kv_list("p", where={"version": {"=>": 1}})


def test_kv_wait_returns_when_every_key_has_its_fields_and_tag(store):
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(tq.kv_wait, ["a", "b"], "p", ["x"], {"status": "done"})
        for key, fields, tag in (
            ("b", {"x": 1}, {"status": "done"}),
            ("a", {"x": 2}, None),
            ("a", None, {"status": "done"}),
        ):
            waiting(store)
            tq.kv_put(key, "p", fields, tag)
        assert (waiter.result().keys, waiter.result().fields) == (["a", "b"], ["x"])
    with pytest.raises(TimeoutError, match="'c'"):
        tq.kv_wait(["a", "c"], "p", timeout=0.05)


def test_automatic_clearing_waits_for_the_taker_to_read(store, client):
    client.configure_partition("p", clear_when_consumed_by=["t"])
    client.put(numbered(0, 4, width=8), partition_id="p")
    first, second = client.get_meta(["n", "blob"], 4, "p", task_name="t").chunk(2)
    client.get_data(second.select_fields(["n"]))
    assert client.get_data(first)["n"].tolist() == [0, 1]
    assert client.get_meta(["n"], 1, "p", mode="force_fetch").global_indexes == second.global_indexes


def test_every_row_is_acknowledged_once_and_no_group_split_while_consumers_are_killed(start_store, tmp_path):
    rows, group, rng = 100_000, 4, random.Random(1)
    store = start_store({"controller": {"sampler": {"name": "GRPOGroupNSampler", "n_samples_per_prompt": group}}})
    client = store.client
    client.configure_partition("p", max_bytes=80_000, clear_when_consumed_by=["t"])

    def produce(first):
        for at in range(first, first + rows // 4, 500):
            client.put(numbered(at, 500), partition_id="p")

    def consume():
        with open(tmp_path / str(os.getpid()), "wb", buffering=0) as log:
            while True:
                try:
                    with client.consume(["n"], 64, "p", "t", max_attempts=1000) as (batch, _):
                        log.write(f"had {batch['n'].tolist()}\n".encode())
                except tq.EndOfStream:
                    return
                log.write(b"acknowledged\n")

    def started(target, *args):
        process = fork.Process(target=target, args=args)
        process.start()
        return process

    producers, consumers, kills = (
        [started(produce, n * rows // 4) for n in range(4)],
        [started(consume) for _ in range(4)],
        0,
    )
    while any(producer.is_alive() for producer in producers):
        threading.Event().wait(rng.random() / 10)
        victim = consumers.pop(rng.randrange(4))
        victim.kill()
        victim.join()
        consumers.append(started(consume))
        kills += 1
    client.seal("p")
    for process in consumers:
        process.join()
    assert {process.exitcode for process in producers + consumers} == {0} and kills >= 3

    had, acknowledged = set(), Counter()
    for log in tmp_path.iterdir():
        for line in log.read_text().split("\n")[:-1]:
            if line.startswith("had"):
                batch = np.array(line[5:-1].split(","), int).reshape(-1, group)
                assert (batch == batch[:, :1] // group * group + np.arange(group)).all()
                had.update(batch.ravel().tolist())
            else:
                acknowledged.update(batch.ravel().tolist())
    # A consumer killed between its acknowledgement and its log leaves one batch that only the store saw finish.
    assert len(had) == rows and max(acknowledged.values()) == 1 and len(acknowledged) >= rows - 64 * kills
    assert store.admin.partition("p").rows == 0
