"""A large result maps the arena, and is still the caller's own memory."""

import errno
import gc
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from support import eventually
from support.arenas import arena_bytes, arena_files, mapped_share, private_mappings
from tensordict import TensorDict

import transfer_queue as tq
from transfer_queue.client import mapped_reads
from transfer_queue.runtime import libc, range_locks

MIB = 1 << 20

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(1 << 62, size=shape)


def put(partition, values):
    return tq.get_client().put(TensorDict({"x": torch.from_numpy(values)}, [len(values)]), partition_id=partition)


def get(meta):
    return tq.get_client().get_data(meta, layout="auto")["x"]


def used(store):
    return sum(unit.used for unit in store.admin.status().units)


class Fork:
    """A child that keeps the results that its parent had, and checks them when it is told to end."""

    def __init__(self, held):
        self._go = multiprocessing.get_context("fork").Event()
        self._child = multiprocessing.get_context("fork").Process(target=self._keep, args=[list(held)], daemon=True)
        self._child.start()

    def _keep(self, held):
        self._go.wait()
        are_unchanged = all(np.array_equal(result, expected) for result, expected in held)
        for result, _ in held:
            np.asarray(result)[...] = -1  # The parent must not see this.
        os._exit(int(not are_unchanged))

    def end(self):
        self._go.set()
        self._child.join()
        assert self._child.exitcode == 0, "a result changed in a forked child"


class Reader:
    """Does random things to a store and to the results that it has read, and knows what each should hold."""

    def __init__(self, store, seed):
        self.store = store
        self.random = random.Random(seed)
        self.rows = {}  # by key
        self.batches = {}  # the keys of each put
        self.held = []  # each result, with a copy of it
        self.forks = []
        self.mapped = 0

    def write(self):
        """Adds rows, or overwrites them."""
        name = self.random.randrange(8)
        width = (16 << 10, 16_002, 40_000, 70_000)[name % 4]
        keys = [f"{name}-{row}" for row in range(16)]
        values = noise(self.random.getrandbits(32), len(keys), width)
        batch = {"odd": torch.zeros(len(keys), 3, dtype=torch.uint8), "x": torch.from_numpy(values)}
        tq.kv_batch_put(keys, "p", TensorDict(batch, [len(keys)]))
        self.rows.update(zip(keys, values))
        self.batches[name] = keys
        self.read(keys)

    def read(self, keys=None):
        keys = keys or self.random.choice([*self.batches.values(), []])
        if not keys:
            return
        keys = keys[self.random.randrange(4) :] or keys
        result = tq.kv_batch_get(keys, "p", "x")["x"].values()
        assert np.array_equal(result, np.concatenate([self.rows[key] for key in keys]))
        self.mapped += mapped_share(result) > 0
        first = self.random.randrange(len(result))
        kept = self.random.choice([result, result[first:], result.numpy(), result.numpy()[first::7]])
        self.held.append((kept, np.asarray(kept).copy()))
        if len(self.held) > 6:
            self.drop()

    def drop(self):
        if self.held:
            self.held.pop(self.random.randrange(len(self.held)))

    def scribble(self):
        for result, expected in self.random.sample(self.held, min(2, len(self.held))):
            part = slice(self.random.randrange(len(result)), None, 1000)
            result[part] = 7
            expected[part] = 7

    def clear(self):
        """Clears all of a put, or most of it, which has the store compact the rest."""
        name = self.random.randrange(8)
        keys = self.batches.pop(name, [])
        if keys:
            survivors = self.random.choice([0, 3])
            tq.kv_clear(keys[survivors:] or keys, "p")
            if 0 < survivors < len(keys):
                self.batches[name] = keys[:survivors]

    def fork(self):
        self.forks.append(Fork(self.held))
        self.drop()
        self.drop()
        if len(self.forks) > 1:
            self.forks.pop(0).end()

    def close(self):
        tq.close()
        tq.init()

    def kill(self):
        name = self.random.choice(["unit-0", "unit-1"])
        self.store.kill(name)
        self.store.start(name)

    def check(self):
        assert all(np.array_equal(result, expected) for result, expected in self.held), "a result changed"


@pytest.mark.parametrize(("seed", "spills"), [(0, False), (1, True)])
def test_no_result_ever_changes_and_writing_to_one_changes_nothing_else(start_store, tmp_path, seed, spills):
    storage = {"keep_warm": 0}
    if spills:
        storage = {"memory_per_host": "32MiB", "ssd_offload": {"enabled": True, "path": str(tmp_path)}}
    reader = Reader(start_store(**storage), seed)
    steps = [reader.write] * 12 + [reader.read, reader.clear, reader.scribble] * 6 + [reader.drop, reader.fork] * 2
    steps = [*steps, reader.close, reader.kill] * 2
    reader.random.shuffle(steps)
    for step in steps:
        step()
        reader.check()
    for keys in list(reader.batches.values()):
        reader.read(keys)
    for fork in reader.forks:
        fork.end()
    reader.check()
    assert reader.mapped >= 10
    assert spills == any(unit.spilled for unit in reader.store.admin.status().units)


def test_a_field_is_mapped_across_extents_units_and_puts_and_whatever_does_not_fit_is_copied(store):
    values = noise(0, 24, 64 << 10)
    whole = put("p", values)
    joined = tq.BatchMeta.concat([put("p", values[:3]), put("p", values[3:])], validate=False)
    for meta, expected in [(whole, values), (whole[5:], values[5:]), (whole[7], values[7:8]), (joined, values)]:
        result = get(meta)
        assert np.array_equal(result, expected)
        assert mapped_share(result) == (result.nbytes >= MIB)

    # The same row twice is two memories.
    twice = get(whole.select_samples([0, 1, 0, 1]))
    twice[0] = 0
    assert mapped_share(twice) == 1 and np.array_equal(twice[2], values[0])

    # A small extent, and a put that lies differently in its pages, are copied in beside the mapped pieces.
    values = noise(1, 42, 12_802)
    metas = [put("q", values[:41]), put("q", values[41:])]
    result = get(tq.BatchMeta.concat(metas, validate=False))
    assert np.array_equal(result, values) and 0.9 < mapped_share(result) < 1

    assert mapped_share(get(metas[0].select_samples(list(range(40, -1, -1))))) == 0


def test_tensors_inside_objects_are_mapped_too(client):
    images = [{"pixels": torch.rand(3, 99, 101 + row), "name": "x" * row} for row in range(12)]
    rows = client.get_data(client.put({"image": images}, partition_id="p"))["image"]
    for row, image in zip(rows, images, strict=True):
        assert torch.equal(row["pixels"], image["pixels"])
        assert mapped_share(row["pixels"]) == 1


def test_scattered_rows_are_copied_and_so_keep_no_locks_and_leave_no_gaps(store):
    values = noise(0, 256, 8 << 10)
    meta = put("p", values)
    for rows in (list(range(0, 256, 8)), random.Random(0).sample(range(256), 64)):
        result = get(meta.select_samples(rows))
        assert np.array_equal(result, values[rows])
        assert mapped_share(result) == 0


def test_results_of_clients_that_have_closed_share_their_descriptors(store):
    meta = put("p", noise(0, 2, 128 << 10))
    kept = []
    counts = []
    for _ in range(12):
        tq.close()
        tq.init()
        kept.append(get(meta))
        gc.collect()
        counts.append(len(os.listdir("/proc/self/fd")))
    assert mapped_share(kept[-1]) == 1
    assert counts[-1] - counts[1] < 10


def test_ten_times_the_budget_in_results_blocks_no_put_and_returns_when_they_are_dropped(start_store):
    store = start_store(memory_per_host="32MiB", keep_warm=0)
    results = []
    for number in range(40):
        meta = store.client.put(TensorDict({"x": torch.full((8, MIB // 8), number)}, [8]), partition_id="p", timeout=10)
        results.append(get(meta))
        store.client.clear_samples(meta)
    assert all(mapped_share(result) == 1 and (result == number).all() for number, result in enumerate(results))
    eventually(lambda: not used(store))
    assert arena_bytes(store) >= 320 * MIB
    results.clear()
    eventually(lambda: arena_bytes(store) == 0)


def test_a_result_keeps_only_the_pages_that_it_shows_even_after_its_deployment(start_store):
    store = start_store(num_data_storage_units=1, keep_warm=0)
    values = noise(0, 16, MIB // 8)
    meta = put("p", values)
    first = get(meta[1])
    second = get(meta[9:11])
    store.client.clear_partition("p")
    eventually(lambda: arena_bytes(store) == 3 * MIB)

    put("p", values)
    (path,) = arena_files(store.processes["unit-0"])
    with open(path) as arena:
        tq.close()
        store.destroy("unit-0")
        assert np.array_equal(second, values[9:11])
        del second
        eventually(lambda: os.fstat(arena.fileno()).st_blocks * 512 == MIB)
    assert np.array_equal(first, values[1:2])


def refuse(*_):
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


@pytest.mark.parametrize("lack", ["locks", "locks, from now on", "a mapping", "room for mappings"])
def test_a_get_copies_when_it_cannot_map(store, monkeypatch, lack):
    values = noise(0, 3, MIB // 2)
    if lack == "locks":
        monkeypatch.setattr(range_locks, "lock", refuse)
    meta = put("p", values)
    gc.collect()
    before = private_mappings()
    if lack == "locks, from now on":
        monkeypatch.setattr(range_locks, "lock", refuse)
    elif lack == "a mapping":
        get(meta[0])
        calls = iter([libc.map_at, libc.map_at, refuse, refuse])  # The blank pages, and one piece.
        monkeypatch.setattr(libc, "map_at", lambda *arguments: next(calls)(*arguments))
    elif lack == "room for mappings":
        monkeypatch.setattr(mapped_reads, "_most_mappings", lambda: 5)
    result = get(meta)
    assert np.array_equal(result, values) and private_mappings() == before


@pytest.mark.parametrize("lack", ["libc.collapse = lambda *_: False", "range_locks.are_available = lambda _: False"])
def test_a_unit_does_without_huge_pages_or_locks(start_store, lack):
    # This runs in place of the unit's `python -m MODULE`.
    program = f"from transfer_queue.runtime import libc, range_locks; {lack}; import runpy, sys; "
    program += "runpy.run_module(sys.argv[-1], run_name='__main__')"
    prefix = ["sh", "-c", 'exec "$1" -c "$0" "$3"', program]
    store = start_store(hosts=[("127.0.0.1", prefix)], num_data_storage_units=1)
    values = noise(0, 3, MIB // 2)
    result = get(put("p", values))
    assert mapped_share(result) == ("collapse" in lack)
    store.client.clear_partition("p")
    eventually(lambda: not used(store))
    put("p", noise(1, 3, MIB // 2))
    assert np.array_equal(result, values)
