"""Saving and loading the whole store."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import eventually, intact, numbered
from tensordict import NonTensorData, NonTensorStack, TensorDict

import transfer_queue as tq

MIB = 1 << 20
RELEASED = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_everything(client):
    """What the committed checkpoint holds. It must never change."""
    batch = {
        "ids": torch.nested.as_nested_tensor([torch.arange(n) for n in range(4)], layout=torch.jagged),
        "score": torch.tensor([0.5, 1.5, 2.5, 3.5], dtype=torch.bfloat16),
        "text": NonTensorStack("a", "b", None, {"k": [1]}),
        "odd": NonTensorStack((1, 2), {3}, np.arange(3), {"image": torch.ones(40, 40)}),
        "inner": TensorDict({"x": torch.eye(4)}, [4]),
        "shared": NonTensorData("once"),
    }
    tq.kv_batch_put(list("abcd"), "train", TensorDict(batch, [4]), [{"n": n, "pair": (n, n)} for n in range(4)])
    tq.kv_put("tag-only", "prompts", tag={"status": "pending"})
    client.get_meta(["ids"], 1, "train", task_name="actor")
    client.seal("train")
    next(iter(tq.ShardedLoader("train", ["ids"], 2, "loader", 0, 1, prefetch=0)))


def check_everything(client):
    batch = tq.kv_batch_get(list("abcd"), "train", layout="auto")
    assert [row.tolist() for row in batch["ids"].unbind()] == [list(range(n)) for n in range(4)]
    assert batch["score"].dtype is torch.bfloat16 and batch["score"].tolist() == [0.5, 1.5, 2.5, 3.5]
    assert batch.get("text").tolist() == ["a", "b", None, {"k": [1]}] and batch.get("shared").data == "once"
    pair, members, array, nested = batch.get("odd").tolist()
    assert (pair, members, array.tolist(), nested["image"].sum()) == ((1, 2), {3}, [0, 1, 2], 1600)
    assert torch.equal(batch["inner", "x"], torch.eye(4))
    tags = {key: {"n": n, "pair": (n, n)} for n, key in enumerate("abcd")}
    assert tq.kv_list() == {"train": tags, "prompts": {"tag-only": {"status": "pending"}}}
    assert client.get_meta(["ids"], 4, "train", task_name="actor").size == 3
    assert len(list(tq.ShardedLoader("train", ["ids"], 2, "loader", 0, 1))) == 2


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_an_earlier_format_opens(client, version):
    tq.load_checkpoint(RELEASED.with_name(f"checkpoint-v{version}"))
    check_everything(client)


def test_a_load_replaces_the_contents_and_voids_old_handles(client, tmp_path):
    write_everything(client)
    tq.save_checkpoint(tmp_path, include_storage=False, metadata={"step": 7})
    saved = json.loads((tmp_path / "metadata.json").read_text())
    assert saved["user_metadata"] == {"step": 7} and saved["storage_saved"] is True
    old, later = client.kv_retrieve_meta("a", "train"), client.put(numbered(0, 2), partition_id="later")
    tq.load_checkpoint(tmp_path)
    check_everything(client)
    with pytest.raises(tq.StorageKeyNotFoundError):
        client.get_data(old)
    assert min(client.put(numbered(0, 2), partition_id="later").global_indexes) > max(later.global_indexes)


class Counting(tq.BaseSampler):
    def sample(self, ready_indexes, batch_size, *args, **kwargs):
        self._states["skip"] = self._states.get("skip", -1) + 1
        return [ready_indexes[self._states["skip"]]], []


def test_it_loads_into_other_units_with_sampler_state_and_leased_rows_unconsumed(start_store, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # so that the controller can import the sampler
    conf, seen = {"controller": {"samplers": {"counted": Counting}}}, []
    client = start_store(conf, num_data_storage_units=1).client
    client.clear_samples(client.put(numbered(0, 40, MIB // 3), partition_id="p")[10:20])
    client.get_meta(["n"], 1, "p", task_name="counted")
    with client.consume(["n"], 5, "p", "t"):
        tq.save_checkpoint(tmp_path, progress=lambda done, total: seen.append(done / total))
    assert seen[-1] == 1 and sum(map(len, files(tmp_path).values())) < 10.1 * MIB  # only the live rows

    store = start_store(conf, num_data_storage_units=3, replicas=2)
    tq.load_checkpoint(tmp_path)
    store.kill("controller")
    store.start("controller")
    client = store.client
    assert intact(client.get_data(client.get_meta(["n", "blob"], 30, "p", task_name="t"))) == [
        *range(10),
        *range(20, 40),
    ]
    assert client.get_meta(["n"], 1, "p", task_name="counted").global_indexes == [1]


def test_a_save_during_puts_holds_one_instant(client, tmp_path):
    keys, done = [str(n) for n in range(24)], threading.Event()
    tq.kv_batch_put(keys, "p", numbered(0, 24, MIB), [{"first": 0}] * 24)

    def overwrite():
        for first in range(24, 1 << 30, 24):
            tq.kv_batch_put(keys, "p", numbered(first, 24, MIB), [{"first": first}] * 24)
            if done.is_set():
                return

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(overwrite)
        for _ in range(3):
            tq.save_checkpoint(tmp_path)
        done.set()
        writer.result()
    tq.load_checkpoint(tmp_path)
    first = tq.kv_list("p")["p"]["0"]["first"]
    assert intact(tq.kv_batch_get(keys, "p")) == list(range(first, first + 24))
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("fault", ["killed", "disk full"])
def test_a_save_that_fails_leaves_the_old_checkpoint_and_holds_no_memory(store, client, tmp_path, fault):
    write_everything(client)
    tq.save_checkpoint(tmp_path)
    before = files(tmp_path)
    client.put(numbered(0, 20, MIB), partition_id="big")

    def save():
        if fault == "killed":
            tq.save_checkpoint(tmp_path, progress=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 * MIB, 5 * MIB))
        with pytest.raises(OSError):
            tq.save_checkpoint(tmp_path)

    saver = multiprocessing.get_context("fork").Process(target=save)
    saver.start()
    saver.join()
    assert saver.exitcode == (-signal.SIGKILL if fault == "killed" else 0)
    assert files(tmp_path).items() >= before.items() and (fault == "killed" or files(tmp_path) == before)
    tq.load_checkpoint(tmp_path)
    check_everything(client)
    eventually(lambda: sum(unit.used for unit in store.admin.status().units) < MIB)


def test_any_damage_to_the_data_or_index_is_refused_with_the_store_unchanged(client, tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    meta, rng = client.put(numbered(0, 2, 64), partition_id="mine"), random.Random(0)
    for path in tmp_path.glob("generation-*/*"):
        whole = path.read_bytes()
        for at in rng.sample(range(len(whole)), 10):
            for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole + b"\0"):
                path.write_bytes(damaged)
                with pytest.raises(tq.CheckpointError, match=path.name):
                    tq.load_checkpoint(tmp_path)
        path.unlink()
        with pytest.raises(FileNotFoundError):
            tq.load_checkpoint(tmp_path)
        path.write_bytes(whole)
    summary = json.loads((tmp_path / "metadata.json").read_text())
    changes = ({"version": 99}, {"generation": "../x"}, {"bytes": "many"})
    for text in ("", "[]", "{", *(json.dumps(summary | change) for change in changes)):
        (tmp_path / "metadata.json").write_text(text)
        with pytest.raises(tq.CheckpointError, match=r"metadata\.json"):
            tq.load_checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError):
        tq.load_checkpoint(tmp_path / "nowhere")
    assert intact(client.get_data(meta)) == [0, 1]


def test_a_save_does_not_replace_another_programs_metadata(client, tmp_path):
    (tmp_path / "metadata.json").write_text('{"model": "mine"}')
    with pytest.raises(ValueError, match="not a checkpoint's"):
        tq.save_checkpoint(tmp_path)
    assert files(tmp_path) == {Path("metadata.json"): b'{"model": "mine"}'}


def test_a_checkpoint_that_does_not_fit_changes_nothing(start_store, tmp_path):
    client = start_store(memory_per_host="64MiB").client
    meta = client.put(numbered(0, 39, MIB), partition_id="p")
    tq.save_checkpoint(tmp_path)
    with pytest.raises(tq.CapacityError, match="clear its partitions"):
        tq.load_checkpoint(tmp_path)
    assert intact(client.get_data(meta)) == list(range(39))
    client.clear_partition("p")
    tq.load_checkpoint(tmp_path)
    assert intact(client.get_data(client.get_meta(["n", "blob"], 39, "p", task_name="t"))) == list(range(39))


def test_a_save_with_lost_rows_leaves_the_good_checkpoint_unless_told_to_skip_them(start_store, tmp_path):
    store = start_store(num_data_storage_units=1)
    tq.kv_batch_put(["a", "b"], "p", numbered(0, 2, 64))
    tq.save_checkpoint(tmp_path / "good")
    before = files(tmp_path / "good")
    store.destroy("unit-0")
    store.start("unit-0")
    eventually(lambda: store.admin.status().lost_rows == 2)
    tq.kv_batch_put(["c"], "p", numbered(2, 1, 64))
    with pytest.raises(tq.RowsLost, match="2 rows of 'p'"):
        tq.save_checkpoint(tmp_path / "good")
    assert files(tmp_path / "good") == before
    tq.save_checkpoint(tmp_path / "rest", skip_lost=True)
    tq.load_checkpoint(tmp_path / "rest")
    assert intact(tq.kv_batch_get("c", "p")) == [2] and store.admin.status().lost_rows == 2
    tq.load_checkpoint(tmp_path / "good")
    assert intact(tq.kv_batch_get(["a", "b"], "p")) == [0, 1]
