"""StreamingDataset, StreamingDataLoader and ShardedLoader."""

import itertools
import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support import eventually, numbered
from tensordict import NonTensorStack

import transfer_queue as tq
from transfer_queue.dataloader.streaming_dataset import default_fetch_batch_fn


def fill(client, seal=True, **sizes):
    """Each source's numbers start at a thousand times its position."""
    for position, (name, rows) in enumerate(sizes.items()):
        client.put(numbered(1000 * position, rows), partition_id=name)
        if seal:
            client.seal(name)


def numbers(pairs):
    return [batch["n"].tolist() for batch, _ in pairs]


def dataset(fields=("n",), batch=4, micro=2, rank=0, **options):
    return tq.StreamingDataset(tq.init(), batch, micro, list(fields), "p", "t", rank, **options)


def test_a_dataset_yields_micro_batches_keeps_its_place_and_replays(client):
    fill(client, seal=False, p=8, q=4)
    loader = tq.StreamingDataLoader(dataset(micro=3, should_check_consumption_status=True))
    assert numbers(itertools.islice(loader, 1)) == [[0, 1, 2]]
    rest = list(loader)
    assert numbers(rest) == [[3], [4, 5, 6], [7]] and [meta.size for _, meta in rest] == [1, 3, 1]
    loader.reset()
    assert len(numbers(loader)) == 4 and len(loader.get_buffer()) == 2
    loader.step("q")
    assert numbers(loader) == [[1000, 1001, 1002], [1003]]


def test_micro_batches_of_jagged_fields_still_multiply(client):
    batch, rows = numbered(0, 4), [torch.arange(n + 1.0) for n in range(4)]
    for name in "ab":
        batch[name] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    batch["text"] = NonTensorStack(*"wxyz")
    client.put(batch, partition_id="p")
    client.seal("p")
    _, (second, _) = dataset(["a", "b", "text"])
    assert (second["a"] * second["b"]).to_padded_tensor(0).tolist() == [[0, 1, 4, 0], [0, 1, 4, 9]]
    assert list(second["text"]) == ["y", "z"]


def test_a_dataset_waits_through_idle_time_and_ends_at_the_seal(start_store):
    store = start_store({"client": {"timeout": 0.1}})
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(numbers, dataset(micro=4))
        requests = store.admin.status().counters["requests"]
        eventually(
            lambda: store.admin.status().controller.uptime > 2 and store.admin.status().counters["requests"] > requests
        )
        store.client.put(numbered(0, 6), partition_id="p", timeout=20)
        store.client.seal("p", timeout=20)
        assert reading.result() == [[0, 1, 2, 3], [4, 5]]


@pytest.mark.parametrize("sampler", ["SequentialSampler", "RankAwareSampler"])
def test_dataloader_workers_get_each_row_once(start_store, sampler):
    fill(start_store({"controller": {"sampler": sampler}}).client, seal=False, p=40)
    loader = tq.StreamingDataLoader(dataset(should_check_consumption_status=True), num_workers=2)
    first = numbers(itertools.islice(loader, 3)) + numbers(loader)
    assert sorted(itertools.chain(*first)) == list(range(40))
    loader.reset()
    assert numbers(loader) == first
    fill(tq.get_client(), q=4)
    loader.step("q")
    assert numbers(loader) == [[0, 1], [2, 3]]


def test_jagged_batches_from_spawned_workers_replay_and_hold_no_descriptors(client):
    batch = numbered(0, 100)
    for name in "ab":
        batch[name] = torch.nested.as_nested_tensor([torch.ones(n % 3 + 1) for n in range(100)], layout=torch.jagged)
    client.put(batch, partition_id="p")
    client.seal("p")
    loader = tq.StreamingDataLoader(dataset(["a", "b"]), num_workers=1, multiprocessing_context="spawn")
    before = psutil.Process().num_fds()
    for _ in range(2):
        assert sum((batch["a"] * batch["b"]).values().sum() for batch, _ in loader) == 199
        loader.reset()
    assert psutil.Process().num_fds() < before + 40


@pytest.mark.parametrize("hook", [None, default_fetch_batch_fn])
def test_a_dataset_ends_when_it_has_consumed_rows_that_clear_themselves(start_store, hook):
    client = start_store({"controller": {"polling_mode": True}}).client
    client.configure_partition("p", clear_when_consumed_by=["t"])
    fill(client, seal=False, p=8)
    assert len(numbers(dataset(should_check_consumption_status=True, fetch_batch_fn=hook))) == 4


def test_a_second_process_of_a_rank_gets_the_same_batches(start_store):
    fill(start_store({"controller": {"sampler": "RankAwareSampler", "polling_mode": True}}).client, seal=False, p=8)
    assert (
        numbers(dataset(should_check_consumption_status=True))
        == numbers(dataset(should_check_consumption_status=True))
        != []
    )


def test_hooks_get_their_keywords_and_their_batch_is_opaque(client):
    calls = []

    def fetch(**keywords):
        calls.append(keywords)
        return (None, None) if len(calls) == 1 else ("opaque", keywords["batch_index"])

    hooked = dataset(
        rank=3, fetch_batch_fn=fetch, process_batch_fn=lambda b, m, micro_batch_size: [(b, m)] * micro_batch_size
    )
    assert list(itertools.islice(hooked, 3)) == [("opaque", 0), ("opaque", 0), ("opaque", 1)]
    assert [call["batch_index"] for call in calls] == [0, 0, 1]
    assert calls[0]["sampling_config"] == {"dp_rank": 3, "task_name": "t", "partition_id": "p"}


def sharded(sources="ab", rank=0, world=2, batch=2, **options):
    return tq.ShardedLoader(list(sources), ["n"], batch, "t", rank, world, **options)


def real_rows(pairs):
    return [
        n for batch, meta in pairs for n, repeat in zip(batch["n"].tolist(), meta.extra_info["repeated"]) if not repeat
    ]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_ranks_get_disjoint_rows_and_equal_steps_from_the_same_sources(client, prefetch):
    fill(client, a=11, b=5)
    loaders = [sharded(rank=rank, prefetch=prefetch) for rank in range(2)]
    assert [len(loader) for loader in loaders] == [5, 5]
    first, second = map(list, loaders)
    assert (
        [meta.extra_info["source"] for _, meta in first]
        == [meta.extra_info["source"] for _, meta in second]
        == list("ababa")
    )
    assert sorted(real_rows(first + second)) == [*range(11), *range(1000, 1005)]
    assert {len(batch) for batch, _ in first + second} == {2}
    assert client.check_consumption_status("t", "a") and list(loaders[0]) == []
    client.reset_consumption("b")
    assert len(loaders[0]) == len(list(loaders[0])) == 2


def test_a_dropped_tail_is_left_unconsumed(store, client):
    fill(client, a=11)
    assert [len(list(sharded("a", rank, tail="drop"))) for rank in range(2)] == [2, 2]
    assert client.get_data(client.get_meta(["n"], 3, "a", task_name="t"))["n"].tolist() == [8, 9, 10]


def test_weights_set_the_mix(client):
    fill(client, a=30, b=30)
    sources = [meta.extra_info["source"] for _, meta in itertools.islice(sharded(world=1, weights=[3, 1]), 12)]
    assert sources.count("a") == 9


def test_cycling_starts_new_passes(client):
    fill(client, a=4)
    assert numbers(itertools.islice(sharded("a", world=1, cycle=True), 5)) == [[0, 1], [2, 3]] * 2 + [[0, 1]]


def test_a_new_loader_carries_on_with_what_was_not_acknowledged_at_any_world_size(client):
    fill(client, a=12)
    for batch, _ in sharded("a", world=1):
        if 4 in batch["n"]:
            break
    assert sorted(real_rows(pair for rank in range(2) for pair in sharded("a", rank))) == list(range(4, 12))


def test_a_saved_position_replays_what_came_after_it(client):
    fill(client, a=10)
    loader = sharded("a", world=1)
    for step, _ in enumerate(loader):
        assert len(loader) == 5
        state = json.loads(json.dumps(loader.state_dict())) if step == 1 else locals().get("state")
    resumed = sharded("a", world=1)
    resumed.load_state_dict(state)
    assert numbers(resumed) == [[4, 5], [6, 7], [8, 9]]


def test_a_loader_follows_sources_that_are_still_being_written(store, client):
    loader = sharded("a", world=1)
    with pytest.raises(TypeError, match="sealed"):
        len(loader)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(real_rows, loader)
        for first in (0, 3, 6):
            eventually(lambda: store.admin.status().waiting_readers)
            client.put(numbered(first, 3), partition_id="a")
        client.seal("a")
        assert reading.result() == list(range(9))


def test_a_rank_finishes_after_a_faster_one_has_moved_on(client):
    fill(client, a=4, b=4)
    for finish in (client.reset_consumption, client.clear_partition):
        fast, slow = (iter(sharded("a", rank, prefetch=0)) for rank in range(2))
        assert numbers([next(slow), *fast]) == [[2, 3], [0, 1]]
        finish("a")
        assert list(slow) == []


def test_one_task_has_loaders_over_different_sources_at_once(client):
    fill(client, a=4, b=4)
    pairs = zip(sharded("a", world=1, prefetch=0), sharded("b", world=1, prefetch=0), strict=True)
    assert list(map(numbers, pairs)) == [[[0, 1], [1000, 1001]], [[2, 3], [1002, 1003]]]


def test_processes_that_share_a_rank_get_the_same_steps(client):
    fill(client, a=4)
    pairs = zip(*(sharded("a", world=1, prefetch=0) for _ in range(2)), strict=True)
    assert list(map(numbers, pairs)) == [[[0, 1]] * 2, [[2, 3]] * 2] and client.check_consumption_status("t", "a")


def test_rows_held_by_a_replaced_loader_are_not_skipped(client):
    fill(client, a=8)
    old = iter(sharded("a", world=1, prefetch=0))
    next(old)
    assert real_rows(sharded("a", world=1, batch=4)) == list(range(8))


@pytest.mark.parametrize("cycle", [False, True])
def test_a_saved_position_holds_at_another_batch_size(client, cycle):
    fill(client, a=10)
    loader = sharded("a", world=1, cycle=cycle)
    states = [loader.state_dict() for _ in itertools.islice(loader, 5)]
    resumed = sharded("a", world=1, batch=3, cycle=cycle)
    assert len(resumed) < 4
    resumed.load_state_dict(states[0])
    assert real_rows(itertools.islice(resumed, 7)) == [*range(2, 10), *(range(10) if cycle else ())]


@pytest.mark.parametrize("seed", range(8))
def test_any_series_of_resumes_at_other_sizes_trains_on_each_row_once(client, seed):
    fill(client, a=31, b=10)
    rng, state, trained, ended = random.Random(seed), None, [], False
    while not ended:
        world, batch, unsaved = rng.randint(1, 3), rng.randint(1, 3), []
        loaders = [sharded(rank=rank, world=world, batch=batch, prefetch=rng.choice([0, 2])) for rank in range(world)]
        fresh = loaders[0].state_dict()
        state = state or fresh
        for loader in loaders:
            loader.load_state_dict(state)
        steps = zip(*loaders, strict=True)
        for _ in range(rng.randint(1, 4)):
            ended = (step := next(steps, None)) is None
            unsaved += real_rows(step or ())
            if ended or rng.random() < 0.5:
                state, trained, unsaved = loaders[0].state_dict(), trained + unsaved, []
        for loader in loaders:
            loader.close()
    assert sorted(trained) == [*range(31), *range(1000, 1010)]


def test_a_rank_stays_in_step_when_the_rows_to_borrow_have_cleared_themselves(client):
    client.configure_partition("a", clear_when_consumed_by=["t"])
    fill(client, a=5)
    first, second = (list(sharded("a", rank)) for rank in range(2))
    assert len(first) == len(second) == 2 and sorted(real_rows(first + second)) == list(range(5))


def test_a_loader_waits_for_a_later_source_when_an_earlier_one_is_cleared(client):
    fill(client, a=2)
    steps = iter(sharded(world=1, prefetch=0))
    next(steps)
    client.clear_partition("a")
    fill(client, b=2)
    assert [meta.extra_info["source"] for _, meta in steps] == ["b"]


def test_a_new_loader_gets_past_a_step_whose_rows_were_lost(start_store):
    store = start_store(num_data_storage_units=1)
    fill(store.client, seal=False, a=2)
    next(iter(sharded("a", world=1, prefetch=0)))
    store.destroy("unit-0")
    store.start("unit-0")
    store.client.put(numbered(2, 2), partition_id="a")
    store.client.seal("a")
    with pytest.warns(UserWarning, match="2 were lost"):
        assert real_rows(sharded("a", world=1)) == [2, 3]


def test_a_prefetch_that_times_out_while_the_consumer_is_busy_is_no_error(client):
    fill(client, seal=False, a=2)
    steps = iter(sharded("a", world=1, timeout=0.1))
    next(steps)
    time.sleep(0.4)
    client.put(numbered(2, 2), partition_id="a")
    client.seal("a")
    assert numbers(steps) == [[2, 3]]


def test_a_background_error_reaches_the_consumer(client):
    fill(client, seal=False, a=3)
    with pytest.raises(TimeoutError, match="wants 2 rows"):
        list(sharded("a", world=1, timeout=0.2))


@pytest.mark.parametrize("options", [{"rank": 2}, {"batch": 0}, {"weights": [1]}, {"tail": "keep"}, {"sources": "aa"}])
def test_bad_settings_fail_at_once(options):
    with pytest.raises(ValueError):
        sharded(**options)


EXITS_DURING_A_READ = """
import asyncio, sys, threading, time, torch, transfer_queue as tq

decoding = threading.Event()

def busy_in_torch():
    sys.modules["__main__"].decoding.set()  # not as a global, which would be pickled with the function
    until = time.monotonic() + 1
    while time.monotonic() < until:
        torch.ones(200, 200).sum()

class SlowToDecode:
    def __reduce__(self):
        return busy_in_torch, ()

async def leave_a_get_running():
    task = asyncio.create_task(client.async_get_data(meta))
    await asyncio.to_thread(decoding.wait)

tq.init()
client = tq.get_client()
meta = client.put({"x": ["quick", SlowToDecode()]}, partition_id="p")
if sys.argv[1] == "prefetch":
    steps = iter(tq.ShardedLoader("p", ["x"], 1, "t", 0, 1))
    next(steps)
    decoding.wait()
else:
    asyncio.run(leave_a_get_running())
"""


@pytest.mark.parametrize("reader", ["prefetch", "async"])
def test_a_program_that_ends_while_a_background_read_is_in_torch_exits_cleanly(client, reader):
    ended = subprocess.run([sys.executable, "-c", EXITS_DURING_A_READ, reader], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


TRAINER = """
import json, os, sys, torch, torch.distributed as dist, transfer_queue as tq
folder, rank = sys.argv[1], int(sys.argv[2])
tq.init()
dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
loader = tq.ShardedLoader(["a", "b"], ["n"], 4, "t", rank, 2)
resuming, trained = os.path.exists(f"{folder}/state"), []
if resuming:
    loader.load_state_dict(json.load(open(f"{folder}/state")))
for step, (batch, meta) in enumerate(loader):
    model(batch["n"].float()[:, None]).sum().backward()
    if resuming or step <= 2:
        print(*(n for n, again in zip(batch["n"].tolist(), meta.extra_info["repeated"]) if not again), flush=True)
    if not resuming and step == 2 and rank == 0:
        with open(f"{folder}/state", "w") as file:
            json.dump(loader.state_dict(), file)
    if not resuming and step == 4:  # the work since the saved state is lost
        dist.barrier()
        os._exit(0)
dist.barrier()  # or a rank that leaves first breaks the other's last reduction
dist.destroy_process_group()
"""


def test_two_gloo_ranks_train_over_uneven_sources_and_resume_without_skipping_a_row(client, tmp_path, monkeypatch):
    fill(client, a=53, b=9)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    trained = []
    for _ in ("crashes", "resumes"):
        (tmp_path / "meet").unlink(missing_ok=True)
        commands = ([sys.executable, "-c", TRAINER, tmp_path, str(rank)] for rank in range(2))
        ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        trained += [int(n) for rank in ranks for n in rank.communicate()[0].split()]
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert sorted(trained) == [*range(53), *range(1000, 1009)]
    assert client.check_consumption_status("t", "a") and client.check_consumption_status("t", "b")
