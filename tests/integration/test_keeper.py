"""A unit's memory outlives its process, and does not outlive its deployment."""

import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import eventually, intact, numbered
from support.arenas import arena_files, is_running

import transfer_queue as tq
from transfer_queue.unit import keeper_process
from transfer_queue.unit.keeper import Keeper, keeper_name

MIB = 1 << 20
NOBODY = 65534


def restart(store):
    store.kill("unit-0")
    return store.start("unit-0")


def only_unit(store):
    (unit,) = store.admin.status().units
    return unit


def test_a_killed_unit_comes_back_with_its_rows_and_a_get_waits_for_it(start_store, tmp_path):
    offload = {"enabled": True, "path": str(tmp_path)}
    store = start_store(num_data_storage_units=1, memory_per_host="16MiB", ssd_offload=offload)
    remote = tq.TransferQueueClient("remote", store.info, transport="zmq")
    metas = []
    for first, width in enumerate([64, 40_000, 5 * MIB] * 4):
        metas.append(store.client.put(numbered(first, 1, width), partition_id="p"))
        metas.append(remote.put(numbered(first, 1, width), partition_id="p"))
    meta = tq.BatchMeta.concat(metas, validate=False)
    eventually(lambda: only_unit(store).spilled)

    def numbers_read_by(client):
        return [intact(client.get_data(row))[0] for row in meta]

    expected = numbers_read_by(remote)
    store.kill("unit-0")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(numbers_read_by, store.client)
        eventually(lambda: not only_unit(store).alive)
        endpoint = store.start("unit-0")
        assert waiting.result() == expected
    assert numbers_read_by(remote) == expected
    remote.close()
    eventually(lambda: store.admin.status().healthy and only_unit(store).pid == endpoint.pid)

    # What the controller frees while the unit is away is freed when it is back.
    store.kill("unit-0")
    store.client.clear_partition("p")
    store.start("unit-0")
    eventually(lambda: only_unit(store).alive and not only_unit(store).used and not only_unit(store).spilled)


def test_a_keeper_that_is_killed_is_replaced(start_store):
    store = start_store(num_data_storage_units=1)
    meta = store.client.put(numbered(0, 2, MIB), partition_id="p")
    for _ in range(2):  # The first keeper is the unit's own, and the second is one that it has inherited.
        (keeper,) = store.keepers("unit-0")
        assert keeper.ppid() != store.processes["unit-0"].pid and os.getsid(keeper.pid) != os.getsid(0)
        keeper.kill()
        eventually(lambda keeper=keeper: set(store.keepers("unit-0")) - {keeper})
        restart(store)
        assert intact(store.client.get_data(meta)) == [0, 1]


@pytest.mark.parametrize("ending", ["the unit is retired", "the unit and its keeper are killed"])
def test_a_client_keeps_no_memory_of_a_dead_deployment(start_store, ending):
    store = start_store(num_data_storage_units=1)
    store.client.put(numbered(0, 8, MIB), partition_id="p")
    (keeper,) = store.keepers("unit-0")
    (path,) = arena_files(keeper)
    with open(path) as arena:
        store.kill("controller")  # So nobody tells the client.
        if ending == "the unit is retired":
            store.processes["unit-0"].stdin.close()
        else:
            store.destroy("unit-0")
        eventually(lambda: not is_running(keeper) and os.fstat(arena.fileno()).st_blocks == 0, 10)
        inode = f" {os.fstat(arena.fileno()).st_ino} "
    with open("/proc/self/maps") as maps:
        eventually(lambda: maps.seek(0) == 0 and not any(inode in line and "arena" in line for line in maps), 10)


@contextlib.contextmanager
def left_behind(folder, answer=None, patience=0.4):
    """Yields the keeper of a unit that has gone, and the unit's token. Its question always gets this answer."""
    question = []
    if answer is not None:
        question = ["sh", "-c", f"exit {answer.value}"]
    unit = Keeper(folder, question, patience)
    token = unit.token()
    unit.start()
    (process,) = [
        each for each in psutil.process_iter(["cmdline"]) if keeper_name(folder) in (each.info["cmdline"] or ())
    ]
    unit.close()
    try:
        yield process, token
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize("answer", [None, keeper_process.Answer.UNKNOWN, keeper_process.Answer.NO])
def test_a_keeper_ends_when_no_restart_comes(tmp_path, answer):
    with left_behind(tmp_path, answer) as (process, _):
        eventually(lambda: not is_running(process), 10)


def test_a_keeper_waits_while_a_restart_is_promised_or_under_way(tmp_path):
    with left_behind(tmp_path, keeper_process.Answer.YES) as (_, token):
        time.sleep(1)
        with contextlib.closing(Keeper(tmp_path)) as unit:
            assert unit.token() == token

    with (
        left_behind(tmp_path / "other", patience=1) as (process, _),
        contextlib.closing(Keeper(tmp_path / "other")) as unit,
    ):
        unit.claim()
        time.sleep(1.5)
        assert is_running(process)


def test_a_keeper_serves_one_process_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("transfer_queue.unit.keeper._HANDOVER_SECONDS", 0.5)
    with left_behind(tmp_path, patience=30) as (_, token), contextlib.closing(Keeper(tmp_path)) as second:
        with contextlib.closing(Keeper(tmp_path)) as first:
            first.claim()
            with pytest.raises(OSError, match="has not ended yet"):
                second.claim()
        assert second.token() == token


ANOTHER_USER = f"""
import os, socket, sys
os.setuid({NOBODY})
link = socket.socket(socket.AF_UNIX)
if sys.argv[1] == "connect":
    link.connect("\\0" + sys.argv[2])
    print(link.recvmsg(4096, 4096)[:2])
else:
    link.bind("\\0" + sys.argv[2])
    link.listen()
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_keeper_and_a_unit_deal_only_with_their_own_user(tmp_path):
    another_user = [sys.executable, "-c", ANOTHER_USER]
    with left_behind(tmp_path, patience=30) as (_, token), contextlib.closing(Keeper(tmp_path)) as unit:
        assert subprocess.check_output([*another_user, "connect", keeper_name(tmp_path)]) == b"(b'', [])\n"
        assert unit.token() == token

    command = [*another_user, "listen", keeper_name(tmp_path / "other")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as listener:
        listener.stdout.readline()
        with pytest.raises(PermissionError, match="another user"):
            Keeper(tmp_path / "other").claim()
