"""The client's calls, and sharing one client."""

import asyncio
import concurrent.futures
import inspect
import multiprocessing
import pickle
import threading

import numpy as np
import psutil
import pytest
import torch
from support import eventually, intact, numbered
from support.calls import Calls
from tensordict import TensorDict

import transfer_queue as tq


@pytest.fixture(params=["blocking", "async"])
def calls(request, client):
    return Calls(client, request.param)


def listing(calls, partition="p", fields=("n",)):
    return calls.get_meta(list(fields), 1, partition, mode="force_fetch")


def test_both_forms_of_a_call_have_one_signature():
    for owner in tq, tq.TransferQueueClient:
        names = [name for name in dir(owner) if name.startswith("async_")]
        assert len(names) >= 7
        for name in names:
            assert inspect.signature(getattr(owner, name)) == inspect.signature(getattr(owner, name[6:]))


# Writing


def test_a_put_adds_consecutive_rows_and_describes_them(calls):
    meta = calls.put(TensorDict({"x": torch.ones(3, 2), "n": torch.arange(3)}, [3]), partition_id="p")
    first = meta.global_indexes[0]
    assert meta.global_indexes == [first, first + 1, first + 2] and meta.partition_ids == ["p"] * 3
    assert meta.is_ready and meta.field_names == ["n", "x"]
    assert meta.get_dtypes("n") == [torch.int64] * 3 and meta.get_shapes("x") == [(2,)] * 3


def test_a_put_with_metadata_adds_and_replaces_fields_and_updates_that_metadata(calls):
    meta = calls.put(numbered(0, 3), partition_id="p")
    some = meta.select_samples([2, 0])
    assert calls.put({"n": torch.tensor([20, 10]), "text": ["c", "a"]}, some, partition_id="ignored") is some
    assert some.field_names == ["n", "text"] and calls.get_data(some).get("text").tolist() == ["c", "a"]
    assert calls.get_data(meta)["n"].tolist() == [10, 1, 20] and calls.get_partition_list() == ["p"]


def test_the_data_parser_runs_in_the_writer_on_a_dict_of_its_own(calls):
    data, seen = numbered(0, 2), []

    def parse(columns):
        seen.append(type(columns))
        columns["double"] = columns.pop("n") * 2
        return columns

    assert calls.get_data(calls.put(data, partition_id="p", data_parser=parse))["double"].tolist() == [0, 2]
    assert seen == [dict] and list(data.keys()) == ["n"]


def test_the_schema_says_whether_the_partitions_whole_column_is_nested(calls):
    calls.put({"x": torch.ones(1, 2), "text": ["a"]}, partition_id="p")
    assert not listing(calls, fields=["x"]).field_schema["x"]["is_nested"]
    calls.put({"x": torch.ones(1, 3), "text": ["b"]}, partition_id="p")
    fields = calls.get_meta(["x", "text"], 1, "p", task_name="t").samples[0].fields
    assert dict(fields["x"]) == {"dtype": torch.float32, "shape": (2,), "is_nested": True, "is_non_tensor": False}
    assert fields["text"]["is_non_tensor"] and fields["text"]["dtype"] is None


def test_metadata_may_span_partitions(calls):
    metas = [calls.put(numbered(first, 2, width=8 + first), partition_id=p) for first, p in ((0, "p"), (8, "q"))]
    mixed = tq.BatchMeta.concat(metas).select_samples([2, 0, 3, 1])
    mixed.update_custom_meta([{"at": at} for at in range(4)])
    calls.put({"at": torch.arange(4)}, mixed)
    got = calls.get_data(mixed)
    assert got["n"].tolist() == [8, 0, 9, 1] and got["blob"].offsets().diff().tolist() == [2, 1, 2, 1]
    assert calls.get_data(meta := listing(calls, "q", ["at"]))["at"].tolist() == [0, 2]
    assert meta.custom_meta == [{"at": 0}, {"at": 2}]
    calls.clear_samples(mixed[:2])
    assert (listing(calls).size, listing(calls, "q").size) == (1, 1)


# Taking


def test_a_task_gets_each_ready_row_once(calls):
    meta = calls.put(numbered(0, 4), partition_id="p")
    calls.put({"r": torch.ones(2)}, meta.select_samples([3, 1]))
    assert calls.get_data(calls.get_meta(["n", "r"], 2, "p", task_name="a"))["n"].tolist() == [1, 3]
    assert calls.get_data(calls.get_meta(["n"], np.int64(2), "p", task_name="a"))["n"].tolist() == [0, 2]
    assert calls.get_meta(["n", "n"], 4, "p", task_name="b").field_names == ["n"]


def test_a_take_that_times_out_says_how_many_rows_lack_which_field(calls):
    calls.put({"reward": torch.ones(1)}, calls.put(numbered(0, 4), partition_id="p")[0])
    with pytest.raises(TimeoutError, match=r"3 (rows )?lack.*reward") as caught:
        calls.get_meta(["n", "reward"], 2, "p", task_name="t", timeout=0.05)
    assert isinstance(caught.value, RuntimeError) and not calls.get_consumption_status("t", "p")[1].any()


def test_polling_mode_returns_an_empty_meta_at_once(start_store):
    client = start_store({"controller": {"polling_mode": True}}).client
    client.put(numbered(0, 1), partition_id="p")
    for partition in "pq":
        meta = client.get_meta(["n"], 2, partition, task_name="t")
        assert meta.size == 0 and len(client.get_data(meta)) == 0


def test_force_fetch_lists_all_rows_and_consumes_none(calls):
    calls.put({"r": torch.ones(1)}, calls.put(numbered(0, 3), partition_id="p")[1])
    meta = calls.get_meta(["n", "r"], 1, "p", mode="force_fetch", task_name="t")
    assert meta.production_status.tolist() == [0, 1, 0] and not meta.is_ready
    with pytest.raises(tq.StorageKeyNotFoundError, match="'r'"):
        calls.get_data(meta)
    assert calls.get_meta(["n"], 3, "p", task_name="t").size == 3


def test_insert_reserves_rows_that_a_put_fills(calls):
    meta = calls.get_meta(["n"], 2, "p", mode="insert")
    assert (meta.size, meta.field_names, meta.is_ready) == (2, ["n"], False)
    assert calls.put(numbered(5, 2), meta).is_ready
    assert calls.get_data(calls.get_meta(["n"], 2, "p", task_name="t"))["n"].tolist() == [5, 6]


def test_statuses_have_a_line_per_row_and_a_column_per_field(calls):
    meta = calls.put(numbered(0, 2), partition_id="p")
    calls.put({"r": torch.ones(1)}, meta[1])
    ids, status = calls.get_production_status(["r", "n"], "p")
    assert ids.tolist() == meta.global_indexes and status.tolist() == [[0, 1], [1, 1]]
    assert (calls.check_production_status(["n"], "p"), calls.check_production_status(["r"], "p")) == (True, False)
    calls.get_meta(["r"], 1, "p", task_name="t")
    assert calls.get_consumption_status("t", "p")[1].tolist() == [0, 1]
    assert calls.check_consumption_status("t", "p") is False
    calls.get_meta(["n"], 1, "p", task_name="t")
    assert calls.check_consumption_status("t", "p") is True


def test_statuses_of_what_is_unknown_or_empty(calls):
    meta = calls.put(numbered(0, 2), partition_id="p")
    assert calls.get_production_status(["unknown"], "p") == calls.get_production_status(["n"], "q") == (None, None)
    assert calls.get_consumption_status("t", "q") == (None, None)
    calls.clear_samples(meta)
    for partition in "pq":
        assert (
            calls.check_production_status(["n"], partition) is calls.check_consumption_status("t", partition) is False
        )


def test_a_reset_hands_rows_out_again_to_one_task_or_all(calls):
    calls.put(numbered(0, 2), partition_id="p")
    for task in "abc":
        calls.get_meta(["n"], 2, "p", task_name=task)
    assert calls.reset_consumption("p", "a") is True
    assert [calls.check_consumption_status(task, "p") for task in "abc"] == [False, True, True]
    assert calls.reset_consumption("p") is True
    assert calls.get_meta(["n"], 2, "p", task_name="c").size == 2


def test_a_partition_is_not_consumed_before_its_announced_rows_come(start_store, monkeypatch):
    monkeypatch.setenv("TQ_PRE_ALLOC_SAMPLE_NUM", "4")
    client = start_store().client
    for consumed in False, True:
        client.put(numbered(0, 2), partition_id="p")
        client.get_meta(["n"], 2, "p", task_name="t")
        assert client.check_consumption_status("t", "p") is consumed


# Tags and keys


@pytest.mark.parametrize("send", ["put", "set_custom_meta"])
def test_an_old_meta_sends_only_the_tag_keys_that_it_changed(calls, send):
    tq.kv_put("k", "p", {"n": 1}, {"status": "new", "list": [1], "same": 0})
    old = pickle.loads(pickle.dumps(calls.kv_retrieve_meta("k", "p")))
    tq.kv_put("k", "p", tag={"status": "done", "same": 1})
    old.custom_meta[0]["list"].append(2)
    old.update_custom_meta([{"mine": (1,)}])
    calls.put({"r": torch.ones(1)}, old) if send == "put" else calls.set_custom_meta(old)
    assert calls.kv_list("p") == {"p": {"k": {"status": "done", "list": [1, 2], "same": 1, "mine": (1,)}}}
    tq.kv_put("k", "p", tag={"mine": 2})
    calls.put({"r": torch.ones(1)}, old)
    assert calls.kv_list("p")["p"]["k"]["mine"] == 2


def test_extra_info_never_reaches_the_store(calls):
    meta = calls.put(numbered(0, 1), partition_id="p")
    meta.extra_info = {"lock": threading.Lock()}
    calls.put({"r": torch.ones(1)}, meta)
    assert listing(calls).extra_info == {} and listing(calls).custom_meta == [{}]


def test_keys_turn_into_metadata_and_back(calls):
    tq.kv_batch_put(["a", "b"], "p", numbered(0, 2), [{"t": 0}, {"t": 1}])
    tq.kv_put("b", "p", {"only_b": 1})
    keyless = calls.put(numbered(0, 1), partition_id="p").global_indexes
    meta = calls.kv_retrieve_meta(["b", "a"], "p")
    assert (meta.field_names, meta.custom_meta) == (["n"], [{"t": 1}, {"t": 0}])
    assert calls.kv_retrieve_keys(meta.global_indexes + keyless, "p") == ["b", "a", None]
    for one in meta.global_indexes[0], torch.tensor(meta.global_indexes[0]), np.array(meta.global_indexes[:1]):
        assert calls.kv_retrieve_keys(one, "p") == ["b"]


def test_retrieving_a_missing_key_creates_it_or_names_it(calls):
    tq.kv_put("a", "p", tag={})
    with pytest.raises(tq.StorageKeyNotFoundError, match="'new'"):
        calls.kv_retrieve_meta(["a", "new"], "p")
    assert calls.kv_retrieve_meta("new", "p").size == 0
    calls.put(numbered(0, 2), calls.kv_retrieve_meta(["new", "a"], "p", create=True))
    assert tq.kv_batch_get(["a", "new"], "p")["n"].tolist() == [1, 0]


# Clearing


def test_only_a_write_creates_a_partition_and_only_clear_partition_removes_it(calls):
    with pytest.raises(TimeoutError):
        calls.get_meta(["n"], 1, "q", task_name="t", timeout=0)
    calls.kv_retrieve_meta("k", "q")
    calls.reset_consumption("q")
    calls.clear_partition("q")
    meta = calls.put(numbered(0, 2), partition_id="p")
    for _ in range(2):
        calls.clear_samples(meta)
    assert calls.get_partition_list() == ["p"]
    calls.clear_partition("p")
    meta.update_custom_meta([{"late": 1}] * 2)
    calls.set_custom_meta(meta)
    calls.clear_samples(meta)
    assert calls.get_partition_list() == []


@pytest.mark.parametrize("reused", ["p", "q"])
@pytest.mark.parametrize("whole", [False, True])
def test_the_meta_of_cleared_rows_never_reaches_other_rows(calls, reused, whole):
    old = calls.put(numbered(0, 2), partition_id="p")
    calls.clear_partition("p") if whole else calls.clear_samples(old)
    new = calls.put(numbered(5, 2), partition_id=reused)
    for stale in calls.get_data, lambda meta: calls.put(numbered(0, 2), meta):
        with pytest.raises(tq.StorageKeyNotFoundError):
            stale(old)
    calls.clear_samples(old)
    assert calls.get_data(new)["n"].tolist() == [5, 6]


def test_a_put_onto_rows_of_which_one_is_cleared_changes_none(calls):
    meta = tq.BatchMeta.concat([calls.put(numbered(0, 1), partition_id=partition) for partition in "pq"])
    calls.clear_samples(meta[1])
    with pytest.raises(tq.StorageKeyNotFoundError):
        calls.put(numbered(5, 2), meta)
    assert calls.get_data(meta[0])["n"].tolist() == [0]


def test_a_meta_from_another_deployment_reaches_no_rows(start_store):
    old = start_store().client.put(numbered(0, 2), partition_id="p")
    client = start_store().client
    new = client.put(numbered(5, 2), partition_id="p")
    assert new.global_indexes == old.global_indexes == [0, 1]
    for stale in client.get_data, lambda meta: client.put(numbered(0, 2), meta):
        with pytest.raises(tq.StorageKeyNotFoundError):
            stale(old)
    client.clear_samples(old)
    assert client.get_data(new)["n"].tolist() == [5, 6]


BAD_CALLS = {
    "partition_id must be provided": lambda calls, meta: calls.put(numbered(0, 2)),
    "3 rows, but the metadata has 2": lambda calls, meta: calls.put(numbered(0, 3), meta),
    "metadata has 0": lambda calls, meta: calls.put(numbered(0, 2), tq.BatchMeta(), "p"),
    "no batch_size": lambda calls, meta: calls.put(TensorDict({"n": torch.ones(2)}), partition_id="p"),
    "TensorDict": lambda calls, meta: calls.put(torch.ones(2), partition_id="p"),
    "BatchMeta, not str": lambda calls, meta: calls.put(numbered(0, 2), "p"),
    "BatchMeta, not KVBatchMeta": lambda calls, meta: calls.get_data(tq.KVBatchMeta()),
    "BatchMeta, not list": lambda calls, meta: calls.clear_samples(meta.global_indexes),
    "BatchMeta, not dict": lambda calls, meta: calls.set_custom_meta({}),
    "'unknown'": lambda calls, meta: calls.get_data(meta.add_fields(TensorDict({"unknown": torch.ones(2)}, [2]))),
    "task_name": lambda calls, meta: calls.get_meta(["n"], 1, "p"),
    "batch_size": lambda calls, meta: calls.get_meta(["n"], 0, "p", task_name="t"),
    "mode": lambda calls, meta: calls.get_meta(["n"], 1, "p", mode="peek"),
    "the limit is": lambda calls, meta: calls.get_meta(["n"], 10**12, "p", mode="insert"),
    "integers": lambda calls, meta: calls.kv_retrieve_keys(["a"], "p"),
    "partition_id": lambda calls, meta: calls.clear_partition(None),
}


@pytest.mark.parametrize("words", BAD_CALLS)
def test_a_bad_call_says_why_and_changes_nothing(calls, words):
    meta = calls.put(numbered(0, 2), partition_id="p")
    with pytest.raises(tq.TransferQueueError, match=words):
        BAD_CALLS[words](calls, meta)
    assert calls.get_data(listing(calls))["n"].tolist() == [0, 1]
    assert calls.get_consumption_status("t", "p")[1].tolist() == [0, 0]


@pytest.mark.parametrize("settings", [{"layout": "dense"}, {"layuot": "auto"}, {"timeout": 0}])
def test_a_client_refuses_a_bad_setting_when_it_is_made(store, settings):
    with pytest.raises(tq.ConfigError, match=next(iter(settings))):
        tq.TransferQueueClient("test", store.info, **settings)


def test_a_closed_client_says_so_and_init_gives_another(client):
    client.close()
    client.close()
    with pytest.raises(tq.NotInitialized, match="closed"):
        client.get_partition_list()
    tq.init()
    assert tq.get_client().get_partition_list() == []


# Sharing one client


def write_and_read(client, first):
    meta = client.put(numbered(first, 2, width=4000), partition_id="p")
    return intact(client.get_data(meta)) == [first, first + 1]


def test_concurrent_puts_each_get_their_own_consecutive_rows(client):
    async def main():
        return await asyncio.gather(*(client.async_put(numbered(3 * n, 1 + n % 3), None, "p") for n in range(60)))

    for n, meta in enumerate(asyncio.run(main())):
        assert client.get_data(meta)["n"].tolist() == list(range(3 * n, 3 * n + 1 + n % 3))
        assert meta.global_indexes == list(range(meta.global_indexes[0], meta.global_indexes[-1] + 1))


def test_threads_and_their_loops_share_a_client_and_a_task(client):
    def work(number):
        calls = Calls(client, "async" if number % 2 else "blocking")
        assert write_and_read(calls, 2 * number)
        return intact(calls.get_data(calls.get_meta(["n", "blob"], 2, "p", task_name="t")))

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert sorted(n for taken in pool.map(work, range(200)) for n in taken) == list(range(400))


@pytest.mark.parametrize("transport", ["auto", "zmq"])
def test_descriptors_and_threads_stay_bounded_as_loops_threads_and_clients_come_and_go(store, transport):
    process, client = psutil.Process(), tq.TransferQueueClient("test", store.info, transport=transport)

    def churn(rounds):
        for _ in range(rounds):
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                assert pool.submit(write_and_read, Calls(client, "async"), 0).result()
            passing = tq.TransferQueueClient("passing", store.info, transport=transport)
            assert write_and_read(passing, 0)
            passing.close()

    churn(5)
    descriptors, threads = process.num_fds(), threading.active_count()
    churn(100)
    eventually(lambda: process.num_fds() <= descriptors + 20 and threading.active_count() <= threads + 10)
    client.close()


def test_blocking_calls_work_inside_a_running_loop_while_a_take_waits(client):
    async def main():
        taking = asyncio.create_task(client.async_get_meta(["n"], 2, "p", task_name="t"))
        await asyncio.sleep(0.05)
        assert write_and_read(client, 0)
        return await taking

    assert asyncio.run(main()).size == 2


def test_a_take_abandoned_with_its_loop_loses_no_rows(client):
    async def main():
        taking = asyncio.create_task(client.async_get_meta(["n"], 2, "p", task_name="t"))
        await asyncio.sleep(0.05)
        assert not taking.done()

    asyncio.run(main())
    client.put(numbered(0, 2), partition_id="p")
    assert client.get_meta(["n"], 2, "p", task_name="t").size == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_busy_client_works_on_both_sides_of_a_fork(client):
    def child(first):
        assert write_and_read(client, first) and write_and_read(Calls(client, "async"), first + 2)
        tq.close()

    stop = threading.Event()

    def keep_busy():
        while not stop.is_set():
            asyncio.run(tq.async_kv_put("busy", "q", {"n": torch.ones(3)}))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        children = [multiprocessing.get_context("fork").Process(target=child, args=(4 * n,)) for n in range(6)]
        try:
            for process in children:
                process.start()
            eventually(lambda: not any(process.is_alive() for process in children))
        finally:
            stop.set()
            for process in children:
                process.kill()
        busy.result()
    assert [process.exitcode for process in children] == [0] * 6
    assert sorted(client.get_data(listing(client))["n"].tolist()) == list(range(24))


class Rows(torch.utils.data.Dataset):
    def __init__(self, client, meta):
        self.client, self.meta = client, meta

    def __len__(self):
        return len(self.meta)

    def __getitem__(self, row):
        return intact(self.client.get_data(self.meta[row]))[0]


def test_a_client_works_in_dataloader_workers_and_after_pickling(client):
    rows = Rows(client, client.put(numbered(0, 6, width=80), partition_id="p"))
    assert list(torch.utils.data.DataLoader(rows, batch_size=None, num_workers=2, timeout=60)) == list(range(6))
    assert pickle.loads(pickle.dumps(rows))[3] == 3


def test_consume_takes_again_when_rows_are_cleared_between_its_take_and_its_read(client):
    def churn():
        for first in range(0, 1600, 4):
            client.clear_samples(client.put(numbered(first, 4, 64), partition_id="p"))
        client.put(numbered(1600, 4, 64), partition_id="p")
        client.seal("p")

    seen = []
    with concurrent.futures.ThreadPoolExecutor() as pool, pytest.raises(tq.EndOfStream):
        pool.submit(churn)
        while True:
            with client.consume(["n", "blob"], 4, "p", "t") as (batch, _):
                seen += intact(batch)
    assert seen[-4:] == [1600, 1601, 1602, 1603] and len(set(seen)) == len(seen)
