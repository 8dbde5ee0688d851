"""A report as a picture: bars for one workload, lines for a sweep."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tqctl.bench.choices import Axis, Mode, Placement
from tqctl.bench.results import Report, Result

_COLOURS = {
    Mode.RAY_OBJ_STORE: "#555555",
    Mode.RAY_REMOTE: "#d08a2e",
    Mode.TQ_NORMAL: "#1f6fc4",
    Mode.TQ_REMOTE: "#1f6fc4",
}
_AXIS_LABELS = {Axis.SIZES: "rows", Axis.FIELDS: "fields (same tensor bytes)", Axis.CLIENTS: "clients (same rows)"}


def draw(report: Report, path: Path) -> None:
    placements = [where for where in Placement if any(result.placement is where for result in report.results)]
    sweeps = list(dict.fromkeys(result.sweep for result in report.results))
    figure = Figure(figsize=(10, 1.2 + (3.0 if sweeps[0] else 2.4) * len(sweeps)), layout="constrained")
    grid: Any = figure.subplots(
        len(sweeps), len(placements), squeeze=False, sharex="row", sharey=bool(sweeps[0]) and "row"
    )
    for sweep, panels in zip(sweeps, grid):
        for placement, panel in zip(placements, panels):
            results = [result for result in report.results if (result.sweep, result.placement) == (sweep, placement)]
            panel.set_title(placement.value, loc="left", fontsize=11)
            panel.spines[["top", "right"]].set_visible(False)
            if sweep:
                _lines(panel, results, sweep)
            else:
                _bars(panel, results, max(result.total_s for result in report.results))
    figure.suptitle(report.title, fontsize=11)
    figure.supxlabel("\n".join(report.notes), fontsize=8, color="#555555")
    figure.savefig(path, dpi=150, format="png")


def _bars(panel: Any, results: list[Result], longest: float) -> None:
    names, colours = [result.mode.value for result in results], [_COLOURS[result.mode] for result in results]
    puts, gets = [1e3 * result.put_s for result in results], [1e3 * result.get_s for result in results]
    panel.barh(names, puts, 0.6, color=colours)
    ends = panel.barh(names, gets, 0.6, left=puts, color=colours, alpha=0.45)
    panel.bar_label(ends, [f"{put:,.1f} + {get:,.1f}" for put, get in zip(puts, gets)], padding=4, fontsize=9)
    panel.set(xlim=(0, 1400 * longest), xlabel="ms: put (dark) + get (light); shorter is better")
    panel.invert_yaxis()


def _lines(panel: Any, results: list[Result], sweep: Axis) -> None:
    for mode in dict.fromkeys(result.mode for result in results):
        line = [result for result in results if result.mode is mode]
        speeds = [result.total_gbps for result in line]
        panel.plot(
            [result.workload.along(sweep) for result in line], speeds, "o-", color=_COLOURS[mode], label=mode.value
        )
    ticks = sorted({result.workload.along(sweep) for result in results})
    panel.set(xscale="log", xlabel=_AXIS_LABELS[sweep], ylabel="Gb/s over put + get")
    panel.set_xticks(ticks, map(str, ticks))
    panel.minorticks_off()
    panel.update_datalim([(ticks[0], 0)])
    panel.grid(axis="y", alpha=0.3)
    panel.legend(frameon=False, fontsize=9)
