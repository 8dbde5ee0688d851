"""The controller against plain dicts, over seeded sequences of requests, faults and restarts."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from machine import PARKED, Machine, ids_of

import transfer_queue as tq
from transfer_queue.wire import cells as c
from transfer_queue.wire import messages as m
from transfer_queue.wire.limits import EXTENT_BYTES

partitions = st.sampled_from(["p", "q"])
tasks = st.sampled_from(["oldest", "pairs", "best"])
field_sets = st.lists(st.sampled_from(["a", "b"]), unique=True, max_size=2)
key_lists = st.lists(st.sampled_from("uvwxyz"), unique=True, min_size=1, max_size=4)
lengths = st.sampled_from([0, 1, 100, 40_000, EXTENT_BYTES + 1])
wheres = st.sampled_from([None, {"v": {">=": 2}}])
MAX_ATTEMPTS = 2


@dataclass
class Row:
    id: int
    ordinal: int
    key: str | None
    fields: dict = field(default_factory=dict)  # each a length, and the unit that holds it
    tag: dict = field(default_factory=dict)
    state: dict = field(default_factory=dict)
    attempts: dict = field(default_factory=dict)

    @property
    def lost(self):
        return any(unit == "lost" for _, unit in self.fields.values())


class AgainstDicts(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        samplers = {"pairs": tq.GRPOGroupNSampler(2), "best": tq.PrioritySampler("v")}
        self.machine = Machine(samplers=samplers, unit_lost_after=1e9)
        self.partitions, self.added, self.leases, self.next_id = {}, {}, {}, 0
        self.waiting = []

    def add_row(self, partition, key=None):
        row = Row(self.next_id, self.added.get(partition, 0), key)
        self.next_id, self.added[partition] = self.next_id + 1, row.ordinal + 1
        self.partitions.setdefault(partition, []).append(row)
        return row

    def write(self, rows, selection, fields, length, value):
        sizes = {name: [length + (at % 2 if length else 0) for at in range(len(rows))] for name in fields}
        tags = None if value is None else [{"v": (value + at) % 4} for at in range(len(rows))]
        commit = self.machine.commit(selection, len(rows), sizes, tags)
        answer = self.machine.send(commit)
        assert self.machine.send(commit, seq=self.machine.last_seq) == answer  # a retry takes effect once
        for at, row in enumerate(rows):
            row.fields.update({name: (sizes[name][at], self.machine.unit) for name in fields})
            row.tag.update(tags[at] if tags else {})

    @rule(
        partition=partitions,
        count=st.integers(1, 5),
        fields=field_sets,
        length=lengths,
        value=st.none() | st.integers(0, 3),
    )
    def put_new(self, partition, count, fields, length, value):
        self.write([self.add_row(partition) for _ in range(count)], m.Selection(partition), fields, length, value)

    @rule(partition=partitions, keys=key_lists, fields=field_sets, length=lengths, value=st.none() | st.integers(0, 3))
    def put_keys(self, partition, keys, fields, length, value):
        known = {row.key: row for row in self.partitions.get(partition, [])}
        rows = [known.get(key) or self.add_row(partition, key) for key in keys]
        self.write(rows, m.Selection(partition, keys), fields, length, value)

    @rule(
        partition=partitions,
        ids=st.lists(st.integers(0, 12), min_size=1, max_size=3),
        fields=st.sampled_from([["a"], ["a", "b"]]),
    )
    def put_ids(self, partition, ids, fields):
        known = {row.id: row for row in self.partitions.get(partition, [])}
        selection = m.Selection(partition, ids=np.array(ids).tobytes())
        if all(row in known for row in ids):
            self.write([known[row] for row in ids], selection, fields, 7, None)
        else:
            with pytest.raises(tq.StorageKeyNotFoundError):
                self.machine.call(self.machine.commit(selection, len(ids), dict.fromkeys(fields, [7] * len(ids))))

    def expected(self, take):
        ready = [
            row
            for row in self.partitions.get(take.partition, [])
            if take.task not in row.state and not row.lost and row.fields.keys() >= set(take.fields)
            if take.where is None or row.tag.get("v", -1) >= 2
        ]
        if take.task == "pairs":
            ordinals = {row.ordinal for row in ready}
            ready = [row for row in ready if row.ordinal ^ 1 in ordinals]
        if take.task == "best":
            ready.sort(key=lambda row: -row.tag.get("v", -1))
        return ready[: take.count] if len(ready) >= take.count else None

    def granted(self, take, rows):
        expected = self.expected(take)
        assert ids_of(rows) == (PARKED if expected is None else [row.id for row in expected])
        for row in expected or ():
            row.state[take.task] = rows.lease if take.lease else "consumed"
        if expected and take.lease:
            self.leases[rows.lease] = take.task, expected
        return expected

    @rule(partition=partitions, task=tasks, fields=field_sets, where=wheres, lease=st.booleans(), give_up=st.booleans())
    def take(self, partition, task, fields, where, lease, give_up):
        take = m.Take(partition, task, fields, 2, where=where, lease=lease, max_attempts=MAX_ATTEMPTS)
        rows = self.machine.call(take, m.Rows, timeout=1e6)
        seq, taken = self.machine.last_seq, self.granted(take, rows)
        if give_up:
            self.machine.call(m.Ping(), notices=[m.Abort(seq)])
            for row in taken or ():
                del row.state[task]
            if taken and lease:
                del self.leases[rows.lease]
        elif taken is None:
            self.waiting.append((seq, take))

    def end_lease(self, lease, verdict):
        task, rows = self.leases.pop(lease)
        for row in rows:
            if row.state.get(task) == lease:
                del row.state[task]
                row.attempts[task] = row.attempts.get(task, 0) + (verdict == "failed")
                if verdict == "done" or (verdict == "failed" and row.attempts[task] >= MAX_ATTEMPTS):
                    row.state[task] = "consumed" if verdict == "done" else "set aside"

    @precondition(lambda self: self.leases)
    @rule(verdict=st.sampled_from(["done", "failed", "untried"]), data=st.data())
    def settle(self, verdict, data):
        lease = data.draw(st.sampled_from(sorted(self.leases)))
        task, rows = self.leases[lease]
        alive = {id(row) for partition in self.partitions.values() for row in partition}
        if all(row.state.get(task) == lease for row in rows if id(row) in alive):
            self.machine.call(m.Settle(lease, verdict))
            self.end_lease(lease, verdict)
        else:
            with pytest.raises(tq.LeaseLost):
                self.machine.call(m.Settle(lease, verdict))
            self.end_lease(lease, "untried")

    @rule()
    def client_dies(self):
        self.machine.disconnect(self.machine.client)
        self.machine.client, self.waiting = self.machine.connect(), []
        for lease in list(self.leases):
            self.end_lease(lease, "failed")

    @rule(partition=partitions, ids=st.lists(st.integers(0, 25), max_size=6), where=wheres)
    def clear(self, partition, ids, where):
        rows = self.partitions.get(partition, [])
        kept = [row for row in rows if row.id not in ids or (where and row.tag.get("v", -1) < 2)]
        cleared = self.machine.call(
            m.Clear([m.Selection(partition, ids=np.array(ids, int).tobytes())], where), m.Amount
        )
        assert cleared.rows == len(rows) - len(kept)
        rows[:] = kept

    @rule(partition=partitions)
    def churn(self, partition):
        """Enough rows come and go for the partition to be compacted."""
        if not self.waiting:
            ids = [self.add_row(partition).id for _ in range(1200)]
            assert self.machine.put(partition, 1200, fields=["c"]) == ids
            self.machine.call(m.Clear([m.Selection(partition, ids=np.array(ids).tobytes())]))
            del self.partitions[partition][-1200:]

    @rule(partition=partitions)
    def clear_partition(self, partition):
        self.machine.call(m.ClearPartition(partition))
        self.partitions.pop(partition, None)
        self.added.pop(partition, None)

    @rule(partition=partitions, task=tasks)
    def reset(self, partition, task):
        self.machine.call(m.Reset(partition, task))
        for row in self.partitions.get(partition, []):
            row.state.pop(task, None)
            row.attempts.pop(task, None)

    @rule()
    def unit_restarts(self):
        self.machine.unit = self.machine.add_unit("unit-0")
        for row in (row for rows in self.partitions.values() for row in rows):
            row.fields = {name: (length, "lost" if length else None) for name, (length, _) in row.fields.items()}

    @rule()
    def compact(self):
        machine = self.machine
        machine.advance(2.5)
        machine.controller.on_report(m.Report(machine.store.catalog.units[machine.unit].info), machine.now)
        move = machine.call(m.NextMove(), m.Move, timeout=0)
        machine.call(m.Ping(), notices=[m.Abort(machine.last_seq)])
        if move is not PARKED:
            machine.call(m.Moved(move, machine.extents(int(c.ints(move.sizes).sum()))))

    @rule(snapshot=st.booleans())
    def controller_restarts(self, snapshot):
        if snapshot:
            self.machine.snapshot()
        else:
            self.machine.restart()
            self.waiting = []

    @invariant()
    def agrees(self):
        for seq, take in list(self.waiting):  # in the order in which they came
            if self.granted(take, self.machine.later(seq)):
                self.waiting.remove((seq, take))
        self.machine.controller.check_invariants()
        assert self.machine.call(m.ListPartitions()) == list(self.partitions)
        for name, rows in self.partitions.items():
            listing = m.Locate([m.Selection(name)], with_extents=False, with_labels=True)
            (found,) = self.machine.call(listing, m.Located).rows
            assert (ids_of(found), found.keys) == ([row.id for row in rows], [row.key for row in rows])
            assert [tag or {} for tag in found.tags] == [row.tag for row in rows]
            assert found.columns.keys() == {name for row in rows for name in row.fields}
            for column, cells in found.columns.items():
                stored = [
                    (cell[c.SHAPE], cell[c.ADDRESS] == c.LOST) if cell[c.KIND] else None for cell in c.unpack(cells)
                ]
                written = [row.fields.get(column) for row in rows]
                assert stored == [cell and (cell[0], cell[1] == "lost") for cell in written]
            for task in ("oldest", "pairs", "best"):
                flags = self.machine.call(m.Progress(name, task=task))[1]
                assert list(flags) == [row.state.get(task) == "consumed" for row in rows]


TestAgainstDicts = AgainstDicts.TestCase
TestAgainstDicts.settings = settings(max_examples=120, stateful_step_count=40)
