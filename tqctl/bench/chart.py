"""Draws a report for `tqctl bench --plot`, with bars for one workload and with lines for a sweep."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tqctl.bench import wording
from tqctl.bench.choices import Axis, Mode, Placement
from tqctl.bench.results import BenchReport, BenchResult, milliseconds

_GREY = "#555555"
_ORANGE = "#d08a2e"
_BLUE = "#1f6fc4"
_GREEN = "#2a9d78"
_COLOURS = {Mode.RAY_OBJ_STORE: _GREY, Mode.RAY_REMOTE: _ORANGE, Mode.TQ_NORMAL: _BLUE, Mode.TQ_REMOTE: _GREEN}
_AXIS_LABELS = {Axis.SIZES: "rows", Axis.FIELDS: "fields (same tensor bytes)", Axis.CLIENTS: "clients (same rows)"}

# These sizes are in inches.
_WIDTH = 10
_HEIGHT_OF_TITLE = 0.8
_HEIGHT_OF_A_NOTE = 0.14
_HEIGHT_OF_BARS = 2.4
_HEIGHT_OF_LINES = 3.0

_BAR_THICKNESS = 0.6
_ROOM_FOR_LABELS = 1.5  # The axis is this many times as long as the longest bar.


def draw(report: BenchReport, path: Path) -> None:
    """Saves a PNG with a column of panels for each placement, and a row for each axis that was swept."""
    measured = {result.placement for result in report.results}
    placements = [placement for placement in Placement if placement in measured]
    sweeps = report.sweeps
    longest_s = max(result.total_s for result in report.results)

    most_bars = max(sum(result.placement is placement for result in report.results) for placement in placements)
    notes = [*report.notes, wording.provenance(report)]
    if not report.is_sweep and any(result.noisy for result in report.results):
        notes.insert(0, wording.NOISY)

    figure, grid = _empty_figure(len(sweeps), len(placements), len(notes), report.is_sweep)
    for sweep, panels in zip(sweeps, grid):
        for placement, panel in zip(placements, panels):
            results = [result for result in report.results_of(sweep) if result.placement is placement]
            panel.set_title(placement.value, loc="left", fontsize=11)
            panel.spines[["top", "right"]].set_visible(False)
            if sweep is None:
                _draw_bars(panel, results, longest_s, most_bars)
            else:
                _draw_lines(panel, results, sweep)
    figure.suptitle(report.title, fontsize=11)
    figure.supxlabel("\n".join(notes), fontsize=8, color=_GREY)
    figure.savefig(path, dpi=150, format="png")


def _empty_figure(rows: int, columns: int, notes: int, is_sweep: bool) -> tuple[Figure, Any]:
    """Returns a figure and its grid of panels."""
    share_y: Any
    if is_sweep:
        row_height = _HEIGHT_OF_LINES
        share_y = "row"
    else:
        row_height = _HEIGHT_OF_BARS
        share_y = False  # Each panel of bars lists its own modes.
    height = _HEIGHT_OF_TITLE + row_height * rows + _HEIGHT_OF_A_NOTE * notes
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, sharex="row", sharey=share_y)


def _draw_bars(panel: Any, results: list[BenchResult], longest_s: float, most_bars: int) -> None:
    names = [_name_of(result) for result in results]
    colours = [_COLOURS[result.mode] for result in results]
    puts = [milliseconds(result.put_s) for result in results]
    gets = [milliseconds(result.get_s) for result in results]
    labels = [_label_of(result) for result in results]

    panel.barh(names, puts, _BAR_THICKNESS, color=colours)
    get_bars = panel.barh(names, gets, _BAR_THICKNESS, left=puts, color=colours, alpha=0.45)
    panel.bar_label(get_bars, labels, padding=4, fontsize=9)
    panel.set_xlim(0, _ROOM_FOR_LABELS * milliseconds(longest_s))
    panel.set_xlabel("ms: put (dark) + get (light); shorter is better")
    panel.set_ylim(most_bars - 0.5, -0.5)  # The first bar is at the top, and bars are as thick in every panel.


def _name_of(result: BenchResult) -> str:
    if result.mode.is_ray:
        return result.mode.value
    copies = f"{result.copies} copies"
    if result.copies == 1:
        copies = "1 copy"
    return f"{result.mode.value}\n{result.transport}, {copies}"


def _label_of(result: BenchResult) -> str:
    times = f"{milliseconds(result.put_s):,.1f} + {milliseconds(result.get_s):,.1f}"
    if result.against is None:
        return times
    return f"{times}\n{wording.ratio(result)} vs {result.against.value}"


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
