"""Strangers get nothing, and no message, however broken, ends a server."""

import contextlib
import random
import socket

import msgspec
import psutil
import pytest
import zmq
from support import eventually, intact, numbered
from support.machine import Machine

import transfer_queue as tq
from transfer_queue.net.stream import PROTOCOL, Stream, dial, within
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.framing import HEADER
from transfer_queue.protocol.limits import MAX_UNIT_MESSAGE
from transfer_queue.protocol.values import encode


def endpoints(store):
    return [store.endpoint, next(iter(store.client.connection.session.roster.values())).endpoint]


def refused(store):
    status = store.admin.status()
    return [status.controller.refused, sum(unit.refused for unit in status.units)]


def still_serves(store):
    assert intact(store.client.get_data(store.client.put(numbered(0, 2, 64), partition_id="alive"))) == [0, 1]
    assert all(process.poll() is None for process in store.processes.values())


@contextlib.contextmanager
def dealer(endpoint, protocol=PROTOCOL, token=None):
    with zmq.Context() as context, context.socket(zmq.DEALER) as connection:
        connection.linger, connection.reconnect_ivl = 0, -1
        if protocol:
            connection.plain_username, connection.plain_password = protocol, (token or endpoint.token).encode()
        connection.connect(f"tcp://{endpoint.address}")
        yield connection


def stream_address(endpoint):
    return endpoint.local or endpoint.stream_address


def mutated(payload, rng):
    data = bytearray(payload)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 4])] = rng.choice(
            [b"\0", b"\1", b"\xff", b"\xc0", b"\x7f", rng.randbytes(1)]
        )
    return bytes(data[: rng.randrange(1, len(data) + 1)] if rng.random() < 0.05 else data)


def test_every_socket_refuses_and_counts_a_missing_token_a_wrong_one_and_another_version(start_store):
    store = start_store()
    for server, endpoint in enumerate(endpoints(store)):
        has_zmq = endpoint.port != endpoint.stream
        for credentials in ({"protocol": None}, {"token": "wrong"}, {"protocol": b"tq/0"}) if has_zmq else ():
            before = refused(store)[server]
            with dealer(endpoint, **credentials) as connection:
                with contextlib.suppress(zmq.Again):
                    connection.send(encode(m.Ping()), zmq.NOBLOCK)
                eventually(lambda before=before, server=server: refused(store)[server] > before)
                assert not connection.poll(0)
        for greeting, reason in (
            (b"", b"token"),
            (PROTOCOL + b" wrong", b"token"),
            (b"tq/0 " + endpoint.token.encode(), b"version"),
        ):
            with contextlib.closing(Stream(stream_address(endpoint), within(10))) as stream:
                assert reason in stream.ask(greeting, within(10))
                with pytest.raises(ConnectionError):
                    stream.receive(within(10))
    stranger = tq.TransferQueueClient("x", tq.ZMQServerInfo(msgspec.structs.replace(store.endpoint, token="wrong")))
    with pytest.raises(tq.Refused, match="token is wrong"):
        stranger.get_partition_list()
    still_serves(store)


def test_junk_and_truncated_or_oversized_frames_are_dropped_and_counted(start_store):
    store, rng = start_store(), random.Random(0)
    controller, unit = endpoints(store)
    for server, port in ((0, controller.port), (0, controller.stream), (1, unit.port), (1, unit.stream)):
        for junk in (b"GET / HTTP/1.1\r\n\r\n", rng.randbytes(5000), HEADER.pack(100) + b"short", b"\xff" * 64):
            before = refused(store)[server]
            with socket.create_connection((controller.host, port)) as connection:
                connection.sendall(junk)
            eventually(lambda before=before, server=server: refused(store)[server] > before)
    for frames in (
        [encode(m.WriteFrames(1, 100, 0)), b"short"],
        [encode(m.WriteFrames(1, 4, 0)), b"too long"],
        [b"\xc1"],
    ):
        before = refused(store)[1]
        with dealer(unit) as connection:
            connection.send_multipart(frames)
            eventually(lambda before=before: refused(store)[1] > before)
    with dealer(unit) as connection, connection.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        connection.send(bytes(MAX_UNIT_MESSAGE + 1))
        assert monitor.poll(20_000)
        connection.disable_monitor()
    assert sum(unit.used for unit in store.admin.status().units) == 0
    still_serves(store)


def test_a_unit_refuses_a_read_whose_index_is_negative(start_store):
    store = start_store()
    index, offset, size = (number.to_bytes(8, "little", signed=True) for number in (-1, 0, 4))
    before = refused(store)[1]
    with dealer(endpoints(store)[1]) as connection:
        connection.send(encode(m.WriteInline(5, b"data", MAX_UNIT_MESSAGE)))
        connection.send(encode(m.ReadFrames([5], index, offset, size)))
        eventually(lambda: refused(store)[1] > before)
    still_serves(store)


def test_a_unit_survives_mutated_requests_from_a_holder_of_the_token(start_store):
    store, rng = start_store(), random.Random(0)
    unit, numbers = endpoints(store)[1], [n.to_bytes(8, "little") for n in range(9)]
    with dealer(unit) as connection:
        for _ in range(3000):
            request = rng.choice([m.WriteFrames(5, 8, 0), m.ReadFrames([5], numbers[0], numbers[2], numbers[4])])
            connection.send_multipart([mutated(encode(request), rng), numbers[1]])
        connection.send(encode(m.ReadLog()))
        while b"started" not in connection.recv():
            pass
    for _ in range(200):
        with contextlib.closing(dial(unit, within(10), on_this_host=True)) as stream:
            stream.send(
                mutated(encode(rng.choice([m.Allocate({7: 64}, 1), m.Pin([5, 7]), m.MapArena()])), rng), within(10)
            )
    still_serves(store)


def test_mutated_requests_and_checkpoint_indexes_never_corrupt_the_controller():
    rng, served = random.Random(0), 0
    for _ in range(72):
        machine = Machine(samplers={"g": tq.GRPOGroupNSampler(2, "v"), "b": tq.TokenBudgetSampler("x", 9)})
        machine.put("p", 4, keys=list("abcd"), tags=[{"v": 1}] * 4)
        machine.take("p", 1, lease=True)
        rows, sharding = m.Selection("p", ids=bytes(8)), m.PlanSpec("s", ["p"], ["x"], 1, 2, [1.0], True)
        plan = machine.call(m.OpenPlan(sharding, 0), m.OpenedPlan).plan
        machine.call(m.TakeStep("s", plan, 0, 0))
        targets = [rows, m.Selection("p", ["a"]), m.Selection("q")]
        snapshot = machine.call(m.HoldSnapshot(1), m.HeldSnapshot).snapshot
        for _ in range(120):
            request = rng.choice([
                machine.commit(rng.choice(targets), 1, {"x": [9]}, [{"v": 2}]),
                m.Take("p", rng.choice("tgb"), ["x"], 2, where={"v": {">": 0}}, lease=True), m.Settle(5, "failed"),
                m.Locate([rows]), m.Clear([rows], {"v": 2}), m.Configure("p", 9.0, 99, ["t"]),
                m.Reset("p", None),
                m.LoadSnapshot(snapshot, machine.extents(32)),
                m.Inspect("partition", "p"),
                m.OpenPlan(sharding, 1, (plan, 1)), m.TakeStep("s", plan, 1, 1), m.AwaitSpace([rows], 8),
                m.Inspect("why"),
            ])  # fmt: skip
            try:
                request = msgspec.msgpack.decode(mutated(encode(request), rng), type=m.Request)
            except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
                continue
            machine.send(request, timeout=0.1)
            machine.advance(0.11)
            machine.controller.check_invariants()
            served += 1
        machine.restart()
        machine.controller.check_invariants()
    assert served > 1000


def test_limits_are_refused_with_their_size_and_tokens_are_never_shown(store, client):
    deep = inner = {}
    for _ in range(40):
        inner = inner.setdefault("a", {})
    wide = {f"f{n}": n for n in range(4097)}
    for arguments, limit in (
        (("k" * 4097, "p", None, {}), "4,096"),
        (("k", "p", None, {"big": "x" * (1 << 20)}), "1,048,576"),
        (("k", "p", None, deep), "32"),
        (("k", "p", wide), "4,096"),
    ):
        with pytest.raises(ValueError, match=limit):
            tq.kv_put(*arguments)
    assert client.get_partition_list() == []
    shown = repr(
        (tq.init(), store.info, store.endpoint, store.admin.status(), store.admin.config(), store.admin.logs())
    )
    tokens = [store.endpoint.token, *(member.endpoint.token for member in client.connection.session.roster.values())]
    assert not any(token in shown for token in tokens)


def test_strangers_that_use_up_the_descriptors_keep_no_client_out(start_store):
    store = start_store()
    controller = psutil.Process(store.processes["controller"].pid)
    controller.rlimit(psutil.RLIMIT_NOFILE, (controller.num_fds() + 20,) * 2)
    with contextlib.ExitStack() as strangers:
        for _ in range(60):
            strangers.enter_context(socket.create_connection(stream_address(store.endpoint)))
        with contextlib.closing(tq.TransferQueueClient("late", store.info, timeout=5)) as late:
            assert late.get_partition_list() == []
    still_serves(store)


@pytest.mark.parametrize("claimed", [900 << 10, 15 << 20, 900 << 20])
def test_a_stranger_that_starts_a_large_handshake_is_dropped_at_once(start_store, claimed):
    store = start_store(num_data_storage_units=1)
    zmq_greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"PLAIN".ljust(52, b"\0")
    for endpoint in endpoints(store):
        # A handshake may take 10 s, so a timeout here means that the server still holds the bytes.
        with socket.create_connection((endpoint.host, endpoint.port), 5) as line, contextlib.suppress(ConnectionError):
            line.sendall(zmq_greeting + b"\x06" + claimed.to_bytes(8, "big") + bytes(100_000))
            while line.recv(1024):
                pass
    still_serves(store)
