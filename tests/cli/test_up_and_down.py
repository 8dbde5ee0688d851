"""The commands that need Ray."""

import contextlib
import importlib.metadata
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support import eventually
from support.shell import COMMAND, error, result, tqctl

from transfer_queue import Admin
from transfer_queue.cluster import discovery, local
from transfer_queue.cluster.standalone import Standalone

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
RAY_HAS_TOKENS = tuple(map(int, importlib.metadata.version("ray").split(".")[:2])) >= (2, 52)


def our_processes():
    """Those that began under this test's RAY_TMPDIR and, since workers hide their environments, their children."""
    found = {}
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("RAY_TMPDIR") == os.environ["RAY_TMPDIR"]:
            with contextlib.suppress(psutil.NoSuchProcess):
                found |= {member.pid: member for member in (process, *process.children())}
    return [process for process in found.values() if is_alive(process)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def named(name):
    found = []
    for process in our_processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * process.name().startswith(name)
    return found


def assert_nothing_is_left(before=()):
    assert our_processes() == [] and not any(map(is_alive, before))
    assert discovery.all_records() == []
    assert not Path(os.environ["RAY_TMPDIR"], "ray", "ray_current_cluster").exists()


def python(code, prefix=(), env=None):
    command = [*prefix, sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=120)


@pytest.fixture(autouse=True)
def _ends_what_is_left(testnet, private_ray):
    yield
    for process in our_processes():
        process.kill()


def test_a_local_deployment_from_racing_ups_to_down(testnet, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # where Ray has no token yet
    with ThreadPoolExecutor() as pool:
        ups = list(pool.map(lambda _: result("up", "--units", 1), range(3)))
    assert sorted(up["started"] for up in ups) == [False, False, True] and len(named("raylet")) == 1
    ((variable, value),) = ups[0]["environment"].items()
    assert f"export {variable}={value}" in tqctl("up").stdout
    assert "metrics.enabled is false, not true" in error("up", "--units", 1, "metrics.enabled=true", code=1)

    tqctl("put", "p", "--synthetic", 3000)
    before = result("get", "p", "--field", "reward")
    listing = "import transfer_queue as tq; tq.init(); print(len(tq.kv_list('p')['p']))"
    assert python(listing).stdout == "3000\n"
    assert python(f"import ray; ray.init(); {listing}", env=ups[0]["environment"]).stdout == "3000\n"

    # From the other host, Ray wants its token, and the store does not listen.
    (host, _), (_, on_other_host) = testnet
    ray_port, store_port = (ups[0][what].rpartition(":")[2] for what in ("ray_address", "controller"))
    if RAY_HAS_TOKENS:
        wrong = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "wrong"}
        assert (
            "AuthenticationError" in python(f"import ray; ray.init('{host}:{ray_port}')", on_other_host, wrong).stderr
        )
    assert (
        "Refused" in python(f"import socket; socket.create_connection(('{host}', {store_port}))", on_other_host).stderr
    )

    for command in ("down", "--yes"), ("up",), ("status",):
        assert "started on another host" in error(*command, code=3, prefix=on_other_host)

    assert result("scale", 3)["added"] == ["unit-1", "unit-2"]
    assert result("drain", "unit-0")["units"] == ["unit-1", "unit-2"]
    assert "unit-7" in error("drain", "unit-7", code=4)
    assert result("get", "p", "--field", "reward") == before

    assert result("up", "--name", "second", "--units", 1)["ray_address"] == ups[0]["ray_address"]
    assert [listed["name"] for listed in result("ls")["deployments"]] == ["default", "second"]
    assert result("down").items() >= {"ended": True, "ray_ended": False, "rows": 3000}.items()
    assert result("status", "--name", "second")["healthy"]
    processes = our_processes()
    done = tqctl("down", "--name", "second")
    assert "Ray has ended" in done.stdout and done.stderr == ""
    assert_nothing_is_left(processes)
    assert not result("down")["ended"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_down_works_when_ray_and_the_controller_are_dead_or_stopped(number):
    tqctl("up", "--units", 1)
    processes = our_processes()
    for process in (*named("gcs_server"), psutil.Process(result("status")["controller"]["pid"])):
        process.send_signal(number)
    tqctl("down")
    assert_nothing_is_left(processes)


@pytest.mark.parametrize("stage", ["gcs_server", "ray::Controller"])
def test_an_interrupted_up_leaves_nothing(stage):
    with subprocess.Popen([*COMMAND, "up", "--units", "12"], stderr=subprocess.PIPE) as process:
        eventually(lambda: named(stage), 60)[0].suspend()  # so that `up` gets no further
        processes = our_processes()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and process.stderr.read() == b""
    assert_nothing_is_left(processes)


def test_a_jobs_deployment_is_found_and_left_as_it_was():
    job = """
import transfer_queue as tq
tq.init({"backend": {"SimpleStorage": {"num_data_storage_units": 1}}})
tq.kv_put("k", "p", {"x": 1})
print("ready", flush=True)
input()
print(list(tq.kv_list("p")["p"]))
"""
    with subprocess.Popen(
        [sys.executable, "-c", job], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert "ready\n" in process.stdout
        done = tqctl("inspect", "partition", "p")
        assert "1 row" in done.stdout and done.stderr == ""
        assert [listed["rows"] for listed in result("ls")["deployments"]] == [1]
        assert not result("up")["started"] and result("status")["rows"] == 1
        assert f"pid {process.pid}" in error("down", code=2)
        assert process.communicate("\n")[0].endswith("['k']\n")
    error("status", code=3)


def test_up_spreads_over_a_running_cluster_and_down_leaves_it_running(testnet, monkeypatch):
    (a, _), (b, on_b) = testnet
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(32).hex())
    start, quiet = [*RAY, "start", "--num-cpus=1"], {"check": True, "capture_output": True}
    subprocess.run([*start, "--head", "--port=0", "--include-dashboard=false", f"--node-ip-address={a}"], **quiet)
    address = local.current_address()
    subprocess.run([*on_b, *start, f"--address={address}", f"--node-ip-address={b}"], **quiet)

    assert result("up", "--units", 4).items() >= {"ray_address": address, "local_ray": False}.items()
    units = result("status")["units"]
    assert [unit["host"] for unit in units] == [a, b, a, b]
    elsewhere = {"TQCTL_HOME": "elsewhere"}
    assert result("put", "p", "--synthetic", 8, "--address", address, env=elsewhere)["rows"] == 8
    if RAY_HAS_TOKENS:
        assert "token" in error("status", "--address", address, code=1, env=elsewhere | {"RAY_AUTH_TOKEN": "wrong"})

    actors = [psutil.Process(actor["pid"]) for actor in (result("status")["controller"], *units)]
    actors[0].suspend()
    assert result("down").items() >= {"ended": True, "ray_ended": False}.items()
    eventually(lambda: not any(map(is_alive, actors)))
    assert len(named("raylet")) == 2


def test_init_starts_afresh_after_the_ray_that_up_started_has_died():
    tqctl("up", "--units", 1)
    for process in our_processes():
        process.kill()
    eventually(lambda: not our_processes())
    done = python("import transfer_queue as tq; tq.init(); print(tq.kv_list())")
    assert done.stdout == "{}\n", done.stderr
    assert "RAY_ADDRESS is auto" in python("import transfer_queue as tq; tq.init()", env={"RAY_ADDRESS": "auto"}).stderr


def test_up_uploads_nothing_under_uv_run():
    """Ray knows `uv run` by the command line of a parent process. It refuses a folder of over 512 MiB."""
    with open("weights", "wb") as file:
        file.truncate(1 << 30)
    Path("run").write_text('"$@"\nexit $?\n')
    done = subprocess.run(["uv", "run", *COMMAND, "up", "--units", "1"], executable="/bin/sh", capture_output=True)
    assert done.returncode == 0, done.stderr
    assert result("status")["healthy"]


def test_a_url_in_ray_address_gives_way_to_the_record_or_is_named(store):
    jobs = {"RAY_ADDRESS": "http://127.0.0.1:8265"}
    assert result("status", env=jobs)["healthy"]
    assert "in use by" in error("down", code=2, env=jobs)
    for command in ("status", "down", "up"):
        assert "RAY_ADDRESS" in error(command, "--name", "other", code=2, env=jobs)
    assert "RAY_ADDRESS" in python("import transfer_queue as tq; tq.init({'name': 'other'})", env=jobs).stderr


def test_down_at_a_closed_port_is_an_error(store):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert address in error("down", "--yes", "--address", address, code=3)
    assert result("status")["healthy"]


def test_a_record_is_forgotten_only_on_the_host_that_wrote_it():
    with Standalone() as store:
        record = discovery.Record("default", store.endpoint, ray_address="", host="node-7")
        record.save()
    assert "node-7" in error("down", "--yes", code=3)
    assert record.path.exists()

    first_format = json.loads(record.path.read_text()) | {"version": 1}
    del first_format["host"]
    record.path.write_text(json.dumps(first_format))
    tqctl("down")
    assert not record.path.exists()


def start_node(host, prefix, *options):
    """Gives the node's first process."""
    before = {raylet.pid for raylet in named("raylet")}
    command = [*prefix, *RAY, "start", "--num-cpus=1", f"--node-ip-address={host}", *options]
    subprocess.run(command, check=True, capture_output=True)
    return next(raylet for raylet in named("raylet") if raylet.pid not in before)


def lose(raylet):
    for process in [raylet, *raylet.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def head(testnet, monkeypatch):
    """The address of a one-node cluster on the first host, which is quick to notice that a node has died."""
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.setenv("RAY_health_check_initial_delay_ms", "0")
    monkeypatch.setenv("RAY_health_check_period_ms", "500")
    start_node(*testnet[0], "--head", "--port=0", "--include-dashboard=false")
    return local.current_address()


def test_with_no_standby_units_end_with_the_controllers_node_and_down_ends_those_that_are_stuck(testnet, head):
    b, on_b = testnet[1]
    assert "not a node of the Ray cluster" in error("status", "--address", head, code=3, prefix=on_b)

    node = start_node(b, on_b, f"--address={head}")
    tqctl("up", "--units", 4, "--address", head, "controller.standby=false", prefix=on_b)
    free, stuck = [psutil.Process(unit["pid"]) for unit in result("status")["units"] if unit["host"] != b]
    stuck.suspend()
    lose(node)
    eventually(lambda: not is_alive(free), 60)
    assert result("down")["leftover_units"] >= 1  # Ray may still be restarting those of the lost node
    eventually(lambda: not is_alive(stuck))
    assert discovery.all_records() == []


def test_a_unit_whose_node_dies_moves_only_to_a_node_with_the_required_resource(testnet, head):
    b, on_b = testnet[1]
    nodes = [start_node(b, on_b, f"--address={head}", '--resources={"NPU": 1}') for _ in range(2)]
    tqctl("up", "backend.SimpleStorage.required_node_resource=NPU")
    before = {unit["pid"] for unit in result("status")["units"]}
    assert {psutil.Process(pid).ppid() for pid in before} == {node.pid for node in nodes}

    lose(nodes[0])
    with contextlib.closing(Admin(discovery.read_record("default").controller)) as admin:
        (moved,) = eventually(lambda: {unit.pid for unit in admin.status().units} - before, 60)
    assert psutil.Process(moved).ppid() == nodes[1].pid


def test_a_cut_link_is_not_taken_for_the_end_of_the_recorded_deployment(testnet):
    (a, _), (_, on_b) = testnet
    with Standalone(host=a) as store:
        record = discovery.Record("default", store.endpoint, ray_address="")
        record.save()
        subprocess.run([*on_b, "ip", "route", "add", "unreachable", a], check=True)
        try:
            attached = python("import transfer_queue as tq; tq.init()", on_b)
            assert "can't be reached" in error("down", "--yes", code=3, prefix=on_b)
        finally:
            subprocess.run([*on_b, "ip", "route", "del", "unreachable", a], check=True)
    assert "Unreachable" in attached.stderr and str(record.path) in attached.stderr
    assert record.path.exists()
