"""The commands that need Ray."""

import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from shell import COMMAND, error, result, tqctl
from support import eventually

from transfer_queue.cluster import discovery, local

RAY = [sys.executable, "-m", "ray.scripts.scripts"]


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
    return subprocess.run(
        [*prefix, sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | (env or {})
    )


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
    assert "metrics.enabled is false, not true" in error("up", "--units", 1, "metrics.enabled=true", code=1)

    tqctl("put", "p", "--synthetic", 3000)
    before = result("get", "p", "--field", "reward")
    listing = "import transfer_queue as tq; tq.init(); print(len(tq.kv_list('p')['p']))"
    assert python(listing).stdout == python(f"import ray; ray.init(address='auto'); {listing}").stdout == "3000\n"

    # From the other host, Ray wants its token, and the store does not listen.
    (host, _), (_, on_other_host) = testnet
    ray_port, store_port = (ups[0][what].rpartition(":")[2] for what in ("ray_address", "controller"))
    stranger = python(f"import ray; ray.init('{host}:{ray_port}')", on_other_host, {"RAY_AUTH_TOKEN": "wrong"})
    assert "AuthenticationError" in stranger.stderr
    assert (
        "Refused" in python(f"import socket; socket.create_connection(('{host}', {store_port}))", on_other_host).stderr
    )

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
    assert "token" in error("status", "--address", address, code=1, env=elsewhere | {"RAY_AUTH_TOKEN": "wrong"})

    actors = [psutil.Process(actor["pid"]) for actor in (result("status")["controller"], *units)]
    actors[0].suspend()
    assert result("down").items() >= {"ended": True, "ray_ended": False}.items()
    eventually(lambda: not any(map(is_alive, actors)))
    assert len(named("raylet")) == 2
