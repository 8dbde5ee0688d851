"""An error on a background thread is reported, and the thread's work goes on."""

import psutil
from support import eventually, intact, numbered

import transfer_queue as tq
from transfer_queue.cluster.services import unit_settings
from transfer_queue.config import resolve
from transfer_queue.net.listening import Interface
from transfer_queue.net.stream import dial
from transfer_queue.runtime.state_folder import StateFolder
from transfer_queue.unit import heartbeat
from transfer_queue.unit.server import UnitServer

MIB = 1 << 20
SMALL_UNITS = resolve({"backend": {"SimpleStorage": {"memory_per_host": 64 * MIB}}})


def test_a_unit_whose_heartbeat_meets_an_error_joins_again(start_store, tmp_path, monkeypatch):
    store = start_store(num_data_storage_units=1)
    state_folder = StateFolder(tmp_path / "unit")
    unit = UnitServer(Interface("127.0.0.1"), unit_settings(SMALL_UNITS, "extra"), state_folder)

    def fail_once(*_):
        monkeypatch.setattr(heartbeat, "dial", dial)
        raise MemoryError

    monkeypatch.setattr(heartbeat, "dial", fail_once)
    unit.start(lambda *_: None)
    try:
        unit.join(store.endpoint)
        store.admin.await_units(["extra"], timeout=15)
        assert any("MemoryError" in line for line in state_folder.read_log())
    finally:
        unit.stop()


def test_a_unit_that_could_not_save_its_controller_joins_all_the_same(start_store, tmp_path):
    store = start_store(num_data_storage_units=1)
    state_folder = StateFolder(tmp_path / "unit")
    unit = UnitServer(Interface("127.0.0.1"), unit_settings(SMALL_UNITS, "extra"), state_folder)
    unit.start(lambda *_: None)
    try:
        state_folder.path.rename(tmp_path / "away")
        unit.join(store.endpoint)
        store.admin.await_units(["extra"], timeout=15)
    finally:
        unit.stop()


def test_moves_go_on_after_one_runs_out_of_memory(start_store):
    store = start_store({"client": {"placement": "spread"}}, memory_per_host="2GiB")
    meta = store.client.put(numbered(0, 1, 300 * MIB), partition_id="p")
    controller = psutil.Process(store.processes["controller"].pid)
    _, most = controller.rlimit(psutil.RLIMIT_AS)
    controller.rlimit(psutil.RLIMIT_AS, (controller.memory_info().vms + 100 * MIB, most))

    def lift_the_limit_once_a_move_has_failed(left):
        if any("MemoryError" in line for line in store.admin.logs()["controller"]):
            controller.rlimit(psutil.RLIMIT_AS, (most, most))

    store.admin.drain("unit-1", lift_the_limit_once_a_move_has_failed, timeout=15)
    assert intact(store.client.get_data(meta)) == [0]


def test_a_lifeline_that_meets_an_error_is_made_again_and_keeps_its_leases(start_store, caplog):
    store = start_store()
    client = tq.TransferQueueClient("test", store.info, timeout=10)
    client.put(numbered(0, 1), partition_id="p")
    session = client.connection.session
    adopt_roster = session._adopt_roster

    def fail_once(roster):
        session._adopt_roster = adopt_roster
        raise MemoryError

    session._adopt_roster = fail_once
    with client.consume(["n"], 1, "p", "t"):
        store.admin.drain("unit-1")
        eventually(lambda: len(session.roster) == 1, 15)
    assert "MemoryError" in caplog.text
    client.close()
