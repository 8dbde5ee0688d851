"""The things that go wrong. Each function harms a trial, notes the target in its `Fault`, and undoes what it must."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from scripts.chaos.history import HEAD, Fault
from scripts.chaos.plan import Planned
from scripts.chaos.trial import BUSY_WORKERS, WORKERS, Trial

T = TypeVar("T")

_NOTICE_SECONDS = 4.0  # by when the store has noticed that a host is silent
# Ray gives up a node after five failed health checks, which take about a minute. TCP's pauses between attempts keep
# doubling, so the checks may go on failing after the mend, for about as long as the cut lasted.
_RAYS_PATIENCE = 25.0
_RAYS_VERDICT_SECONDS = 70.0
_CLIENT_STRIDE = 4  # This spreads a few turns over the roles, and many over all the clients.


def inflict(trial: Trial, planned: Planned, fault: Fault) -> None:
    try:
        _HARMS[planned.kind](trial, planned, fault)
    finally:
        fault.end = min(fault.end, time.monotonic())


def _in_turn(targets: Sequence[T], turn: int) -> T:
    return targets[turn % len(targets)]


# Processes


def _kill_unit(trial: Trial, planned: Planned, fault: Fault) -> None:
    unit = _in_turn(trial.status.units, planned.turn)
    fault.target = unit.id
    trial.kill_server(unit.pid)


def _kill_controller(trial: Trial, planned: Planned, fault: Fault) -> None:
    fault.target = "controller"
    trial.kill_server(trial.status.controller.pid)


def _kill_actors(trial: Trial, planned: Planned, fault: Fault) -> None:
    fault.target = "all"
    for pid in [trial.status.controller.pid, *(unit.pid for unit in trial.status.units)]:
        trial.kill_server(pid)


def _kill_client(trial: Trial, planned: Planned, fault: Fault) -> None:
    fault.target = _in_turn(WORKERS, planned.turn * _CLIENT_STRIDE)
    fault.killed = [fault.target]
    os.kill(trial.worker_pids[fault.target], signal.SIGKILL)
    time.sleep(planned.seconds)
    trial.start_workers(fault.killed)


def _stop_unit(trial: Trial, planned: Planned, fault: Fault) -> None:
    unit = _in_turn(trial.status.units, planned.turn)
    fault.target = unit.id
    _stop(unit.pid, planned.seconds)


def _stop_controller(trial: Trial, planned: Planned, fault: Fault) -> None:
    fault.target = "controller"
    _stop(trial.status.controller.pid, planned.seconds)


def _stop_client(trial: Trial, planned: Planned, fault: Fault) -> None:
    fault.target = _in_turn(WORKERS, planned.turn * _CLIENT_STRIDE)
    _stop(trial.worker_pids[fault.target], planned.seconds)


def _stop(pid: int, seconds: float) -> None:
    os.kill(pid, signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        os.kill(pid, signal.SIGCONT)


def _drain_unit(trial: Trial, planned: Planned, fault: Fault) -> None:
    """The unit is emptied, ended and replaced. That must lose nothing, even with one copy."""
    fault.target = _in_turn(trial.status.units, planned.turn).id
    trial.tqctl("drain", fault.target)
    trial.tqctl("scale", str(trial.unit_count))


# Hosts


def _mortal_hosts(trial: Trial) -> list[str]:
    """The hosts other than the head. The controller's comes first."""
    return sorted("bc", key=lambda name: name != trial.controllers_host)


def _await_calls_elsewhere(trial: Trial, host: str) -> None:
    time.sleep(_NOTICE_SECONDS)
    trial.await_calls([name for name in BUSY_WORKERS if name[-1] != host])


def _kill_host(trial: Trial, planned: Planned, fault: Fault) -> None:
    """A host that is killed returns once calls have resumed. One that is lost stays away until the store is healthy."""
    fault.target = _in_turn(_mortal_hosts(trial), planned.turn)
    fault.hit_controller = fault.target == trial.controllers_host
    fault.killed = [name for name in WORKERS if name[-1] == fault.target]
    for name in fault.killed:
        del trial.worker_pids[name]
    trial.keep_logs()

    fault.start = time.monotonic()
    trial.stage.hosts[fault.target].kill()
    try:
        _await_calls_elsewhere(trial, fault.target)
        time.sleep(planned.seconds)
        if planned.kind == "lose-host":
            trial.await_health(without=fault.target)
    finally:
        fault.end = time.monotonic()
        trial.stage.revive(fault.target)
    trial.start_workers(fault.killed)


def _cut_link(trial: Trial, planned: Planned, fault: Fault) -> None:
    hosts = _mortal_hosts(trial)
    if planned.seconds < _RAYS_PATIENCE:  # A longer cut of the head's link might be the death of all the other nodes.
        hosts.append(HEAD)
    fault.target = _in_turn(hosts, planned.turn)
    _cut(trial, fault, lambda: time.sleep(planned.seconds))


def _cut_controller(trial: Trial, planned: Planned, fault: Fault) -> None:
    """The cut lasts until a successor serves the other hosts. The old controller still has clients on its own."""
    fault.target = _mortal_hosts(trial)[0]

    def wait() -> None:
        _await_calls_elsewhere(trial, fault.target)
        time.sleep(planned.seconds)

    _cut(trial, fault, wait)


def _cut(trial: Trial, fault: Fault, wait: Callable[[], None]) -> None:
    fault.hit_controller = fault.target == trial.controllers_host
    host = trial.stage.hosts[fault.target]
    host.cut()
    try:
        wait()
    finally:
        host.mend()
        fault.end = time.monotonic()
    if fault.end - fault.start > _RAYS_PATIENCE:
        trial.keep_logs()
        time.sleep(max(0.0, fault.start + _RAYS_VERDICT_SECONDS - time.monotonic()))
        trial.stage.replace_node_if_dead(fault.target)


_HARMS = {
    "kill-unit": _kill_unit,
    "kill-controller": _kill_controller,
    "kill-actors": _kill_actors,
    "kill-client": _kill_client,
    "kill-host": _kill_host,
    "lose-host": _kill_host,
    "stop-unit": _stop_unit,
    "stop-controller": _stop_controller,
    "stop-client": _stop_client,
    "cut-link": _cut_link,
    "cut-controller": _cut_controller,
    "drain-unit": _drain_unit,
}
