"""Two copies over several units and hosts. The units here are dicts of bytes, which free what they are told to."""

from dataclasses import dataclass, field

import msgspec

import transfer_queue as tq
from support.machine import PARKED, Machine
from support.model.base import Model, by_id, repack, same, step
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
    serial: int = -1
    extents: dict = field(default_factory=dict)  # the bytes, by key
    unconfirmed: set = field(default_factory=set)
    drain: int | None = None  # the call that waits for it to be empty

    @property
    def name(self):
        return self.info.endpoint.name

    @property
    def host(self):
        return self.info.endpoint.host


class MachineWithOrders(Machine):
    def __init__(self, **settings):
        self.orders = []
        self.uncommitted = []  # copies that the controller has asked their writer about
        super().__init__(**settings)

    def collect(self):
        self.orders += self.controller.outputs.heartbeat_replies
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
        "unit lost", "host lost", "unit restarted", "copy restored", "copies spread to a new host", "compaction",
        "drained", "drain refused", "drain called off", "rows changed during a move", "move's target went",
        "extent freed", "value over two extents", "saved while rows changed", "load", "restart",
    )  # fmt: skip

    def __init__(self, seed):
        super().__init__(seed)
        self.machine = MachineWithOrders(replicas=2, unit_lost_after=6)
        self.units = []
        self.values = {}  # by row id
        self.is_whole = True  # whether every value has had its two copies since a unit was last lost
        self.move = None  # one whose bytes have been copied, and which is not yet committed
        self.saving = None
        self.checkpoint = None
        for _ in range(self.random.randint(2, 4)):
            self.unit_joins()

    # The units

    def serving(self):
        return [unit for unit in self.units if unit.drain is None]

    def join(self, name, host):
        endpoint = Endpoint(name, host, 1, 2, f"token-{next(self.machine.serials)}", 1)
        unit = Unit(m.UnitInfo(endpoint, 1 << 40, 0.75, None, False))
        self.report(unit)
        unit.unit_id = self.machine.state.catalog.unit_named(name).unit_id
        self.units.append(unit)

    def report(self, unit):
        self.machine.controller.on_heartbeat(
            m.Heartbeat(unit.info, unconfirmed=sorted(unit.unconfirmed)), self.machine.now
        )
        self.machine.collect()

    def obey_orders(self):
        by_token = {unit.info.endpoint.token: unit for unit in self.units}
        for token, orders in self.machine.orders:
            if unit := by_token.get(token):
                unit.unconfirmed.difference_update(orders.confirmed, orders.free)
                for key in orders.free:
                    self.seen["extent freed"] += unit.extents.pop(key, None) is not None
        self.machine.orders.clear()

    def abandon_unused_copies(self):
        in_use = {stored.extent_key for stored in self.move[0].extents} if self.move else set()
        if unused := [(key, serial) for key, serial in self.machine.uncommitted if key not in in_use]:
            self.tell(m.Abandon(unused))
        self.machine.uncommitted.clear()

    def wait(self, seconds):
        for _ in range(seconds):
            self.note_drains()
            for unit in self.units:
                self.report(unit)
            self.abandon_unused_copies()
            self.machine.advance(1)
            self.obey_orders()
        self.note_drains()

    def note_drains(self):
        for unit in list(self.units):
            if unit.drain is not None and (answer := self.answer_to(unit.drain, object)) is not PARKED:
                same(answer, None)
                self.units.remove(unit)
                self.seen["drained"] += 1

    def write(self, data):
        """Two copies, on two hosts if there are two."""
        extents = self.machine.extents(len(data))
        for number, stored in enumerate(extents):
            first, *others = self.random.sample(self.serving(), len(self.serving()))
            others.sort(key=lambda unit, host=first.host: unit.host == host)
            copies = [first, *others[:1]]
            self.is_whole &= len(copies) == 2
            stored.units = tuple(unit.unit_id for unit in copies)
            for unit in copies:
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

    # Units come and go

    @step(2)
    def unit_joins(self):
        if len(self.units) < 6:
            self.join(f"unit-{next(self.machine.serials)}", self.random.choice(HOSTS))

    def kill(self, victims):
        """Only as many faults come at once as two copies can bear."""
        if not self.is_whole or self.saving or all(unit in victims for unit in self.serving()):
            return False
        if any(unit.drain is not None for unit in victims):
            return False
        if self.move and any(
            set(stored.units) <= {unit.unit_id for unit in victims} for stored in self.move[0].extents
        ):
            return False
        for unit in victims:
            self.history.append(f"    {unit.name} dies")
            self.units.remove(unit)
            self.machine.controller.on_unit_gone(unit.info.endpoint.token, self.machine.now)
        self.is_whole = False
        return True

    @step(2)
    def unit_dies(self):
        if self.kill([self.random.choice(self.units)]):
            self.wait(7)
            self.seen["unit lost"] += 1

    @step(2)
    def unit_restarts(self):
        unit = self.random.choice(self.units)
        if self.kill([unit]):
            self.join(unit.name, unit.host)
            self.seen["unit restarted"] += 1

    @step(2)
    def host_dies(self):
        self.make_every_move()
        host = self.random.choice(self.units).host
        if self.kill([unit for unit in self.units if unit.host == host]):
            self.wait(7)
            self.seen["host lost"] += 1

    @step(2)
    def drain(self):
        unit = self.random.choice(self.serving())
        answer = self.ask(m.Drain(unit.name))
        if len(self.serving()) <= 2:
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

    # Moves

    @step(5)
    def begin_a_move(self):
        if self.move or (move := self.ask_once(m.NextMove(), m.Move)) is PARKED:
            return
        ranges = zip(c.ints(move.addresses).tolist(), c.ints(move.sizes).tolist())
        data = b"".join(self.read(address, size, move.extents) for address, size in ranges)
        sources = [self.holders(stored) for stored in move.extents.values()]
        if any(len(holders) == 1 for holders in sources):
            self.seen["copy restored"] += 1
        elif all(unit.drain is None for holders in sources for unit in holders):
            is_on_one_host = any(holders[0].host == holders[1].host for holders in sources)
            can_spread = len({unit.host for unit in self.serving()}) > 1
            self.seen["copies spread to a new host" if is_on_one_host and can_spread else "compaction"] += 1
        self.move = m.Moved(move, self.write(data)), dict(self.values)

    @step(4)
    def end_the_move(self):
        if not self.move:
            return
        moved, values_then = self.move
        self.move = None
        self.note_drains()
        if all(len(self.holders(stored)) == len(stored.units) for stored in moved.extents):
            same(self.ask(moved), None)
            self.seen["rows changed during a move"] += values_then != self.values
        else:
            same(self.ask(moved), ExtentsDropped)
            self.tell(m.Abandon([(stored.extent_key, serial) for stored in moved.extents for serial in stored.units]))
            self.seen["move's target went"] += 1
        self.note_drains()

    @step(1)
    def a_unit_fails_during_a_move(self):
        self.begin_a_move()
        self.unit_restarts()
        self.end_the_move()

    @step(3)
    def make_every_move(self):
        """The moves come to an end, and then every value is where it should be."""
        self.end_the_move()
        self.wait(3)
        for _ in range(20):
            self.begin_a_move()
            if not self.move:
                break
            self.end_the_move()
        else:
            raise AssertionError("the moves never end")
        copies = min(2, len(self.serving()))
        hosts = min(2, len({unit.host for unit in self.serving()}))
        located = self.locate()
        for stored in located.extents.values():
            holders = self.holders(stored)
            same((len(holders), len({unit.host for unit in holders})), (copies, hosts))
            assert all(unit.drain is None for unit in holders)
        self.is_whole = copies == 2
        if not self.saving:
            self.wait(1)
            same(self.serving(), self.units)
            for unit in self.units:
                its = {stored.extent_key for stored in located.extents.values() if unit.unit_id in stored.units}
                same(set(unit.extents), its)

    @step(3)
    def time_passes(self):
        self.wait(self.random.choice([1, 3]))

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
        self.make_every_move()
