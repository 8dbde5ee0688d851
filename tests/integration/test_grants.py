"""Rows that have been handed out: ranks' batches, writes under a lease, receipts, groups and users' samplers."""

import contextlib
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import eventually, numbered
from support.machine import Machine

import transfer_queue as tq
from transfer_queue.protocol import messages as m


def rank(number, batch):
    return {"dp_rank": number, "batch_index": batch}


def consumed(client, config, size=2, fail=False):
    with contextlib.suppress(ZeroDivisionError), client.consume(["n"], size, "p", "t", config) as (batch, _):
        if fail:
            raise ZeroDivisionError
    return batch["n"].tolist()


# Ranks

RANKED = {
    "rank-aware": tq.RankAwareSampler(),
    "groups": tq.GRPOGroupNSampler(2),
    "priority": tq.PrioritySampler("score"),
    "budget": tq.TokenBudgetSampler("n", 100),
    "balanced": tq.SeqlenBalancedSampler(1, dp_size=2),
}


@pytest.mark.parametrize("sampler", RANKED)
def test_a_failed_batch_is_kept_for_its_rank(start_store, sampler):
    client = start_store({"controller": {"sampler": RANKED[sampler]}}, num_data_storage_units=1).client
    client.put(numbered(0, 8), partition_id="p")
    failed = consumed(client, rank(0, 0), fail=True)
    others = consumed(client, rank(1, 0)) + consumed(client, rank(1, 1))
    assert consumed(client, rank(0, 0)) == failed
    assert sorted(failed + others + consumed(client, rank(0, 1))) == list(range(8))
    assert consumed(client, rank(1, 0)) == others[:2]


def take(machine, config, verdict="done"):
    rows = machine.take("p", 2, lease=True, config=config)
    machine.call(m.Settle(machine.last_rows.lease, verdict))
    return rows


def test_a_failed_batch_goes_to_a_rank_that_has_nothing_else_and_is_then_chosen_anew():
    machine = Machine(sampler=tq.RankAwareSampler())
    machine.put("p", 2)
    assert take(machine, rank(0, 0), "failed") == take(machine, rank(1, 0)) == [0, 1]
    machine.put("p", 2)
    machine.restart()
    assert take(machine, rank(0, 0)) == [2, 3]


@pytest.mark.parametrize("sampler", [tq.RankAwareSampler(), tq.SeqlenBalancedSampler(1, dp_size=2)])
def test_a_rank_that_moves_on_leaves_no_row_behind(sampler):
    machine = Machine(sampler=sampler)
    machine.put("p", 6)
    failed = take(machine, rank(0, 0), "failed")
    rest = [take(machine, config) for config in (rank(1, 0), rank(0, 1), rank(1, 1))]
    assert failed in rest and sorted(row for rows in rest for row in rows) == list(range(6))


def test_after_a_reset_two_ranks_never_hold_the_same_rows():
    machine = Machine(sampler=tq.RankAwareSampler())
    machine.put("p", 4)
    take(machine, rank(0, 0))
    machine.call(m.Reset("p", None))
    assert sorted([take(machine, rank(1, 0)), take(machine, rank(0, 0))]) == [[0, 1], [2, 3]]


def test_the_sequential_sampler_gives_new_rows_for_the_same_batch_index(client):
    client.put(numbered(0, 4), partition_id="p")
    assert [consumed(client, rank(0, 0)) for _ in range(2)] == [[0, 1], [2, 3]]


# Writing under a lease


@pytest.mark.parametrize("loss", ["failure", "reset"])
def test_a_put_through_a_lost_lease_writes_nothing(client, loss):
    client.put(numbered(0, 2), partition_id="p")
    with contextlib.suppress(ZeroDivisionError, tq.LeaseLost), client.consume(["n"], 2, "p", "t") as (_, old):
        if loss == "failure":
            raise ZeroDivisionError
        client.reset_consumption("p")
        with pytest.raises(tq.LeaseLost):
            client.put({"reward": torch.zeros(2)}, old)
    with client.consume(["n"], 2, "p", "t") as (_, new):
        client.put({"reward": torch.ones(2)}, new)
    for stale in (old, pickle.loads(pickle.dumps(old)), tq.BatchMeta.concat(old.chunk(2)).select_fields([])):
        with pytest.raises(tq.LeaseLost):
            client.put({"reward": torch.zeros(2)}, stale)
    old.update_custom_meta([{"by": "old"}] * 2)
    with pytest.raises(tq.LeaseLost):
        client.set_custom_meta(old)
    client.put({"after": torch.ones(2)}, new)  # an acknowledged lease was never lost
    assert client.get_data(new)["reward"].tolist() == [1, 1]


# Receipts


@pytest.fixture
def taken(store, client):
    """Fills a partition that clears consumed rows, and gives a function that takes them all."""
    client.configure_partition("p", max_bytes=64, clear_when_consumed_by=["t"])
    client.put(numbered(0, 4, width=8), partition_id="p")
    return lambda by=client: by.get_meta(["n", "blob"], 4, "p", task_name="t")


def rows_left(store, client):
    client.get_partition_list()  # which carries this client's notices
    return store.admin.partition("p").rows


def test_rows_that_are_read_in_any_pieces_are_cleared(store, client, taken):
    first, second = taken().chunk(2)
    client.get_data(first.select_fields(["n"]))
    client.get_data(tq.BatchMeta.concat([first, second]).select_fields(["blob"]))
    assert rows_left(store, client) == 2
    client.get_data(second.select_fields(["n"]))
    assert rows_left(store, client) == 0


def test_rows_of_takes_that_asked_for_different_fields_are_cleared(store, client, taken):
    metas = [client.get_meta(fields, 2, "p", task_name="t") for fields in (["n", "blob"], ["blob", "n"])]
    client.get_data(tq.BatchMeta.concat(metas))
    assert rows_left(store, client) == 0


def test_another_process_can_read_the_rows_of_a_taker_that_has_gone(store, client, taken):
    with contextlib.closing(tq.TransferQueueClient("dispatcher", store.info)) as dispatcher:
        meta = taken(dispatcher)
    eventually(lambda: "has gone" in " ".join(stall.sentence for stall in store.admin.why("p")))
    assert [cause.rows for stall in store.admin.why("p") for cause in stall.causes if cause.kind == "unread"] == [4]
    assert client.get_data(meta)["n"].tolist() == [0, 1, 2, 3]
    assert rows_left(store, client) == 0


def test_the_rows_of_a_taker_that_has_gone_make_way_for_a_put(store, client, taken):
    with contextlib.closing(tq.TransferQueueClient("reader", store.info)) as reader:
        taken(reader)
        with pytest.raises(tq.CapacityError, match=r"4 were taken .* not yet read.* by reader"):
            client.put(numbered(4, 4, width=8), partition_id="p", timeout=1.5)
    client.put(numbered(4, 4, width=8), partition_id="p", timeout=5)


def test_the_rows_of_a_taker_that_has_gone_are_cleared_in_the_end():
    machine = Machine()
    machine.call(m.Configure("p", clear_when_consumed_by=["train"]))
    machine.put("p", 2)
    taker = machine.connect()
    machine.take("p", 2, client=taker)
    machine.advance(100)
    machine.disconnect(taker)
    machine.restart()
    machine.advance(50)
    assert machine.state.partitions["p"].rows == 2
    machine.advance(15)
    assert machine.state.partitions["p"].rows == 0


def test_rows_that_were_taken_when_a_checkpoint_was_saved_are_cleared_by_its_load(store, client, taken, tmp_path):
    taken()
    tq.save_checkpoint(tmp_path)
    tq.load_checkpoint(tmp_path)
    assert rows_left(store, client) == 0


# Groups


def test_whole_groups_put_into_an_emptied_partition_start_a_new_group():
    machine = Machine(sampler=tq.GRPOGroupNSampler(4))
    machine.put("p", 1, keys=["placeholder"])
    machine.call(m.Clear([m.Selection("p", ["placeholder"])]))
    prompts = [machine.put("p", 4) for _ in range(3)]
    machine.restart()
    assert [machine.take("p", 4) for _ in range(3)] == prompts


def test_puts_that_straddle_groups_keep_their_places_in_an_emptied_partition():
    machine = Machine(sampler=tq.GRPOGroupNSampler(4))
    machine.put("p", 2)
    machine.call(m.Clear([m.Selection("p")]))
    assert machine.put("p", 6)[2:] == machine.take("p", 4)


@pytest.mark.xfail(strict=True, raises=TypeError, reason="kv_clear has no group_by yet")
def test_stale_groups_are_cleared_whole(client):
    tags = [{"uid": uid, "version": version} for uid, version in (("a", 1), ("a", 7), ("b", 7), ("b", 7))]
    tq.kv_batch_put(["a0", "a1", "b0", "b1"], "p", numbered(0, 4), tags)
    tq.kv_clear(None, "p", where={"version": {"<": 7}}, group_by="uid")
    assert list(tq.kv_list("p")["p"]) == ["b0", "b1"]


# Users' samplers


def test_a_users_sampler_sees_every_live_row_and_sets_tags(start_store):
    class Marking(tq.BaseSampler):
        def sample(self, ready_indexes, batch_size, *args, partition, wait=False, **kwargs):
            row = ready_indexes[0]
            seen = partition.get_custom_meta([row])[row].get("seen", 0)
            partition.set_custom_meta({row: {"seen": seen + 1, "live": len(partition.global_indexes)}, 999: {}})
            return ([], []) if wait else ([row], [row])

    store = start_store({"controller": {"sampler": Marking()}}, num_data_storage_units=1)
    tq.kv_batch_put(["a", "b", "c"], "p", numbered(0, 3), [{"old": 1}] * 3)
    tq.kv_put("unready", "p", tag={})
    tq.kv_clear("c", "p")
    assert store.client.get_meta(["n"], 1, "p", task_name="t").custom_meta == [{"seen": 1, "live": 3}]
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(tq.kv_wait, "b", "p", where={"seen": {">": 0}})
        with pytest.raises(tq.TimedOut, match="chose none"):
            store.client.get_meta(["n"], 1, "p", task_name="t", sampling_config={"wait": True}, timeout=0.3)
        assert waiter.result().keys == ["b"]
    store.kill("controller")
    store.start("controller")
    assert tq.kv_list("p")["p"]["a"] == {"seen": 1, "live": 3}


class Remembering(tq.BaseSampler):
    """Chooses at random, forgets some old batches, and counts how often each is asked for."""

    def sample(self, ready_indexes, batch_size, *args, dp_rank, batch_index, **kwargs):
        self._states["calls"] = self._states.get("calls", 0) + 1
        batches = self._states.setdefault("p", {}).setdefault("train", {}).setdefault(dp_rank, {})
        if batch_index not in batches:
            batches[batch_index] = {"rows": random.sample(ready_indexes, batch_size), "asked": 0}
        if batch_index % 7 == 0:
            batches.pop(batch_index - 20, None)
        batches[batch_index]["asked"] += 1
        return batches[batch_index]["rows"], batches[batch_index]["rows"]


def test_a_sampler_that_remembers_its_batches_is_saved_exactly_at_a_flat_cost():
    machine = Machine(sampler=Remembering())
    machine.put("p", 4000)
    written = []
    for index in range(400):
        machine.take("p", 4, config=rank(index % 2, index // 2))
        written.append(len(machine.journal[-1]))
        if index == 250:
            machine.snapshot()
    machine.take("p", 4, config=rank(0, 3))
    assert max(written[300:]) <= max(written[:100])
    before = machine.settings.sampler._states
    machine.settings.sampler = Remembering()
    machine.restart()
    assert machine.settings.sampler._states == before
    assert list(machine.settings.sampler._states["p"]["train"][0]) == list(before["p"]["train"][0])
