"""A real controller, and a standby whose confirmations the test gives by hand."""

import contextlib

import msgspec
import pytest

from transfer_queue.admin import Batch
from transfer_queue.client.admin import Admin
from transfer_queue.cluster.failover.standby import JournalCopies
from transfer_queue.config import resolve
from transfer_queue.controller.journal import Journal
from transfer_queue.controller.seat import Seat
from transfer_queue.controller.server import ControllerServer
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.net.listening import Interface
from transfer_queue.net.stream import dial, within
from transfer_queue.protocol import standby as s
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.state_folder import StateFolder

decode_order = msgspec.msgpack.Decoder(s.AnyStandbyOrder).decode


class Terms(list):
    def latest(self):
        return next(reversed(self), None)

    def claim(self, term):
        self.append(term)
        return True


@pytest.fixture
def terms():
    return Terms()


@pytest.fixture
def admin(terms, tmp_path):
    (tmp_path / "controller").mkdir()
    seat = Seat(terms, "first", "127.0.0.1", b"", on_deposed=pytest.fail)
    settings = ControllerSettings.of(resolve(), 1 << 34)
    server = ControllerServer(Interface("127.0.0.1"), settings, StateFolder(tmp_path / "controller"), seat)
    server.start(pytest.fail)
    with contextlib.closing(Admin(server.endpoint)) as admin:
        yield admin
    server.stop()


def put_tags(admin, partition, rows):
    keys = list(map(str, range(rows)))
    admin.put_batches([Batch(rows, {}, keys, [{"text": "x" * 500}] * rows)], partition)


def test_calls_do_not_wait_for_a_first_standby_and_its_copy_has_them_all(admin, terms, tmp_path):
    put_tags(admin, "before", 8000)  # The journal is then more than the pieces that are sent at once.
    copies = JournalCopies(tmp_path / "copies")
    check = within(60)
    with contextlib.closing(dial(terms.latest().endpoint, check)) as stream, contextlib.closing(copies):
        stream.ask(encode(s.Volunteer("unit-9", "another host")), check)
        put_tags(admin, "meanwhile", 1)
        # Had that put waited, the controller would have given this standby up, and closed the stream.
        while terms.latest().copy is None:
            order = decode_order(stream.receive(check))
            copies.obey(order)
            stream.send(encode(s.Confirm(order.number)), check)
        folder = StateFolder(copies.path_of(terms.latest().copy))

    with contextlib.closing(Journal(folder, replicas=1)) as journal:
        rows = {name: partition.rows for name, partition in journal.state.partitions.items()}
    assert rows == {"before": 8000, "meanwhile": 1}
