"""Savings that no result shows. Each test counts the work, in requests or in bytes, and times nothing."""

import asyncio
import tracemalloc

import torch
from support import eventually, numbered
from tensordict import TensorDict

import transfer_queue as tq


def journal_bytes(store):
    return store.admin.status().controller.journal_bytes


def restart_controller(store):
    store.kill("controller")
    store.start("controller")


def test_a_snapshot_replaces_a_journal_of_large_changes(start_store):
    store = start_store()
    text = "x" * 500_000
    for version in range(100):
        tq.kv_put("key", "p", tag={"version": version, "text": text})
    eventually(lambda: journal_bytes(store) < 50 * len(text), seconds=10)
    assert sum(path.stat().st_size for path in store.folder("controller").glob("journal*")) < 50 * len(text)
    restart_controller(store)
    assert tq.kv_list("p")["p"] == {"key": {"version": 99, "text": text}}


def test_a_snapshot_replaces_a_journal_of_many_changes(start_store):
    store = start_store()
    longest = 0
    version = 0
    while (length := journal_bytes(store)) >= longest:
        assert version < 40_000, "the journal only grows"
        longest = length
        for _ in range(500):
            version += 1
            tq.kv_put("key", "p", tag={"version": version})
    restart_controller(store)
    assert tq.kv_list("p")["p"] == {"key": {"version": version}}


def test_a_take_does_not_go_through_all_the_rows(start_store, tmp_path):
    """To go through a million rows, numpy needs at least a byte for each. So this counts the bytes allocated."""
    rows = 1_000_000
    report = tmp_path / "allocated"

    class Probe(tq.BaseSampler):
        """A sampler runs in the controller's process. This one reports the most allocated there since its last call."""

        def sample(self, ready_indexes, batch_size, *args, **kwargs):
            report.write_text(str(tracemalloc.get_traced_memory()[1]))
            tracemalloc.stop()
            tracemalloc.start()
            return ready_indexes[:batch_size], ready_indexes[:batch_size]

    client = start_store({"controller": {"samplers": {"probe": Probe}}}).client
    client.put(numbered(0, 100), partition_id="probes")

    def allocated():
        client.get_meta(["n"], 1, "probes", task_name="probe")
        return int(report.read_text())

    def add_rows(count):
        client.put(TensorDict({"x": torch.zeros(count, dtype=torch.uint8)}, [count]), partition_id="p")

    add_rows(rows)
    allocated()
    client.get_meta(["x"], 4, "p", task_name="train")
    allocated()
    client.check_consumption_status("train", "p")
    assert allocated() > rows  # this does go through them, and the probe sees that

    costs = []
    for _ in range(10):
        add_rows(1)
        allocated()
        assert client.get_meta(["x"], 4, "p", task_name="train").size == 4
        costs.append(allocated())
    # The least, because a snapshot or the growth of an array may fall in any one round.
    assert min(costs) < rows / 4


def test_small_puts_in_flight_together_share_their_requests(store):
    keys = [f"key-{number}" for number in range(200)]

    async def put_all():
        return await asyncio.gather(*(tq.async_kv_put(key, "p", {"name": key}) for key in keys))

    before = store.admin.status().counters["requests"]
    metas = asyncio.run(put_all())
    requests = store.admin.status().counters["requests"] - before
    assert requests < len(keys) / 4
    assert [meta.keys for meta in metas] == [[key] for key in keys]
    assert list(tq.kv_batch_get(keys, "p")["name"]) == keys
