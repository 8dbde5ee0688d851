"""`tqctl doctor`. Each check is a function that gives a `Check`: what it found, and what to do if that is not well."""

import importlib.metadata
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
import typer

from tqctl import target
from tqctl.failures import Code, explain
from tqctl.options import shared
from tqctl.output import printer
from transfer_queue import __version__
from transfer_queue.admin import Admin, NoDeployment, Reach, Status, host_memory
from transfer_queue.errors import TransferQueueError, some

Verdict = Literal["ok", "warning", "failed"]
_VERDICT_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_LIBRARIES = ("ray", "torch", "tensordict", "pyzmq")
_RDMA_DEVICES = Path("/sys/class/infiniband")  # Linux lists RoCE and EFA devices here too.
_LEAST_OPEN_FILES = 4096
_LEAST_FREE_BYTES = 1 << 30
_LEAST_FREE_SHARE = 0.1  # of the host's memory
_NEARLY_FULL = 0.9  # of the bytes at which puts begin to wait


@dataclass
class Check:
    name: str
    verdict: Verdict
    finding: str
    remedy: str | None = None


@dataclass
class Diagnosis:
    ok: bool
    checks: list[Check]


def doctor() -> None:
    """Check the installation and the deployment, and say what to do.

    Exits with 6 if a check fails. Warnings alone, such as for having no deployment, leave it 0.
    """
    checks = [_libraries(), _package(), _open_files(), _free_memory(), _rdma(), *_deployment_checks()]
    diagnosis = Diagnosis(all(check.verdict != "failed" for check in checks), checks)
    printer.show(diagnosis, _view)
    if not diagnosis.ok:
        raise typer.Exit(Code.DEGRADED)


def _view(diagnosis: Diagnosis) -> printer.Parts:
    lines: list[list[object]] = []
    for check in diagnosis.checks:
        lines.append([check.name, printer.text(check.verdict, _VERDICT_STYLES[check.verdict]), check.finding])
        if check.remedy:
            lines.append(["", "", printer.text(f"→ {check.remedy}", "bold")])
    yield printer.table(["<check", "<verdict", "finding"], lines)


# This host


def _installed_version(name: str) -> str | None:
    for distribution in importlib.metadata.distributions(name=name):
        return distribution.version
    return None


def _libraries() -> Check:
    versions = {name: _installed_version(name) for name in _LIBRARIES}
    listed = ", ".join(f"{name} {version or 'is missing'}" for name, version in versions.items())
    finding = f"tqctl {__version__}, {listed}"
    if all(versions.values()):
        return Check("libraries", "ok", finding)
    return Check("libraries", "failed", finding, "Install tqctl again, with its dependencies.")


def _package() -> Check:
    version = _installed_version("TransferQueue")
    if not version:
        return Check("package", "ok", "only tqctl provides transfer_queue")
    finding = f"TransferQueue {version} is installed too, and has the same import name"
    remedy = "Run `pip uninstall TransferQueue tqctl`, then install tqctl again: the two share files."
    return Check("package", "failed", finding, remedy)


def _open_files() -> Check:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return Check("open files", "ok", "no limit")
    finding = f"up to {limit:,} for a process"
    if limit >= _LEAST_OPEN_FILES:
        return Check("open files", "ok", finding)
    return Check("open files", "warning", finding, "Run `ulimit -n 65536` before Ray and your jobs start.")


def _free_memory() -> Check:
    total = host_memory()
    free = min(psutil.virtual_memory().available, total)
    finding = f"{printer.size(free)} of {printer.size(total)} is available here"
    if free >= max(_LEAST_FREE_BYTES, total * _LEAST_FREE_SHARE):
        return Check("memory", "ok", finding)
    remedy = "Free some, or lower backend.SimpleStorage.memory_per_host: Ray kills actors on a node that is full."
    return Check("memory", "warning", finding, remedy)


def _rdma() -> Check:
    devices = sorted(path.name for path in _RDMA_DEVICES.glob("*"))
    if not devices:
        return Check("rdma", "ok", "this host has no RDMA devices")
    return Check("rdma", "ok", f"this host has {', '.join(devices)}; units use RDMA if unit_transport is nixl")


# The deployment


def _deployment_checks() -> list[Check]:
    try:
        with target.connect() as admin:
            return list(_checks_of(admin))
    except NoDeployment as error:
        return [Check("deployment", "warning", str(error), explain(error).hint)]
    except TransferQueueError as error:
        return [Check("deployment", "failed", str(error), explain(error).hint)]


def _checks_of(admin: Admin) -> Iterator[Check]:
    status = admin.status()
    settings = admin.config()
    reach = admin.reach()
    storage = settings["backend"]["SimpleStorage"]
    yield _health(status)
    yield _versions(status)
    yield _units(reach)
    yield _shared_memory(reach, settings["client"]["transport"])
    yield _room(status, storage["high_water"], spills=storage["ssd_offload"]["enabled"])
    yield _refusals(status)


def _health(status: Status) -> Check:
    finding = "; ".join(status.problems) or f"{shared.deployment!r} is healthy"
    if status.healthy:
        return Check("deployment", "ok", finding)
    return Check("deployment", "failed", finding, "Read `tqctl logs`; `tqctl why` lists lost rows.")


def _versions(status: Status) -> Check:
    finding = f"the controller runs {status.controller.version}, and this is {__version__}"
    if status.controller.version == __version__:
        return Check("versions", "ok", finding)
    remedy = "Install one release on every host, then `tqctl checkpoint save`, `down`, `up` and `checkpoint load`."
    return Check("versions", "warning", finding, remedy)


def _units(reach: dict[str, Reach]) -> Check:
    silent = [unit for unit, route in reach.items() if route.seconds is None]
    if silent:
        remedy = "Let this host open TCP connections to any port of theirs, and check that they are not stopped."
        return Check("units", "failed", f"no answer here from {some(silent)}", remedy)
    slowest = max((route.seconds or 0 for route in reach.values()), default=0)
    finding = f"{len(reach):,} of {len(reach):,} answer here, the slowest in {printer.duration(slowest)}"
    return Check("units", "ok", finding)


def _shared_memory(reach: dict[str, Reach], transport: str) -> Check:
    name = "shared memory"
    units_here = [unit for unit, route in reach.items() if route.same_host and route.seconds is not None]
    if not units_here:
        return Check(name, "ok", "no unit is on this host, so rows come over the network")
    if transport != "auto":
        return Check(name, "warning", f"off: client.transport is {transport}", "Set client.transport to auto.")
    not_sharing = [unit for unit in units_here if not reach[unit].shared_memory]
    if not not_sharing:
        return Check(name, "ok", f"in use with {printer.count(len(units_here), 'unit')} here")
    remedy = "It needs Linux."
    if sys.platform == "linux":
        remedy = "Run clients in the units' network namespace."
    return Check(name, "warning", f"not in use with {some(not_sharing)}", remedy)


def _room(status: Status, high_water: float, spills: bool) -> Check:
    used = sum(unit.used for unit in status.units)
    limit = sum(unit.capacity for unit in status.units) * high_water
    at_the_limit = "wait"
    if spills:
        at_the_limit = "spill"
    finding = f"{printer.size(used)} used; new rows {at_the_limit} at {printer.size(limit)}"
    if status.waiting_writers:
        finding += f"; {printer.count(status.waiting_writers, 'put')} waiting"

    has_room = spills or used < _NEARLY_FULL * limit
    if has_room and not status.waiting_writers:
        return Check("room", "ok", finding)
    remedy = "Clear rows that are consumed, raise memory_per_host, or turn ssd_offload on."
    return Check("room", "warning", finding, remedy)


def _refusals(status: Status) -> Check:
    refused = status.controller.refused + sum(unit.refused for unit in status.units)
    finding = f"{refused:,} connections or messages were refused"
    if not refused:
        return Check("refusals", "ok", finding)
    remedy = "`tqctl logs` says why: look for a client with an old token or release, or for a port scanner."
    return Check("refusals", "warning", finding, remedy)
