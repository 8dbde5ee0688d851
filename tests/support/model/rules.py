"""The rules of takes, samplers and loaders, over plain lists and dicts. Nothing here talks to a controller."""

from dataclasses import dataclass, field

import transfer_queue as tq
from support.machine import PARKED

MAX_ATTEMPTS = 2
FRESH_ENOUGH = {"v": {">=": 2}}  # the only `where` that is used
CONSUMED = "consumed"
SET_ASIDE = "set aside"


@dataclass
class Row:
    id: int
    pair: int  # its group, for the task "pairs"
    key: str | None
    born: float
    lengths: dict = field(default_factory=dict)  # by field
    lost: set = field(default_factory=set)  # fields
    tag: dict = field(default_factory=dict)
    state: dict = field(default_factory=dict)  # by task: CONSUMED, SET_ASIDE, or the id of a lease or receipt
    attempts: dict = field(default_factory=dict)

    def has(self, fields):
        return self.lengths.keys() >= set(fields)

    def matches(self, where):
        return where is None or self.tag.get("v", -1) >= 2

    def will_never_be_finished(self, take):
        if self.lost:
            return True
        if take.task in self.state or self.has(take.fields):
            return False
        is_stale = "v" in self.tag and not self.matches(take.where)
        return is_stale or SET_ASIDE in self.state.values()


@dataclass
class Partition:
    exists: bool = False
    rows: list = field(default_factory=list)
    added: int = 0
    sealed: bool = False
    ttl: float | None = None
    max_bytes: int | None = None
    cleared_by: list = field(default_factory=list)

    @property
    def nbytes(self):
        return sum(length for row in self.rows for name, length in row.lengths.items() if name not in row.lost)

    def row(self, row_id):
        return next((row for row in self.rows if row.id == row_id), None)

    def keyed(self, key):
        return next((row for row in self.rows if row.key == key), None)

    def remove(self, condition):
        """Returns how many rows went."""
        before = len(self.rows)
        self.rows = [row for row in self.rows if not condition(row)]
        return before - len(self.rows)

    def is_done_with(self, row):
        return bool(self.cleared_by) and all(row.state.get(task) == CONSUMED for task in self.cleared_by)

    def ready(self, take):
        """In the order in which the task's sampler gives them."""
        rows = [row for row in self.rows if take.task not in row.state and not row.lost]
        rows = [row for row in rows if row.has(take.fields) and row.matches(take.where)]
        if take.task == "pairs":
            pairs = [row.pair for row in rows]
            rows = [row for row in rows if pairs.count(row.pair) == 2]
        if take.task == "best":
            rows.sort(key=lambda row: -row.tag.get("v", -1))
        return rows

    def awaits_a_field(self, take):
        hopeless = [row for row in self.rows if row.will_never_be_finished(take)]
        if take.task == "pairs":
            pairs = {row.pair for row in hopeless}
            hopeless = [row for row in self.rows if row.pair in pairs]
        return any(take.task not in row.state and not row.has(take.fields) for row in self.rows if row not in hopeless)

    def serve(self, take, leases):
        """What a take gets (rows, PARKED or EndOfStream), and the name of the rule that says so."""
        ready = self.ready(take)
        if len(ready) >= take.count:
            return ready[: take.count], "full batch"
        if not self.sealed:
            return PARKED, "take waits for rows"
        if self.awaits_a_field(take):
            return PARKED, "sealed take waits for a field"
        if ready:
            return ready, "short last batch"
        if any(row.state.get(take.task) in leases for row in self.rows):
            return PARKED, "sealed take waits for a lease"
        return tq.EndOfStream, "end of stream"


@dataclass
class Grant:
    """A lease or a receipt."""

    id: int
    client: int
    epoch: int
    take: object
    ids: list
    ended: str | None = None  # acknowledged or lost
    read: dict = field(default_factory=dict)  # by row, the fields that have been read
    unused_since: float | None = None  # set once a receipt's taker has gone

    def surviving(self, partition):
        return [row for row in partition.rows if row.id in self.ids]

    def held(self, partition):
        return [row for row in self.surviving(partition) if row.state.get(self.take.task) == self.id]

    def is_lost(self, partition):
        if self.ended:
            return self.ended == "lost"
        return self.held(partition) != self.surviving(partition)
