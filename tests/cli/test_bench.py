"""`tqctl bench`, as a user runs it. No test asserts a speed."""

import contextlib
import functools
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest
from support import eventually, intact, numbered

from tqctl.bench import batches
from tqctl.bench.choices import Axis, Preset
from tqctl.bench.plan import Workload, points_of, read_preset

BENCH = [sys.executable, "-m", "tqctl", "bench"]
SMOKE = ["--preset", "smoke"]


@pytest.fixture(autouse=True)
def private_ray(monkeypatch, tmp_path):
    """No test finds another's cluster. Ray's socket paths must be short."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.chdir(tmp_path)
        yield


def bench(*arguments, code=0):
    done = subprocess.run([*BENCH, *arguments], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


def results(*arguments):
    return json.loads(bench(*arguments, "-o", "json").stdout)["results"]


def saved(path, seconds=1.0, version=1, **workload):
    """A baseline for `tq-normal --preset smoke`."""
    smoke = read_preset(Preset.SMOKE)
    workload = {"batch_size": smoke.batch_size, "seq_length": smoke.seq_length, "fields": smoke.fields, **workload}
    result = {"mode": "tq-normal", "placement": "same-node", "transport": "shm", "bytes": 1, "verified": True}
    for call in ("put", "get"):
        result |= {f"{call}_s": seconds, f"{call}_gbps": 1, f"{call}_runs_s": [seconds], f"warm_up_{call}_s": []}
    report = {"version": version, "title": "", "repeats": 1, "warm_ups": 0, "environment": {}, "notes": []}
    report |= {"ray_defaults": False, "attached": False, "one_machine": True}
    report["results"] = [result | {"workload": workload, "units": smoke.units}]
    path.write_text(json.dumps(report), encoding="utf-8-sig")
    return str(path)


def test_the_default_batch_is_165_mib_and_no_round_repeats_another():
    medium = read_preset(Preset.MEDIUM)
    workload = Workload(medium.batch_size, medium.seq_length, medium.fields)
    assert batches.size(batches.make(workload, 0, 0)) == workload.most_bytes == 165 << 20
    small = Workload(5, 8, 2, clients=2, ragged=True)
    made = [batches.make(small, client, serial) for client in (0, 1) for serial in (0, 1)]
    assert [len(batch) for batch in made] == [3, 3, 2, 2]
    for field in small.field_names:
        assert len({batches.digest(batch.select(field)) for batch in made}) == 4


def test_the_checksum_notices_one_changed_value_or_letter():
    first, second, third = (batches.make(Workload(4, 8, 2), 0, 0) for _ in range(3))
    assert batches.digest(first) == batches.digest(second)
    second["field_0"][3, 7] += 1
    strings = third.get("field_1").data
    strings[3] = strings[3][:-1] + "z"
    assert len({batches.digest(batch) for batch in (first, second, third)}) == 3


def test_a_sweep_varies_one_thing_at_a_time():
    points = points_of(Workload(1024, 8192, 10), list(Axis))
    along = {axis: [point.workload.along(axis) for point in points if point.sweep is axis] for axis in Axis}
    assert along == {Axis.SIZES: [16, 64, 256, 1024], Axis.FIELDS: [1, 8, 64], Axis.CLIENTS: [1, 2, 4, 8]}
    assert {point.workload.seq_length * point.workload.tensor_fields for point in points} == {5 * 8192}


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("all --clients 33", 2, "--clients"),
        ("all --clients 8 --batch-size 4", 2, "at least as many rows"),
        ("tq-normal --placement cross-node", 2, "never cross-node"),
        ("all --tolerance 5", 2, "needs a baseline"),
        ("all --save absent/run.json", 2, "can't be written"),
        ("all --baseline absent.json", 4, "does not exist"),
        ("all --batch-size 1000000000", 1, "GiB of memory"),
        ("tq-remote --worker-node far", 2, "none was found"),
        ("tq-normal --attach", 3, "no deployment"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(testnet, arguments, code, cause):
    assert cause in bench(*arguments.split(), code=code).stderr


def test_a_plot_without_matplotlib_is_refused_before_measuring(testnet):
    program = "import sys; sys.modules['matplotlib'] = None; from tqctl.app import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "bench", "all", "--plot", "a.png"], capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"") and b"needs matplotlib" in done.stderr


def test_a_baseline_of_another_workload_or_version_is_refused(testnet, tmp_path):
    def refusal(mode, path):
        return bench(mode, *SMOKE, "--baseline", path, code=2).stderr

    assert "it has 7 rows" in refusal("tq-normal", saved(tmp_path / "a.json", batch_size=7))
    assert "no result for tq-remote" in refusal("tq-remote", saved(tmp_path / "a.json"))
    assert "version 2" in refusal("tq-normal", saved(tmp_path / "a.json", version=2))
    (tmp_path / "a.json").write_text("mode,put_s\n")
    assert "not a file that" in refusal("tq-normal", "a.json")


def test_all_sets_each_tq_mode_against_the_better_ray_mode_of_its_placement(testnet, tmp_path):
    table = bench("all", *SMOKE, "--ragged", "--save", "run.json", "--plot", "run.png").stdout
    report = json.loads((tmp_path / "run.json").read_text())
    rows = report["results"]
    assert [(row["mode"], row["placement"], row["transport"]) for row in rows] == [
        ("ray-obj-store", "same-node", "object-store"),
        ("ray-remote", "same-node", "object-store"),
        ("tq-normal", "same-node", "shm"),
        ("ray-obj-store", "cross-node", "object-store"),
        ("ray-remote", "cross-node", "object-store"),
        ("tq-remote", "cross-node", "zmq"),
    ]
    assert report["version"] == 1 and len({row["bytes"] for row in rows}) == 1
    for *rays, ours in (rows[:3], rows[3:]):
        assert all(row["zero_copy"] and row["verified"] for row in rays) and ours["verified"]
        best = min(row["put_s"] + row["get_s"] for row in rays)
        assert ours["speedup"] == pytest.approx(best / (ours["put_s"] + ours["get_s"]))
        assert ours["put_gbps"] == pytest.approx(ours["bytes"] * 8 / 1e9 / ours["put_s"])
    assert "One machine" in table and "ray-obj-store  cross-node" in table and max(map(len, table.splitlines())) <= 80
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_regression_exits_1_and_still_shows_the_results(testnet, tmp_path):
    baseline = saved(tmp_path / "fast.json", seconds=1e-9, clients=2)
    done = bench("tq-normal", *SMOKE, "--clients", "2", "--baseline", baseline, "-o", "json", code=1)
    report = json.loads(done.stdout)
    assert report["changes"][0]["regressed"] and "slower than the baseline" in done.stderr
    assert report["results"][0]["verified"] and report["results"][0]["bytes"] == Workload(64, 1024, 4).most_bytes


def test_ctrl_c_leaves_an_attached_deployment_as_it_was_and_no_process(testnet, store, client):
    client.put(numbered(0, 10, 64), partition_id="train")
    command = [*BENCH, "tq-normal", *SMOKE, "--attach", "--repeats", "100000"]
    hear_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, start_new_session=True, preexec_fn=hear_ctrl_c) as running:
        try:
            eventually(lambda: len(client.get_partition_list()) > 1, 120)
            started = psutil.Process(running.pid).children(recursive=True)
        finally:
            os.killpg(running.pid, signal.SIGINT)
    assert running.returncode == 130
    assert any(started) and not [each for each in started if each.is_running() and each.status() != "zombie"]
    assert client.get_partition_list() == ["train"]
    assert intact(client.get_data(client.get_meta(["n", "blob"], 10, "train", task_name="train"))) == list(range(10))


@pytest.fixture
def two_hosts(testnet, monkeypatch):
    """A Ray cluster with a node on each host, started without the zero-copy setting. Gives its address and nodes."""
    (head, _), (worker, on_worker) = testnet
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=0"]
    start.append(f"--object-store-memory={100 << 20}")
    commands = [
        [*start, "--head", "--port=6391", "--include-dashboard=false", f"--node-ip-address={head}"],
        [*on_worker, *start, f"--address={head}:6391", f"--node-ip-address={worker}"],
    ]
    nodes = []
    try:
        for command in commands:
            environment = os.environ | {"PYTHONUNBUFFERED": "1"}
            nodes.append(psutil.Popen(command, stdout=subprocess.PIPE, env=environment))
            assert any(b"Ray runtime started" in line for line in nodes[-1].stdout)
        yield f"{head}:6391", nodes
    finally:
        for process in [process for node in nodes for process in [node, *node.children(recursive=True)]]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for node in nodes:
            node.communicate()


def test_tq_remote_moves_the_batch_over_the_link_to_a_second_host_and_back(testnet, two_hosts):
    address, nodes = two_hosts
    arguments = [*SMOKE, "--batch-size", "1024", "--address", address]
    before = psutil.net_io_counters(pernic=True)["eth0"]
    (row,) = results("tq-remote", *arguments, "--units", "3", "--worker-node", testnet[1][0])
    after = psutil.net_io_counters(pernic=True)["eth0"]
    assert (row["placement"], row["transport"], row["verified"]) == ("cross-node", "zmq", True)
    moved = row["bytes"] * len(row["put_runs_s"] + row["warm_up_put_s"])
    assert min(after.bytes_sent - before.bytes_sent, after.bytes_recv - before.bytes_recv) >= moved

    (row,) = results("ray-obj-store", *arguments)
    assert row["zero_copy"] and row["verified"]
    assert "could spill" in bench("ray-remote", "--address", address, code=1).stderr

    def actors():
        pids = {each.pid for node in nodes for each in node.children(recursive=True)}
        names = [each.info["name"] for each in psutil.process_iter(["name"]) if each.pid in pids]
        return [name for name in names if name.startswith(("ray::Bench", "ray::Unit", "ray::Controller"))]

    eventually(lambda: not actors())
