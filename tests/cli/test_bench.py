"""`tqctl bench`, as a user runs it. No test asserts a speed."""

import contextlib
import functools
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from datetime import datetime, timezone
from pathlib import Path

import msgspec
import psutil
import pytest
from support import eventually, intact, numbered

from tqctl.bench import batches, rollouts
from tqctl.bench.baseline import read_baseline
from tqctl.bench.choices import Axis, Mode, Placement, Preset, Trip
from tqctl.bench.plan import UNITS_SETTING, points_of, read_preset
from tqctl.bench.results import set_speedups
from tqctl.bench.routes import Route, route_of
from tqctl.bench.wording import ratio
from tqctl.bench.workload import Workload

BENCH = [sys.executable, "-m", "tqctl", "bench"]
SMOKE = ["--preset", "smoke"]
# Release 0.2.0 wrote this, with `tqctl bench all --preset smoke --save`.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "bench-v1.json"


def bench(*arguments, code=0):
    done = subprocess.run([*BENCH, *arguments], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


def results(*arguments):
    return json.loads(bench(*arguments, "-o", "json").stdout)["results"]


def saved(path, seconds=1.0, version=2, placement="same-node", **workload):
    """A baseline for `tq-normal --preset smoke`."""
    smoke = read_preset(Preset.SMOKE)
    workload = {"batch_size": smoke.batch_size, "seq_length": smoke.seq_length, "fields": smoke.fields, **workload}
    result = {"mode": "tq-normal", "placement": placement, "transport": "shm", "bytes": 1, "verified": True}
    for call in ("put", "get"):
        result |= {f"{call}_s": seconds, f"{call}_gbps": 1, f"{call}_runs_s": [seconds], f"warm_up_{call}_s": []}
    report = {"version": version, "title": "", "repeats": 1, "warm_ups": 0, "environment": {}, "notes": []}
    report |= {"ray_defaults": False, "attached": False, "one_machine": True}
    report["results"] = [result | {"workload": workload, "units": 2}]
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
        assert len({batches.digest([batch.select(field)]) for batch in made}) == 4


def test_the_checksum_notices_one_changed_value_or_letter():
    first, second, third = (batches.make(Workload(4, 8, 2), 0, 0) for _ in range(3))
    assert batches.digest([first]) == batches.digest([second])
    second["field_0"][3, 7] += 1
    strings = third.get("field_1").data
    strings[3] = strings[3][:-1] + "z"
    assert len({batches.digest([batch]) for batch in (first, second, third)}) == 3


def test_a_steps_minibatches_have_every_rollout_once_with_its_own_scores():
    chunks = rollouts.make(Workload(200, 64, 5, ragged=True, trip=Trip.STEP), 0)
    everything = rollouts.whole(chunks, ["input_ids"])
    order = rollouts.shuffled(200)
    minibatches = list(rollouts.minibatches(chunks, rollouts.scores_of(everything), order))
    assert [len(minibatch) for minibatch in minibatches] == [128, 72]
    assert sorted(order[0] + order[1]) == list(range(200))
    written = everything["input_ids"].unbind()
    for rows, minibatch in zip(order, minibatches):
        for field in ("input_ids", "score"):
            assert [row.tolist() for row in minibatch[field].unbind()] == [written[row].tolist() for row in rows]


@pytest.mark.parametrize(
    ("ray_runs", "store_runs", "shown"),
    [
        ([19, 20, 21], [9, 10, 11], "2.00×"),
        ([99, 100, 101], [99, 100, 101], "1.00×"),
        ([10, 11, 12], [9, 10, 11], "1.10×?"),
        ([60, 100, 140], [7, 10, 13], "10.00×?"),
        ([20, 20], [10, 10], "2.00×?"),
    ],
)
def test_a_ratio_is_marked_if_its_repeats_do_not_support_it(ray_runs, store_runs, shown):
    template = read_baseline(VERSION_1).results[0]

    def result(mode, runs):
        times = {"put_s": runs[1], "put_runs_s": runs, "get_s": 0, "get_runs_s": [0] * len(runs)}
        return msgspec.structs.replace(template, mode=mode, placement=Placement.SAME_NODE, **times)

    ours = result(Mode.TQ_NORMAL, store_runs)
    set_speedups([result(Mode.RAY_OBJ_STORE, ray_runs), ours])
    assert ratio(ours) == shown


def test_a_route_names_the_units_transport_only_if_units_copied(store, client):
    client.put(numbered(0, 10, 64), partition_id="p")
    status = msgspec.structs.replace(store.admin.status(), unit_transport="nixl")
    partition = store.admin.partition("p")
    here = store.admin.reach()
    assert route_of(status, partition, here, here) == Route("shm", 1, len(here))
    assert route_of(status, partition, here, {}).transport == "zmq"
    elsewhere = {"a unit of another host": next(iter(here.values()))}
    assert route_of(status, partition, here, elsewhere).transport == "nixl"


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
        ("tq-remote --placement same-node", 2, "never same-node"),
        ("all --workload shared --clients 2", 2, "has one writer"),
        ("all --workload step --fields 3", 2, "does not apply"),
        ("all --workload step --sweep fields", 2, "can't vary"),
        ("all --set unit_transport=nixl", 2, "backend.SimpleStorage.unit_transport"),
        ("all --attach --set client.timeout=5", 2, "its own settings"),
        ("all --force", 2, "is for --save"),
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


def test_save_refuses_to_replace_a_file_before_measuring(testnet, tmp_path):
    (tmp_path / "run.json").write_text("precious")
    done = bench("all", "--save", "run.json", code=2)
    assert "--force" in done.stderr and not done.stdout
    assert (tmp_path / "run.json").read_text() == "precious"


def test_only_bench_writes_markdown():
    done = subprocess.run([sys.executable, "-m", "tqctl", "-o", "markdown", "status"], capture_output=True, text=True)
    assert done.returncode == 2 and "only `tqctl bench`" in done.stderr


def test_a_plot_without_matplotlib_is_refused_before_measuring(testnet):
    program = "import sys; sys.modules['matplotlib'] = None; from tqctl.app import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "bench", "all", "--plot", "a.png"], capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"") and b"needs matplotlib" in done.stderr


def test_a_baseline_of_another_workload_or_version_is_refused(testnet, tmp_path):
    def refusal(mode, path):
        return bench(mode, *SMOKE, "--baseline", path, code=2).stderr

    assert "it has 7 rows" in refusal("tq-normal", saved(tmp_path / "a.json", batch_size=7))
    assert "no result for tq-remote" in refusal("tq-remote", saved(tmp_path / "a.json"))
    assert "version 3" in refusal("tq-normal", saved(tmp_path / "a.json", version=3))
    assert "it has 1 units" in bench("all", *SMOKE, "--units", "3", "--baseline", str(VERSION_1), code=2).stderr
    (tmp_path / "a.json").write_text("mode,put_s\n")
    assert "not a file that" in refusal("tq-normal", "a.json")


def test_all_sets_each_tq_mode_against_ray_on_the_same_trip_and_against_a_version_1_baseline(testnet, tmp_path):
    (tmp_path / "run.json").write_text("an earlier run")
    began = datetime.now(timezone.utc).replace(microsecond=0)
    files = ["--save", "run.json", "--force", "--plot", "run.png", "--baseline", str(VERSION_1)]
    table = bench("all", *SMOKE, *files, "--tolerance", "inf").stdout
    report = json.loads((tmp_path / "run.json").read_text())
    rows = report["results"]
    assert [(row["mode"], row["placement"], row["transport"], row["copies"], row["units"]) for row in rows] == [
        ("ray-obj-store", "same-node", "object-store", None, None),
        ("ray-remote", "same-node", "object-store", None, None),
        ("tq-normal", "same-node", "shm", 1, 1),
        ("ray-obj-store", "cross-node", "object-store", None, None),
        ("tq-normal", "cross-node", "tcp", 2, 2),
        ("ray-remote", "cross-node", "object-store", None, None),
        ("tq-remote", "cross-node", "zmq", 1, 1),
    ]
    assert len({row["bytes"] for row in rows}) == 1
    for *rays, ours in (rows[:3], rows[3:5], rows[5:]):
        assert all(row["zero_copy"] and row["verified"] for row in rays) and ours["verified"]
        best = min(rays, key=lambda row: row["put_s"] + row["get_s"])
        assert ours["against"] == best["mode"]
        assert ours["speedup"] == pytest.approx((best["put_s"] + best["get_s"]) / (ours["put_s"] + ours["get_s"]))
        assert ours["put_gbps"] == pytest.approx(ours["bytes"] * 8 / 1e9 / ours["put_s"])

    assert report["version"] == 2 and report["host"] == socket.gethostname() and report["cpu"]
    assert began <= datetime.fromisoformat(report["date"]) <= datetime.now(timezone.utc)
    assert report["settings"] == {UNITS_SETTING: 1}  # as in the baseline
    assert len(report["changes"]) == 6 and "older than tq-normal, cross-node" in table
    assert "One machine" in table and "tq-normal      cross-node  tcp       2" in table and "×?" in table
    assert max(map(len, table.splitlines())) <= 80
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_step_gives_the_same_rows_by_every_mode_and_markdown_is_a_table(testnet, tmp_path):
    arguments = ["--workload", "step", "--batch-size", "150", "--repeats", "1", "--placement", "cross-node"]
    page = bench("all", *SMOKE, *arguments, "--save", "run.json", "-o", "markdown").stdout
    report = json.loads((tmp_path / "run.json").read_text())
    assert report["settings"] == {} and all(row["verified"] for row in report["results"])

    table = [line.strip("|").split("|") for line in page.splitlines() if line.startswith("|")]
    headings, rule, *rows = [[cell.strip() for cell in line] for line in table]
    assert headings[:4] == ["mode", "placement", "via", "copies"] and set(rule) == {"---", "---:"}
    assert {len(row) for row in [rule, *rows]} == {len(headings)}
    assert [row[:4] for row in rows] == [
        ["ray-obj-store", "cross-node", "", ""],
        ["tq-normal", "cross-node", "tcp", "2"],
        ["ray-remote", "cross-node", "", ""],
        ["tq-remote", "cross-node", "zmq", "1"],
    ]
    assert report["cpu"] in page


def test_four_readers_each_get_the_whole_of_a_shared_batch(testnet):
    rows = results("all", *SMOKE, "--workload", "shared", "--repeats", "1", "--placement", "same-node")
    assert [(row["workload"]["trip"], row["verified"]) for row in rows] == [("shared", True)] * 3


def test_one_copy_still_crosses_tcp_on_one_machine_and_a_regression_exits_1_with_the_results(testnet, tmp_path):
    baseline = saved(tmp_path / "fast.json", seconds=1e-9, placement="cross-node", batch_size=2048, clients=2)
    arguments = ["--batch-size", "2048", "--clients", "2", "--placement", "cross-node", "--baseline", baseline]
    before = psutil.net_io_counters(pernic=True)["lo"]
    done = bench("tq-normal", *SMOKE, *arguments, "--set", "backend.SimpleStorage.replicas=1", "-o", "json", code=1)
    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before.bytes_sent
    report = json.loads(done.stdout)
    assert report["changes"][0]["regressed"] and "slower than the baseline" in done.stderr
    (row,) = report["results"]
    assert (row["transport"], row["copies"], row["verified"]) == ("zmq", 1, True)
    assert row["bytes"] == Workload(2048, 1024, 4).most_bytes
    assert sent >= row["bytes"] * len(row["put_runs_s"] + row["warm_up_put_s"])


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


def test_between_hosts_tq_remote_crosses_the_link_twice_and_tq_normal_once(testnet, two_hosts):
    address, nodes = two_hosts
    arguments = [*SMOKE, "--batch-size", "1024", "--address", address]
    before = psutil.net_io_counters(pernic=True)["eth0"]
    (row,) = results("tq-remote", *arguments, "--units", "3", "--worker-node", testnet[1][0])
    after = psutil.net_io_counters(pernic=True)["eth0"]
    assert (row["placement"], row["transport"], row["verified"]) == ("cross-node", "zmq", True)
    moved = row["bytes"] * len(row["put_runs_s"] + row["warm_up_put_s"])
    assert min(after.bytes_sent - before.bytes_sent, after.bytes_recv - before.bytes_recv) >= moved

    (row,) = results("tq-normal", *arguments, "--placement", "cross-node")
    last = psutil.net_io_counters(pernic=True)["eth0"]
    assert (row["transport"], row["copies"], row["units"], row["verified"]) == ("tcp", 2, 2, True)
    assert moved <= last.bytes_sent - after.bytes_sent < 1.5 * moved
    assert last.bytes_recv - after.bytes_recv < 0.5 * moved

    (row,) = results("ray-obj-store", *arguments)
    assert row["zero_copy"] and row["verified"]
    assert "could spill" in bench("ray-remote", "--address", address, code=1).stderr

    def actors():
        pids = {each.pid for node in nodes for each in node.children(recursive=True)}
        names = [each.info["name"] for each in psutil.process_iter(["name"]) if each.pid in pids]
        return [name for name in names if name.startswith(("ray::Bench", "ray::Unit", "ray::Controller"))]

    eventually(lambda: not actors())
