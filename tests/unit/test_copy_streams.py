"""The bytes of a copy between units count only if the sender kept them pinned until they had all arrived."""

import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from transfer_queue.net.copy_streams import Outgoing, TcpTransport

SIZE = 8192


@pytest.fixture
def extent():
    with tempfile.TemporaryFile(buffering=0) as arena:
        arena.write(b"a" * SIZE)
        yield Outgoing(memoryview(b"a" * SIZE), arena.fileno(), start=0)


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as sender:
        receiver, _ = listener.accept()
        with receiver:
            yield sender, receiver


def test_extents_arrive_from_the_arena_and_from_a_spill_file(extent, ends):
    sender, receiver = ends
    spilled = extent._replace(view=memoryview(b"spilled"), start=None)
    landings = [bytearray(SIZE), bytearray(7)]
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(TcpTransport().send, sender, [extent, spilled])
        TcpTransport().receive(receiver, list(map(memoryview, landings)))
        sending.result()
    assert landings == [b"a" * SIZE, b"spilled"]


def test_bytes_that_arrive_after_the_sender_has_given_up_are_refused(extent, ends):
    sender, receiver = ends
    sender.settimeout(0.01)
    with pytest.raises(TimeoutError):
        TcpTransport().send(sender, [extent])
    sender.close()
    os.pwrite(extent.descriptor, b"b" * SIZE, 0)  # The pin has ended, and another extent gets the pages.
    with pytest.raises(ConnectionError):
        TcpTransport().receive(receiver, [memoryview(bytearray(SIZE))])
