"""The shortest sequences that show faults which the models have found."""

import pytest
from support.machine import PARKED, Machine, ids_of
from support.model.base import by_id, repack

import transfer_queue as tq
from transfer_queue.protocol import messages as m


@pytest.fixture
def two_ranks():
    return Machine(sampler=tq.SeqlenBalancedSampler(dp_size=2))


def batch(machine, rank, index, lease=False):
    return machine.take("p", 2, config={"dp_rank": rank, "batch_index": index}, lease=lease)


def rest_of_stream(machine, rank, index):
    rows = []
    while True:
        try:
            rows += batch(machine, rank, index)
        except tq.EndOfStream:
            return rows
        index += 1


def save(machine):
    image, ranges = repack(machine.call(m.HoldSnapshot(1), m.HeldSnapshot))
    return m.LoadSnapshot(image, machine.extents(sum(size for _, size in ranges)))


def test_rows_that_come_back_are_not_kept_for_a_rank_that_has_ended(two_ranks):
    two_ranks.put("p", 4)
    two_ranks.call(m.Seal("p"))
    assert rest_of_stream(two_ranks, rank=0, index=0) == [0, 1]
    assert batch(two_ranks, 1, 0, lease=True) == [2, 3]
    two_ranks.call(m.Settle(two_ranks.last_rows.lease, "failed"))
    assert rest_of_stream(two_ranks, rank=1, index=1) == [2, 3]


def test_a_rank_that_had_no_share_of_a_batch_does_not_replace_anothers(two_ranks):
    two_ranks.put("p", 5)
    two_ranks.call(m.Seal("p"))
    assert batch(two_ranks, 1, 0, lease=True) == [2, 3]
    two_ranks.call(m.Settle(two_ranks.last_rows.lease, "failed"))
    assert batch(two_ranks, 0, 1) == [4]
    assert batch(two_ranks, 1, 1) == [2, 3]
    assert batch(two_ranks, 0, 1) == [4]


def test_after_a_reset_a_fast_rank_does_not_take_a_slow_ranks_batches(two_ranks):
    two_ranks.put("p", 8)
    two_ranks.call(m.Seal("p"))
    for _ in range(2):
        assert rest_of_stream(two_ranks, rank=0, index=0) == [0, 1, 4, 5]
        assert rest_of_stream(two_ranks, rank=1, index=0) == [2, 3, 6, 7]
        two_ranks.call(m.Reset("p", "train"))


def test_after_a_reset_cleared_rows_spoil_no_later_batch(two_ranks):
    two_ranks.put("p", 8)
    two_ranks.call(m.Seal("p"))
    rest_of_stream(two_ranks, rank=0, index=0)
    two_ranks.call(m.Clear([by_id("p", [0, 1])]))
    two_ranks.call(m.Reset("p", "train"))
    rows = rest_of_stream(two_ranks, rank=0, index=0) + rest_of_stream(two_ranks, rank=1, index=0)
    assert sorted(rows) == [2, 3, 4, 5, 6, 7]


def test_a_batch_that_was_leased_at_a_checkpoint_waits_for_its_rank(two_ranks):
    two_ranks.put("p", 8)
    assert batch(two_ranks, 0, 0) == [0, 1]
    assert batch(two_ranks, 1, 0, lease=True) == [2, 3]
    two_ranks.call(save(two_ranks))
    assert batch(two_ranks, 0, 1) == [4, 5]
    assert batch(two_ranks, 1, 0) == [2, 3]


def test_a_load_ends_a_waiting_take_if_it_seals_a_partition_that_has_no_rows():
    machine = Machine()
    machine.call(m.Seal("p"))
    checkpoint = save(machine)
    machine.call(m.ClearPartition("p"))
    assert machine.take("p", 1) is PARKED
    waiting = machine.last_seq
    machine.call(checkpoint)
    with pytest.raises(tq.EndOfStream):
        machine.later(waiting)


def test_writing_a_lost_field_again_serves_a_take_that_waits_for_another_field():
    machine = Machine()
    ids = machine.put("p", 1, fields=["lost"])
    machine.unit = machine.add_unit("unit-0")
    machine.put("p", 1, fields=["x"], ids=ids)
    assert machine.take("p", 1, fields=["x"]) is PARKED
    waiting = machine.last_seq
    machine.put("p", 1, fields=["lost"], ids=ids)
    assert ids_of(machine.later(waiting)) == ids


def test_a_rank_that_has_its_rows_again_leaves_no_gap_in_anothers_batches(two_ranks):
    two_ranks.put("p", 8)
    two_ranks.call(m.Seal("p"))
    batch(two_ranks, 1, 0, lease=True)
    two_ranks.call(m.Settle(two_ranks.last_rows.lease, "failed"))
    rows = rest_of_stream(two_ranks, rank=1, index=1) + rest_of_stream(two_ranks, rank=0, index=0)
    assert sorted(rows) == list(range(8))


@pytest.mark.parametrize("restart", [False, True])
def test_the_rest_of_a_share_that_was_partly_cleared_is_still_handed_out(two_ranks, restart):
    two_ranks.put("p", 4)
    two_ranks.call(m.Seal("p"))
    assert rest_of_stream(two_ranks, rank=0, index=0) == [0, 1]
    two_ranks.call(m.Clear([by_id("p", [2])]))
    with pytest.raises(tq.StorageKeyNotFoundError):
        batch(two_ranks, 1, 0)
    if restart:
        two_ranks.restart()
    assert rest_of_stream(two_ranks, rank=1, index=1) == [3]


@pytest.mark.parametrize("last_world", [2, 3])
def test_a_loader_goes_back_to_a_step_from_before_the_world_size_changed(last_world):
    machine = Machine()
    machine.put("p", 12)

    def train(world, resume, steps):
        sharding = m.PlanSpec("train", ["p"], ["x"], 1, world, None, pad=True)
        opened = machine.call(m.OpenPlan(sharding, 0, resume), m.OpenedPlan)
        ids = []
        for step in range(opened.step, opened.step + steps):
            for rank in range(world):
                rows = machine.call(m.TakeStep("train", opened.plan, rank, step), m.Rows)
                machine.call(m.Settle(rows.lease, "done"))
                ids += ids_of(rows)
        return opened.plan, ids

    plan, _ = train(world=2, resume=None, steps=3)
    assert train(world=3, resume=(plan, 3), steps=1) == (plan, [6, 7, 8])
    assert train(last_world, resume=(plan, 1), steps=6 // last_world) == (plan, [2, 3, 4, 5, 6, 7])
