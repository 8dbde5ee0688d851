"""`tqctl top`, a live view of the rates at which the controller's totals grow."""

import heapq
import time
from collections import deque
from dataclasses import dataclass
from typing import Annotated

import typer

from tqctl import target
from tqctl.output import health, latency, printer, watching
from transfer_queue.admin import Admin, Status, UnitStatus

_FRAMES_OF_HISTORY = 20
_MOST_BACKLOGS = 100
_FIRST_READING_SECONDS = 0.5
_FIXED_LINES = 15  # of a frame: the headline, the rates, the other tables' headers and the blank lines
_LEAST_LISTED_LINES = 4  # for units and backlogs together, however low the terminal is
_WIDEST_PARTITION = 32
_WIDEST_TASK = 24


@dataclass
class Backlog:
    partition: str
    task: str
    rows: int


@dataclass
class TopFrame:
    status: Status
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
    with target.connect() as admin:
        meter = _RateMeter(admin)
        time.sleep(min(interval, _FIRST_READING_SECONDS))  # A rate needs two readings.
        watching.watch(meter.read, _view, interval, frames)


class _RateMeter:
    """Makes each frame from the difference between two readings of the status."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._last = admin.status()
        self._last_time = time.monotonic()
        self._past_rates: deque[dict[str, float]] = deque(maxlen=_FRAMES_OF_HISTORY)

    def read(self) -> TopFrame:
        status = self._admin.status()
        now = time.monotonic()

        rates = {}
        for name, total in status.counters.items():
            rates[name] = _growth(self._last.counters[name], total) / (now - self._last_time)
        percentiles = {}
        for call, histogram in status.latency.items():
            recent_counts = list(map(_growth, self._last.latency[call].counts, histogram.counts))
            percentiles[call] = latency.percentiles(recent_counts)

        self._last = status
        self._last_time = now
        self._past_rates.append(rates)
        history = {}
        for name in rates:
            history[name] = [past[name] for past in self._past_rates]
        return TopFrame(status, rates, history, percentiles, self._longest_backlogs())

    def _longest_backlogs(self) -> list[Backlog]:
        backlogs = []
        for summary in self._admin.partitions():
            for task, rows in summary.backlog.items():
                if rows:
                    backlogs.append(Backlog(summary.partition, task, rows))
        return heapq.nlargest(_MOST_BACKLOGS, backlogs, key=lambda backlog: backlog.rows)


def _growth(before: int, after: int) -> int:
    """It is never negative, although a controller that has restarted counts from zero again."""
    return max(0, after - before)


def _view(frame: TopFrame) -> printer.Parts:
    warnings = health.warnings(frame.status)
    if warnings:
        yield printer.lines([health.headline(frame.status), printer.facts(warnings)])
    else:
        yield health.headline(frame.status)

    rates = [
        _rate_line(frame, "put", call="put"),
        _rate_line(frame, "taken"),
        _rate_line(frame, "read", call="get"),
        _rate_line(frame, "cleared"),
    ]
    yield printer.table(["<", ">rows/s", ">bytes/s", ">p50", ">p99", "<trend"], rates)

    # Units and backlogs share the lines that are left. The units get half, and any that the backlogs don't need.
    free_lines = max(_LEAST_LISTED_LINES, printer.console().height - _FIXED_LINES - len(warnings))
    units = _units_to_show(frame.status.units, max(free_lines // 2, free_lines - len(frame.backlogs)))
    header = "unit"
    if len(units) < len(frame.status.units):
        header += f" ({len(units)} of {len(frame.status.units)})"
    yield printer.table([header, "host", "state", ">used", ">spilled", "<memory"], map(_unit_line, units))

    backlogs = frame.backlogs[: free_lines - len(units)]
    if backlogs:
        yield printer.table(["partition", "task", ">backlog"], map(_backlog_line, backlogs))


def _units_to_show(units: list[UnitStatus], most: int) -> list[UnitStatus]:
    """Chooses the silent units and then the fullest, and orders them by number, with unit-9 before unit-10."""
    worst_first = sorted(units, key=lambda unit: (unit.alive, -unit.used))
    return sorted(worst_first[:most], key=lambda unit: (len(unit.id), unit.id))


def _rate_line(frame: TopFrame, event: str, call: str | None = None) -> list[object]:
    """Only an event that has a `call` moves bytes and has a latency. The padding keeps the columns from jumping."""
    rows_per_second = frame.per_second[f"rows_{event}"]
    bytes_and_latency: list[str | None] = ["", "", ""]
    if call:
        bytes_per_second = printer.size(frame.per_second[f"bytes_{event}"])
        bytes_and_latency = [f"{bytes_per_second:>10}", *frame.latency[call].for_table()]
    trend = printer.sparkline(frame.history[f"rows_{event}"])
    return [event, f"{rows_per_second:>9,.0f}", *bytes_and_latency, trend]


def _unit_line(unit: UnitStatus) -> list[object]:
    memory = printer.gauge(unit.used, unit.capacity)
    return [unit.id, unit.host, health.state_of(unit), printer.size(unit.used), printer.size(unit.spilled), memory]


def _backlog_line(backlog: Backlog) -> list[object]:
    return [printer.cut(backlog.partition, _WIDEST_PARTITION), printer.cut(backlog.task, _WIDEST_TASK), backlog.rows]
