"""A batch crosses the network once to each host that reads it."""

import json
import subprocess
import sys
from pathlib import Path

from support import eventually, intact, numbered

import transfer_queue as tq

MIB = 1 << 20
ROWS = 1000
ROW_BYTES = 32 << 10

# Prints how many bytes its host receives for 1% of the rows, for all of them in four processes, and for all again.
READERS = f"""
import json, multiprocessing, psutil, sys
sys.path.append({str(Path(__file__).parents[1])!r})
import transfer_queue as tq
from support import intact

def read(rows, barrier):
    tq.init()
    barrier.wait()
    assert intact(tq.kv_batch_get(list(map(str, rows)), "p")) == list(rows)

def received_for(rows, processes):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(processes)
    readers = [context.Process(target=read, args=(rows, barrier)) for _ in range(processes)]
    before = psutil.net_io_counters(pernic=True)["eth0"].bytes_recv
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
        assert reader.exitcode == 0
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_recv - before

few_rows = received_for(range(0, {ROWS}, 100), 1)
print(json.dumps([few_rows, received_for(range({ROWS}), 4), received_for(range({ROWS}), 1)]))
"""


def resident(store, name):
    return next(unit.resident for unit in store.admin.status().units if unit.id == name)


def test_a_batch_crosses_once_to_a_host_with_four_readers_and_a_few_rows_cross_alone(start_store, three_hosts):
    store = start_store(hosts=three_hosts[:2], keep_warm=0)
    tq.kv_batch_put(list(map(str, range(ROWS))), "p", numbered(0, ROWS, ROW_BYTES))
    for name in ("unit-2", "unit-3"):
        store._places[name] = three_hosts[2]
        store.start(name)
    store.admin.await_units(["unit-2", "unit-3"])

    _, on_third_host = three_hosts[2]
    command = [*on_third_host, sys.executable, "-c", READERS]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    few_rows, four_readers, again = (received / (ROWS * ROW_BYTES) for received in json.loads(output))
    assert 0.01 <= few_rows < 0.015
    assert 1 <= four_readers < 1.1
    assert again < 0.02

    assert resident(store, "unit-2") > 8 * MIB
    store.client.clear_partition("p")
    eventually(lambda: resident(store, "unit-2") + resident(store, "unit-3") < MIB)


def test_spare_copies_make_way_for_puts_and_a_get_needs_no_room_for_them(start_store):
    store = start_store(hosts=[("127.0.0.1", []), ("127.0.0.2", [])], replicas=1, memory_per_host="32MiB")
    store.admin.drain("unit-0")
    far = store.client.put(numbered(0, 20, MIB), partition_id="far")
    store.start("unit-2")
    eventually(lambda: store.client.connection.session.writable_units[0])
    assert intact(store.client.get_data(far)) == list(range(20))
    eventually(lambda: resident(store, "unit-2") >= 20 * MIB)

    near = store.client.put(numbered(20, 20, MIB), partition_id="near", timeout=5)
    assert store.admin.partition("near").units["unit-1"] == 0
    assert intact(store.client.get_data(far)) == list(range(20))
    assert intact(store.client.get_data(near)) == list(range(20, 40))
