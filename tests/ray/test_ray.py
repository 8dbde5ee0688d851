"""Deployments on a real Ray cluster of two CPUs."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import ray
import torch
from omegaconf import OmegaConf
from support import eventually, intact, numbered

import transfer_queue as tq
from transfer_queue.cluster import discovery

ONE_UNIT = {"backend": {"SimpleStorage": {"num_data_storage_units": 1}}}
HEAD = """
import sys, ray
head = ray.init(num_cpus=2, num_gpus=1, resources={"store": 1}, include_dashboard=False, object_store_memory=80 << 20)
print(head.address_info["address"], flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def program(source, **environment):
    """It is expected to end when its input does."""
    command, pipes = [sys.executable, "-c", source], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=os.environ | environment, **pipes) as process:
        try:
            yield process
            process.stdin.close()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.fixture(scope="module")
def address(testnet):
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        with program(HEAD) as head:
            yield head.stdout.readline().strip()
            ray.shutdown()


@pytest.fixture
def cluster(address):
    if not ray.is_initialized():
        ray.init(address, log_to_driver=False)
    yield address
    tq.close()
    eventually(lambda: not discovery.actor_names())


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(8 << 20))
    return disk / "filler"


def named_controller():
    return ray.get_actor("TransferQueueController", namespace="transfer_queue")


def server_pids(config):
    infos = config.controller.zmq_info, *config.backend.SimpleStorage.zmq_info.values()
    return [info.endpoint.pid for info in infos]


def all_gone(pids):
    return eventually(lambda: not any(map(psutil.pid_exists, pids)))


def serves(key="k"):
    tq.kv_put(key, "p", numbered(3, 1, width=80))
    return intact(tq.kv_batch_get(key, "p")) == [3]


def test_init_works_again_after_each_way_of_ending(cluster, monkeypatch, capfd):
    config = pickle.loads(pickle.dumps(tq.init(ONE_UNIT)))
    assert serves() and tq.init() == config

    tq.get_client().close()
    assert tq.init() == config and tq.kv_list() == {"p": {"k": {}}}

    for end in tq.close, lambda: ray.kill(named_controller()):
        pids = server_pids(config)
        end()
        config = tq.init(config)
        assert tq.kv_list() == {} and serves() and all_gone(pids)

    monkeypatch.setenv("RAY_ADDRESS", cluster)
    ray.shutdown()
    tq.init(ONE_UNIT)
    assert tq.kv_list() == {} and serves() and all_gone(server_pids(config))
    assert "max_restarts" not in capfd.readouterr().err  # Ray's complaint about actors that it could not restart


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_attaches_and_detaches_without_ending_the_deployment(cluster):
    def work():
        for key in "ab":
            tq.init()
            assert serves(key)
            tq.close()

    tq.init(ONE_UNIT)
    gc.collect()  # Ray's objects must not be collected in the child
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0 and list(tq.kv_list("p")["p"]) == ["a", "b"]


def test_workers_attach_on_a_full_cluster_and_pass_metadata_to_each_other(cluster):
    @ray.remote(num_cpus=1)
    class Worker:
        async def double(self, meta):
            tq.init({"client": {"layout": "padded"}})
            client = tq.get_client()
            batch = await client.async_get_data(meta)
            meta.update_custom_meta([{"doubled": True}] * meta.size)
            meta = await client.async_put({"n": batch["n"] * 2}, meta)
            tq.close()
            return meta

        def pid(self):
            return os.getpid()

    first, second = Worker.remote(), Worker.remote()
    ray.get([first.pid.remote(), second.pid.remote()], timeout=60)
    eventually(lambda: not ray.available_resources().get("CPU"))
    config = tq.init({"backend": {"SimpleStorage": {"required_node_resource": "store"}}})
    client = tq.get_client()
    meta = client.put(numbered(1, 4), partition_id="p")
    meta = ray.get(second.double.remote(first.double.remote(meta)), timeout=60)
    assert client.get_data(meta)["n"].tolist() == [4, 8, 12, 16]
    assert client.get_meta(["n"], 4, "p", task_name="t").custom_meta == [{"doubled": True}] * 4

    controller = named_controller()
    assert ray.get(controller.get_config.remote()) == config
    assert ray.get(controller.list_partitions.remote()) == ["p"]
    ray.get(controller.clear_partition.remote("p"))
    assert client.get_partition_list() == []


def test_a_start_that_cannot_succeed_says_why_and_leaves_nothing(cluster):
    with pytest.raises(tq.ConfigError, match="'no_such_resource'"):
        tq.init({"backend": {"SimpleStorage": {"required_node_resource": "no_such_resource"}}})
    with socket.create_server((ray.util.get_node_ip_address(), 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(tq.TransferQueueError, match=str(port)):
            tq.init({**ONE_UNIT, "metrics": {"enabled": True, "port": port}})
    with pytest.raises(AssertionError):
        tq.get_client()


def test_a_killed_controller_and_a_killed_unit_come_back_by_themselves(cluster):
    controller, unit = server_pids(tq.init(ONE_UNIT))
    assert serves()
    os.kill(controller, signal.SIGKILL)
    assert intact(tq.kv_batch_get("k", "p")) == [3]
    os.kill(unit, signal.SIGKILL)
    assert all_gone([controller, unit]) and serves("later")
    assert intact(tq.kv_batch_get("k", "p")) == [3]


def test_required_node_resource_leaves_all_of_it_to_the_job(cluster):
    tq.init({"backend": {"SimpleStorage": {"required_node_resource": "store"}}})
    group = ray.util.placement_group([{"store": 1, "GPU": 1}])
    assert group.wait(30)
    ray.util.remove_placement_group(group)
    tq.close()

    tq.init({"backend": {"SimpleStorage": {"required_node_resource": "GPU"}}})
    assert serves()


def test_a_first_start_on_a_full_disk_fails_with_that_cause(cluster, small_disk):
    fill(small_disk)
    with pytest.raises(tq.TransferQueueError, match="No space left"):
        tq.init({"controller": {"state_dir": str(small_disk)}})


def reason_for_waiting(actor):
    try:
        ray.get(actor.get_zmq_server_info.remote(), timeout=60)
    except tq.Unreachable as error:
        return str(error)


@contextlib.contextmanager
def disk_full(disk, endpoint):
    filler = fill(disk)
    os.kill(endpoint.pid, signal.SIGKILL)
    yield "No space left on device"
    filler.unlink()


@contextlib.contextmanager
def journal_moved(disk, endpoint):
    folder = next(disk.glob("*/*/snapshot")).parent
    folder.rename(disk / "moved")
    os.kill(endpoint.pid, signal.SIGKILL)
    yield f"its journal is gone from {folder}"
    (disk / "moved").rename(folder)


@contextlib.contextmanager
def port_taken(disk, endpoint):
    def take():
        with contextlib.suppress(OSError):
            return socket.create_server(endpoint.stream_address)

    os.kill(endpoint.pid, signal.SIGKILL)
    with eventually(take):
        yield f"its port {endpoint.stream} can't be used"


@pytest.mark.parametrize("obstacle", [disk_full, journal_moved, port_taken])
def test_a_restarted_controller_waits_says_why_and_comes_back_whole(cluster, small_disk, obstacle):
    config = tq.init({**ONE_UNIT, "controller": {"state_dir": str(small_disk)}})
    assert serves()
    with obstacle(small_disk, config.controller.zmq_info.endpoint) as reason:
        assert reason in eventually(lambda: reason_for_waiting(named_controller()))
    assert intact(tq.kv_batch_get("k", "p")) == [3]


def test_a_restarted_unit_waits_for_room_on_its_disk(cluster, small_disk):
    config = tq.init({**ONE_UNIT, "controller": {"state_dir": str(small_disk)}})
    assert serves("earlier")
    (unit,) = [discovery.find_actor(name) for name in discovery.actor_names() if name.endswith("unit-0")]
    with disk_full(small_disk, config.backend.SimpleStorage.zmq_info["unit-0"].endpoint) as reason:
        assert reason in eventually(lambda: reason_for_waiting(unit))
    assert serves() and intact(tq.kv_batch_get("earlier", "p")) == [3]


def test_a_restarted_controller_keeps_to_the_temporary_folder_although_that_is_full(cluster, small_disk):
    controller = tq.TransferQueueController.options(runtime_env={"env_vars": {"TMPDIR": str(small_disk)}}).remote()
    before = tq.process_zmq_server_info(controller).endpoint
    with disk_full(small_disk, before):
        assert str(small_disk) in eventually(lambda: reason_for_waiting(controller))
    eventually(lambda: not reason_for_waiting(controller))
    assert tq.process_zmq_server_info(controller).endpoint.token == before.token
    ray.kill(controller)


STARTED_BY_A_WORKER = """
import os, sys, ray, transfer_queue as tq

def start():
    tq.init({"backend": {"SimpleStorage": {"num_data_storage_units": 1}}})
    tq.kv_put("k", "p", {"x": 1})
    return os.getpid()

@ray.remote(num_cpus=0)
class Worker:
    def start(self):
        return start()

ray.init(log_to_driver=False)
if os.environ["STARTER"] == "task":
    pid = ray.get(ray.remote(max_calls=1)(start).remote())
else:
    worker = Worker.remote()
    pid = ray.get(worker.start.remote())
    if os.environ["STARTER"] == "killed actor":
        os.kill(pid, 9)
    del worker
print(pid, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("starter", ["killed actor", "finished actor", "task"])
def test_a_deployment_outlives_the_worker_that_started_it_and_ends_with_the_job(cluster, starter):
    with program(STARTED_BY_A_WORKER, RAY_ADDRESS=cluster, STARTER=starter) as job:
        assert all_gone([int(job.stdout.readline())])
        # A restart shows that Ray has not given the controller up.
        os.kill(server_pids(tq.init())[0], signal.SIGKILL)
        assert tq.kv_batch_get("k", "p", timeout=30)["x"][0] == 1
        pids = server_pids(tq.init())
    assert all_gone(pids)


RACER = """
import os, sys, ray, transfer_queue as tq

class Newest(tq.BaseSampler):
    def sample(self, ready_indexes, batch_size, *args, **kwargs):
        return ready_indexes[-batch_size:], ready_indexes[-batch_size:]

ray.init(log_to_driver=False)
print("ready", flush=True)
sys.stdin.readline()
config = tq.init({"controller": {"sampler": Newest}})
print(config.controller.zmq_info.endpoint.pid, len(config.backend.SimpleStorage.zmq_info), flush=True)
sys.stdin.read()
os._exit(0)  # with no chance to clean up
"""


def test_racing_programs_get_one_deployment_which_ends_with_its_job(cluster):
    with program(RACER, RAY_ADDRESS=cluster) as first, program(RACER, RAY_ADDRESS=cluster) as second:
        assert first.stdout.readline() == second.stdout.readline() == "ready\n"
        for racer in first, second:
            print(file=racer.stdin, flush=True)
        answers = {racer.stdout.readline() for racer in (first, second)}
        pids, client = server_pids(tq.init()), tq.get_client()
        assert answers == {f"{pids[0]} 2\n"}
        client.put(numbered(0, 4), partition_id="p")
        assert client.get_data(client.get_meta(["n"], 2, "p", task_name="t"))["n"].tolist() == [2, 3]
    assert all_gone(pids)


@pytest.mark.filterwarnings("ignore:placement_group.*:DeprecationWarning")
def test_hand_wired_units_add_up_their_sizes_for_any_number_of_clients(cluster):
    group = tq.get_placement_group(2, num_cpus_per_actor=1)
    units = {
        n: tq.SimpleStorageUnit.options(placement_group=group, placement_group_bundle_index=n).remote(2) for n in (0, 1)
    }
    controller = tq.TransferQueueController.remote(sampler=tq.GRPOGroupNSampler(2), polling_mode=True)
    config = OmegaConf.create({"unrelated": {"a": 1}}, flags={"allow_objects": True})
    config.storage_unit_infos = tq.process_zmq_server_info(units)
    clients = [tq.AsyncTransferQueueClient("same", tq.process_zmq_server_info(controller)) for _ in range(2)]
    for client in *clients, clients[0]:
        client.initialize_storage_manager("SimpleStorage", config)
    writer, reader = clients

    assert reader.get_meta(["x"], 2, "p", task_name="t").size == 0
    writer.put({"x": torch.ones(4, 3)}, partition_id="p")
    assert reader.get_data(reader.get_meta(["x"], 2, "p", task_name="t"))["x"].shape == (2, 3)
    with pytest.raises(tq.CapacityError):
        writer.put({"x": torch.ones(1, 3)}, partition_id="p", timeout=0.05)
    with pytest.raises(tq.ConfigError, match="Mooncake"):
        writer.initialize_storage_manager("MooncakeStore", config)
    for client in clients:
        client.close()
    ray.util.remove_placement_group(group)


def test_the_manuals_hand_wired_example_runs_with_no_ray_started(testnet):
    manual = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if "get_placement_group" in code)
    with tempfile.TemporaryDirectory() as folder, program(example, RAY_TMPDIR=folder, RAY_ADDRESS="local") as process:
        assert "(4, 3)" in process.stdout.read()
