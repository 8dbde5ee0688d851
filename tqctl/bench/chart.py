"""Draws a report for `tqctl bench --plot`, with bars for one workload and with lines for a sweep."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tqctl.bench.choices import Axis, Mode, Placement
from tqctl.bench.results import BenchReport, BenchResult, milliseconds

_GREY = "#555555"
_ORANGE = "#d08a2e"
_BLUE = "#1f6fc4"
_COLOURS = {Mode.RAY_OBJ_STORE: _GREY, Mode.RAY_REMOTE: _ORANGE, Mode.TQ_NORMAL: _BLUE, Mode.TQ_REMOTE: _BLUE}
_AXIS_LABELS = {Axis.SIZES: "rows", Axis.FIELDS: "fields (same tensor bytes)", Axis.CLIENTS: "clients (same rows)"}

# These sizes are in inches.
_WIDTH = 10
_HEIGHT_OF_TITLE_AND_NOTES = 1.2
_HEIGHT_OF_BARS = 2.4
_HEIGHT_OF_LINES = 3.0

_BAR_THICKNESS = 0.6
_ROOM_FOR_LABELS = 1.4  # The axis is this many times as long as the longest bar.


def draw(report: BenchReport, path: Path) -> None:
    """Saves a PNG with a column of panels for each placement, and a row for each axis that was swept."""
    measured = {result.placement for result in report.results}
    placements = [placement for placement in Placement if placement in measured]
    sweeps = report.sweeps
    longest_s = max(result.total_s for result in report.results)

    figure, grid = _empty_figure(len(sweeps), len(placements), report.is_sweep)
    for sweep, panels in zip(sweeps, grid):
        for placement, panel in zip(placements, panels):
            results = [result for result in report.results_of(sweep) if result.placement is placement]
            panel.set_title(placement.value, loc="left", fontsize=11)
            panel.spines[["top", "right"]].set_visible(False)
            if sweep is None:
                _draw_bars(panel, results, longest_s)
            else:
                _draw_lines(panel, results, sweep)
    figure.suptitle(report.title, fontsize=11)
    figure.supxlabel("\n".join(report.notes), fontsize=8, color=_GREY)
    figure.savefig(path, dpi=150, format="png")


def _empty_figure(rows: int, columns: int, is_sweep: bool) -> tuple[Figure, Any]:
    """Returns a figure and its grid of panels."""
    share_y: Any
    if is_sweep:
        row_height = _HEIGHT_OF_LINES
        share_y = "row"
    else:
        row_height = _HEIGHT_OF_BARS
        share_y = False  # Each panel of bars lists its own modes.
    figure = Figure(figsize=(_WIDTH, _HEIGHT_OF_TITLE_AND_NOTES + row_height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, sharex="row", sharey=share_y)


def _draw_bars(panel: Any, results: list[BenchResult], longest_s: float) -> None:
    names = [result.mode.value for result in results]
    colours = [_COLOURS[result.mode] for result in results]
    puts = [milliseconds(result.put_s) for result in results]
    gets = [milliseconds(result.get_s) for result in results]
    labels = [f"{put:,.1f} + {get:,.1f}" for put, get in zip(puts, gets)]

    panel.barh(names, puts, _BAR_THICKNESS, color=colours)
    get_bars = panel.barh(names, gets, _BAR_THICKNESS, left=puts, color=colours, alpha=0.45)
    panel.bar_label(get_bars, labels, padding=4, fontsize=9)
    panel.set_xlim(0, _ROOM_FOR_LABELS * milliseconds(longest_s))
    panel.set_xlabel("ms: put (dark) + get (light); shorter is better")
    panel.invert_yaxis()


def _draw_lines(panel: Any, results: list[BenchResult], sweep: Axis) -> None:
    for mode in dict.fromkeys(result.mode for result in results):
        line = [result for result in results if result.mode is mode]
        positions = [result.workload.along(sweep) for result in line]
        speeds = [result.total_gbps for result in line]
        panel.plot(positions, speeds, "o-", color=_COLOURS[mode], label=mode.value)
    ticks = sorted({result.workload.along(sweep) for result in results})
    panel.set(xscale="log", xlabel=_AXIS_LABELS[sweep], ylabel="Gb/s over put + get")
    panel.set_xticks(ticks, map(str, ticks))
    panel.minorticks_off()
    panel.update_datalim([(ticks[0], 0)])  # This makes the axis of speeds reach down to zero.
    panel.grid(axis="y", alpha=0.3)
    panel.legend(frameon=False, fontsize=9)
