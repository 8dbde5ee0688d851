"""Puts, takes, leases, receipts, seals, limits, waits and checkpoints, with every answer foretold by `rules`."""

import copy
import itertools
from dataclasses import dataclass

import numpy as np

import transfer_queue as tq
from support.machine import PARKED, Machine, ids_of
from support.model.base import FOREVER, Model, by_id, outcome, same, step
from support.model.rules import CONSUMED, FRESH_ENOUGH, MAX_ATTEMPTS, SET_ASIDE, Grant, Partition, Row
from transfer_queue.errors import ExtentsDropped
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m

TASKS = ["oldest", "pairs", "best"]
KEYS = "uvwxyz"
# How long the rows of a taker that has gone stay for another process to read.
UNREAD_SECONDS = 60
UNREAD_SECONDS_WHEN_FULL = 1
# After this long, smaller puts may pass one that waits. The model's writers give up sooner.
STALL_SECONDS = 30


@dataclass(eq=False)
class Call:
    client: int
    partition: str
    request: object
    since: float
    seq: int = 0
    lengths: dict | None = None  # for a put: by field, each row's length
    unit: int | None = None  # for a put: where its bytes were written


class Streams(Model):
    MAX_BYTES = (None, 60, 150)
    MUST_SEE = (
        "full batch", "short last batch", "end of stream", "sealed take waits for a field",
        "sealed take waits for a lease", "waiting take served", "take given up", "new rows refused by a seal",
        "field added after a seal", "row expired", "held row expired", "row set aside", "row lost",
        "consumed row cleared", "receipt read in part", "receipt read by field", "unread rows let go",
        "unread rows let go for a put", "read after the taker went", "acknowledgement refused", "write through a lease",
        "write through a lost lease", "put can never fit", "put waits for room", "put that fits waits its turn",
        "waiting put served", "kv_wait waits", "waiting kv_wait served", "groups start afresh", "old epoch refused",
        "leased row back after a load", "compaction", "restart",
    )  # fmt: skip

    def __init__(self, seed):
        super().__init__(seed)
        samplers = {"pairs": tq.GRPOGroupNSampler(2), "best": tq.PrioritySampler("v")}
        self.machine = Machine(samplers=samplers, unit_lost_after=1e9)
        self.clients = [self.machine.client, self.machine.connect()]
        # Some runs keep to one partition or task, so that their steps meet more often.
        self.names = self.some("pq", 2)
        self.tasks = self.some(TASKS, 3)
        self.share_of_leases = self.random.choice([0.1, 0.5, 0.9])
        self.partitions = {name: Partition() for name in self.names}
        self.row_ids = itertools.count()
        self.leases = {}
        self.receipts = {}
        self.waiting = []
        self.epoch = self.machine.state.deployment.epoch
        self.checkpoint = None
        for _ in self.names:
            self.configure()

    def pick_partition(self):
        name = self.random.choice(self.names)
        return name, self.partitions[name]

    def pick_fields(self):
        return self.random.choice([[], ["a"], ["a"], ["b"], ["a", "b"], ["a", "b"]])

    def pick_where(self):
        return self.random.choice([None, None, FRESH_ENOUGH])

    def pick_recent(self, grants):
        return self.random.choice(list(grants.values())[-4:])

    # Calls that may wait

    def start(self, call):
        payload = self.machine.send(call.request, timeout=FOREVER)
        call.seq = self.machine.last_seq
        self.history.append(f"    {call.request!r:.200}")
        if not self.judge(call, lambda reply: outcome(payload, reply)):
            self.waiting.append(call)
        elif isinstance(call.request, m.Commit) and isinstance(outcome(payload, object), list):
            same(self.machine.send(call.request, seq=call.seq), payload)  # a retry takes effect once
        return call

    def judge(self, call, answer):
        """If the call can be served now, checks its answer, applies it and returns True."""
        if isinstance(call.request, m.Commit):
            served = self.judge_put(call, answer)
        elif isinstance(call.request, m.Take):
            served = self.judge_take(call, answer)
        else:
            served = self.judge_kv_wait(call, answer)
        if not served and call not in self.waiting:
            same(answer(object), PARKED)
        return served

    def serve_waiting_calls(self):
        """The call that has waited longest goes first."""
        self.clear_consumed_rows()
        for call in self.waiting:
            if self.judge(call, lambda reply, seq=call.seq: self.answer_to(seq, reply)):
                self.waiting.remove(call)
                kind = {m.Commit: "put", m.Take: "take", m.AwaitRows: "kv_wait"}[type(call.request)]
                self.seen[f"waiting {kind} served"] += 1
                return self.serve_waiting_calls()
        for call in self.waiting:
            same((call.request, self.answer_to(call.seq, object)), (call.request, PARKED))

    def give_up(self, call):
        self.waiting.remove(call)
        self.tell(m.Abort(call.seq), call.client)
        self.serve_waiting_calls()

    @step(3)
    def a_caller_gives_up(self):
        if self.waiting:
            self.give_up(self.random.choice(self.waiting))

    # Puts

    def put(self, selection, count, fields, grant=None):
        self.machine.client = self.random.choice(self.clients)
        lengths = {name: self.random.choices([0, 1, 10, 10, 40], k=count) for name in fields}
        tags = None
        if self.chance(0.5):
            tags = [{"v": self.random.randrange(4)} for _ in range(count)]
        commit = self.machine.commit(selection, count, lengths, tags)
        if grant:
            commit.leases = [grant.id]
            commit.epoch = grant.epoch
        call = Call(self.machine.client, selection.partition, commit, self.machine.now)
        call.lengths = lengths
        call.unit = self.machine.unit
        self.start(call)

    @step(12)
    def put_new_rows(self):
        self.put(m.Selection(self.pick_partition()[0]), self.random.randint(1, 4), self.pick_fields())

    @step(8)
    def put_by_key(self):
        keys = self.some(KEYS, 4)
        self.put(m.Selection(self.pick_partition()[0], keys), len(keys), self.pick_fields())

    @step(6)
    def put_by_id(self):
        name, partition = self.pick_partition()
        ids = [row.id for row in self.some(partition.rows, 5)]
        if not ids or self.chance(0.1):
            ids.append(10**6)
        self.put(by_id(name, ids), len(ids), self.pick_fields() or ["b"])

    @step(4)
    def put_through_a_lease(self):
        if self.leases:
            lease = self.pick_recent(self.leases)
            self.put(by_id(lease.take.partition, lease.ids), len(lease.ids), ["b"], lease)

    def rows_named(self, put):
        """None stands for a row that does not exist."""
        partition = self.partitions[put.rows.partition]
        if put.rows.keys is not None:
            return [partition.keyed(key) for key in put.rows.keys]
        if put.rows.ids is not None:
            return [partition.row(row) for row in c.ints(put.rows.ids).tolist()]
        return [None] * put.count

    def refusal_of(self, call, rows):
        commit = call.request
        partition = self.partitions[call.partition]
        if commit.epoch not in (None, self.epoch):
            self.seen["old epoch refused"] += 1
            return tq.StorageKeyNotFoundError
        if any(self.leases[lease].is_lost(partition) for lease in commit.leases):
            self.seen["write through a lost lease"] += 1
            return tq.LeaseLost
        if None in rows and commit.puts[0].rows.ids is not None:
            return tq.StorageKeyNotFoundError
        if None in rows and partition.sealed:
            self.seen["new rows refused by a seal"] += 1
            return tq.InvalidRequest
        if commit.extents and call.unit != self.machine.unit:
            return ExtentsDropped
        return None

    def waiting_puts(self, name):
        return [call for call in self.waiting if call.partition == name and isinstance(call.request, m.Commit)]

    def judge_put(self, call, answer):
        partition = self.partitions[call.partition]
        line = self.waiting_puts(call.partition)
        if call in line[1:]:
            return False
        rows = self.rows_named(call.request.puts[0])
        error = self.refusal_of(call, rows)
        # A put that waits for room may hear only when its turn comes that its lease has ended.
        will_hear_later = error is tq.LeaseLost and call in line and call.seq not in self.machine.pushed
        if error and not will_hear_later:
            same(answer(object), error)
            return True
        gives_a_first_field = call.lengths and any(row is None or not row.lengths for row in rows)
        if gives_a_first_field and partition.max_bytes is not None:
            size = sum(map(sum, call.lengths.values()))
            if size > partition.max_bytes:
                self.seen["put can never fit"] += 1
                same(answer(object), tq.CapacityError)
                return True
            if partition.nbytes + size > partition.max_bytes:
                self.seen["put waits for room"] += call not in line
                return False
            if line and call not in line:
                self.seen["put that fits waits its turn"] += 1
                return False
        written = answer(list[m.Written])
        assert isinstance(written, list), f"{call.request!r:.200} got {written}"
        same(ids_of(written[0]), self.write(call, rows))
        return True

    def write(self, call, rows):
        partition = self.partitions[call.partition]
        put = call.request.puts[0]
        self.seen["write through a lease"] += bool(call.request.leases)
        self.seen["field added after a seal"] += partition.sealed
        self.start_groups_if_empty(partition, put.count)
        ids = []
        for at, row in enumerate(rows):
            if row is None:
                row = self.add_row(partition, put.rows.keys and put.rows.keys[at])
            for name, lengths in call.lengths.items():
                row.lengths[name] = lengths[at]
                row.lost.discard(name)
            if put.tags:
                row.tag.update(put.tags[at])
            ids.append(row.id)
        return ids

    def start_groups_if_empty(self, partition, count):
        """Whole pairs that are put into an emptied partition are pairs, whatever came before them."""
        if not partition.rows and count % 2 == 0 and partition.added % 2:
            partition.added += 1
            self.seen["groups start afresh"] += 1

    def add_row(self, partition, key):
        row = Row(next(self.row_ids), partition.added // 2, key, self.machine.now)
        partition.exists = True
        partition.added += 1
        partition.rows.append(row)
        return row

    # Takes

    @step(20)
    def take(self):
        self.machine.client = self.random.choice(self.clients)
        name, partition = self.pick_partition()
        task = self.random.choice(self.tasks)
        take = m.Take(name, task, self.pick_fields(), self.random.choice([2, 2, 4]), where=self.pick_where())
        take.lease = self.chance(self.share_of_leases)
        take.max_attempts = MAX_ATTEMPTS
        rows, _ = partition.serve(take, self.leases)
        call = self.start(Call(self.machine.client, name, take, self.machine.now))
        self.serve_waiting_calls()
        if call in self.waiting and self.chance(0.5):
            self.give_up(call)
        elif isinstance(rows, list) and self.chance(0.1):  # the answer never reached the taker
            self.tell(m.Abort(call.seq), call.client)
            self.seen["take given up"] += 1
            for row in rows:
                grant_id = row.state.pop(task)
                self.leases.pop(grant_id, None)
                self.receipts.pop(grant_id, None)

    def judge_take(self, call, answer):
        take = call.request
        partition = self.partitions[call.partition]
        expected, rule = partition.serve(take, self.leases)
        self.seen[rule] += expected is not PARKED or call not in self.waiting
        if expected is PARKED:
            return False
        got = answer(m.Rows)
        if expected is tq.EndOfStream:
            same((take, got), (take, expected))
            return True
        assert isinstance(got, m.Rows), f"{take} got {got}, expected a {rule}"
        same(ids_of(got), [row.id for row in expected])
        same(got.epoch, self.epoch)
        same(got.lease is not None, take.lease)
        same(got.receipt is not None, not take.lease and take.task in partition.cleared_by)
        grant = Grant(got.lease or got.receipt, call.client, got.epoch, take, ids_of(got))
        if got.lease:
            self.leases[grant.id] = grant
        if got.receipt:
            self.receipts[grant.id] = grant
        for row in expected:
            row.state[take.task] = grant.id or CONSUMED
        return True

    def end_grant(self, grant, verdict):
        task = grant.take.task
        for row in grant.held(self.partitions[grant.take.partition]):
            del row.state[task]
            if verdict == "done":
                row.state[task] = CONSUMED
            elif verdict == "failed":
                row.attempts[task] = row.attempts.get(task, 0) + 1
                if row.attempts[task] >= MAX_ATTEMPTS:
                    row.state[task] = SET_ASIDE
                    self.seen["row set aside"] += 1
        grant.ended = "acknowledged" if verdict == "done" else "lost"

    @step(10)
    def settle(self):
        leases = [lease for lease in self.leases.values() if not lease.ended]
        if not leases or self.chance(0.2):
            leases = [lease for lease in self.leases.values() if lease.ended != "acknowledged"]
        if not leases:
            return
        lease = self.random.choice(leases)
        verdict = self.random.choice(["done", "failed", "failed", "untried"])
        answer = self.ask(m.Settle(lease.id, verdict))
        if lease.is_lost(self.partitions[lease.take.partition]):
            same(answer, tq.LeaseLost)
            self.seen["acknowledgement refused"] += 1
            verdict = "untried"
        else:
            same(answer, None)
        self.end_grant(lease, verdict)

    @step(10)
    def read_under_a_receipt(self):
        if not self.receipts:
            return
        unread = {key: its for key, its in self.receipts.items() if its.held(self.partitions[its.take.partition])}
        receipt = self.pick_recent(self.random.choice([unread or self.receipts, self.receipts]))
        for _ in range(self.random.randint(1, 3)):
            self.read(receipt)
            self.serve_waiting_calls()

    def read(self, receipt):
        ids = self.random.choice([receipt.ids, self.some(receipt.ids, 2)])
        fields = self.random.choice([["a"], ["b"], receipt.take.fields])
        self.tell(m.HasRead([receipt.id], np.array(ids, np.int64).tobytes(), fields, receipt.epoch))
        held = receipt.held(self.partitions[receipt.take.partition])
        for row in held:
            if row.id in ids:
                receipt.read.setdefault(row.id, set()).update(fields)
                if receipt.read[row.id] >= set(receipt.take.fields):
                    row.state[receipt.take.task] = CONSUMED
                    self.seen["receipt read by field"] += not set(fields) >= set(receipt.take.fields)
        self.seen["receipt read in part"] += bool(receipt.held(self.partitions[receipt.take.partition]))
        if receipt.unused_since is not None:
            receipt.unused_since = self.machine.now
            self.seen["read after the taker went"] += bool(held)

    def clear_consumed_rows(self):
        for partition in self.partitions.values():
            self.seen["consumed row cleared"] += partition.remove(partition.is_done_with)

    @step(2)
    def reset(self):
        name, partition = self.pick_partition()
        task = self.random.choice([None, *self.tasks])
        same(self.ask(m.Reset(name, task)), None)
        for row in partition.rows:
            for each in [task] if task else TASKS:
                row.state.pop(each, None)
                row.attempts.pop(each, None)

    # Waiting for keys

    @step(4)
    def kv_wait(self):
        self.machine.client = self.random.choice(self.clients)
        name, _ = self.pick_partition()
        request = m.AwaitRows(name, self.some(KEYS, 3), self.pick_fields(), self.pick_where())
        call = self.start(Call(self.machine.client, name, request, self.machine.now))
        self.seen["kv_wait waits"] += call in self.waiting

    def judge_kv_wait(self, call, answer):
        request = call.request
        rows = [self.partitions[call.partition].keyed(key) for key in request.keys]
        if not all(row and row.has(request.fields) and row.matches(request.where) for row in rows):
            return False
        got = answer(m.Rows)
        assert isinstance(got, m.Rows), f"{request} got {got}"
        same((ids_of(got), got.keys), ([row.id for row in rows], request.keys))
        return True

    # Partitions

    @step(2)
    def configure(self):
        name, partition = self.pick_partition()
        partition.ttl = self.random.choice([None, None, None, 3, 9])
        partition.max_bytes = self.random.choice(self.MAX_BYTES)
        partition.cleared_by = self.random.choice([[], self.tasks, self.some(self.tasks, 2)])
        same(self.ask(m.Configure(name, partition.ttl, partition.max_bytes, partition.cleared_by)), None)

    @step(1.5)
    def seal(self):
        name, partition = self.pick_partition()
        same(self.ask(m.Seal(name)), None)
        partition.sealed = True

    @step(4)
    def clear(self):
        name, partition = self.pick_partition()
        ids = [row.id for row in self.random.choice([partition.rows, self.some(partition.rows, 3)])]
        where = self.pick_where()
        cleared = self.ask(m.Clear([by_id(name, [*ids, 10**6])], where), m.Amount)
        same(cleared.rows, partition.remove(lambda row: row.id in ids and row.matches(where)))

    @step(1.5)
    def clear_partition(self):
        name, partition = self.pick_partition()
        same(self.ask(m.ClearPartition(name), m.Amount), m.Amount(len(partition.rows), partition.nbytes))
        self.partitions[name] = Partition()
        if self.chance(0.7):
            self.serve_waiting_calls()
            self.configure()

    @step(1)
    def churn(self):
        """Enough rows come and go for the partition to be compacted."""
        name, partition = self.pick_partition()
        if partition.sealed or any(isinstance(call.request, m.Take) for call in self.waiting):
            return
        self.start_groups_if_empty(partition, 1200)
        ids = [self.add_row(partition, None).id for _ in range(1200)]
        del partition.rows[-1200:]
        same(self.machine.put(name, 1200, fields=[]), ids)
        self.machine.call(m.Clear([by_id(name, ids)]))
        self.seen["compaction"] += 1

    # Time and faults

    @step(5)
    def time_passes(self, seconds=None):
        seconds = seconds or self.random.choice([2, 2, 4, 40, 40, 62])
        now = self.machine.now + seconds
        for call in list(self.waiting):
            if call in self.waiting_puts(call.partition) and now - call.since >= STALL_SECONDS:
                self.give_up(call)
        self.machine.now = now
        self.machine.controller.on_time(now)
        self.machine.collect()
        for partition in self.partitions.values():
            if partition.ttl is not None:
                old = [row for row in partition.rows if now - row.born > partition.ttl]
                self.seen["held row expired"] += any(set(row.state.values()) & self.leases.keys() for row in old)
                self.seen["row expired"] += partition.remove(old.__contains__)
        for receipt in self.receipts.values():
            if receipt.unused_since is None or not receipt.held(self.partitions[receipt.take.partition]):
                continue
            if now - receipt.unused_since > UNREAD_SECONDS:
                self.seen["unread rows let go"] += 1
                self.end_grant(receipt, "done")
            elif now - receipt.unused_since > UNREAD_SECONDS_WHEN_FULL and self.waiting_puts(receipt.take.partition):
                self.seen["unread rows let go for a put"] += 1
                self.end_grant(receipt, "done")

    @step(3)
    def a_taker_goes_without_reading(self):
        for receipt in self.receipts.values():
            if receipt.client in self.clients and receipt.held(self.partitions[receipt.take.partition]):
                self.client_dies(receipt.client)
                self.serve_waiting_calls()
                if self.chance(0.5):
                    self.put_new_rows()
                else:  # another process has its metadata
                    self.time_passes(40)
                    self.serve_waiting_calls()
                    self.read(receipt)
                self.serve_waiting_calls()
                self.time_passes()
                return

    @step(2)
    def client_dies(self, client=None):
        client = client or self.random.choice(self.clients)
        self.clients.remove(client)
        self.machine.disconnect(client)
        self.machine.client = self.machine.connect()
        self.clients.append(self.machine.client)
        self.waiting = [call for call in self.waiting if call.client != client]
        for lease in self.leases.values():
            if lease.client == client and not lease.ended:
                self.end_grant(lease, "failed")
        for receipt in self.receipts.values():
            if receipt.client == client:
                receipt.unused_since = self.machine.now

    @step(0.7)
    def unit_restarts(self):
        self.machine.unit = self.machine.add_unit("unit-0")
        for partition in self.partitions.values():
            for row in partition.rows:
                row.lost = {name for name, length in row.lengths.items() if length}
                self.seen["row lost"] += bool(row.lost)

    @step(1.5)
    def controller_restarts(self):
        self.restart_controller(self.clients)
        waiting = self.waiting
        self.waiting = []
        for call in waiting:  # the clients ask again
            self.machine.client = call.client
            call.since = self.machine.now
            self.start(call)
            self.serve_waiting_calls()

    @step(2)
    def save_checkpoint(self):
        self.checkpoint = self.save(), copy.deepcopy(self.partitions), self.machine.now

    @step(2)
    def load_checkpoint(self):
        if self.checkpoint is None:
            return
        saved, partitions, saved_at = self.checkpoint
        self.load(saved)
        assert self.machine.state.deployment.epoch != self.epoch
        self.epoch = self.machine.state.deployment.epoch
        self.partitions = copy.deepcopy(partitions)
        for partition in self.partitions.values():
            for row in partition.rows:
                row.born += self.machine.now - saved_at
                for task, state in list(row.state.items()):
                    if state in self.receipts:
                        row.state[task] = CONSUMED
                    elif state in self.leases:
                        del row.state[task]
                        self.seen["leased row back after a load"] += 1
        for lease in self.leases.values():
            lease.ended = "lost"

    # What anybody can see

    def check(self):
        self.serve_waiting_calls()
        self.machine.controller.check_invariants()
        existing = [name for name, partition in self.partitions.items() if partition.exists]
        same(sorted(self.machine.call(m.ListPartitions())), sorted(existing))
        for name in existing:
            self.check_rows(name, self.partitions[name].rows)

    def check_rows(self, name, rows):
        listing = m.Locate([m.Selection(name)], with_extents=False, with_labels=True)
        (found,) = self.machine.call(listing, m.Located).rows
        same(ids_of(found), [row.id for row in rows])
        same(found.keys, [row.key for row in rows])
        same([tag or {} for tag in found.tags], [row.tag for row in rows])
        same(set(found.columns), {field for row in rows for field in row.lengths})
        for field, cells in found.columns.items():
            for row, cell in zip(rows, c.unpack(cells).tolist(), strict=True):
                same(cell[c.SHAPE] if cell[c.KIND] else None, row.lengths.get(field))
                same(cell[c.ADDRESS] == c.LOST, field in row.lost)
        for task in self.tasks:
            consumed = {row.id for row in rows if row.state.get(task) in (CONSUMED, *self.receipts)}
            same(self.consumed_ids(name, task), consumed)
