"""Copies over several units and hosts. The units here are dicts of bytes, which copy and free as they are told to."""

from dataclasses import dataclass, field

import msgspec

import transfer_queue as tq
from support.machine import PARKED, Machine
from support.model.base import Model, by_id, repack, same, step
from transfer_queue.config.settings import AUTO
from transfer_queue.errors import ExtentsDropped
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import EXTENT_BYTES

HOSTS = ["north", "south", "west"]
SPANS_TWO_EXTENTS = bytes(range(251)) * (EXTENT_BYTES // 251 + 1)


@dataclass
class Unit:
    info: m.UnitInfo
    unit_id: int = -1
    extents: dict = field(default_factory=dict)  # the bytes, by key
    unconfirmed: set = field(default_factory=set)
    spares: set = field(default_factory=set)
    new_spares: list = field(default_factory=list)
    orders: dict = field(default_factory=dict)  # that it has not yet carried out
    copied: dict = field(default_factory=dict)  # nor yet reported on
    has_obeyed: bool = False
    is_waiting: bool = False  # for the reply to its last heartbeat
    is_silent: bool = False
    drain: int | None = None  # the call that waits for it to be empty

    @property
    def name(self):
        return self.info.endpoint.name

    @property
    def host(self):
        return self.info.endpoint.host


class MachineWithoutUnits(Machine):
    def __init__(self, **settings):
        self.uncommitted = []  # copies that the controller has asked their writer about
        super().__init__(**settings)

    def collect(self):
        for client, payload in self.controller.outputs.pushes:
            if client is not None:
                message = msgspec.msgpack.decode(payload, type=m.Answer | m.StillWriting)
                if isinstance(message, m.StillWriting):
                    self.uncommitted += message.copies
        super().collect()

    def add_unit(self, name):
        """The model brings its own."""


class Replicas(Model):
    MUST_SEE = (
        "unit lost", "host lost", "unit replaced", "unit restarted", "extent copied", "spare adopted", "compaction",
        "drained", "drain refused", "drain called off", "rows changed during an order", "order failed",
        "extent freed", "value over two extents", "saved while rows changed", "load", "restart",
        "copied while a host was silent", "silent host returned", "put with too few copies",
    )  # fmt: skip

    def __init__(self, seed):
        super().__init__(seed)
        self.replicas = self.random.choice([2, AUTO])
        self.machine = MachineWithoutUnits(replicas=self.replicas, unit_lost_after=1e6)
        self.units = []
        self.values = {}  # by row id
        self.saving = None
        self.checkpoint = None
        for _ in range(self.random.randint(2, 4)):
            self.unit_joins()

    # The units

    def answering(self):
        return [unit for unit in self.units if not unit.is_silent]

    def serving(self):
        return [unit for unit in self.answering() if unit.drain is None]

    def wanted(self):
        """How many copies, and on how many hosts."""
        hosts = min(2, len({unit.host for unit in self.serving()}))
        if self.replicas == AUTO:
            return hosts, hosts
        return min(2, len(self.serving())), hosts

    def join(self, name, host):
        endpoint = Endpoint(name, host, 1, 2, f"token-{next(self.machine.serials)}", 1)
        unit = Unit(m.UnitInfo(endpoint, 1 << 40, 0.75, None, False))
        self.report(unit)
        unit.unit_id = self.machine.state.catalog.unit_named(name).unit_id
        self.units.append(unit)

    def report(self, unit):
        if not unit.has_obeyed:
            self.free(unit, list(unit.spares))
        heartbeat = m.Heartbeat(unit.info, unconfirmed=sorted(unit.unconfirmed), has_obeyed=unit.has_obeyed)
        heartbeat.copied = {
            number: [key for key in keys if key in unit.extents] for number, keys in unit.copied.items()
        }
        heartbeat.new_spares = unit.new_spares
        unit.copied = {}
        unit.new_spares = []
        unit.is_waiting = True
        self.machine.controller.on_heartbeat(heartbeat, self.machine.now)
        self.machine.collect()

    def start_new_stream(self, unit):
        """The reply that it was waiting for never comes."""
        token = unit.info.endpoint.token
        self.machine.heartbeat_replies = [each for each in self.machine.heartbeat_replies if each[0] != token]
        unit.has_obeyed = False
        unit.is_waiting = False
        if not unit.is_silent:
            self.report(unit)

    def free(self, unit, extent_keys):
        unit.unconfirmed.difference_update(extent_keys)
        unit.spares.difference_update(extent_keys)
        for key in extent_keys:
            self.seen["extent freed"] += unit.extents.pop(key, None) is not None

    def obey_replies(self):
        by_token = {unit.info.endpoint.token: unit for unit in self.answering()}
        for token, reply in self.machine.heartbeat_replies:
            if unit := by_token.get(token):
                self.free(unit, reply.free)
                unit.unconfirmed.difference_update(reply.confirmed)
                unit.orders.update({number: (order, dict(self.values)) for number, order in reply.orders.items()})
                unit.has_obeyed = True
                unit.is_waiting = False
        self.machine.heartbeat_replies.clear()

    def carry_out_orders(self, probability):
        for unit in self.answering():
            for number in [number for number in unit.orders if self.chance(probability)]:
                order, values_then = unit.orders.pop(number)
                if isinstance(order, m.CopyExtents):
                    unit.copied[number] = [key for key in order.sizes if self.copy(unit, order.source, key)]
                else:
                    unit.copied[number] = self.gather(unit, order)
                self.seen["order failed"] += not unit.copied[number]
                self.seen["rows changed during an order"] += values_then != self.values

    def extents_at(self, endpoint):
        return next((unit.extents for unit in self.answering() if unit.info.endpoint.token == endpoint.token), {})

    def copy(self, unit, source, key):
        if key in unit.spares:
            unit.spares.remove(key)
            self.seen["spare adopted"] += 1
        elif key not in unit.extents and key not in self.extents_at(source):
            return False
        elif key not in unit.extents:
            unit.extents[key] = self.extents_at(source)[key]
            self.seen["extent copied"] += 1
            self.seen["copied while a host was silent"] += self.answering() != self.units
        unit.unconfirmed.add(key)
        return True

    def gather(self, unit, order):
        assert order.extent_key not in unit.extents, "an extent's key was used again"
        parts = []
        for piece in order.pieces:
            data = self.extents_at(piece.source).get(piece.extent_key)
            if data is None:
                return []
            parts += [data[at : at + size] for at, size in zip(c.ints(piece.offsets), c.ints(piece.sizes))]
        unit.extents[order.extent_key] = b"".join(parts)
        same(len(unit.extents[order.extent_key]), order.size)
        unit.unconfirmed.add(order.extent_key)
        self.seen["compaction"] += 1
        return [order.extent_key]

    def wait(self, seconds, diligence=0.5):
        """`diligence` is the chance that a unit carries out an order in any one second."""
        for _ in range(seconds):
            self.note_drains()
            self.obey_replies()
            self.carry_out_orders(diligence)
            for unit in self.answering():
                if not unit.is_waiting:
                    self.report(unit)
            if self.machine.uncommitted:
                self.tell(m.Abandon(self.machine.uncommitted))
                self.machine.uncommitted.clear()
            self.machine.advance(0.9)
        self.note_drains()

    def note_drains(self):
        for unit in list(self.units):
            if unit.drain is not None and (answer := self.answer_to(unit.drain, object)) is not PARKED:
                same(answer, None)
                self.units.remove(unit)
                self.seen["drained"] += 1

    def write(self, data, copies=None):
        """As many copies as are wanted, on different hosts if there are enough."""
        extents = self.machine.extents(len(data))
        for number, stored in enumerate(extents):
            first, *others = self.random.sample(self.serving(), len(self.serving()))
            others.sort(key=lambda unit, host=first.host: unit.host == host)
            holders = [first, *others][: copies or self.wanted()[0]]
            stored.units = tuple(unit.unit_id for unit in holders)
            for unit in holders:
                unit.extents[stored.extent_key] = data[number * EXTENT_BYTES : (number + 1) * EXTENT_BYTES]
                unit.unconfirmed.add(stored.extent_key)
        return extents

    def holders(self, stored):
        return [unit for unit in self.units if unit.unit_id in stored.units]

    def read(self, address, size, extents):
        """Every copy that the controller names must be there."""
        pieces = []
        while size:
            extent_id, offset = divmod(address, EXTENT_BYTES)
            stored = extents[extent_id]
            holders = self.holders(stored)
            assert holders and all(stored.extent_key in unit.extents for unit in holders), f"a copy of {stored} is gone"
            pieces.append(holders[0].extents[stored.extent_key][offset : offset + size])
            address += len(pieces[-1])
            size -= len(pieces[-1])
        return b"".join(pieces)

    # Rows

    def put(self, selection, count):
        values = [self.random.randbytes(self.random.choice([0, 5, 3000, 3000])) for _ in range(count)]
        if self.chance(0.02):
            values[0] = SPANS_TWO_EXTENTS
            self.seen["value over two extents"] += 1
        commit = self.machine.commit(selection, count, {"x": list(map(len, values))})
        commit.extents = self.write(b"".join(values))
        (written,) = self.ask(commit, list[m.Written])
        self.values.update(zip(c.ints(written.ids).tolist(), values))

    @step(8)
    def put_new_rows(self):
        self.put(m.Selection("p"), self.random.randint(1, 4))

    @step(4)
    def overwrite(self):
        if ids := self.some(self.values, 3):
            self.put(by_id("p", ids), len(ids))

    @step(5)
    def clear(self):
        ids = self.some(self.values, 5)
        self.ask(m.Clear([by_id("p", ids)]))
        for row in ids:
            del self.values[row]

    @step(1)
    def put_with_too_few_copies(self):
        if self.wanted()[0] == 2:
            commit = self.machine.commit(m.Selection("p"), 1, {"x": [5]})
            commit.extents = self.write(bytes(5), copies=1)
            same(self.ask(commit), ExtentsDropped)
            self.seen["put with too few copies"] += 1

    @step(3)
    def a_reader_makes_spares(self):
        unit = self.random.choice(self.serving())
        for stored in self.locate().extents.values():
            if stored.extent_key not in unit.extents:
                unit.extents[stored.extent_key] = self.holders(stored)[0].extents[stored.extent_key]
                unit.spares.add(stored.extent_key)
                unit.new_spares.append(stored.extent_key)

    # Units come and go

    @step(3)
    def unit_joins(self):
        if len(self.units) < 6:
            self.join(f"unit-{next(self.machine.serials)}", self.random.choice(HOSTS))

    def can_do_without(self, victims):
        """Only as many faults come at once as the copies can bear."""
        others = [unit for unit in self.answering() if unit not in victims]
        if self.saving or any(unit.drain is not None for unit in victims):
            return False
        if all(unit.drain is not None for unit in others):
            return False
        ids = {unit.unit_id for unit in others}
        return all(ids.intersection(stored.units) for stored in self.locate().extents.values())

    def kill(self, victims):
        if not self.can_do_without(victims):
            return False
        for unit in victims:
            self.history.append(f"    {unit.name} dies")
            self.units.remove(unit)
            self.machine.controller.on_unit_gone(unit.info.endpoint.token, self.machine.now)
        return True

    @step(1)
    def unit_dies(self):
        if self.kill([self.random.choice(self.answering())]):
            self.wait(4)
            self.seen["unit lost"] += 1

    @step(2)
    def unit_is_replaced(self):
        unit = self.random.choice(self.answering())
        if self.kill([unit]):
            self.join(unit.name, unit.host)
            self.seen["unit replaced"] += 1

    @step(2)
    def unit_restarts(self):
        unit = self.random.choice(self.answering())
        self.machine.controller.on_unit_gone(unit.info.endpoint.token, self.machine.now)
        self.free(unit, list(unit.spares))
        unit.unconfirmed = set(unit.extents)
        unit.orders = {}
        unit.copied = {}
        self.start_new_stream(unit)
        self.seen["unit restarted"] += 1

    def some_host(self):
        host = self.random.choice(self.answering()).host
        return [unit for unit in self.answering() if unit.host == host]

    @step(1)
    def host_dies(self):
        """Once all is in place, any one of several hosts may go."""
        self.settle()
        victims = self.some_host()
        if self.wanted()[1] == 2 and not self.saving:
            assert self.kill(victims)
            self.wait(4)
            self.seen["host lost"] += 1

    @step(1.5)
    def host_falls_silent(self):
        victims = self.some_host()
        if self.can_do_without(victims):
            for unit in victims:
                unit.is_silent = True
            self.wait(self.random.choice([4, 14]))

    @step(1.5)
    def silent_hosts_return(self):
        for unit in self.units:
            if unit.is_silent:
                unit.is_silent = False
                self.start_new_stream(unit)
                self.seen["silent host returned"] += 1

    @step(2)
    def drain(self):
        unit = self.random.choice(self.serving())
        answer = self.ask(m.Drain(unit.name))
        if len(self.serving()) <= max(1, self.replicas):
            same(answer, tq.InvalidRequest)
            self.seen["drain refused"] += 1
        elif answer is PARKED:
            unit.drain = self.machine.last_seq
        else:
            same(answer, None)
            self.units.remove(unit)

    @step(1)
    def call_off_a_drain(self):
        for unit in self.units:
            if unit.drain is not None:
                self.tell(m.Abort(unit.drain))
                same(self.ask(m.Drain(unit.name, start=False)), None)
                unit.drain = None
                self.seen["drain called off"] += 1
                return

    @step(8)
    def time_passes(self):
        self.wait(self.random.choice([1, 1, 3]))

    @step(1.5)
    def settle(self):
        """The orders come to an end. Then every value is where it should be, and no unit keeps anything else."""
        self.wait(12, diligence=1)
        for _ in range(60):
            try:
                return self.check_settled()
            except AssertionError:
                self.wait(1, diligence=1)
        return self.check_settled()

    def check_settled(self):
        located = self.locate()
        for stored in located.extents.values():
            holders = [unit for unit in self.holders(stored) if not unit.is_silent]
            same((len(holders), len({unit.host for unit in holders})), self.wanted())
            assert all(unit.drain is None for unit in holders)
        if self.saving:
            return
        same(self.serving(), self.answering())
        living = {stored.extent_key for stored in located.extents.values()}
        for unit in self.answering():
            its = {stored.extent_key for stored in located.extents.values() if unit.unit_id in stored.units}
            same(set(unit.extents), its | (unit.spares & living))

    # Checkpoints and restarts

    @step(1.5)
    def begin_a_save(self):
        if not self.saving:
            self.saving = self.ask(m.HoldSnapshot(hold=1), m.HeldSnapshot), dict(self.values)

    @step(3)
    def end_the_save(self):
        if not self.saving:
            return
        frozen, values = self.saving
        self.saving = None
        image, ranges = repack(frozen)
        data = b"".join(self.read(address, size, frozen.extents) for address, size in ranges)
        self.tell(m.ReleaseHold(1))
        self.checkpoint = image, data, values
        self.seen["saved while rows changed"] += values != self.values

    @step(1)
    def load_checkpoint(self):
        if self.checkpoint:
            image, data, values = self.checkpoint
            same(self.ask(m.LoadSnapshot(image, self.write(data))), None)
            self.values = dict(values)
            self.seen["load"] += 1

    @step(1)
    def controller_restarts(self):
        self.restart_controller([])
        self.saving = None  # the saver starts again
        for unit in list(self.units):
            if unit.drain is not None and self.ask(m.Drain(unit.name), seq=unit.drain) is not PARKED:
                self.units.remove(unit)
        for unit in self.units:
            self.start_new_stream(unit)
        if len(self.answering()) < len(self.machine.state.catalog.units):
            self.wait(4)  # until it has noticed who is missing

    def locate(self):
        return self.machine.call(m.Locate([by_id("p", self.values)], ["x"]), m.Located)

    def check(self):
        self.note_drains()
        self.machine.controller.check_invariants()
        located = self.locate()
        if self.values:
            cells = c.unpack(located.rows[0].columns["x"]).tolist()
            for (row, value), cell in zip(self.values.items(), cells, strict=True):
                assert self.read(cell[c.ADDRESS], cell[c.SIZE], located.extents) == value, f"row {row} has changed"

    def finish(self):
        self.end_the_save()
        self.silent_hosts_return()
        self.settle()
