"""The things that go wrong, and in what order."""

import contextlib
import os
import random
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from scripts.chaos.cluster import UNITS, WORKERS, Cluster, Stuck
from scripts.chaos.history import Fault
from transfer_queue.errors import TransferQueueError

T = TypeVar("T")

KINDS = (
    "kill-unit",
    "kill-controller",
    "kill-client",
    "stop-unit",
    "stop-controller",
    "stop-client",
    "cut-link",
    "drain-unit",
)
# In seconds. A unit counts as silent after 3, calls time out after 4, and one that lasts 7 has hung.
LENGTHS = (0.0, 0.02, 0.05, 0.1, 0.2, 0.4) * 4 + (0.8, 0.8, 2.0, 3.5, 5.5, 8.0)
_LONG_CUT = 36.0  # enough for TCP keepalive to end the connections


class Planned(NamedTuple):
    kind: str
    target: str
    seconds: float


def plan(seed: int, count: int, kinds: Sequence[str], lengths: Sequence[float]) -> Iterator[Planned]:
    """Kinds, targets and lengths are dealt like cards, so that a short run has them all."""
    chance = random.Random(seed)

    def dealt(deck: Sequence[T]) -> Iterator[T]:
        while True:
            yield from chance.sample(deck, len(deck))

    targets = {
        "unit": dealt(UNITS),
        "client": dealt(WORKERS),
        "controller": dealt(["controller"]),
        "link": dealt(["link"]),
    }
    for number, kind, seconds in zip(range(count), dealt(kinds), dealt(lengths)):
        if number % 200 == 50 and "cut-link" in kinds:
            yield Planned("cut-link", "link", _LONG_CUT)
        else:
            victim = kind.partition("-")[2]
            yield Planned(kind, next(targets[victim]), seconds)


def inflict(cluster: Cluster, planned: Planned) -> Fault:
    harms = {"kill": _killed, "stop": _stopped, "cut": _cut, "drain": _drained}
    harm = harms[planned.kind.partition("-")[0]]
    start = time.monotonic()
    with harm(cluster, planned.target):
        time.sleep(planned.seconds)
    return Fault(planned.kind, planned.target, start, time.monotonic())


@contextlib.contextmanager
def _killed(cluster: Cluster, name: str) -> Iterator[None]:
    if name in WORKERS:
        os.kill(cluster.pid_of(name), signal.SIGKILL)
        yield
        cluster.start_worker(name)
    else:
        cluster.store.kill(name)
        yield
        cluster.store.start(name)


@contextlib.contextmanager
def _stopped(cluster: Cluster, name: str) -> Iterator[None]:
    pid = cluster.pid_of(name)
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def _cut(cluster: Cluster, name: str) -> Iterator[None]:
    # Always from host B, whose only interface is the test network's.
    set_link = [*cluster.on_host_b, "ip", "link", "set", "eth0"]
    subprocess.run([*set_link, "down"], check=True)
    try:
        yield
    finally:
        subprocess.run([*set_link, "up"], check=True)


@contextlib.contextmanager
def _drained(cluster: Cluster, name: str) -> Iterator[None]:
    """The unit is emptied, ended and replaced. That must lose nothing, even with one copy."""
    try:
        cluster.store.admin.drain(name)
    except TransferQueueError as error:
        raise Stuck(f"{name} could not be drained: {error}") from error
    with _killed(cluster, name):
        yield
