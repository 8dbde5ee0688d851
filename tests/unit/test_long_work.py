"""Long work is cut into slices or done in a child, and still sees, or takes effect at, one instant."""

import os
import random
import signal
import subprocess
import sys
from collections import Counter

import msgspec
import numpy as np
import psutil
import pytest
from support.machine import PARKED, Machine
from support.slices import use_tiny_slices
from test_costs import calls_made

import transfer_queue as tq
from transfer_queue.client import clearing
from transfer_queue.controller.state import labels
from transfer_queue.errors import InvalidRequest, TimedOut
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.reports import PartitionStatus
from transfer_queue.protocol.snapshot import Snapshot
from transfer_queue.protocol.values import encode

EVERY_ROW = [m.Selection("p")]


def keys_of(numbers):
    return [f"k{number}" for number in numbers]


def filled(rows, **settings):
    """A machine that does a slice only when it is told to."""
    machine = Machine(**settings)
    for first in range(0, rows, 1000):
        numbers = range(first, min(rows, first + 1000))
        machine.put("p", len(numbers), keys=keys_of(numbers), tags=[{"v": number % 4} for number in numbers])
    machine.settles = False
    return machine


def one_slice(machine):
    machine.controller.on_time(machine.now)
    machine.collect()


def start(machine, request, **options):
    assert machine.call(request, **options) is PARKED
    return machine.last_seq


def finish(machine, seq, reply=object):
    machine.settle()
    machine.collect()
    return machine.later(seq, reply)


def forked_children():
    this = psutil.Process()
    return [child for child in this.children() if child.status() != "zombie" and child.cmdline() == this.cmdline()]


# How much one turn does

LONG_REQUESTS = {
    "list": lambda rows: m.ListKeys("p"),
    "list_where": lambda rows: m.ListKeys(None, {"v": {"in": [1, 2]}}),
    "locate_where": lambda rows: m.Locate(EVERY_ROW, where={"v": 1}, with_labels=True),
    "take_where": lambda rows: m.Take("p", "train", ["x"], 1, where={"v": 9}),
    "take_by_priority": lambda rows: m.Take("p", "best", ["x"], 1),
    "inspect": lambda rows: m.Inspect("partition", "p"),
    "save": lambda rows: m.HoldSnapshot(1),
    "clear_where": lambda rows: m.Clear(EVERY_ROW, {"v": {">": 0}}),
    "clear_keys": lambda rows: clearing.clear_request("p", keys_of(range(rows)), None),
    "clear_ids": lambda rows: m.Clear([m.Selection("p", ids=np.arange(rows).tobytes())]),
    "clear_partition": lambda rows: m.ClearPartition("p"),
    "ttl": lambda rows: m.Configure("p", ttl=0.01),
}


@pytest.mark.parametrize("name", LONG_REQUESTS)
def test_no_turn_does_more_in_a_larger_store(name):
    def most_in_a_turn(rows):
        machine = filled(rows, samplers={"best": tq.PrioritySampler("v")})
        request = LONG_REQUESTS[name](rows)
        costs = [calls_made(lambda: machine.send(request))]
        machine.now += 0.2
        costs.append(calls_made(lambda: one_slice(machine)))
        while machine.controller.is_busy:
            costs.append(calls_made(lambda: one_slice(machine)))
        return max(costs)

    assert most_in_a_turn(36_000) < 1.3 * most_in_a_turn(12_000) + 1000


def test_a_poll_that_asks_again_reads_only_what_has_changed():
    machine = filled(20_000)
    poll = m.ListKeys("p", {"v": 9})
    assert finish(machine, start(machine, poll)) == {"p": {}}
    machine.put("p", 1, keys=["k77"], tags=[{"v": 9}])
    assert machine.call(poll) == {"p": {"k77": {"v": 9}}}


def test_a_new_task_and_one_that_was_reset_take_their_first_rows_at_once():
    machine = filled(40_000)
    for _ in range(2):
        assert machine.take("p", 2, where={"v": 3}) == [3, 7]
        assert machine.take("p", 2, where={"v": 3}) == [11, 15]
        machine.call(m.Reset("p", "train"))


def test_a_large_array_grows_where_it_is():
    array = c.grown(c.NOTHING, 1 << 18)
    array[-1] = 7
    longer = c.grown(array, 1 << 22)
    assert np.shares_memory(array, longer)
    assert longer.nonzero()[0].tolist() == [len(array) - 1]


# One instant


class Race:
    """Small calls between the slices of long ones, beside a dict of what the rows should be."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.machine = filled(0)
        self.tags = {}
        self.consumed = set()
        self.seen = Counter()
        for _ in range(20):
            self.put()

    def some_keys(self, most):
        return keys_of(self.random.sample(range(60), self.random.randint(1, most)))

    def put(self):
        keys = self.some_keys(3)
        tags = [{"v": self.random.randrange(4)} for _ in keys]
        fields = self.random.choice([["x"], ["x", "y"]])
        self.machine.put("p", len(keys), keys=keys, tags=tags, fields=fields)
        self.tags.update(zip(keys, tags))

    def clear_one(self):
        keys = self.some_keys(1)
        self.machine.call(m.Clear([m.Selection("p", keys)]))
        self.forget(keys)

    def take_one(self):
        rows = self.machine.call(m.Take("p", "train", ["x"], 1, whatever_is_ready=True), m.Rows)
        if rows is PARKED:
            self.machine.call(m.Ping(), notices=[m.Abort(self.machine.last_seq)])
        elif rows.ids:
            (key,) = self.machine.call(m.KeysOf(m.Selection("p", ids=rows.ids)))
            assert key in self.tags
            assert key not in self.consumed
            self.consumed.add(key)

    def forget(self, keys):
        for key in keys:
            self.tags.pop(key, None)
            self.consumed.discard(key)

    def meddle(self):
        if self.random.random() < 0.3:
            self.random.choice([self.put, self.put, self.clear_one, self.take_one])()
        (key,) = self.some_keys(1)
        request = m.Locate([m.Selection("p", [key])], with_labels=True, none_is_fine=True)
        (rows,) = self.machine.call(request, m.Located).rows
        assert rows.tags == [self.tags[key] for _ in range(key in self.tags)]

    def list_keys(self):
        where = self.random.choice([None, {"v": {">": 1}}])
        instants = [self.listing(where)]
        answer = self.machine.call(m.ListKeys("p", where))
        seq = self.machine.last_seq
        while answer is PARKED:
            self.meddle()
            instants.append(self.listing(where))
            one_slice(self.machine)
            answer = self.machine.later(seq, object)
        assert list(answer["p"].items()) in instants
        self.seen["a listing was raced"] += instants[0] != instants[-1]

    def listing(self, where):
        return [(key, tag) for key, tag in self.tags.items() if not where or tag["v"] > 1]

    def clear_many(self):
        keys = self.random.choice([None, self.some_keys(50)])
        where = self.random.choice([None, {"v": {">": 1}}])
        machine = self.machine
        request = clearing.clear_request("p", keys, where)
        is_parked = m.decode_answer(machine.send(request)).parked
        seq = machine.last_seq
        outcomes = machine.state.deployment.sessions[machine.client].outcomes
        while is_parked and seq not in outcomes and seq not in machine.pushed:
            self.meddle()
            one_slice(machine)
        cleared = [key for key, _ in self.listing(where) if keys is None or key in keys]
        self.forget(cleared)
        if cleared:
            self.seen["rows were unswept"] += bool(machine.state.unswept)
            assert machine.call(request, m.Amount, seq=seq).rows == len(cleared)  # a repeat clears no more

    def pass_time(self):
        for _ in range(self.random.randrange(40)):
            size = self.machine.state.partitions["p"].size
            one_slice(self.machine)
            self.seen["a compaction"] += self.machine.state.partitions["p"].size < size
            self.meddle()

    def restart(self):
        def contents():
            state = self.machine.state
            live = {extent_id: extent.live for extent_id, extent in state.catalog.extents.items()}
            return state.unswept, state.partitions["p"].nbytes, live

        before = contents()
        self.machine.restart()
        assert contents() == before
        self.seen["a restart in a sweep"] += bool(self.machine.state.unswept)

    def run(self):
        steps = [self.list_keys, self.clear_many, self.pass_time, self.pass_time, self.restart]
        for step in self.random.choices(steps, k=25):
            step()
            self.machine.state.check_invariants()
        self.machine.settle()
        self.machine.settles = True
        assert self.machine.call(m.ListKeys("p")) == {"p": self.tags}
        _, flags = self.machine.call(m.Progress("p", task="train"))
        assert list(flags) == [key in self.consumed for key in self.tags]
        return self.seen


def test_lists_clears_and_compactions_are_atomic_beside_other_calls(monkeypatch):
    use_tiny_slices(monkeypatch)
    monkeypatch.setattr(clearing, "_MOST_KEYS_UNPAGED", 20)
    monkeypatch.setattr(clearing, "_KEYS_IN_A_PAGE", 5)
    monkeypatch.setattr(labels, "_LEAST_WASTE_TO_COMPACT", 100)
    seen = sum((Race(seed).run() for seed in range(12)), Counter())
    for event in ("a listing was raced", "rows were unswept", "a compaction", "a restart in a sweep"):
        assert seen[event] >= 3, seen


def test_a_large_clear_returns_when_its_bytes_are_free_or_at_its_deadline():
    machine = filled(10_000)
    seq = start(machine, m.ClearPartition("p"))
    assert machine.call(m.ListPartitions()) == []
    machine.put("p", 1, keys=["k0"])
    assert finish(machine, seq, m.Amount) == m.Amount(10_000, 80_000)
    assert machine.state.catalog.nbytes == 8

    machine = filled(10_000)
    seq = start(machine, m.ClearPartition("p"), timeout=0)
    one_slice(machine)
    assert machine.state.unswept
    assert machine.later(seq, m.Amount).rows == 10_000


def test_a_large_clear_that_is_given_up_or_malformed_clears_nothing():
    machine = filled(10_000)
    seq = start(machine, m.Clear(EVERY_ROW, {"v": 1}))
    one_slice(machine)
    machine.call(m.Ping(), notices=[m.Abort(seq)])
    assert finish(machine, seq) is PARKED

    pages = [msgspec.Raw(encode(page)) for page in (["k1"], ["k2"], [3])]
    seq = start(machine, m.Clear([m.Selection("p", [])], key_pages=pages))
    with pytest.raises(InvalidRequest, match="a key is wrong"):
        finish(machine, seq)
    assert machine.state.partitions["p"].rows == 10_000


def test_a_take_times_out_only_once_it_has_read_every_row():
    machine = filled(10_000)
    machine.put("p", 1, keys=["k9999"], tags=[{"v": 9}])
    assert finish(machine, start(machine, m.Take("p", "a", ["x"], 1, where={"v": 9}), timeout=0), m.Rows).tags
    seq = start(machine, m.Take("p", "b", ["x"], 2, where={"v": 9}), timeout=0)
    machine.settle()
    one_slice(machine)
    with pytest.raises(TimedOut, match="1 is ready, 9,999 are stale"):
        machine.later(seq)


def test_a_scan_ends_however_fast_rows_are_put():
    machine = filled(10_000)
    seq = start(machine, m.ListKeys("p", {"v": 9}))
    for _ in range(15):
        machine.put("p", 5000, tags=[{"v": 0}] * 5000)
        one_slice(machine)
    assert machine.later(seq, object) == {"p": {}}


def test_the_highest_rows_come_first_while_stale_entries_are_dropped():
    machine = filled(500, sampler=tq.PrioritySampler("v"))
    values = {}
    chance = random.Random(0)
    for _ in range(200):
        for row in chance.sample(sorted(values) or range(500), len(values) // 10 or 500):
            values[row] = chance.random()
        machine.put("p", len(values), ids=list(values), tags=[{"v": value} for value in values.values()])
        best = max(values, key=values.get)
        assert machine.take("p", 1) == [best]
        del values[best]


# Forked children


def test_a_save_has_the_rows_of_one_instant():
    machine = filled(10_000)
    seq = start(machine, m.HoldSnapshot(1))
    while not forked_children() and seq not in machine.pushed:
        one_slice(machine)
    machine.call(m.Clear([m.Selection("p", ["k0"])]))
    held = finish(machine, seq, m.HeldSnapshot)
    saved = msgspec.msgpack.decode(held.snapshot, type=Snapshot).partitions["p"]
    assert msgspec.msgpack.decode(saved.keys) == keys_of(range(10_000))


def test_long_reads_have_one_child_at_a_time_which_ends_with_its_call():
    machine = filled(20_000)
    seqs = [start(machine, m.Locate(EVERY_ROW, with_labels=True)) for _ in range(4)]
    while not machine.pushed:
        one_slice(machine)
        assert len(forked_children()) <= 1
    machine.call(m.Ping(), notices=[m.Abort(seq) for seq in seqs])
    machine.settle()
    for child in forked_children():
        child.wait(10)
    assert len(machine.pushed) == 1


@pytest.mark.parametrize("fault", ["refused", "killed"])
def test_a_long_read_is_answered_although_no_child_lives(fault, monkeypatch):
    fork = os.fork

    def faulty_fork():
        if fault == "refused":
            raise BlockingIOError("too many processes")
        pid = fork()
        if not pid:
            os.kill(os.getpid(), signal.SIGKILL)
        return pid

    machine = filled(10_000)
    monkeypatch.setattr(os, "fork", faulty_fork)
    status = finish(machine, start(machine, m.Inspect("partition", "p")), PartitionStatus)
    assert status.tags == {"v": dict.fromkeys("0123", 2500)}


PARENT = """
import os, socket, time
from transfer_queue.runtime.child import Forker

def compute():
    print(os.getpid(), flush=True)
    time.sleep(60)

listener = socket.create_server(("127.0.0.1", 0))
for seconds in Forker().run(compute, parts=1):
    time.sleep(seconds)
"""


def test_a_child_holds_no_socket_and_dies_with_its_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        try:
            child = psutil.Process(int(parent.stdout.readline()))
            assert psutil.Process(parent.pid).net_connections()
            assert not child.net_connections()
        finally:
            parent.kill()
        assert parent.stdout.read() == b""  # This returns when the child has closed its end too.
