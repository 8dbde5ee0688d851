import heapq
import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from tqctl import target
from tqctl.commands.inspect_units import state_of
from tqctl.commands.status import headline, warnings
from tqctl.output import latency, printer

if TYPE_CHECKING:
    from transfer_queue.client.admin import Admin
    from transfer_queue.protocol.reports import Status

_HISTORY = 20
_MOST_BACKLOGS = 100


@dataclass
class Backlog:
    partition: str
    task: str
    rows: int


@dataclass
class Frame:
    status: "Status"
    per_second: dict[str, float]  # since the frame before
    history: dict[str, list[float]]
    latency: dict[str, latency.Percentiles]
    backlogs: list[Backlog]  # the longest


def top(
    interval: Annotated[float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="Between frames.")] = 1.0,
    frames: Annotated[int | None, typer.Option("--frames", "-n", min=1, metavar="N", help="Stop after N.")] = None,
) -> None:
    """Watch rates, latency, backlogs and memory, live.

    Press q to leave. In a pipe, frames follow each other.
    """
    with target.admin() as admin:
        meter = _Meter(admin)
        time.sleep(min(interval, 0.5))  # a rate needs two readings
        printer.watch(meter.read, _view, interval, frames)


class _Meter:
    def __init__(self, admin: "Admin") -> None:
        self._admin, self._last, self._then = admin, admin.status(), time.monotonic()
        self._history: deque[dict[str, float]] = deque(maxlen=_HISTORY)

    def read(self) -> Frame:
        last, status, now = self._last, self._admin.status(), time.monotonic()
        # A controller that has restarted counts from zero.
        rates = {name: max(0, n - last.counters[name]) / (now - self._then) for name, n in status.counters.items()}
        percentiles = {
            call: latency.percentiles([max(0, new - old) for new, old in zip(seen.counts, last.latency[call].counts)])
            for call, seen in status.latency.items()
        }
        self._last, self._then = status, now
        self._history.append(rates)
        history = {name: [past[name] for past in self._history] for name in rates}
        backlogs = (Backlog(p.partition, *backlog) for p in self._admin.partitions() for backlog in p.backlog.items())
        longest = heapq.nlargest(
            _MOST_BACKLOGS, (backlog for backlog in backlogs if backlog.rows), key=lambda backlog: backlog.rows
        )
        return Frame(status, rates, history, percentiles, longest)


def _view(frame: Frame) -> printer.Parts:
    status, notes = frame.status, warnings(frame.status)
    yield printer.lines([headline(status), *[printer.facts(notes)] * bool(notes)])
    yield printer.table(
        ["<", ">rows/s", ">bytes/s", ">p50", ">p99", "<trend"],
        [_rate(frame, "put", "put"), _rate(frame, "taken"), _rate(frame, "read", "get"), _rate(frame, "cleared")],
    )
    room = max(4, printer.console().height - 15 - len(notes))
    units = sorted(status.units, key=lambda unit: (unit.alive, -unit.used))[
        : max(room // 2, room - len(frame.backlogs))
    ]
    yield printer.table(
        [_of("unit", len(units), len(status.units)), "host", "state", ">used", ">spilled", "<memory"],
        (
            [
                u.id,
                u.host,
                state_of(u),
                printer.size(u.used),
                printer.size(u.spilled),
                printer.gauge(u.used, u.capacity),
            ]
            for u in sorted(units, key=lambda unit: (len(unit.id), unit.id))
        ),
    )
    if backlogs := frame.backlogs[: room - len(units)]:
        rows = ([printer.cut(b.partition, 32), printer.cut(b.task, 24), b.rows] for b in backlogs)
        yield printer.table(["partition", "task", ">backlog"], rows)


def _of(noun: str, shown: int, total: int) -> str:
    return noun if shown == total else f"{noun} ({shown} of {total})"


def _rate(frame: Frame, what: str, call: str | None = None) -> list[object]:
    rows = f"{frame.per_second[f'rows_{what}']:>9,.0f}"
    moved = (
        [f"{printer.size(frame.per_second[f'bytes_{what}']):>10}", *frame.latency[call].cells()] if call else [""] * 3
    )
    return [what, rows, *moved, printer.sparkline(frame.history[f"rows_{what}"])]
