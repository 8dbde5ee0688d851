"""Batches that a rank names by `dp_rank` and `batch_index`.

This model does not say which rows a new batch has. It holds the controller to three promises: asking again gives the
same rows, no row is in two batches at once, and in the end every row has been handed out.
"""

from dataclasses import dataclass, field

import transfer_queue as tq
from support.machine import PARKED, Machine, ids_of
from support.model.base import Model, by_id, same, step
from transfer_queue.protocol import messages as m

RANKS = 2
BATCH_SIZE = 2
MAX_ATTEMPTS = 3
SAMPLERS = {
    "rank-aware": tq.RankAwareSampler,
    "groups": lambda: tq.GRPOGroupNSampler(2),
    "split": lambda: tq.SeqlenBalancedSampler(dp_size=RANKS),
}
FREE = "free"
CONSUMED = "consumed"
SET_ASIDE = "set aside"


@dataclass
class State:
    """What a checkpoint saves."""

    rows: dict = field(default_factory=dict)  # by id: FREE, CONSUMED, SET_ASIDE or a lease's id
    attempts: dict = field(default_factory=dict)
    batches: dict = field(default_factory=dict)  # by rank and index, the ids that it was given
    given_back: set = field(default_factory=set)  # batches whose rows may have gone to others since
    first_index: int = 0  # at which the ranks began, after the last reset
    next_index: list = field(default_factory=lambda: [0] * RANKS)
    sealed: bool = False
    was_cleared: bool = False


class Ranks(Model):
    MUST_SEE = (
        "new batch", "same batch again", "same batch after a failure", "rows pass to another batch",
        "cleared batch refused", "batch that lost its rows", "short batch", "row set aside", "reset", "compaction",
        "load", "restart",
    )  # fmt: skip

    def __init__(self, seed):
        super().__init__(seed)
        self.kind = self.random.choice([*SAMPLERS, "split"])
        self.history.append(self.kind)
        self.machine = Machine(sampler=SAMPLERS[self.kind]())
        self.state = State()
        self.leases = []
        self.checkpoint = None

    @step(8)
    def put(self):
        if self.state.sealed:
            return
        count = 2 if self.kind == "groups" else self.random.randint(1, 4)
        tags = [{"total_lengths": self.random.randint(1, 3)} for _ in range(count)]
        for row in self.machine.put("p", count, tags=tags):
            self.state.rows[row] = FREE

    @step(0.7)
    def seal(self):
        self.ask(m.Seal("p"))
        self.state.sealed = True

    @step(15)
    def ask_for_the_next(self):
        rank = self.random.randrange(RANKS)
        answer = self.take(rank, self.state.next_index[rank], self.chance(0.6))
        if answer not in (PARKED, tq.EndOfStream):
            self.state.next_index[rank] += 1

    @step(8)
    def ask_again(self):
        rank = self.random.randrange(RANKS)
        index = self.state.next_index[rank] - self.random.choice([1, 1, 2, 3])
        if index >= self.state.first_index:
            self.take(rank, index, self.chance(0.6))

    def take(self, rank, index, lease):
        config = {"dp_rank": rank, "batch_index": index}
        take = m.Take("p", "train", ["x"], BATCH_SIZE, config, lease=lease, max_attempts=MAX_ATTEMPTS)
        answer = self.ask_once(take, m.Rows)
        got = ids_of(answer) if isinstance(answer, m.Rows) else answer
        self.history.append(f"    -> {got}")
        state = self.state
        name = rank, index
        earlier = state.batches.get(name)
        if earlier and name not in state.given_back:
            if state.rows.keys() >= set(earlier):
                same(got, earlier)
                self.seen["same batch again"] += 1
            else:
                same(got, tq.StorageKeyNotFoundError)
                self.seen["cleared batch refused"] += 1
        elif isinstance(got, list):
            self.accept(name, got)
        else:
            self.accept_refusal(name, got)
        if isinstance(got, list):
            for row in got:
                if state.rows[row] == FREE:
                    state.rows[row] = answer.lease or CONSUMED
            if lease:
                self.leases.append(answer.lease)
        return answer

    def accept(self, name, ids):
        """The batch is new, or its rows had gone back."""
        state = self.state
        is_repeat = ids == state.batches.get(name)
        self.seen["same batch after a failure" if is_repeat else "new batch"] += 1
        self.seen["short batch"] += len(ids) < BATCH_SIZE
        assert len(set(ids)) == len(ids) == BATCH_SIZE or (state.sealed and len(ids) == 1)
        for row in ids:
            assert state.rows[row] == FREE or (is_repeat and state.rows[row] == SET_ASIDE), f"{row} is not free"
        for other, its in state.batches.items():
            if other != name and set(its) & set(ids):
                assert other in state.given_back, f"{name} has rows of {other}"
                self.seen["rows pass to another batch"] += 1
        state.batches[name] = ids
        state.given_back.discard(name)

    def accept_refusal(self, name, answer):
        state = self.state
        if answer is tq.StorageKeyNotFoundError:
            rank, index = name
            has_moved_on = self.kind == "split" and index < state.next_index[rank]
            assert has_moved_on or state.was_cleared, f"{name} was refused"
            self.seen["batch that lost its rows"] += 1
            return
        assert answer is PARKED or (answer is tq.EndOfStream and state.sealed), answer
        if self.kind == "rank-aware":  # other samplers may hold rows back for their group or for another rank
            assert list(state.rows.values()).count(FREE) < (1 if state.sealed else BATCH_SIZE)

    @step(10)
    def settle(self):
        if self.leases:
            self.end_lease(self.random.choice(self.leases), self.random.choice(["done", "failed", "failed", "untried"]))

    def end_lease(self, lease, verdict):
        state = self.state
        self.leases.remove(lease)
        assert self.ask(m.Settle(lease, verdict)) in (None, tq.LeaseLost)
        for row in [row for row, holder in state.rows.items() if holder == lease]:
            if verdict == "done":
                state.rows[row] = CONSUMED
                continue
            self.give_back(row)
            if verdict == "failed":
                state.attempts[row] = state.attempts.get(row, 0) + 1
                if state.attempts[row] >= MAX_ATTEMPTS:
                    state.rows[row] = SET_ASIDE
                    self.seen["row set aside"] += 1

    def give_back(self, row):
        self.state.rows[row] = FREE
        self.state.given_back.update(name for name, ids in self.state.batches.items() if row in ids)

    @step(1)
    def reset(self):
        state = self.state
        self.ask(m.Reset("p", "train"))
        self.seen["reset"] += 1
        state.rows = dict.fromkeys(state.rows, FREE)
        state.given_back = set(state.batches)
        state.attempts = {}
        state.first_index = self.random.choice([0, 0, max(state.next_index)])
        state.next_index = [state.first_index] * RANKS

    @step(2)
    def clear(self):
        """Rows of a batch that has been given out."""
        state = self.state
        if not state.batches:
            return
        ids = self.random.choice(list(state.batches.values()))
        if self.kind != "groups":
            ids = self.some(ids, 2)
        self.ask(m.Clear([by_id("p", ids)]))
        state.was_cleared = True
        for row in ids:
            state.rows.pop(row, None)

    @step(0.7)
    def churn(self):
        if not self.state.sealed:
            self.machine.call(m.Clear([by_id("p", self.machine.put("p", 1200, fields=[]))]))
            self.seen["compaction"] += 1

    @step(0.3)
    def clear_partition(self):
        self.ask(m.ClearPartition("p"))
        self.state = State()

    @step(1.5)
    def controller_restarts(self):
        self.restart_controller([])

    @step(1)
    def save_checkpoint(self):
        self.save_with_state()

    @step(1)
    def load_checkpoint(self):
        if self.load_with_state():
            for row, holder in self.state.rows.items():
                if isinstance(holder, int):
                    self.give_back(row)

    def check(self):
        self.machine.controller.check_invariants()
        same(self.consumed_ids("p", "train"), {row for row, state in self.state.rows.items() if state == CONSUMED})

    def finish(self):
        """The ranks go on to the end of the stream, and must be given every row that is left."""
        state = self.state
        self.seal()
        for lease in list(self.leases):
            self.end_lease(lease, "failed")
        running = list(range(RANKS))
        while running:
            rank = self.random.choice(running)
            answer = self.take(rank, state.next_index[rank], lease=False)
            assert answer is not PARKED
            state.next_index[rank] += 1
            if answer is tq.EndOfStream:
                running.remove(rank)
        self.check()
        left = [row for row, holder in state.rows.items() if holder == FREE]
        same(left, [])
