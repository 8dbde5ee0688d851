"""What the models share: choosing steps, asking the controller, restarts and checkpoints."""

import copy
import random
from collections import Counter

import msgspec
import numpy as np

from support.machine import PARKED, opened
from transfer_queue.errors import TransferQueueError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.snapshot import Snapshot

FOREVER = 1e6


def step(weight):
    """Marks a method as something that may happen next. The weight says how often it is chosen."""

    def mark(method):
        method.weight = weight
        return method

    return mark


def same(actual, expected):
    assert actual == expected, f"got {actual!r}, expected {expected!r}"


def by_id(partition, ids):
    return m.Selection(partition, ids=np.array(list(ids), np.int64).tobytes())


def outcome(payload, reply):
    """The reply, PARKED, or the class of the error."""
    try:
        return opened(payload, reply)
    except TransferQueueError as error:
        return type(error)


class Model:
    """A subclass has a `machine`, some steps, and a `check` that must hold after each."""

    MUST_SEE = ()  # events without which a run proves too little

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.seen = Counter()
        self.history = []

    def run(self, length):
        steps = [getattr(self, name) for name in dir(type(self)) if hasattr(getattr(self, name), "weight")]
        # Each run favours other steps, so that rare ones also come in quick succession.
        weights = [method.weight * self.random.choice([0.2, 1, 1, 3]) for method in steps]
        try:
            for method in self.random.choices(steps, weights, k=length):
                self.history.append(method.__name__)
                method()
                self.check()
            self.history.append("finish")
            self.finish()
        except AssertionError as error:
            raise AssertionError("\n".join([*self.history[-60:], str(error)])) from error
        return self.seen

    def finish(self):
        """Checks what must hold in the end."""

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, items, most):
        """At least one of the items, if there are any."""
        items = list(items)
        return self.random.sample(items, min(len(items), self.random.randint(1, most)))

    def ask(self, request, reply=object, **options):
        self.history.append(f"    {request!r:.200}")
        return outcome(self.machine.send(request, timeout=FOREVER, **options), reply)

    def tell(self, notice, client=None):
        self.history.append(f"    {notice!r:.200}")
        self.machine.call(m.Ping(), client=client, notices=[notice])

    def answer_to(self, seq, reply):
        if seq not in self.machine.pushed:
            return PARKED
        return outcome(self.machine.pushed.pop(seq), reply)

    def ask_once(self, request, reply=object, client=None):
        """Gives the call up if it has to wait."""
        answer = self.ask(request, reply, client=client)
        if answer is PARKED:
            self.tell(m.Abort(self.machine.last_seq), client)
        return answer

    def restart_controller(self, clients):
        if self.chance(0.3):
            self.machine.snapshot()
        self.machine.restart()
        for client in clients:
            self.machine.connect(client)
        self.seen["restart"] += 1

    def save(self):
        """A checkpoint's snapshot and the size of its data."""
        frozen = self.machine.call(m.HoldSnapshot(hold=1, skip_lost=True), m.HeldSnapshot)
        self.tell(m.ReleaseHold(1))
        snapshot, ranges = repack(frozen)
        return snapshot, sum(size for _, size in ranges)

    def load(self, saved):
        snapshot, size = saved
        same(self.ask(m.LoadSnapshot(snapshot, self.machine.extents(size))), None)
        self.seen["load"] += 1

    def save_with_state(self):
        """For a model that keeps all that it expects in `state`."""
        self.checkpoint = self.save(), copy.deepcopy(self.state)

    def load_with_state(self):
        """Returns False if nothing has been saved."""
        if not self.checkpoint:
            return False
        saved, state = self.checkpoint
        self.load(saved)
        self.state = copy.deepcopy(state)
        return True

    def consumed_ids(self, partition, task):
        progress = self.machine.call(m.Progress(partition, task=task))
        if progress is None:
            return set()
        ids, flags = progress
        return {row for row, flag in zip(c.ints(ids).tolist(), flags) if flag}


def repack(frozen):
    """A snapshot whose cells lie end to end, as in a checkpoint, and the address and size that each had."""
    snapshot = msgspec.msgpack.decode(frozen.snapshot, type=Snapshot)
    ranges = []
    offset = 0
    for partition in snapshot.partitions.values():
        for column in partition.columns.values():
            cells = c.lines_of(column).copy()
            for cell in cells:
                if size := int(cell[c.SIZE]):
                    ranges.append((int(cell[c.ADDRESS]), size))
                    cell[c.ADDRESS] = offset
                    offset += size
            column.data = cells.tobytes()
    return msgspec.msgpack.encode(snapshot), ranges
