"""ShardedLoader's plans: ranks that take steps, prefetch, die, go back to a saved step, and change in number."""

from dataclasses import dataclass, field

import transfer_queue as tq
from support.machine import PARKED, Machine, ids_of
from support.model.base import Model, same, step
from transfer_queue.protocol import messages as m

SOURCES = ["math", "code"]
FREE = "free"
DEALT = "dealt"  # in a step, and not yet acknowledged
CONSUMED = "consumed"


@dataclass
class State:
    """What a checkpoint saves."""

    rows: dict = field(default_factory=lambda: {source: {} for source in SOURCES})  # by source and id, the state
    sealed: set = field(default_factory=set)
    sharding: m.PlanSpec | None = None
    plan: int | None = None
    steps: dict = field(default_factory=dict)  # by number, the source and the ids
    end: int = 0  # the number of the next step to be dealt
    older_steps: dict = field(default_factory=dict)  # those dealt before the loaders' arguments last changed
    positions: list = field(default_factory=list)  # as `state_dict` saved them


@dataclass
class Rank:
    client: int
    step: int  # the next to ask for
    leases: list = field(default_factory=list)  # each an id and a step, oldest first


class Loaders(Model):
    MUST_SEE = (
        "step dealt", "step shared", "source passed over", "weights hold a step back", "step padded", "rank borrows",
        "tail dropped", "end of stream", "length foretold", "rank died with a batch", "consumed step comes again",
        "resumed with other arguments", "old loader refused", "waiting rank served", "load", "restart",
        "cleared step refused", "resumed before a change of arguments",
    )  # fmt: skip

    def __init__(self, seed):
        super().__init__(seed)
        self.group = self.random.choice([1, 1, 2])
        self.machine = Machine(sampler=tq.GRPOGroupNSampler(self.group))
        self.state = State()
        self.ranks = []
        self.checkpoint = None
        self.clears = self.chance(0.3)  # whether consumed rows are cleared
        if self.clears:
            for source in SOURCES:
                self.ask(m.Configure(source, clear_when_consumed_by=["train"]))
        self.start_job(self.pick_sharding())

    def pick_sharding(self):
        count = self.group * self.random.randint(1, 2)
        weights = self.random.choice([None, None, [2.0, 1.0]])
        return m.PlanSpec("train", SOURCES, ["x"], count, self.random.randint(1, 3), weights, pad=self.chance(0.7))

    # The rules

    @property
    def step_size(self):
        return self.state.sharding.count * self.state.sharding.world

    def free(self, source):
        return [row for row, state in self.state.rows[source].items() if state == FREE]

    def has_a_step(self, source):
        rows = len(self.free(source))
        return rows >= self.step_size or (rows > 0 and source in self.state.sealed and self.state.sharding.pad)

    def running_sources(self):
        return [source for source in SOURCES if source not in self.state.sealed or self.has_a_step(source)]

    def is_due(self, source, rivals):
        """No rival is a whole step further behind its share."""
        weights = dict(zip(SOURCES, self.state.sharding.weights or [1, 1]))
        had = [name for name, _ in self.state.steps.values()]
        return all(had.count(source) / weights[source] < (had.count(rival) + 1) / weights[rival] for rival in rivals)

    def share(self, ids, rank):
        """Ranks get runs of whole groups, as even as can be."""
        each, extra = divmod(len(ids) // self.group, self.state.sharding.world)
        first = rank * each + min(rank, extra)
        end = first + each + (rank < extra)
        return ids[first * self.group : end * self.group]

    def surviving(self, source, ids):
        return [row for row in ids if not (self.clears and self.state.rows[source].get(row) == CONSUMED)]

    def mark(self, source, ids, state):
        self.state.rows[source].update(dict.fromkeys(self.surviving(source, ids), state))

    def first_unfinished_step(self):
        for number, (source, ids) in self.state.steps.items():
            if any(self.state.rows[source][row] != CONSUMED for row in ids):
                return number
        return self.state.end

    def length(self):
        """The number of the step after the last."""
        if len(self.state.sealed) < len(SOURCES):
            return None
        end = self.state.end
        for source in SOURCES:
            whole, rest = divmod(len(self.free(source)), self.step_size)
            end += whole + (rest > 0 and self.state.sharding.pad)
        return end

    # Starting and stopping

    def open(self, number, position):
        state = self.state
        client = self.machine.connect()
        resume = None if position is None else (state.plan, position)
        opened = self.ask(m.OpenPlan(state.sharding, number, resume), m.OpenedPlan, client=client)
        state.plan = state.plan or opened.plan
        if position is None:
            position = self.first_unfinished_step()
        for earlier, (source, ids) in state.steps.items():
            if earlier < position:
                self.mark(source, self.share(ids, number), CONSUMED)
        same((opened.plan, opened.step, opened.end), (state.plan, position, self.length()))
        self.seen["length foretold"] += opened.end is not None
        return Rank(client, position)

    def stop(self, rank):
        self.machine.disconnect(rank.client)
        self.seen["rank died with a batch"] += bool(rank.leases)

    def start_job(self, sharding, position=None):
        for rank in self.ranks:
            self.stop(rank)
        state = self.state
        if sharding != state.sharding or position in state.older_steps:
            self.seen["resumed before a change of arguments"] += position in state.older_steps
            steps = state.older_steps | state.steps
            for number, (source, ids) in steps.items():
                if position is None:
                    self.mark(source, [row for row in ids if state.rows[source][row] != CONSUMED], FREE)
                else:
                    self.mark(source, ids, CONSUMED if number < position else FREE)
            self.seen["resumed with other arguments"] += position is not None
            if position is None:
                state.plan = None
            state.sharding = sharding
            state.steps = {}
            state.end = position or 0
            state.older_steps = {number: its for number, its in steps.items() if number < state.end}
            state.positions = [saved for saved in state.positions if position is not None and saved <= position]
        self.ranks = [self.open(number, position) for number in range(sharding.world)]

    @step(2)
    def a_rank_restarts(self):
        number = self.random.randrange(len(self.ranks))
        self.stop(self.ranks[number])
        self.ranks[number] = self.open(number, None)

    @step(1)
    def the_job_restarts(self):
        old_plan = self.state.plan
        self.start_job(self.random.choice([self.state.sharding, self.pick_sharding()]))
        if self.state.plan != old_plan:
            assert self.ask(m.TakeStep("train", old_plan, 0, 10**6)) is tq.LeaseLost
            self.seen["old loader refused"] += 1

    @step(3)
    def save_the_position(self):
        """Every rank has had the steps before it, and may not yet have acknowledged the last."""
        self.state.positions.append(min(rank.leases[0][1] + 1 if rank.leases else rank.step for rank in self.ranks))

    @step(2)
    def the_job_resumes(self):
        if self.state.positions:
            position = self.random.choice(self.state.positions)
            self.start_job(self.random.choice([self.state.sharding, self.pick_sharding()]), position)

    # Steps

    @step(25)
    def take_a_step(self):
        number = self.random.randrange(len(self.ranks))
        if len(self.ranks[number].leases) < 3:
            self.judge(number, self.ask_once(self.next_request(number), m.Rows, self.ranks[number].client))

    @step(3)
    def ranks_wait_for_a_put(self):
        waiting = {}
        for number, rank in enumerate(self.ranks):
            answer = self.ask(self.next_request(number), m.Rows, client=rank.client)
            self.judge(number, answer)
            if answer is PARKED:
                waiting[number] = self.machine.last_seq
        self.random.choice([self.put, self.put, self.seal])()
        for number, seq in waiting.items():
            answer = self.answer_to(seq, m.Rows)
            self.judge(number, answer)
            if answer is PARKED:
                self.tell(m.Abort(seq), self.ranks[number].client)
            else:
                self.seen["waiting rank served"] += 1

    def next_request(self, number):
        return m.TakeStep("train", self.state.plan, number, self.ranks[number].step)

    def judge(self, number, answer):
        state = self.state
        rank = self.ranks[number]
        if rank.step < state.end:
            self.seen["step shared"] += 1
        elif isinstance(answer, m.Rows):
            self.deal(answer.partition)
        else:
            return self.judge_no_step(answer)
        source, ids = state.steps[rank.step]
        mine = self.surviving(source, self.share(ids, number))
        everyones = self.surviving(source, ids)
        if self.share(ids, number) and not everyones:
            same(answer, tq.StorageKeyNotFoundError)
            self.seen["cleared step refused"] += 1
            rank.step += 1
            return
        count = state.sharding.count
        expected = ((mine or everyones) * count)[:count]
        assert isinstance(answer, m.Rows), answer
        same((answer.partition, ids_of(answer)), (source, expected))
        same(answer.repeated, len(expected) - len(mine))
        self.seen["step padded"] += 0 < len(mine) < count
        self.seen["rank borrows"] += not mine
        self.seen["consumed step comes again"] += any(state.rows[source][row] == CONSUMED for row in mine)
        self.mark(source, mine, DEALT)
        rank.leases.append((answer.lease, rank.step))
        rank.step += 1

    def deal(self, source):
        state = self.state
        rivals = self.running_sources()
        if state.sharding.weights is None:
            self.seen["source passed over"] += not self.is_due(source, rivals)
            rivals = [rival for rival in rivals if self.has_a_step(rival)]
        assert self.has_a_step(source) and self.is_due(source, rivals), f"it is not the turn of {source}"
        ids = self.free(source)[: self.step_size]
        self.mark(source, ids, DEALT)
        state.steps[state.end] = source, ids
        state.end += 1
        self.seen["step dealt"] += 1

    def judge_no_step(self, answer):
        running = self.running_sources()
        if not running:
            same(answer, tq.EndOfStream)
            self.seen["end of stream"] += 1
            self.seen["tail dropped"] += any(map(self.free, SOURCES))
            return
        same(answer, PARKED)
        if any(map(self.has_a_step, running)):
            assert self.state.sharding.weights
            assert any(self.is_due(source, running) and not self.has_a_step(source) for source in running)
            self.seen["weights hold a step back"] += 1

    @step(20)
    def acknowledge(self):
        number = self.random.randrange(len(self.ranks))
        if self.ranks[number].leases:
            self.acknowledge_oldest(number)

    def acknowledge_oldest(self, number):
        lease, its_step = self.ranks[number].leases.pop(0)
        same(self.ask(m.Settle(lease, "done")), None)
        source, ids = self.state.steps[its_step]
        self.mark(source, self.share(ids, number), CONSUMED)

    @step(2)
    def leave_the_loop(self):
        rank = self.random.choice(self.ranks)
        while rank.leases:
            lease, rank.step = rank.leases.pop()
            self.tell(m.Settle(lease, "untried"))

    # The store

    @step(8)
    def put(self):
        source = self.random.choice(SOURCES)
        if source not in self.state.sealed:
            self.mark(source, self.machine.put(source, self.group * self.random.randint(1, 5)), FREE)

    @step(1)
    def seal(self):
        source = self.random.choice(SOURCES)
        self.ask(m.Seal(source))
        self.state.sealed.add(source)

    @step(1)
    def controller_restarts(self):
        self.restart_controller([rank.client for rank in self.ranks])

    @step(1)
    def save_checkpoint(self):
        self.save_with_state()

    @step(1)
    def load_checkpoint(self):
        if self.load_with_state():
            self.start_job(self.state.sharding, self.random.choice([None, *self.state.positions]))

    def check(self):
        self.machine.controller.check_invariants()
        for source, rows in self.state.rows.items():
            consumed = [row for row, state in rows.items() if state == CONSUMED]
            same(self.consumed_ids(source, "train"), set(self.surviving(source, consumed)))

    def finish(self):
        """Every rank ends at the step that was foretold, and only a dropped tail is left."""
        for source in SOURCES:
            self.ask(m.Seal(source))
            self.state.sealed.add(source)
        self.start_job(self.state.sharding)
        end = self.length()
        for number, rank in enumerate(self.ranks):
            while (answer := self.ask(self.next_request(number), m.Rows, client=rank.client)) is not tq.EndOfStream:
                self.judge(number, answer)
                if rank.leases:
                    self.acknowledge_oldest(number)
            same(rank.step, end)
        self.check()
        for rows in self.state.rows.values():
            left = [row for row, state in rows.items() if state != CONSUMED]
            assert len(left) < (1 if self.state.sharding.pad else self.step_size)
