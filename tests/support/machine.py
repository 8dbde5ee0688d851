"""Drives the controller's state machine directly: no sockets, and a clock that the test sets."""

import itertools
import logging
import time

import msgspec
import numpy as np

from transfer_queue.controller.machine import ControllerMachine, Outputs
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state.apply import replay
from transfer_queue.controller.state.changes import Entry
from transfer_queue.controller.state.extents import Catalog
from transfer_queue.controller.state.state import DeploymentState, State
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import EXTENT_BYTES, EXTENT_NUMBER_BITS
from transfer_queue.protocol.snapshot import Snapshot
from transfer_queue.protocol.values import encode

PARKED = object()
LOG = logging.getLogger("controller")


class Machine:
    settles = True  # whether long work is finished after every turn

    def __init__(self, **settings):
        self.now, self.settings = 1000.0, ControllerSettings(**settings)
        self.controller = ControllerMachine(
            State(DeploymentState(1, Catalog(self.settings.replicas))), self.settings, LOG, self.now
        )
        self.seqs, self.serials, self.pushed, self.links = itertools.count(1), itertools.count(), {}, {}
        self.heartbeat_replies = []  # each with its unit's token
        self.snapshot()
        self.client = self.connect()
        self.unit = self.add_unit("unit-0")

    @property
    def state(self):
        return self.controller.state

    def connect(self, client=None):
        welcome = self.controller.on_hello(m.Hello("test", "here", 1, client, next(self.serials)), self.now)
        self.links[welcome.client] = welcome.link
        self.collect()
        return welcome.client

    def disconnect(self, client):
        self.controller.on_client_gone(client, False, self.now)
        self.collect()

    def add_unit(self, name, host="here"):
        """A unit of this name replaces any other, as after a restart."""
        if old := self.state.catalog.unit_named(name):
            self.controller.on_unit_gone(old.info.endpoint.token, self.now)
        endpoint = Endpoint(name, host, 1, 2, f"token-{next(self.serials)}", 1)
        self.controller.on_heartbeat(m.Heartbeat(m.UnitInfo(endpoint, 1 << 40, 0.75, None, False)), self.now)
        self.collect()
        return self.state.catalog.unit_named(name).unit_id

    def heartbeat(self, unit_id, **report):
        self.controller.on_heartbeat(m.Heartbeat(self.state.catalog.units[unit_id].info, **report), self.now)
        self.collect()

    def send(self, request, client=None, seq=None, timeout=10.0, notices=()):
        client = client or self.client
        self.last_seq = seq or next(self.seqs)
        call = m.Call(client, self.links[client], self.last_seq, request, timeout, notices=list(notices))
        answer = self.controller.on_call(msgspec.msgpack.decode(encode(call), type=m.Call), self.now)
        answer = joined(answer)
        self.collect()
        if self.settles and m.decode_answer(answer).parked:
            return self.pushed.pop(self.last_seq, answer)
        return answer

    def call(self, request, reply=object, **options):
        return opened(self.send(request, **options), reply)

    def later(self, seq, reply=m.Rows):
        return opened(self.pushed.pop(seq), reply) if seq in self.pushed else PARKED

    def advance(self, seconds):
        for _ in range(int(seconds / 0.5) + 1):
            self.now += seconds / (int(seconds / 0.5) + 1)
            self.controller.on_time(self.now)
            self.collect()

    def collect(self):
        if self.settles:
            self.settle()
        outputs = self.controller.outputs
        self.controller.outputs = Outputs()
        self.journal += map(encode, outputs.entries)
        self.heartbeat_replies += outputs.heartbeat_replies
        for client, payload in outputs.pushes:
            if client is None:
                continue
            payload = joined(payload)
            message = msgspec.msgpack.decode(payload, type=m.Answer | m.StillWriting)
            if isinstance(message, m.Answer):
                self.pushed[message.seq] = payload

    def settle(self):
        """Does slices until no long work is left. The clock stands still."""
        while self.controller.is_busy:
            if self.controller.wake_at > self.now:  # a forked child is at work
                time.sleep(0.001)
            self.controller.on_time(self.now)

    def snapshot(self):
        self.saved, self.journal = encode((self.state.deployment, self.state.snapshot())), []

    def restart(self):
        state = State(*msgspec.msgpack.decode(self.saved, type=tuple[DeploymentState, Snapshot]))
        for entry in self.journal:
            replay(state, msgspec.msgpack.decode(entry, type=Entry))
        self.controller = ControllerMachine(state, self.settings, LOG, self.now)
        self.connect(self.client)

    def extents(self, size, unit=None):
        sizes = [min(EXTENT_BYTES, size - at) for at in range(0, size, EXTENT_BYTES)]
        units = (self.unit if unit is None else unit,)
        return [m.StoredExtent(self.client << EXTENT_NUMBER_BITS | next(self.serials), size, units) for size in sizes]

    def commit(self, rows, count, lengths=None, tags=None, unit=None):
        """`lengths` gives, for each field, the rows' lengths in bytes."""
        columns, at = {}, 0
        for field, sizes in (lengths or {}).items():
            sizes = np.array(sizes, np.int64)
            kinds = np.full(len(sizes), c.make_kind(c.CODES["uint8"], 1))
            columns[field] = c.pack(np.stack([c.starts(sizes) + at, sizes, kinds, sizes], axis=1))
            at += int(sizes.sum())
        return m.Commit([m.Put(rows, count, columns, tags)], self.extents(at, unit))

    def put(self, partition, count, fields=("x",), tags=None, keys=None, ids=None, length=8):
        rows = m.Selection(partition, keys, None if ids is None else np.array(ids, np.int64).tobytes())
        lengths = dict.fromkeys(fields, length if isinstance(length, list) else [length] * count)
        return c.ints(self.call(self.commit(rows, count, lengths, tags), list[m.Written])[0].ids).tolist()

    def take(self, partition, count, task="train", fields=("x",), client=None, **options):
        rows = self.call(m.Take(partition, task, list(fields), count, **options), m.Rows, client=client)
        self.last_rows = rows
        return ids_of(rows)


def joined(payload):
    if isinstance(payload, list):
        return b"".join(payload)
    return payload


def opened(payload, reply):
    answer = msgspec.msgpack.decode(payload, type=m.Answer)
    if answer.failure:
        raise answer.failure.error()
    if answer.parked:
        return PARKED
    return msgspec.msgpack.decode(answer.body) if reply is object else msgspec.msgpack.decode(answer.body, type=reply)


def ids_of(rows):
    return rows if rows is PARKED else c.ints(rows.ids).tolist()
