"""A store and its clients on the two hosts of scripts/testnet."""

import contextlib
import itertools
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from scripts.chaos.history import TIMEOUT, pulse
from transfer_queue.cluster.discovery import Record
from transfer_queue.cluster.standalone import Standalone
from transfer_queue.errors import TimedOut

UNITS = [f"unit-{number}" for number in range(4)]
_CONSUMERS = ["consumer-a", "consumer-b"]
_BUSY_WORKERS = [
    *_CONSUMERS,
    "writer-a",
    "writer-b",
    "reader-a",
    "reader-b",
    "clearer-a",
    "clearer-b",
    "async-a",
    "async-b",
]
WORKERS = [*_BUSY_WORKERS, "saver-b"]  # those that faults may strike

_RECOVERY_SECONDS = 60.0
_MEMORY_PER_COPY = 16 << 20  # on each host; less than the rows need, so that the units spill


class Stuck(Exception):
    """The store or a client did not get back to work."""


class Cluster:
    def __init__(
        self, stack: contextlib.ExitStack, folder: Path, replicas: int, seed: int, pause: float, bugs: Sequence[str]
    ) -> None:
        """Everything that this starts ends with `stack`."""
        self.on_host_b = shlex.split(os.environ["TESTNET_ON_B"])
        self.most_spilled = 0
        self._folder = folder
        self._lives = itertools.count(1)
        self._worker_pids: dict[str, int] = {}

        command = [sys.executable, "-m", "scripts.chaos.clients", str(folder), str(seed), str(pause), *bugs]
        self._parents = {}
        for host, prefix in [("a", []), ("b", self.on_host_b)]:
            parent = subprocess.Popen([*prefix, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self._parents[host] = stack.enter_context(parent)

        storage = {
            "num_data_storage_units": len(UNITS),
            "replicas": replicas,
            "memory_per_host": replicas * _MEMORY_PER_COPY,
            "ssd_offload": {"enabled": True, "path": str(folder)},
        }
        self.store = self._start_store(stack, {"backend": {"SimpleStorage": storage}, "client": {"timeout": TIMEOUT}})
        # Checkpoints are loaded into this one. Its only unit is on host A, where no fault reaches it.
        self._start_store(stack, {"name": "spare", "backend": {"SimpleStorage": {"num_data_storage_units": 1}}})

    def _start_store(self, stack: contextlib.ExitStack, conf: dict[str, Any]) -> Standalone:
        hosts = [(os.environ["TESTNET_A"], []), (os.environ["TESTNET_B"], self.on_host_b)]
        store = stack.enter_context(Standalone(conf, os.environ["TESTNET_A"], hosts))
        Record(store.config["name"], store.endpoint, ray_address="").save()
        return store

    def pid_of(self, name: str) -> int:
        if name in self._worker_pids:
            return self._worker_pids[name]
        return self.store.processes[name].pid

    def start_worker(self, name: str) -> None:
        """Returns once the worker is attached: where the store is out of reach, `tq.init()` may start another."""
        pulse(self._folder, name).unlink(missing_ok=True)
        parent = self._parents[name[-1]]
        assert parent.stdin and parent.stdout
        print(name, next(self._lives), file=parent.stdin, flush=True)
        self._worker_pids[name] = int(parent.stdout.readline())
        self._await_pulses([name])

    def begin(self) -> None:
        self.start_worker("filler-a")
        self._finish_workers(["filler-a"])
        for name in [*WORKERS, "inspector-a"]:
            self.start_worker(name)
        # The first fault should find a checkpoint to spoil.
        self._await(self._lack_of_a_checkpoint)
        self.recover()

    def recover(self) -> None:
        """Waits until the clients have each had a call succeed, every unit serves, and the copies are restored."""
        for name in _BUSY_WORKERS:
            pulse(self._folder, name).unlink(missing_ok=True)
        self._await_pulses(_BUSY_WORKERS)
        self._await(self._store_problems)

    def finish(self) -> None:
        """Lets the clients finish, has every row read, and sees that clearing them all frees the units' memory."""
        self._finish_workers(_CONSUMERS)  # first, or they would wait for rows until their timeout
        self._finish_workers(WORKERS)
        self.start_worker("auditor-b")
        self._finish_workers(["auditor-b"])
        self._finish_workers(["inspector-a"])
        for summary in self.store.admin.partitions():
            self.store.admin.clear(summary.partition)
        self._await(self._leaks)

    def _await_pulses(self, workers: Sequence[str]) -> None:
        self._await(lambda: [f"{name} gets nothing done" for name in workers if not pulse(self._folder, name).exists()])

    def _finish_workers(self, workers: Sequence[str]) -> None:
        def unfinished() -> list[str]:
            return [f"{name} does not finish" for name in workers if not (self._folder / f"{name}.finished").exists()]

        for name in workers:
            (self._folder / f"{name}.finish").touch()
        self._await(unfinished)

    def _lack_of_a_checkpoint(self) -> list[str]:
        if (self._folder / "checkpoint" / "metadata.json").exists():
            return []
        return ["the first save does not succeed"]

    def _store_problems(self) -> list[str]:
        try:
            status = self.store.admin.status()
        except TimedOut as error:
            return [str(error)]
        self.most_spilled = max(self.most_spilled, sum(unit.spilled for unit in status.units))
        serving = {unit.pid for unit in status.units}
        problems = [f"{name} has not joined" for name in UNITS if self.pid_of(name) not in serving]
        # Lost rows stay a problem until they are cleared; the checker judges those.
        problems += [problem for problem in status.problems if "rows were lost" not in problem]
        return problems

    def _leaks(self) -> list[str]:
        units = [unit for unit in self.store.admin.status().units if unit.used or unit.spilled]
        return [f"{unit.id} leaks {unit.used:,} bytes of memory and {unit.spilled:,} of disk" for unit in units]

    def _deaths(self) -> list[str]:
        deaths = [f"{name} died" for name, process in self.store.processes.items() if process.poll() is not None]
        deaths += [f"{path.stem} crashed: {path.read_text()}" for path in self._folder.glob("*.crash")]
        return deaths

    def _await(self, find_problems: Callable[[], list[str]]) -> None:
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while True:
            deaths = self._deaths()
            if deaths:
                raise Stuck("; ".join(deaths))
            problems = find_problems()
            if not problems:
                return
            if time.monotonic() > deadline:
                raise Stuck("; ".join(problems))
            time.sleep(0.05)
