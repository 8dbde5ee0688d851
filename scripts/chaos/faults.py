"""A store and its clients on the two hosts of scripts/testnet, and the things that go wrong with them."""

import contextlib
import itertools
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from scripts.chaos.history import TIMEOUT, Fault, pulse
from transfer_queue.cluster.discovery import Record
from transfer_queue.cluster.standalone import Standalone
from transfer_queue.errors import TimedOut

T = TypeVar("T")

KINDS = ("kill-unit", "kill-controller", "kill-client", "stop-unit", "stop-controller", "stop-client", "cut-link")
# In seconds. A unit counts as silent after 3, calls time out after 4, and one that lasts 7 has hung.
LENGTHS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 2.0, 3.5, 5.5, 8.0)
LONG_CUT = 36.0  # enough for TCP keepalive to end the connections
RECOVERY_SECONDS = 60.0
UNITS = [f"unit-{number}" for number in range(4)]
WORKERS = [f"{role}-{host}" for role in ("writer", "reader", "consumer", "clearer") for host in "ab"]


class Stuck(Exception):
    """The store or a client did not get back to work."""


def plan(seed: int, count: int, kinds: Sequence[str], lengths: Sequence[float]) -> Iterator[tuple[str, str, float]]:
    """Each fault's kind, target and length. They are dealt like cards, so that a short run has them all."""
    chance = random.Random(seed)

    def dealt(deck: Sequence[T]) -> Iterator[T]:
        while True:
            yield from chance.sample(deck, len(deck))

    targets = {"unit": dealt(UNITS), "client": dealt(WORKERS)}
    for number, kind, seconds in zip(range(count), dealt(kinds), dealt(lengths)):
        if number % 100 == 50 and "cut-link" in kinds:
            kind, seconds = "cut-link", LONG_CUT
        what = kind.partition("-")[2]
        yield kind, next(targets[what]) if what in targets else what, seconds


class Cluster:
    def __init__(self, stack: contextlib.ExitStack, folder: Path, replicas: int, seed: int, pause: float) -> None:
        self._folder, self._on_b = folder, shlex.split(os.environ["TESTNET_ON_B"])
        self._lives, self._clients = itertools.count(1), dict[str, int]()
        command = [sys.executable, "-m", "scripts.chaos.clients", str(folder), str(seed), str(pause)]
        storage = {"num_data_storage_units": len(UNITS), "replicas": replicas, "memory_per_host": "2GiB"}
        conf = {"backend": {"SimpleStorage": storage}, "client": {"timeout": TIMEOUT}}
        hosts = [(os.environ["TESTNET_A"], []), (os.environ["TESTNET_B"], self._on_b)]
        self._parents = {
            host: stack.enter_context(
                subprocess.Popen([*prefix, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            for host, (_, prefix) in zip("ab", hosts)
        }
        self.store = stack.enter_context(Standalone(conf, hosts[0][0], hosts))
        Record(self.store.config["name"], self.store.endpoint, ray_address="").save()
        for worker in WORKERS:
            self._start(worker)

    def inflict(self, kind: str, target: str, seconds: float) -> Fault:
        harm = {"kill": self._killed, "stop": self._stopped, "cut": self._cut}[kind.partition("-")[0]]
        start = time.monotonic()
        with harm(target):
            time.sleep(seconds)
        return Fault(kind, target, start, time.monotonic())

    def recover(self) -> None:
        """Waits until every client has had a call succeed, every unit serves, and the copies are restored."""
        for worker in WORKERS:
            pulse(self._folder, worker).unlink(missing_ok=True)
        self._await(lambda: [f"{w} gets nothing done" for w in WORKERS if not pulse(self._folder, w).exists()])
        self._await(self._problems)

    def finish(self) -> None:
        """Lets the clients end, has every row read, and sees that clearing them all frees the units' memory."""
        (self._folder / "finish").touch()
        self._await_end(WORKERS)
        self._start("auditor-b")
        self._await_end(["auditor-b"])
        admin = self.store.admin
        for summary in admin.partitions():
            admin.clear(summary.partition)
        self._await(lambda: [f"{unit.id} leaks {unit.used:,} bytes" for unit in admin.status().units if unit.used])

    def _await_end(self, workers: Sequence[str]) -> None:
        self._await(lambda: [f"{w} does not end" for w in workers if not (self._folder / f"{w}.finished").exists()])

    def _problems(self) -> list[str]:
        try:
            status = self.store.admin.status()
        except TimedOut as error:
            return [str(error)]
        serving = {unit.pid for unit in status.units}
        absent = [f"{name} has not joined" for name in UNITS if self.store.processes[name].pid not in serving]
        # Lost rows stay a problem until they are cleared; the checker judges those.
        return absent + [problem for problem in status.problems if "rows were lost" not in problem]

    def _await(self, problems: Callable[[], list[str]]) -> None:
        deadline = time.monotonic() + RECOVERY_SECONDS
        while True:
            deaths = [f"{name} died" for name, process in self.store.processes.items() if process.poll() is not None]
            deaths += [f"{path.stem} crashed: {path.read_text()}" for path in self._folder.glob("*.crash")]
            if not (left := deaths or problems()):
                return
            if deaths or time.monotonic() > deadline:
                raise Stuck("; ".join(left))
            time.sleep(0.05)

    def _start(self, worker: str) -> None:
        parent = self._parents[worker[-1]]
        assert parent.stdin and parent.stdout
        print(worker, next(self._lives), file=parent.stdin, flush=True)
        self._clients[worker] = int(parent.stdout.readline())

    @contextlib.contextmanager
    def _killed(self, name: str) -> Iterator[None]:
        if name in self._clients:
            os.kill(self._clients[name], signal.SIGKILL)
            yield
            self._start(name)
        else:
            self.store.kill(name)
            yield
            self.store.start(name)

    @contextlib.contextmanager
    def _stopped(self, name: str) -> Iterator[None]:
        pid = self._clients.get(name) or self.store.processes[name].pid
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    @contextlib.contextmanager
    def _cut(self, _: str) -> Iterator[None]:
        # Always from host B, whose only interface is the test network's.
        subprocess.run([*self._on_b, "ip", "link", "set", "eth0", "down"], check=True)
        try:
            yield
        finally:
            subprocess.run([*self._on_b, "ip", "link", "set", "eth0", "up"], check=True)
