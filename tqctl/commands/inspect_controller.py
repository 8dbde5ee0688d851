"""`tqctl inspect controller`, which shows the controller's process, counters and latencies."""

from dataclasses import dataclass

from tqctl import target
from tqctl.arguments import Watch
from tqctl.output import latency, printer
from tqctl.output.watching import show_or_watch
from transfer_queue.admin import ControllerStatus, Status, join_address


@dataclass
class ControllerReport:
    controller: ControllerStatus
    counters: dict[str, int]
    latency: dict[str, latency.Percentiles]


def controller(watch: Watch = False) -> None:
    """Show the controller, and what it has served since it started."""
    with target.connect() as admin:
        show_or_watch(lambda: _report(admin.status()), _view, watch)


def _report(status: Status) -> ControllerReport:
    percentiles = {call: latency.percentiles(histogram.counts) for call, histogram in status.latency.items()}
    return ControllerReport(status.controller, status.counters, percentiles)


def _view(report: ControllerReport) -> printer.Parts:
    yield printer.facts(_facts(report.controller).items())

    counters = []
    for name, number in report.counters.items():
        shown: object = number
        if name.startswith("bytes"):
            shown = printer.size(number)
        counters.append([name.replace("_", " "), shown])
    yield printer.table(["since it started", ">"], counters)

    calls = [[call, percentiles.calls, *percentiles.for_table()] for call, percentiles in report.latency.items()]
    yield printer.table(["call", ">count", ">p50", ">p99"], calls)


def _facts(status: ControllerStatus) -> dict[str, object]:
    metrics = "off"
    if status.metrics_endpoint:
        metrics = f"http://{status.metrics_endpoint}/metrics"
    return {
        "address": join_address(status.host, status.port),
        "pid": str(status.pid),
        "version": status.version,
        "up for": printer.duration(status.uptime),
        "clients": status.clients,
        "waiting calls": status.parked,
        "refused": status.refused,
        "memory": f"about {printer.size(status.memory)} of {printer.size(status.max_memory or 0)}",
        "journal": printer.size(status.journal_bytes),
        "standby": status.standby or "none",
        "term": status.term,
        "metrics": metrics,
    }
