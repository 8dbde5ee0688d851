"""A call costs the controller what it touches, and its memory follows its content. Work is counted, never timed."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
from support.machine import PARKED, Machine

import transfer_queue as tq
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.collector import collection_paused


def calls_made(action):
    """How many functions it calls, Python's and C's."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    with collection_paused():  # A collection would run the finalisers of other tests' garbage.
        sys.setprofile(note)
        try:
            action()
        finally:
            sys.setprofile(None)
    return count


def allocated(action):
    """The bytes that it leaves allocated, and the most at any moment. To scan rows, numpy needs a byte for each."""
    tracemalloc.start()
    try:
        action()
        gc.collect()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def park(machine, request):
    assert machine.call(request, timeout=1e6) is PARKED
    return machine.last_seq


def beside_key_waits(waiters):
    machine = Machine()
    keys = [f"k{number}" for number in range(waiters)]
    machine.put("p", waiters, keys=keys)
    seqs = [park(machine, m.AwaitRows("p", [key], ["reward"], None)) for key in keys]
    cost = calls_made(lambda: machine.put("p", 1, keys=["k3"], fields=["reward"]))
    cost += calls_made(lambda: machine.call(m.Clear([m.Selection("p", ["k4"])])))
    assert list(machine.pushed) == [seqs[3]]
    return cost


def beside_takes(waiters):
    machine = Machine()
    seqs = [park(machine, m.Take("p", "train", ["x"], 1)) for _ in range(waiters)]
    cost = calls_made(lambda: machine.put("p", 1))
    assert list(machine.pushed) == seqs[:1]
    return cost


def beside_blocked_puts(waiters):
    machine = Machine()
    machine.call(m.Configure("p", max_bytes=8))
    machine.put("p", 1, keys=["first"])
    seqs = [park(machine, machine.commit(m.Selection("p"), 1, {"x": [8]})) for _ in range(waiters)]
    cost = calls_made(lambda: machine.call(m.Clear([m.Selection("p", ["first"])])))
    cost += calls_made(lambda: machine.add_unit("unit-1"))
    assert list(machine.pushed) == seqs[:1]
    return cost


@pytest.mark.parametrize("cost_of_a_change", [beside_key_waits, beside_takes, beside_blocked_puts])
def test_a_change_costs_the_same_however_many_calls_wait(cost_of_a_change):
    assert cost_of_a_change(500) < 1.2 * cost_of_a_change(10)


@pytest.mark.parametrize("order", [1, -1])
def test_a_wait_for_many_keys_costs_about_the_same_for_each_in_any_order(order):
    def cost(count):
        machine = Machine()
        keys = [f"k{number}" for number in range(count)]
        seq = park(machine, m.AwaitRows("p", keys, ["x"], {"status": "done"}))
        calls = calls_made(
            lambda: [machine.put("p", 1, keys=[key], tags=[{"status": "done"}]) for key in keys[::order]]
        )
        assert machine.later(seq).keys == keys
        return calls / count

    assert cost(600) < 1.2 * cost(30)


@pytest.mark.parametrize("waits", [True, False])
def test_many_different_filters_each_keep_their_index(waits):
    rows = 2000
    machine = Machine(polling_mode=not waits)
    machine.put("p", rows, tags=[{"env": -1}] * rows)
    takes = [m.Take("p", "train", ["x"], 1, where={"env": env}) for env in range(100)]

    def ask_all():
        for take in takes:
            machine.call(take, timeout=1e6)

    ask_all()
    cost = calls_made(lambda: machine.put("p", 1, tags=[{"env": -1}]))
    if not waits:
        cost += calls_made(ask_all)
    assert cost < len(takes) * rows / 4


@pytest.mark.parametrize("sampler", [tq.SequentialSampler(), tq.GRPOGroupNSampler(4)])
@pytest.mark.parametrize("sealed", [True, False])
def test_a_put_beside_waiting_takes_does_not_go_through_the_rows(sampler, sealed):
    rows = 400_000
    machine = Machine(sampler=sampler)
    machine.put("p", rows)
    machine.put("p", 8, ids=range(0, 32, 4), fields=["y"])
    if sealed:
        machine.call(m.Seal("p"))
    park(machine, m.Take("p", "train", ["y"], 8, where={"v": {">": 0}}, until_consumed=True))
    puts = [lambda row=row: machine.put("p", 1, ids=[row], fields=["y"], tags=[{"v": 0}]) for row in range(1, 20, 4)]
    # The least, because the log of changes or an array may grow in any one.
    assert min(allocated(put)[1] for put in puts) < rows / 4


def test_rare_fields_cost_nothing_for_the_rows_that_lack_them():
    machine = Machine()
    machine.put("p", 50_000)
    before = len(encode(machine.state.snapshot()))

    def add_fields():
        for number in range(100):
            machine.put("p", 1, ids=[number * 499], fields=[f"tool_{number}"])

    assert allocated(add_fields)[0] < 1 << 20
    assert len(encode(machine.state.snapshot())) < 1.05 * before
    assert len(machine.send(m.Locate([m.Selection("p")]))) < before
    machine.snapshot()
    machine.restart()
    machine.controller.check_invariants()
    assert machine.take("p", 1, fields=["tool_7"]) == [7 * 499]


def test_tasks_cost_nothing_for_the_rows_that_they_have_not_taken():
    machine = Machine()
    machine.put("p", 100_000)
    before = len(encode(machine.state.snapshot()))

    def take_for_each():
        for task in range(1000):
            machine.take("p", 4, task=f"task-{task}", lease=task % 2 == 0)

    assert allocated(take_for_each)[0] < 48 << 20
    assert len(encode(machine.state.snapshot())) < 1.1 * before


def test_the_count_of_the_controllers_memory_is_near_what_it_allocates():
    rows = 20_000
    machine = Machine()

    def put():
        keys = [f"prompt-{number}" for number in range(rows)]
        tags = [{"uid": key, "version": 3, "status": "done"} for key in keys]
        machine.put("p", rows, keys=keys, fields=["x", "y"], tags=tags, length=np.arange(rows).tolist())
        machine.journal.clear()
        machine.call(m.Ping())

    assert 0.7 < allocated(put)[0] / machine.state.memory() < 1.4
