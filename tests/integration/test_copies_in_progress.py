"""A copy to or from a unit is held up part-way, while the store changes around it."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zmq
from support import eventually
from tensordict import TensorDict

import transfer_queue as tq
from transfer_queue.runtime import range_locks

MIB = 1 << 20
PATIENCE = 30
SIZE = 192 << 10  # A row of this size is copied with `np.copyto`, but is too small to be mapped.


class Gate:
    """Holds up a thread until the test lets it go on."""

    def __init__(self):
        self._reached = threading.Event()
        self._opened = threading.Event()

    def hold_the_first_to_come(self):
        if not self._reached.is_set():
            self._reached.set()
            self._opened.wait(2 * PATIENCE)

    @contextlib.contextmanager
    def holding(self):
        try:
            assert self._reached.wait(PATIENCE), "nothing came to the gate: the bytes now take another way"
            yield
        finally:
            self._opened.set()


def gate_before_next_call(monkeypatch, module, name):
    gate = Gate()
    function = getattr(module, name)

    def held(*args, **options):
        gate.hold_the_first_to_come()
        return function(*args, **options)

    monkeypatch.setattr(module, name, held)
    return gate


def gate_before_next_copy(monkeypatch):
    """On a unit's own host, the client moves a large cell in or out of shared memory with `np.copyto`."""
    return gate_before_next_call(monkeypatch, np, "copyto")


def relay(source, target, gate=None):
    passed = 0
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
            passed += len(data)
            if gate and passed > 10_000:  # more than any greeting, so the cell has begun
                gate.hold_the_first_to_come()
        target.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def gate_in_next_reply(monkeypatch, unit):
    """Leads new ZMQ connections to the unit through a relay, which stops reading early in the first large reply."""
    gate = Gate()
    connect = zmq.Socket.connect

    def serve(listener):
        with listener, listener.accept()[0] as to_client, socket.socket() as to_unit:
            # Small segments and a small window keep the kernel from taking the whole reply off the unit's hands.
            to_unit.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
            to_unit.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 15)
            to_unit.connect((unit.host, unit.port))
            threading.Thread(target=relay, args=(to_client, to_unit), daemon=True).start()
            relay(to_unit, to_client, gate)

    def connect_through_relay(zmq_socket, address):
        if address == f"tcp://{unit.host}:{unit.port}":
            listener = socket.create_server(("127.0.0.1", 0))
            address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
            threading.Thread(target=serve, args=(listener,), daemon=True).start()
        return connect(zmq_socket, address)

    with monkeypatch.context() as patch:
        patch.setattr(zmq.Socket, "connect", connect_through_relay)
        yield gate


def row_of(byte, size):
    return TensorDict({"x": torch.full((1, size), byte, dtype=torch.uint8)}, [1])


def bytes_in(batch):
    return batch["x"][0].unique().tolist()


def only_unit(store):
    (unit,) = store.admin.status().units
    return unit


def clear_and_reuse_the_memory(store, size):
    """Clears partition "p", which has one row of this size, and writes other rows wherever the unit allows."""
    # The row may be pinned, so it takes a second one to show that the unit has carried out the clear.
    store.client.put(row_of(2, size), partition_id="p")
    eventually(lambda: only_unit(store).used >= 2 * size)
    store.client.clear_partition("p")
    eventually(lambda: only_unit(store).used < 2 * size)
    for _ in range(3):
        store.client.put(row_of(3, size), partition_id="other")


def assert_all_memory_comes_back(store):
    for partition in store.client.get_partition_list():
        store.client.clear_partition(partition)
    eventually(lambda: only_unit(store).used == 0)


def test_memory_that_a_reader_is_copying_is_not_reused(start_store, monkeypatch):
    store = start_store(num_data_storage_units=1)
    meta = store.client.put(row_of(1, SIZE), partition_id="p")
    gate = gate_before_next_copy(monkeypatch)
    with ThreadPoolExecutor() as pool:
        read = pool.submit(store.client.get_data, meta)
        with gate.holding():
            clear_and_reuse_the_memory(store, SIZE)
        assert bytes_in(read.result()) == [1]
    assert_all_memory_comes_back(store)


def test_memory_that_zmq_has_yet_to_send_is_not_reused(start_store, monkeypatch):
    store = start_store(num_data_storage_units=1)
    meta = store.client.put(row_of(1, 4 * MIB), partition_id="p")
    reader = tq.TransferQueueClient("reader", store.info, transport="zmq")
    with contextlib.closing(reader), gate_in_next_reply(monkeypatch, only_unit(store)) as gate:
        with ThreadPoolExecutor() as pool:
            read = pool.submit(reader.get_data, meta)
            with gate.holding():
                clear_and_reuse_the_memory(store, 4 * MIB)
            assert bytes_in(read.result()) == [1]
        assert_all_memory_comes_back(store)


def test_memory_that_a_reader_is_copying_is_not_spilled(start_store, monkeypatch, tmp_path):
    offload = {"enabled": True, "path": str(tmp_path), "threshold_bytes": SIZE}
    store = start_store(num_data_storage_units=1, memory_per_host="16MiB", ssd_offload=offload)
    oldest = store.client.put(row_of(1, SIZE), partition_id="p")
    gate = gate_before_next_copy(monkeypatch)
    with ThreadPoolExecutor() as pool:
        read = pool.submit(store.client.get_data, oldest)
        with gate.holding():
            for _ in range(32):
                store.client.put(row_of(2, MIB), partition_id="p")
            eventually(lambda: only_unit(store).spilled)
        assert bytes_in(read.result()) == [1]
    assert_all_memory_comes_back(store)


def restart_the_unit(store):
    store.kill("unit-0")
    pid = store.start("unit-0").pid
    eventually(lambda: only_unit(store).alive and only_unit(store).pid == pid)


@pytest.mark.parametrize(
    ("size", "step"), [(SIZE, (np, "copyto")), (MIB, (range_locks, "reopen"))], ids=["copying", "about to map"]
)
def test_a_reader_whose_pin_died_with_the_unit_returns_no_other_rows_bytes(start_store, monkeypatch, size, step):
    store = start_store(num_data_storage_units=1)
    tq.kv_batch_put(["key"], "p", row_of(1, size))
    gate = gate_before_next_call(monkeypatch, *step)
    with ThreadPoolExecutor() as pool:
        read = pool.submit(tq.kv_batch_get, ["key"], "p")
        with gate.holding():
            restart_the_unit(store)
            clear_and_reuse_the_memory(store, size)
            tq.kv_batch_put(["key"], "p", row_of(4, size))
        assert bytes_in(read.result()) == [4]
    assert_all_memory_comes_back(store)


@pytest.mark.parametrize("step", [(np, "copyto"), (range_locks, "lock")], ids=["copying", "about to lock"])
def test_a_writer_whose_pin_died_with_the_unit_spoils_no_row(start_store, monkeypatch, tmp_path, step):
    """The restarted unit spills the writer's unfinished extent, and would then give its pages to other rows."""
    offload = {"enabled": True, "path": str(tmp_path)}
    store = start_store(num_data_storage_units=1, memory_per_host="16MiB", ssd_offload=offload)
    others = [store.client.put(row_of(2, MIB), partition_id="p")]
    gate = gate_before_next_call(monkeypatch, *step)
    with ThreadPoolExecutor() as pool:
        write = pool.submit(store.client.put, row_of(1, MIB), partition_id="p")
        with gate.holding():
            restart_the_unit(store)
            others += [store.client.put(row_of(2, MIB), partition_id="p") for _ in range(16)]
            eventually(lambda: only_unit(store).spilled)
            restart_the_unit(store)
            others += [store.client.put(row_of(2, MIB), partition_id="p") for _ in range(4)]
        assert bytes_in(store.client.get_data(write.result())) == [1]
    assert all(bytes_in(store.client.get_data(other)) == [2] for other in others)
    assert_all_memory_comes_back(store)


@pytest.mark.parametrize("size", [MIB // 2, 2 * MIB], ids=["small enough to merge", "large"])
def test_a_put_that_is_cancelled_while_it_copies_never_commits(start_store, monkeypatch, size):
    """The caller may change its tensor as soon as the put is cancelled, so the copy can hold anything."""
    store = start_store(num_data_storage_units=1)
    row = row_of(1, size)
    gate = gate_before_next_copy(monkeypatch)

    async def cancel_a_put():
        put = asyncio.ensure_future(tq.async_kv_batch_put(["key"], "p", row))
        await asyncio.to_thread(eventually, lambda: only_unit(store).used)
        with gate.holding():
            put.cancel()
            with pytest.raises(asyncio.CancelledError):
                await put
            row["x"].fill_(2)
        # The put is over once its row is there, or its memory is free.
        await asyncio.to_thread(eventually, lambda: store.admin.status().rows or not only_unit(store).used)

    asyncio.run(cancel_a_put())
    assert store.admin.status().rows == 0
