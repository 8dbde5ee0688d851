"""scripts/testnet .venv/bin/python -m scripts.survival [--rounds 50] [CHECK ...]

Shows, on a real Ray and with default settings, that a deployment's rows outlive its processes, and that nothing
outlives the deployment. The exit status is 1 unless every check passes.

    kills   every actor is killed at once, again and again, while rows are written and taken
    close   the job calls tq.close()
    down    `tqctl down` ends the deployment
    job     the job is killed
    ray     Ray is killed, while the job lives on
"""

import argparse
import contextlib
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import psutil
import torch
from tensordict import TensorDict

import transfer_queue as tq

LIMIT_SECONDS = 60
WIDTHS = (8, 8 << 10, 256 << 10)  # in int64s, so that rows travel inline, are copied, and are mapped
MOST_WAITING_ROWS = 200

HEAD = """
import sys, ray
head = ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)
print(head.address_info["address"], flush=True)
sys.stdin.read()
"""
JOB = """
import sys, torch, transfer_queue as tq
tq.init()
tq.kv_put("key", "p", {"x": torch.ones(16 << 20)})
tq.kv_batch_get("key", "p")
status = tq.Admin.of(tq.get_client().connection).status()
print(status.controller.pid, *(unit.pid for unit in status.units), flush=True)
if sys.stdin.readline():
    tq.close()
    sys.stdin.read()
"""


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + LIMIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"after {LIMIT_SECONDS} s, still not true: {what}"
        time.sleep(0.05)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def program(source: str) -> Iterator["subprocess.Popen[str]"]:
    """Runs Python, and in the end kills it with all its descendants."""
    command = [sys.executable, "-c", source]
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            kill_tree(process)


def kill_tree(process: "subprocess.Popen[str]") -> None:
    if process.poll() is None:
        root = psutil.Process(process.pid)
        kill_all([root, *root.children(recursive=True)])


def first_line(process: "subprocess.Popen[str]") -> str:
    assert process.stdout
    return process.stdout.readline().strip()


@contextlib.contextmanager
def own_ray() -> Iterator["subprocess.Popen[str]"]:
    """Starts a Ray, which this process and its children then find by themselves."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(RAY_TMPDIR=folder, TQCTL_HOME=folder, RAY_ADDRESS="local")
        with program(HEAD) as head:
            os.environ["RAY_ADDRESS"] = first_line(head)
            yield head


# Rows outlive the processes


class Load:
    """Writers and takers that run until `finish`, and note what they were told."""

    def __init__(self) -> None:
        self.acknowledged: list[int] = []
        self.granted: list[int] = []
        self._client = tq.get_client()
        self._numbers = itertools.count()
        self._is_ending = threading.Event()
        pool = ThreadPoolExecutor(len(WIDTHS) + 2)
        self._writers = [pool.submit(self._write, width) for width in WIDTHS]
        self._takers = [pool.submit(self._take, self._lease_one), pool.submit(self._take, self._get_one)]

    def has_granted(self, count: int) -> bool:
        for worker in (*self._writers, *self._takers):
            if worker.done():
                worker.result()
        return len(self.granted) >= count

    def finish(self) -> None:
        self._is_ending.set()
        await_all(self._writers)
        self._client.seal("p")
        await_all(self._takers)

    def _write(self, width: int) -> None:
        while not self._is_ending.is_set():
            if len(self.acknowledged) > len(self.granted) + MOST_WAITING_ROWS:
                time.sleep(0.01)
                continue
            number = next(self._numbers)
            self._client.put(TensorDict({"x": torch.full((1, width), number)}, [1]), partition_id="p")
            self.acknowledged.append(number)

    def _take(self, take_one: Callable[[], tuple[Any, tq.BatchMeta]]) -> None:
        with contextlib.suppress(tq.EndOfStream):
            while True:
                batch, meta = take_one()
                values = batch["x"][0]
                assert values.min() == values.max(), "a row has another's bytes"
                self.granted.append(int(values[0]))
                self._client.clear_samples(meta)

    def _lease_one(self) -> tuple[Any, tq.BatchMeta]:
        with self._client.consume(["x"], 1, "p", "task") as (batch, meta):
            return batch, meta

    def _get_one(self) -> tuple[Any, tq.BatchMeta]:
        meta = self._client.get_meta(["x"], 1, "p", task_name="task")
        return self._client.get_data(meta), meta


def await_all(workers: list["Future[None]"]) -> None:
    for worker in workers:
        worker.result()


def servers(admin: tq.Admin) -> set[int]:
    status = admin.status()
    return {status.controller.pid, *(unit.pid for unit in status.units if unit.alive)}


def survive_kills(rounds: int) -> str:
    """Needs a deployment that this process is attached to."""
    admin = tq.Admin.of(tq.get_client().connection)
    count = len(servers(admin))
    load = Load()
    try:
        for _ in range(rounds):
            wait_until(functools.partial(load.has_granted, len(load.granted) + 50), "rows flow")
            killed = servers(admin)
            kill_all([psutil.Process(pid) for pid in killed])
            wait_until(lambda killed=killed: len(servers(admin) - killed) == count, "every actor is back")
    finally:
        load.finish()
    lost = set(load.acknowledged) - set(load.granted)
    twice = [number for number, times in Counter(load.granted).items() if times > 1]
    assert not lost and not twice, f"lost: {sorted(lost)}; granted twice: {twice}"
    wait_until(lambda: not any(unit.used for unit in admin.status().units), "the units are empty")
    return f"{len(load.acknowledged):,} rows and {rounds} kills: none lost, and none granted twice"


def check_kills(rounds: int) -> str:
    import ray

    with own_ray():
        tq.init()
        try:
            return survive_kills(rounds)
        finally:
            tq.close()
            ray.shutdown()


# Nothing outlives the deployment


def arenas_of(process: psutil.Process) -> dict[int, Path]:
    """Returns a path to each arena that the process has open, by its inode."""
    arenas = {}
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "transfer-queue-arena" in os.readlink(path):
                arenas[path.stat().st_ino] = path
    return arenas


def keepers_of(inodes: set[int]) -> list[psutil.Process]:
    keepers = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if "keeper_process.py" in " ".join(process.cmdline()) and inodes & arenas_of(process).keys():
                keepers.append(process)
    return keepers


def memory_in(arenas: list[IO[bytes]]) -> int:
    return sum(os.fstat(arena.fileno()).st_blocks for arena in arenas)


def leaves_nothing(end: Callable[["subprocess.Popen[str]"], object]) -> str:
    """Starts a job with a deployment on the Ray at RAY_ADDRESS, and calls `end` with the job."""
    with program(JOB) as job, contextlib.ExitStack() as stack:
        actors = [psutil.Process(int(pid)) for pid in first_line(job).split()]
        paths = {}
        for actor in actors:
            paths.update(arenas_of(actor))
        # An open file is as good as a client's mapping at keeping the memory, so the arenas must be emptied.
        arenas: list[IO[bytes]] = [stack.enter_context(open(path, "rb")) for path in paths.values()]
        keepers = keepers_of(set(paths))
        stack.callback(kill_all, keepers)
        assert len(keepers) == len(actors) - 1 and memory_in(arenas)

        started = time.monotonic()
        end(job)
        wait_until(lambda: not any(map(is_running, actors + keepers)) and not memory_in(arenas), "nothing is left")
        return f"nothing was left after {time.monotonic() - started:.1f} s"


def close(job: "subprocess.Popen[str]") -> None:
    print(file=job.stdin, flush=True)


def down(_: object) -> None:
    subprocess.run([sys.executable, "-m", "tqctl", "down", "--yes"], check=True, stdout=subprocess.DEVNULL)


def check_ending(name: str) -> str:
    with own_ray() as head:
        endings = {"close": close, "down": down, "job": kill_tree, "ray": lambda _: kill_tree(head)}
        return leaves_nothing(endings[name])


def main() -> None:
    names = ["kills", "close", "down", "job", "ray"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK")
    parser.add_argument("--rounds", type=int, default=50)
    arguments = parser.parse_args()
    if not set(arguments.checks) <= set(names):
        parser.error(f"the checks are {', '.join(names)}")
    for name in arguments.checks or names:
        if name == "kills":
            print(f"{name}: {check_kills(arguments.rounds)}", flush=True)
        else:
            print(f"{name}: {check_ending(name)}", flush=True)


if __name__ == "__main__":
    main()
