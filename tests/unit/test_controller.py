"""Samplers, leases, limits and waiting, on the controller's state machine."""

import uuid

import numpy as np
import pytest
from support.machine import PARKED, Machine, ids_of

import transfer_queue as tq
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.reports import Stall
from transfer_queue.protocol.tags import wrap_tags
from transfer_queue.protocol.values import encode


def clear(machine, partition, ids):
    machine.call(m.Clear([m.Selection(partition, ids=np.array(ids).tobytes())]))


def causes(machine, partition):
    return {cause.kind for stall in machine.call(m.Inspect("why", partition), list[Stall]) for cause in stall.causes}


def turn(rank, batch):
    return {"config": {"dp_rank": rank, "batch_index": batch}}


def test_parked_takes_are_woken_in_order_by_the_put_that_serves_them():
    machine = Machine()
    seqs = [(machine.take("p", 2), machine.last_seq)[1] for _ in range(3)]
    machine.put("p", 5)
    assert [ids_of(machine.later(seq)) for seq in seqs] == [[0, 1], [2, 3], PARKED]


def test_a_timeout_says_how_many_rows_lack_which_field():
    machine = Machine()
    machine.put("p", 7)
    machine.put("p", 3, fields=["x", "reward"])
    assert machine.take("p", 8, fields=["x", "reward"]) is PARKED
    machine.advance(11)
    with pytest.raises(TimeoutError, match="wants 8 rows of 'p'; 3 are ready, 7 lack 'reward'"):
        machine.later(machine.last_seq)


def test_a_call_aborted_before_it_arrives_does_nothing():
    machine = Machine()
    machine.put("p", 2)
    machine.call(m.Ping(), notices=[m.Abort(500)])
    with pytest.raises(tq.TransferQueueError, match="aborted"):
        machine.call(m.Take("p", "train", ["x"], 2), seq=500)
    assert machine.take("p", 2) == [0, 1]


def test_a_retry_after_a_restart_gets_the_first_answer():
    machine = Machine()
    machine.put("p", 4)
    first, seq = machine.take("p", 2), machine.last_seq
    machine.restart()
    assert ids_of(machine.call(m.Take("p", "train", ["x"], 2), m.Rows, seq=seq)) == first
    assert machine.take("p", 2) == [2, 3]


def test_extents_written_before_a_client_was_given_up_cannot_be_committed():
    machine = Machine()
    commit = machine.commit(m.Selection("p"), 1, {"x": [8]})
    machine.disconnect(machine.client)
    machine.connect(machine.client)
    with pytest.raises(tq.TransferQueueError, match="between the write and the commit"):
        machine.call(commit)


def test_rows_two_to_five_are_not_a_group_of_four():
    machine = Machine(sampler=tq.GRPOGroupNSampler(4))
    machine.put("other", 3)  # groups count within the partition, whatever the ids
    ids = machine.put("p", 8, fields=[])
    machine.put("p", 4, ids=ids[2:6])
    assert machine.take("p", 4) is PARKED
    seq = machine.last_seq
    assert causes(machine, "p") == {"incomplete_group", "missing_field"}
    machine.put("p", 2, ids=ids[6:])
    assert ids_of(machine.later(seq)) == ids[4:]


def test_clearing_part_of_a_group_does_not_shift_the_others():
    machine = Machine(sampler=tq.GRPOGroupNSampler(2))
    machine.put("p", 6)
    clear(machine, "p", [0])
    assert machine.take("p", 4) == [2, 3, 4, 5]


def test_groups_by_tag_may_arrive_interleaved():
    machine = Machine(sampler=tq.GRPOGroupNSampler(2, group_by="uid"), polling_mode=True)
    machine.put("p", 6, tags=[{"uid": uid} for uid in "abcb"] + [{}, {}])
    assert (machine.take("p", 4), machine.take("p", 2), machine.take("p", 2)) == ([], [1, 3], [])
    machine.put("p", 1, ids=[2], tags=[{"uid": "a"}])
    assert machine.take("p", 2) == [0, 2]
    machine.controller.check_invariants()


@pytest.mark.parametrize("sampler", [tq.RankAwareSampler(), tq.GRPOGroupNSampler(2), tq.SeqlenBalancedSampler(2)])
def test_ranks_that_share_a_batch_get_the_same_rows_until_the_partition_is_cleared(sampler):
    machine = Machine(sampler=sampler, polling_mode=True)
    assert machine.take("p", 2, **turn(0, 0)) == []
    machine.put("p", 4)
    assert [machine.take("p", 2, **turn(0, batch)) for batch in (0, 1, 0, 1)] == [[0, 1], [2, 3]] * 2
    assert machine.take("p", 2, task="other", **turn(0, 1)) == [0, 1]
    machine.restart()
    assert machine.take("p", 2, **turn(0, 1)) == [2, 3]
    machine.call(m.ClearPartition("p"))
    machine.put("p", 2)
    assert machine.take("p", 2, **turn(0, 1)) == [4, 5]


def test_a_shared_batch_whose_rows_were_cleared_is_an_error_not_other_rows():
    machine = Machine(sampler=tq.RankAwareSampler())
    ids = machine.put("p", 3000)
    machine.take("p", 2, **turn(0, 0))
    for cleared in (ids[:2], ids[2:-2]):  # the second makes the controller forget the batch
        clear(machine, "p", cleared)
        with pytest.raises(tq.StorageKeyNotFoundError, match="batch 0 of rank 0"):
            machine.take("p", 2, **turn(0, 0))


def test_lengths_are_balanced_over_ranks_in_whole_groups():
    machine = Machine(sampler=tq.SeqlenBalancedSampler(2, dp_size=2))
    lengths = [90, 90, 80, 80, 20, 20, 10, 10]
    machine.put("p", 8, tags=[{"total_lengths": length} for length in lengths])
    machine.put("p", 8)
    first = machine.take("p", 4, **turn(0, 0))
    assert min(machine.take("p", 4, **turn(0, 1))) >= 8  # rank 1's share is kept for it
    assert sorted([first, machine.take("p", 4, **turn(1, 0))]) == [[0, 1, 6, 7], [2, 3, 4, 5]]


def test_a_token_budget_ends_a_batch_and_a_longer_row_goes_alone():
    machine = Machine(sampler=tq.TokenBudgetSampler("x", 100))
    machine.put("p", 7, length=[40, 50, 20, 300, 10, 10, 10])
    assert [machine.take("p", count) for count in (8, 8, 8, 2, 8)] == [[0, 1], [2], [3], [4, 5], PARKED]


@pytest.mark.parametrize(
    ("sampler", "options", "complaint"),
    [
        (tq.GRPOGroupNSampler(4), {}, "multiple of n_samples_per_prompt"),
        (tq.SeqlenBalancedSampler(1, 2), turn(2, 0), "outside dp_size"),
        (tq.RankAwareSampler(), {}, "needs dp_rank"),
        (tq.RankAwareSampler(), turn(-1, 0), "dp_rank must be"),
        (tq.SequentialSampler(), {"where": {"v": {"~": 1}}}, "unknown operator"),
    ],
)
def test_bad_settings_fail_at_once(sampler, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        Machine(sampler=sampler).take("p", 6, **options)


def test_built_in_samplers_answer_sample_too():
    assert tq.SequentialSampler().sample([5, 3, 9], 2) == ([5, 3], [5, 3])
    assert tq.SequentialSampler()([5], 2) == ([5], [5])
    groups = tq.GRPOGroupNSampler(4)
    assert groups.sample([2, 3, 4, 5], 4) == ([], [])
    assert groups.sample([7, 2, 3, 4, 5, 6], 4) == ([4, 5, 6, 7], [4, 5, 6, 7])
    ranks = tq.RankAwareSampler()
    assert ranks.sample([0, 1, 2], 2, 0, 0, "t", "p") == ranks.sample([], 2, 0, 0, "t", "p") == ([0, 1], [0, 1])
    assert ranks.has_cached_result("p", "t", {"dp_rank": 0, "batch_index": 0})
    balanced = tq.SeqlenBalancedSampler(1, 2)
    assert [balanced.sample([0, 1, 2, 3], 2, dp_rank=rank, batch_index=0)[0] for rank in (0, 1)] == [[0, 1], [2, 3]]


class Newest(tq.BaseSampler):
    """Hands out the newest rows, but consumes only those tagged `once`."""

    def sample(self, ready_indexes, batch_size, *args, partition, fail=False, **kwargs):
        if fail:
            raise KeyError("boom")
        self._states["calls"] = self._states.get("calls", 0) + 1
        chosen = ready_indexes[-batch_size:]
        return chosen, [row for row, tag in partition.get_custom_meta(chosen).items() if tag.get("once")]


def test_a_users_sampler_sees_tags_keeps_its_state_and_fails_only_its_own_take():
    machine = Machine(samplers={"train": Newest()})
    machine.put("p", 4, tags=[{}, {}, {}, {"once": True}])
    with pytest.raises(tq.SamplerError, match="Newest raised KeyError"):
        machine.take("p", 2, config={"fail": True})
    assert (machine.take("p", 2), machine.take("p", 2), machine.take("p", 2, task="other")) == ([2, 3], [1, 2], [0, 1])
    machine.settings.samplers["train"] = restarted = Newest()
    machine.restart()
    assert restarted._states == {"calls": 2}
    assert machine.take("p", 4) is PARKED and restarted._states == {"calls": 2}


def test_a_row_that_keeps_failing_is_set_aside_and_the_stream_still_ends():
    machine = Machine()
    machine.put("p", 1, keys=["poison"])
    machine.call(m.Seal("p"))
    for _ in range(2):
        assert machine.take("p", 1, lease=True, max_attempts=2) == [0]
        machine.call(m.Settle(machine.last_rows.lease, "failed"))
    assert causes(machine, "p") == {"set_aside"}
    for task, fields in (("train", ["x"]), ("next", ["x", "reward"])):
        with pytest.raises(tq.EndOfStream, match="poison"):
            machine.take("p", 1, task=task, fields=fields)


def test_the_stream_ends_only_when_no_row_can_still_come():
    machine = Machine()
    other = machine.connect()
    machine.put("p", 3, fields=["x"])
    machine.put("p", 2, fields=["y"], ids=[0, 1])
    machine.call(m.Seal("p"))
    with pytest.raises(ValueError, match="sealed"):
        machine.put("p", 1)
    assert machine.take("p", 4, fields=["y"], client=other, lease=True) is PARKED  # row 2 may yet get its field
    short = machine.last_seq
    machine.put("p", 1, fields=["y"], ids=[2])
    assert ids_of(machine.later(short)) == [0, 1, 2]
    assert machine.take("p", 4, fields=["y"]) is PARKED  # the lease may yet fail
    again = machine.last_seq
    assert causes(machine, "p") >= {"leased"}
    machine.disconnect(other)
    assert ids_of(machine.later(again)) == [0, 1, 2]
    with pytest.raises(tq.EndOfStream):
        machine.take("p", 4, fields=["y"])


def test_a_lease_outlasts_any_wait_and_a_restart_but_not_a_client_that_never_returns():
    machine = Machine()
    other = machine.connect()
    machine.put("p", 2)
    machine.take("p", 1, lease=True)
    kept = machine.last_rows.lease
    machine.take("p", 1, lease=True, client=other)
    machine.restart()
    machine.advance(100)
    machine.call(m.Settle(kept, "done"))
    assert machine.take("p", 1) == [1]


def test_rows_expire_and_a_failed_rollout_stops_blocking_the_end():
    machine = Machine(sampler=tq.GRPOGroupNSampler(2))
    machine.call(m.Configure("p", ttl=5))
    assert machine.call(m.ListPartitions()) == []
    machine.put("p", 2, keys=["ok", "failed"], fields=[])
    machine.put("p", 1, keys=["ok"])
    machine.advance(3)
    machine.put("p", 2, keys=["c", "d"])
    machine.advance(2.5)
    assert list(machine.call(m.ListKeys("p"))["p"]) == ["c", "d"]


def test_rows_are_cleared_once_each_named_task_has_read_them():
    machine = Machine()
    machine.call(m.Configure("p", clear_when_consumed_by=["a", "b"]))
    machine.put("p", 2)
    machine.take("p", 2, task="a", lease=True)
    machine.call(m.Settle(machine.last_rows.lease, "done"))
    machine.take("p", 2, task="b")
    assert machine.last_rows.receipt and machine.state.partitions["p"].rows == 2
    machine.call(m.Ping(), notices=[m.HasRead([machine.last_rows.receipt], machine.last_rows.ids, ["x"])])
    assert machine.state.partitions["p"].rows == 0 and not machine.state.catalog.extents


@pytest.mark.parametrize("limit", ["rows", "bytes"])
def test_a_limit_holds_back_new_rows_but_never_added_fields(limit):
    machine = Machine(row_limit=4 if limit == "rows" else None)
    machine.call(m.Configure("p", max_bytes=32 if limit == "bytes" else None))
    with pytest.raises(tq.CapacityError, match="never fit"):
        machine.put("p", 5)
    machine.put("p", 4)
    machine.put("p", 9, fields=[], tags=[{"a": 1}] * 9)
    assert machine.call(machine.commit(m.Selection("p"), 1, {"x": [8]})) is PARKED
    waiting = machine.last_seq
    machine.put("p", 4, ids=[0, 1, 2, 3], fields=["x", "y"])
    assert causes(machine, "p") == {"full"}
    clear(machine, "p", [0, 1, 2])
    assert len(machine.later(waiting, list[m.Written])) == 1
    assert machine.call(machine.commit(m.Selection("p"), 4, {"x": [8] * 4})) is PARKED
    machine.advance(11)
    with pytest.raises(tq.CapacityError, match="full"):
        machine.later(machine.last_seq)


def test_a_partition_is_not_consumed_before_the_rows_it_expects_have_come():
    machine = Machine(expected_rows=4)
    for expected in (False, True):
        machine.put("p", 2)
        machine.take("p", 2)
        assert machine.call(m.Progress("p", task="train", summary=True)) is expected


def test_lost_rows_leave_with_their_group_and_are_named_at_the_end():
    machine = Machine(sampler=tq.GRPOGroupNSampler(2))
    doomed = machine.add_unit("unit-1")
    machine.put("p", 4, keys=list("abcd"))
    machine.call(machine.commit(m.Selection("p", ["b"]), 1, {"y": [8]}, unit=doomed))
    machine.add_unit("unit-1")
    machine.call(m.Seal("p"))
    assert machine.take("p", 4) == [2, 3]
    with pytest.raises(tq.EndOfStream, match=r"1 was lost with 'unit-1' \('b'\)"):
        machine.take("p", 4)
    with pytest.raises(tq.RowsLost, match="'b'"):
        machine.call(m.Locate([m.Selection("p", ["a", "b"])]))


def test_a_silent_unit_keeps_its_rows_but_one_that_never_restarts_does_not():
    machine = Machine()
    machine.put("p", 1)
    machine.advance(100)
    info = machine.state.catalog.units[machine.unit].info
    machine.controller.on_unit_gone(info.endpoint.token, machine.now)  # a keepalive ran out
    machine.advance(100)
    assert machine.state.partitions["p"].lost_rows == 0
    machine.controller.on_heartbeat(m.Heartbeat(info), machine.now)
    machine.controller.on_unit_gone(info.endpoint.token, machine.now)
    machine.advance(301)
    assert machine.state.partitions["p"].lost_rows == 1


@pytest.mark.parametrize("long_lived", [True, False])
def test_state_stays_flat_over_many_steps(long_lived):
    machine, sizes = Machine(sampler=tq.GRPOGroupNSampler(4)), []
    for step in range(600):
        name = "p" if long_lived else f"p{step}"
        machine.put(name, 16, keys=[f"{step}-{row}" for row in range(16)], tags=[{"step": step}] * 16)
        ids = machine.take(name, 16, **turn(0, step))
        clear(machine, name, ids) if long_lived else machine.call(m.ClearPartition(name))
        sizes.append(len(encode(machine.state.snapshot())))
    assert max(sizes[400:]) <= 1.3 * max(sizes[:200])


def test_a_stale_row_that_was_never_finished_does_not_hold_a_sealed_stream_open():
    machine = Machine()
    machine.put("p", 2, tags=[{"version": 1}, {"version": 7, "status": "running"}])
    machine.call(m.Seal("p"))
    assert machine.take("p", 2, fields=["y"], where={"version": {">=": 7}, "status": "done"}) is PARKED
    seq = machine.last_seq
    machine.put("p", 1, fields=["y"], ids=[1], tags=[{"status": "done"}])
    assert ids_of(machine.later(seq)) == [1]


def test_groups_by_a_pickled_value_are_told_apart():
    machine = Machine(sampler=tq.GRPOGroupNSampler(2, group_by="prompt"))
    machine.put("p", 4, tags=wrap_tags([{"prompt": uuid.UUID(int=1000 + n % 2)} for n in range(4)]))
    assert machine.take("p", 4) == [0, 2, 1, 3]


class Logged(tq.GRPOGroupNSampler):
    def sample(self, *args, **kwargs):
        return super().sample(*args, **kwargs)


def test_a_subclassed_group_sampler_ends_a_stream_and_names_what_it_left():
    machine = Machine(sampler=Logged(2))
    machine.put("p", 7)
    machine.call(m.Seal("p"))
    assert [machine.take("p", 4) for _ in range(2)] == [[0, 1, 2, 3], [4, 5]]
    with pytest.raises(tq.EndOfStream, match="1 was not chosen by Logged"):
        machine.take("p", 4)


def test_a_subclassed_sampler_replays_by_partition_and_task():
    sampler = Logged(2)
    machine = Machine(sampler=sampler)
    machine.put("p", 2), machine.put("q", 2)
    assert [machine.take(name, 2, **turn(0, 0)) for name in "pqp"] == [[0, 1], [2, 3], [0, 1]]
    assert sampler._states["q"] == {"train": {0: {0: ([2, 3], [2, 3])}}}


def test_a_balanced_sampler_called_directly_needs_no_batch_index():
    assert tq.SeqlenBalancedSampler(dp_size=2).sample([0, 1, 2, 3], 2, dp_rank=1) == ([2, 3], [2, 3])


def test_the_end_of_a_large_cell_is_not_compacted():
    machine = Machine()
    _, small = machine.put("p", 2, length=[(40 << 20) + 8, 1 << 20])
    machine.put("q", 2, length=[8, 1 << 20])
    clear(machine, "p", [small]), clear(machine, "q", [3])
    machine.advance(2.9)
    machine.heartbeat(machine.unit)
    machine.advance(0.1)
    assert [order.size for _, reply in machine.heartbeat_replies for order in reply.orders.values()] == [8]
