"""status, inspect, why, top, doctor and logs."""

import contextlib
import signal
import subprocess
import termios
import threading
from pathlib import Path

import pytest
import torch
from support import eventually, numbered
from support.shell import COMMAND, Terminal, result, tqctl, words

import transfer_queue as tq


def put(keys, partition="p", tag=None, width=0):
    tq.kv_batch_put(keys, partition, numbered(0, len(keys), width), tags=[tag or {}] * len(keys))


@contextlib.contextmanager
def stalled(store, call):
    """Holds a call while it is parked. Ending the client then releases it."""

    def wait():
        with contextlib.suppress(tq.TransferQueueError):
            call()

    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    eventually(lambda: store.admin.status().controller.parked)
    yield
    tq.close()
    thread.join(30)


def assert_why(kind, phrase, example=None):
    (stall,) = result("why", "p")["stalls"]
    (cause,) = [cause for cause in stall["causes"] if cause["kind"] == kind]
    assert stall["callers"] == 1 and stall["waited"] > 0 and (example is None or example in cause["examples"])
    shown = words(tqctl("why").stdout)
    assert phrase in shown and (example or "") in shown


def test_why_names_a_missing_field(store, client):
    put(["done", "unscored"])
    tq.kv_put("done", "p", {"reward": torch.tensor(1.0)})
    with stalled(store, lambda: client.get_meta(["n", "reward"], 2, "p", task_name="train")):
        assert_why("missing_field", "'train' wants 2 rows of 'p'; 1 is ready, 1 lacks 'reward'", "unscored")


def test_why_names_an_incomplete_group(start_store):
    store = start_store({"controller": {"sampler": {"name": "GRPOGroupNSampler", "n_samples_per_prompt": 4}}})
    put(["a_0", "a_1", "a_2"])
    with stalled(store, lambda: store.client.get_meta(["n"], 4, "p", task_name="train")):
        assert_why("incomplete_group", "3 are in incomplete groups", "a_0")


def test_why_names_a_stuck_lease(store, client):
    put(["held"])
    with (
        contextlib.suppress(tq.NotInitialized),
        client.consume(["n"], 1, "p", "train"),
        stalled(store, lambda: client.get_meta(["n"], 1, "p", task_name="train")),
    ):
        assert_why("leased", "1 is under a lease", "held")


def test_why_names_rows_that_are_too_stale(store, client):
    put(["old"], tag={"version": 1})
    with stalled(store, lambda: client.get_meta(["n"], 1, "p", task_name="train", where={"version": {">=": 7}})):
        assert_why("filtered", "1 is stale", "old")


def test_why_names_lost_rows_and_status_is_degraded(start_store):
    store = start_store({"controller": {"unit_lost_after": 4}}, num_data_storage_units=1)
    put(["gone"], width=1 << 16)
    store.kill("unit-0")
    eventually(lambda: store.admin.status().lost_rows)
    with stalled(store, lambda: store.client.get_meta(["blob"], 1, "p", task_name="train")):
        assert_why("lost", "1 was lost with 'unit-0'", "gone")
    assert not result("status", code=6)["healthy"] and "dead" in tqctl("status", code=6).stdout
    assert "lost" in tqctl("inspect", "sample", "p", "gone").stdout
    assert "unit-0 has died" in words(tqctl("doctor", code=6).stdout)


def test_why_names_a_full_store(start_store):
    store = start_store(total_storage_size=2)
    put(["a", "b"])
    with stalled(store, lambda: put(["c"])):
        assert_why("full", "Clear rows that are consumed")
        assert "1 writer" in tqctl("status").stdout


def test_why_says_when_nobody_waits(store):
    assert tqctl("why").stdout == "Nobody is waiting.\n"


def test_inspect_shows_fields_tasks_and_the_flow(store, client):
    for n in range(4):
        tq.kv_put(f"k{n}", "p", {"ids": torch.arange(n + 1)}, tag={"version": n // 3})
    client.get_meta(["ids"], 3, "p", task_name="score")
    tq.kv_put("k0", "p", {"reward": torch.tensor(0.5)})

    found = result("inspect", "partition", "p")
    assert (found["partition"], found["rows"], found["bytes"]) == ("p", 4, 84)
    assert found["fields"]["ids"].items() >= {"rows": 4, "dtype": "int64", "shape": [None]}.items()
    assert found["tasks"]["score"]["consumed"] == 3
    shown = words(tqctl("inspect", "partition", "p").stdout)
    assert "ids int64 [*] 1 ████ 4 100%" in shown and "version 0 (3), 1 (1)" in shown
    assert shown.index("have ids 4") < shown.index("consumed by score 3") < shown.index("have reward 1")

    sample = result("inspect", "sample", "p", "k0")
    assert (sample["fields"], sample["tasks"]) == ({"ids": [0], "reward": 0.5}, {"score": "consumed"})
    assert result("inspect", "sample", "p", f"#{sample['id']}")["key"] == "k0"


def test_the_actors_are_shown_without_the_token(store):
    status = result("status")
    assert status["healthy"] and status["controller"]["pid"] == store.processes["controller"].pid
    assert {unit["id"]: unit["pid"] for unit in status["units"]} == {
        name: process.pid for name, process in store.processes.items() if name != "controller"
    }
    expected = {
        "inspect units": "unit-1",
        "inspect controller": "rows",
        "inspect config": "timeout",
        "logs": "joined",
        "ls": "healthy",
    }
    for command, word in expected.items():
        for form in ("table", "json"):
            shown = tqctl(*command.split(), "-o", form).stdout
            assert word in shown and store.endpoint.token not in shown
    assert [line["source"] for line in result("logs", "unit-1", "--tail", 1)["lines"]] == ["unit-1"]


@pytest.mark.parametrize(
    ("leave", "code"), [(lambda t: t.type("q"), 0), (lambda t: t.process.send_signal(signal.SIGINT), 130)]
)
def test_top_follows_the_store_and_gives_the_terminal_back(store, client, leave, code):
    with Terminal("top", "--interval", "0.2") as terminal:
        terminal.expect("healthy: 0 rows")
        put([str(n) for n in range(50)])
        client.get_meta(["n"], 8, "p", task_name="train")
        for pattern in ("healthy: 50 rows", r"put +[1-9]", r"p +train +42", "unit-1"):
            terminal.expect(pattern)
        leave(terminal)
        assert terminal.wait() == code
        assert terminal.raw.count(b"\x1b[?1049h") == terminal.raw.count(b"\x1b[?1049l") == 1
        assert termios.tcgetattr(terminal.slave)[3] & termios.ECHO


def test_watching_in_a_pipe_gives_a_line_of_json_each_time(store):
    with subprocess.Popen([*COMMAND, "status", "--watch", "-o", "json"], stdout=subprocess.PIPE, text=True) as process:
        assert '"rows": 0' in process.stdout.readline()
        put(["a"])
        assert any('"rows": 1' in line for line in process.stdout)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130


def verdicts(**options):
    checks = result("doctor", **options)["checks"]
    assert all(bool(check["remedy"]) == (check["verdict"] != "ok") for check in checks)
    return {check["name"]: check["verdict"] for check in checks}


def test_doctor_finds_a_clash_with_the_other_distribution(tmp_path):
    assert verdicts().items() >= {"package": "ok", "deployment": "warning"}.items()
    Path("transferqueue-0.1.11.dist-info").mkdir()
    Path("transferqueue-0.1.11.dist-info/METADATA").write_text("Name: TransferQueue\nVersion: 0.1.11\n")
    assert verdicts(code=6, env={"PYTHONPATH": str(tmp_path)})["package"] == "failed"


def test_doctor_finds_a_silent_unit_and_unused_shared_memory(start_store):
    store = start_store({"client": {"transport": "zmq"}})
    assert verdicts().items() >= {"units": "ok", "versions": "ok", "shared memory": "warning"}.items()
    store.processes["unit-1"].send_signal(signal.SIGSTOP)
    assert verdicts(code=6)["units"] == "failed"
