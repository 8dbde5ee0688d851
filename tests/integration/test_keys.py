"""The key-value calls."""

import asyncio
import math
import threading
import warnings

import numpy as np
import pytest
import torch
from support import eventually, intact, numbered
from support.calls import Calls
from tensordict import NonTensorData, NonTensorStack, TensorDict

import transfer_queue as tq


@pytest.fixture(params=["blocking", "async"])
def kv(request, store):
    return Calls(tq, request.param)


def test_a_row_put_returns_the_merged_tag_and_all_of_the_rows_fields(kv):
    kv.kv_put("a", "p", {"z": torch.arange(3), "n": torch.tensor(1)}, {"keep": 1, "swap": {"a": 1}})
    meta = kv.kv_put(key="a", partition_id="p", fields={"text": ["one"], "n": torch.tensor(2)}, tag={"swap": {"b": 2}})
    assert meta == tq.KVBatchMeta(["a"], [{"keep": 1, "swap": {"b": 2}}], "p", ["n", "text", "z"])
    got = kv.kv_batch_get("a", "p")
    assert got["n"].tolist() == [2] and got["z"][0].tolist() == [0, 1, 2] and got.get("text").tolist() == [["one"]]


def test_a_row_put_takes_a_tensordict_of_exactly_one_row(kv):
    assert kv.kv_put("a", "p", numbered(5, 1)).fields == ["n"]
    with pytest.raises(ValueError, match="batch_size 2"):
        kv.kv_put("b", "p", numbered(0, 2))
    assert kv.kv_list() == {"p": {"a": {}}}


def test_a_batch_put_mixes_new_and_old_keys_and_reports_the_fields_that_all_have(kv):
    kv.kv_put("old", "p", {"only_old": 1}, {"t": 1})
    meta = kv.kv_batch_put(["new", "old"], "p", numbered(0, 2), [{"u": 2}] * 2)
    assert (meta.fields, meta.tags) == (["n"], [{"u": 2}, {"t": 1, "u": 2}])
    assert kv.kv_batch_put(["old"], "p", tags=[{}]).fields == ["n", "only_old"]


def test_a_key_may_have_a_tag_and_no_fields(kv):
    assert kv.kv_put("a", "p", tag={"status": "running"}).fields == []
    assert kv.kv_list("p") == {"p": {"a": {"status": "running"}}}
    with pytest.raises(ValueError, match=r"not ready.*'a'"):
        kv.kv_batch_get("a", "p")


def test_the_data_parser_decides_what_is_stored(kv):
    def parse(columns):
        return {"length": torch.tensor([len(text) for text in columns["text"].tolist()])}

    meta = kv.kv_batch_put(["a", "b"], "p", TensorDict({"text": NonTensorStack("x", "yy")}, [2]), data_parser=parse)
    assert meta.fields == ["length"] and kv.kv_batch_get_by_meta(meta)["length"].tolist() == [1, 2]
    kv.kv_put("c", "p", {"length": torch.tensor(4)}, data_parser=lambda columns: {"length": columns["length"] * 2})
    assert kv.kv_batch_get("c", "p")["length"].tolist() == [8]


def test_a_get_follows_the_request_order_with_repeats(kv):
    kv.kv_batch_put(list("abc"), "p", numbered(0, 3, width=64))
    assert intact(kv.kv_batch_get(list("caac"), "p")) == [2, 0, 0, 2]
    assert list(kv.kv_batch_get("b", "p", select_fields="n").keys()) == ["n"]


def test_any_text_is_a_name_and_any_sequence_a_list(kv):
    keys = ["", " ", "a/b\n\0", "漢🙂", "k" * 4096]
    kv.kv_batch_put(np.array([key + "." for key in keys[:4]]), "", tags=np.array([{"n": n} for n in range(4)]))
    kv.kv_batch_put(tuple(keys), "🙂", {"": torch.arange(5)}, ({} for _ in keys))
    assert kv.kv_batch_get(iter(keys), "🙂", ("",))[""].tolist() == list(range(5))
    assert kv.kv_list("")[""] == {key + ".": {"n": n} for n, key in enumerate(keys[:4])}


def test_one_key_in_two_partitions_is_two_rows(kv):
    kv.kv_put("a", "p", {"n": 1})
    kv.kv_put("a", "q", {"n": 2})
    kv.kv_clear("a", "p")
    assert kv.kv_batch_get("a", "q").get("n").tolist() == [2]


@pytest.mark.parametrize(("keys", "partition"), [(["a", "missing", "b"], "p"), (["missing"], "p"), (["a"], "missing")])
def test_a_missing_key_or_partition_is_named(kv, keys, partition):
    kv.kv_batch_put(["a", "b"], "p", numbered(0, 2))
    with pytest.raises(tq.StorageKeyNotFoundError, match="missing") as caught:
        kv.kv_batch_get(keys, partition)
    assert isinstance(caught.value, KeyError) and isinstance(caught.value, ValueError)


@pytest.mark.parametrize("selected", [None, ["n", "reward"], ["reward"]])
def test_leaving_out_a_field_that_some_rows_have_warns_or_with_strict_raises(kv, selected):
    kv.kv_batch_put(list("abc"), "p", numbered(0, 3))
    kv.kv_batch_put(list("ac"), "p", {"reward": torch.ones(2)})
    with pytest.warns(UserWarning, match=r"'reward'.*'b'"):
        got = kv.kv_batch_get(list("abc"), "p", selected)
    assert "reward" not in list(got.keys())
    assert len(got) == 3
    with pytest.raises(ValueError, match=r"'reward'.*'b'"):
        kv.kv_batch_get(list("abc"), "p", selected, strict=True)


def test_optional_fields_that_no_row_has_are_left_out_with_one_warning_unless_strict(kv):
    kv.kv_batch_put(["a", "b"], "p", {"n": [1, 2]})
    kv.kv_put("other", "p", {"experts": 1})
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for key in "ab":
            assert list(kv.kv_batch_get(key, "p", ["n", "experts", "never"]).keys()) == ["n"]
    (warning,) = shown
    assert "'experts', 'never'" in str(warning.message)
    for field in ("experts", "never"):
        with pytest.raises(ValueError, match=field):
            kv.kv_batch_get("a", "p", ["n", field], strict=True)


@pytest.mark.parametrize("selected", [["never"], ["experts"], ["experts", "never"], ["reward", "never"]])
def test_selecting_only_what_the_rows_lack_is_an_error_that_names_it(kv, selected):
    kv.kv_batch_put(["a", "b"], "p", {"n": [1, 2]})
    kv.kv_put("a", "p", {"reward": 1})
    kv.kv_put("other", "p", {"experts": 1})
    with pytest.raises(ValueError, match=".*".join(selected)):
        kv.kv_batch_get(["a", "b"], "p", selected)


def padded_batch():
    """Rows 0, 1, 0, 0 of every kind of column. Equal values need not have equal bytes."""
    rows = [0, 1, 0, 0]
    lines = [torch.arange(3), torch.arange(5)]
    return {
        "dense": torch.tensor([[math.nan, 0], [1, 2], [-math.nan, 0], [math.nan, -0.0]]),
        "jagged": torch.nested.as_nested_tensor([lines[row] for row in rows], layout=torch.jagged),
        "plain": [{"a": 1, "b": math.nan}, "other", {"b": math.nan, "a": 1}, {"a": 1, "b": math.nan}],
        "object": [{"array": np.full(1000 + row, math.nan)} for row in rows],
        "inner": TensorDict({"n": torch.tensor(rows)}, [4]),
        "shared": NonTensorData("s" * 1000, batch_size=[4]),
    }


def test_repeated_keys_with_equal_values_are_written_once(kv, store):
    tags = [{"score": math.nan, "ids": torch.arange(2)} for _ in range(4)]
    tags[1] = None
    meta = kv.kv_batch_put(list("abaa"), "p", padded_batch(), tags)
    assert meta.keys == ["a", "b"]
    assert repr(meta.tags) == repr([tags[0], {}]) == repr(list(kv.kv_list("p")["p"].values()))
    got = kv.kv_batch_get_by_meta(meta, layout="auto")
    assert got["dense"].nan_to_num(9).tolist() == [[9, 0], [1, 2]]
    assert [row.tolist() for row in got["jagged"].unbind()] == [[0, 1, 2], [0, 1, 2, 3, 4]]
    assert repr(got.get("plain").tolist()) == repr([{"a": 1, "b": math.nan}, "other"])
    assert [len(cell["array"]) for cell in got.get("object").tolist()] == [1000, 1001]
    assert got["inner", "n"].tolist() == [0, 1]
    assert got["shared"] == "s" * 1000
    assert kv.kv_batch_put(list("bb"), "p", {"n": torch.ones(2)}).keys == ["b"]


@pytest.mark.parametrize(
    "column",
    [
        torch.tensor([1.0, 5.0, math.nan]),
        [torch.zeros(2, 3), torch.ones(1), torch.zeros(3, 2)],
        [torch.zeros(2, dtype=torch.int32), torch.ones(1), torch.zeros(2)],
        ["x", "y", "z"],
        [{"array": np.zeros(2)}, None, {"array": np.ones(2)}],
        TensorDict({"n": torch.arange(3)}, [3]),
    ],
)
def test_repeated_keys_with_different_values_are_refused(kv, column):
    with pytest.raises(tq.FieldError, match=r"key 'a'.*field 'bad'"):
        kv.kv_batch_put(list("aba"), "p", {"fine": torch.ones(3), "bad": column})
    assert kv.kv_list() == {}


def test_a_get_by_meta_reads_only_the_metas_fields(kv):
    meta = kv.kv_batch_put(["a", "b"], "p", {"x": torch.ones(2, 3), "y": torch.ones(2)})
    kv.kv_batch_put(["a", "b"], "p", {"later": torch.ones(2)})
    assert list(kv.kv_batch_get_by_meta(meta).keys()) == ["x", "y"]
    assert kv.kv_batch_get_by_meta(meta, "x", layout="auto")["x"].shape == (2, 3)
    with pytest.raises(ValueError, match=r"select_fields.*not found.*later"):
        kv.kv_batch_get_by_meta(meta, ["later"])
    assert "later" in list(kv.kv_batch_get_by_meta(tq.KVBatchMeta(["a"], [{}], "p")).keys())


def test_a_listing_has_the_oldest_key_first_and_tells_emptied_from_unknown(kv):
    for key in "cabc":
        kv.kv_put(key, "p", tag={"key": key})
    kv.kv_clear("a", "p")
    kv.kv_put("a", "p", tag={})
    assert list(kv.kv_list("p")["p"].items()) == [("c", {"key": "c"}), ("b", {"key": "b"}), ("a", {})]
    kv.kv_clear(list("abc"), "p")
    assert (kv.kv_list("p"), kv.kv_list("unknown"), kv.kv_list()) == ({"p": {}}, {}, {"p": {}})


def test_tags_keep_their_types_and_belong_to_whoever_holds_them(kv):
    tag = {"tuple": (1, 2), "set": {3}, "step": np.int64(4), "none": None, 5: [b"x", 2**80], "flag": True}
    meta = kv.kv_batch_put(["a", "b"], "p", tags=[tag, tag])
    meta.tags[0][5].clear()
    kv.kv_list("p")["p"]["b"][5].clear()
    assert repr([meta.tags[1], *kv.kv_list("p")["p"].values()]) == repr([tag] * 3) and tag[5]


def test_clearing_unknown_repeated_or_no_keys_is_fine(kv):
    kv.kv_batch_put(["a", "b"], "p", numbered(0, 2))
    for keys, partition in ([], "p"), (["a", "a", "unknown"], "p"), ("b", "unknown"):
        assert kv.kv_clear(keys, partition) is None
    assert kv.kv_list() == {"p": {"b": {}}}


def test_a_key_that_is_used_again_has_nothing_of_the_cleared_row(kv):
    kv.kv_put("a", "p", {"old": 1}, {"old": 1})
    kv.kv_clear("a", "p")
    assert kv.kv_put("a", "p", {"new": 2}) == tq.KVBatchMeta(["a"], [{}], "p", ["new"])


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({}, ValueError, "at least one"),
        ({"keys": [], "tags": []}, ValueError, "empty list"),
        ({"keys": ["a", "a"], "tags": [{"t": 1}, {"t": 2}]}, ValueError, "duplicated key 'a'.*'t'"),
        ({"keys": ["a", "a"], "tags": [{}, {"t": None}]}, ValueError, "duplicated key 'a'.*'t'"),
        ({"keys": ["a", 1], "tags": [{}, {}]}, TypeError, "string"),
        ({"keys": {"a", "b"}, "fields": numbered(0, 2)}, TypeError, "order"),
        ({"keys": ["a", "k" * 5000], "tags": [{}, {}]}, ValueError, "longer"),
        ({"fields": numbered(0, 3)}, ValueError, "batch_size 3"),
        ({"fields": [1, 2]}, ValueError, "TensorDict"),
        ({"fields": NonTensorStack(1, 2)}, ValueError, "TensorDict"),
        ({"fields": {1: [1, 2]}}, TypeError, "field's name"),
        ({"fields": numbered(0, 2), "tags": [{}]}, ValueError, "length of tags 1"),
        ({"fields": numbered(0, 2), "tags": [{}, "done"]}, TypeError, "dict"),
        ({"tags": {"a": 1, "b": 2}}, TypeError, "list"),
        ({"tags": [{}, {"lock": threading.Lock()}]}, ValueError, "pickled"),
        ({"tags": [{}, {"text": "x" * 2_000_000}]}, ValueError, "larger"),
        ({"fields": numbered(0, 2), "data_parser": lambda columns: None}, ValueError, "data_parser"),
        ({"fields": numbered(0, 2), "data_parser": lambda columns: 1 / 0}, ZeroDivisionError, "zero"),
        ({"partition_id": None, "tags": [{}, {}]}, TypeError, "partition_id"),
        ({"tags": [{}, {}], "timeout": -1}, ValueError, "timeout"),
    ],
)
def test_a_bad_put_says_why_and_changes_nothing(kv, arguments, error, words):
    with pytest.raises(error, match=words):
        kv.kv_batch_put(**{"keys": ["a", "b"], "partition_id": "p", **arguments})
    assert kv.kv_list() == {}


def test_calls_before_init_say_to_call_it():
    for call in tq.get_client, tq.kv_list, lambda: asyncio.run(tq.async_kv_put("a", "p", tag={})):
        with pytest.raises(AssertionError, match=r"tq\.init"):
            call()
    assert tq.close() is None and tq.get_metrics_endpoint() is None


# Small puts in flight together


def together(*calls):
    async def gather():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gather())


def test_concurrent_puts_each_get_their_own_result(store):
    def fields(n):
        varied = [torch.full((n % 5,), n), torch.tensor(float(n)), ("text", n)][n % 3]
        return {"n": torch.tensor(n), "varied": varied, f"extra{n % 2}": n}

    tq.kv_put("k3", "p0", {"before": 1}, {"before": 1})
    metas = together(
        *(tq.async_kv_put(f"k{n}", f"p{n % 3}", fields(n), {"n": n} if n % 4 else None) for n in range(300))
    )
    for n, meta in enumerate(metas):
        before = {"before": 1} if n == 3 else {}
        tag = before | ({"n": n} if n % 4 else {})
        assert meta == tq.KVBatchMeta([f"k{n}"], [tag], f"p{n % 3}", sorted(before | fields(n)))
        got = tq.kv_batch_get_by_meta(meta)
        assert got["n"].item() == n and repr(got["varied"][0]) == repr(fields(n)["varied"])


def test_concurrent_puts_to_one_key_all_take_effect(store):
    together(*(tq.async_kv_put("k", "p", {"n": torch.tensor(n)}, {f"t{n}": n, "last": n}) for n in range(20)))
    tag = tq.kv_list("p")["p"]["k"]
    assert len(tag) == 21 and tq.kv_batch_get("k", "p")["n"].item() == tag["last"]


def test_one_members_error_touches_no_other(store):
    values = [1, threading.Lock(), 3]
    first, failed, last = together(*(tq.async_kv_put(f"k{n}", "p", {"x": value}) for n, value in enumerate(values)))
    assert isinstance(failed, tq.FieldError) and (first.keys, last.keys) == (["k0"], ["k2"])
    assert list(tq.kv_list("p")["p"]) == ["k0", "k2"]


def test_one_member_that_the_controller_refuses_touches_no_other(client):
    tq.kv_batch_put(["a", "b"], "p", numbered(0, 2))
    client.seal("p")
    results = together(*(tq.async_kv_put(key, "p", {"n": torch.tensor(9)}) for key in ("a", "new", "b")))
    assert [isinstance(result, tq.InvalidRequest) for result in results] == [False, True, False]
    assert tq.kv_batch_get(["a", "b"], "p")["n"].tolist() == [9, 9]


@pytest.mark.parametrize("turns", [1, 2, 3, 10, 100])
def test_one_members_cancellation_touches_no_other(store, turns):
    async def main():
        tasks = [asyncio.create_task(tq.async_kv_put(str(n), "p", numbered(n, 1, width=800))) for n in range(30)]
        for _ in range(turns):
            await asyncio.sleep(0)
        for task in tasks[::3]:
            task.cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = asyncio.run(main())
    assert all(result.keys == [str(n)] for n, result in enumerate(results) if n % 3)
    keys = list(tq.kv_list("p")["p"])
    assert {str(n) for n in range(30) if n % 3} <= set(keys)
    assert intact(tq.kv_batch_get(keys, "p")) == list(map(int, keys))


def test_one_member_that_waits_for_room_holds_up_no_other(start_store):
    start_store(total_storage_size=2)
    tq.kv_batch_put(["a", "b"], "p", numbered(0, 2))

    async def main():
        waiting = asyncio.create_task(tq.async_kv_put("c", "p", numbered(2, 1)))
        await asyncio.create_task(tq.async_kv_put("a", "p", numbered(7, 1)))
        assert not waiting.done()
        await tq.async_kv_clear("b", "p")
        await waiting

    asyncio.run(main())
    assert tq.kv_batch_get(["a", "c"], "p")["n"].tolist() == [7, 2]


def test_a_get_that_races_overwrites_sees_each_row_whole(store):
    stop, versions = threading.Event(), set()

    def overwrite():
        n = 0
        while not stop.is_set():
            tq.kv_batch_put(["a", "b"], "p", numbered(n := n + 2, 2, width=1 << 20))

    def seen_enough():
        first, second = intact(tq.kv_batch_get(["a", "b"], "p"))
        assert second == first + 1
        versions.add(first)
        return len(versions) >= 20

    tq.kv_batch_put(["a", "b"], "p", numbered(0, 2, width=1 << 20))
    (writer := threading.Thread(target=overwrite)).start()
    try:
        eventually(seen_enough)
    finally:
        stop.set()
        writer.join()
