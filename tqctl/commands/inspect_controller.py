from dataclasses import dataclass
from typing import TYPE_CHECKING

from tqctl import target
from tqctl.options import Watch
from tqctl.output import latency, printer

if TYPE_CHECKING:
    from transfer_queue.protocol.reports import ControllerStatus, Status


@dataclass
class Controller:
    controller: "ControllerStatus"
    counters: dict[str, int]
    latency: dict[str, latency.Percentiles]


def controller(watch: Watch = False) -> None:
    """Show the controller, and what it has served since it started."""
    with target.admin() as admin:
        printer.present(lambda: _controller(admin.status()), _view, watch)


def _controller(status: "Status") -> Controller:
    percentiles = {call: latency.percentiles(seen.counts) for call, seen in status.latency.items()}
    return Controller(status.controller, status.counters, percentiles)


def _view(result: Controller) -> printer.Parts:
    from transfer_queue.protocol.endpoint import join_address

    one = result.controller
    yield printer.facts(
        {
            "address": join_address(one.host, one.port),
            "pid": str(one.pid),
            "version": one.version,
            "up for": printer.duration(one.uptime),
            "clients": one.clients,
            "waiting calls": one.parked,
            "refused": one.refused,
            "memory": f"about {printer.size(one.memory)} of {printer.size(one.max_memory or 0)}",
            "journal": printer.size(one.journal_bytes),
            "metrics": f"http://{one.metrics_endpoint}/metrics" if one.metrics_endpoint else "off",
        }.items()
    )
    counts = result.counters.items()
    rows = [[name.replace("_", " "), printer.size(n) if name.startswith("bytes") else n] for name, n in counts]
    yield printer.table(["since it started", ">"], rows)
    yield printer.table(
        ["call", ">count", ">p50", ">p99"], ([c, p.calls, *p.cells()] for c, p in result.latency.items())
    )
