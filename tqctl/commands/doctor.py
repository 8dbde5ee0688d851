import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import typer

from tqctl import target
from tqctl.failures import Code, Failure, explain
from tqctl.output import printer
from transfer_queue import __version__
from transfer_queue.errors import TransferQueueError, some

if TYPE_CHECKING:
    from transfer_queue.client.admin import Admin, Reach
    from transfer_queue.protocol.reports import Status

Verdict = Literal["ok", "warning", "failed"]
_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_LIBRARIES = ("ray", "torch", "tensordict", "pyzmq")
_LEAST_FILES = 4096
_LEAST_MEMORY = 1 << 30


@dataclass
class Check:
    name: str
    verdict: Verdict
    finding: str
    remedy: str | None = None


@dataclass
class Report:
    ok: bool
    checks: list[Check]


def doctor() -> None:
    """Check the installation and the deployment, and say what to do.

    Exits with 6 if a check fails. Warnings alone, such as for having no deployment, leave it 0.
    """
    checks = [_libraries(), _clash(), _open_files(), _free_memory(), *_deployment()]
    report = Report(all(check.verdict != "failed" for check in checks), checks)
    printer.show(report, _view)
    if not report.ok:
        raise typer.Exit(Code.DEGRADED)


def _check(name: str, passes: object, finding: str, remedy: str, otherwise: Verdict = "warning") -> Check:
    return Check(name, "ok", finding) if passes else Check(name, otherwise, finding, remedy)


def _installed(name: str) -> str | None:
    import importlib.metadata

    return next((found.version for found in importlib.metadata.distributions(name=name)), None)


def _libraries() -> Check:
    versions = {name: _installed(name) for name in _LIBRARIES}
    finding = ", ".join(f"{name} {version or 'is missing'}" for name, version in versions.items())
    remedy = "Install tqctl again, with its dependencies."
    return _check("libraries", all(versions.values()), f"tqctl {__version__}, {finding}", remedy, "failed")


def _clash() -> Check:
    version = _installed("TransferQueue")
    finding = f"TransferQueue {version} is installed too, and has the same import name"
    remedy = "Run `pip uninstall TransferQueue tqctl`, then install tqctl again: the two share files."
    return _check(
        "package", not version, finding if version else "only tqctl provides transfer_queue", remedy, "failed"
    )


def _open_files() -> Check:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    enough = limit == resource.RLIM_INFINITY or limit >= _LEAST_FILES
    finding = "no limit" if limit == resource.RLIM_INFINITY else f"up to {limit:,} for a process"
    return _check("open files", enough, finding, "Run `ulimit -n 65536` before Ray and your jobs start.")


def _free_memory() -> Check:
    import psutil

    from transfer_queue.cluster.services import host_memory

    total = host_memory()
    free = min(psutil.virtual_memory().available, total)
    finding = f"{printer.size(free)} of {printer.size(total)} is available here"
    remedy = "Free some, or lower backend.SimpleStorage.memory_per_host: Ray kills actors on a node that is full."
    return _check("memory", free >= max(_LEAST_MEMORY, total / 10), finding, remedy)


def _deployment() -> Iterator[Check]:
    try:
        found = target.find()
        with target.admin(found) as admin:
            yield from _serving(found.name, admin)
    except (Failure, TransferQueueError) as error:
        failure = explain(error)
        yield Check(
            "deployment", "warning" if isinstance(error, target.NotRunning) else "failed", str(failure), failure.hint
        )


def _serving(name: str, admin: "Admin") -> Iterator[Check]:
    status, config, reach = admin.status(), admin.config(), admin.reach()
    finding, remedy = (
        "; ".join(status.problems) or f"{name!r} is healthy",
        "Read `tqctl logs`; `tqctl why` lists lost rows.",
    )
    yield _check("deployment", status.healthy, finding, remedy, "failed")
    theirs = status.controller.version
    remedy = "Install one release on every host, then `tqctl checkpoint save`, `down`, `up` and `checkpoint load`."
    yield _check("versions", theirs == __version__, f"the controller runs {theirs}, and this is {__version__}", remedy)
    yield _reachable(reach)
    yield _shared_memory(reach, config["client"]["transport"])
    storage = config["backend"]["SimpleStorage"]
    yield _room(status, storage["high_water"], storage["ssd_offload"]["enabled"])
    refused = status.controller.refused + sum(unit.refused for unit in status.units)
    remedy = "`tqctl logs` says why: look for a client with an old token or release, or for a port scanner."
    yield _check("refusals", not refused, f"{refused:,} connections or messages were refused", remedy)


def _reachable(reach: "dict[str, Reach]") -> Check:
    if silent := [unit for unit, way in reach.items() if way.seconds is None]:
        remedy = "Let this host open TCP connections to any port of theirs, and check that they are not stopped."
        return Check("units", "failed", f"no answer here from {some(silent)}", remedy)
    slowest = printer.duration(max((way.seconds or 0 for way in reach.values()), default=0))
    return Check("units", "ok", f"{len(reach):,} of {len(reach):,} answer here, the slowest in {slowest}")


def _shared_memory(reach: "dict[str, Reach]", transport: str) -> Check:
    near = {unit: way.shared_memory for unit, way in reach.items() if way.same_host and way.seconds is not None}
    if not near:
        return Check("shared memory", "ok", "no unit is on this host, so rows come over the network")
    if transport != "auto":
        return Check(
            "shared memory", "warning", f"off: client.transport is {transport}", "Set client.transport to auto."
        )
    without = [unit for unit, shares in near.items() if not shares]
    finding = f"not in use with {some(without)}" if without else f"in use with {printer.count(len(near), 'unit')} here"
    remedy = "Run clients in the units' network namespace." if sys.platform == "linux" else "It needs Linux."
    return _check("shared memory", not without, finding, remedy)


def _room(status: "Status", high_water: float, spills: bool) -> Check:
    used, limit = sum(unit.used for unit in status.units), sum(unit.capacity for unit in status.units) * high_water
    finding = f"{printer.size(used)} used; new rows {'spill' if spills else 'wait'} at {printer.size(limit)}"
    finding += f"; {printer.count(status.waiting_writers, 'put')} waiting" * bool(status.waiting_writers)
    remedy = "Clear rows that are consumed, raise memory_per_host, or turn ssd_offload on."
    return _check("room", not status.waiting_writers and (spills or used < 0.9 * limit), finding, remedy)


def _view(report: Report) -> printer.Parts:
    rows: list[list[object]] = []
    for check in report.checks:
        rows.append([check.name, printer.text(check.verdict, _STYLES[check.verdict]), check.finding])
        rows += [["", "", printer.text(f"→ {check.remedy}", "bold")]] * bool(check.remedy)
    yield printer.table(["<check", "<verdict", "finding"], rows)
