"""Shows a report in the terminal, as tables with a few lines of explanation."""

from collections.abc import Iterable, Iterator
from typing import Any

from tqctl.bench.choices import Axis
from tqctl.bench.results import BaselineChange, BenchReport, BenchResult, milliseconds
from tqctl.output import printer

_NOUNS = {Axis.SIZES: "rows", Axis.FIELDS: "fields", Axis.CLIENTS: "clients"}


def view(report: BenchReport) -> Iterator[Any]:
    """Yields the parts of the report, for `printer.show`."""
    yield printer.text(report.title, "bold")
    for sweep in report.sweeps:
        yield _timings_table(report.results_of(sweep), sweep)
    if not report.is_sweep:
        verdicts = [_verdict(result) for result in report.results if result.speedup]
        if verdicts:
            yield _paragraph(verdicts)
        yield _paragraph(_first_rounds(report.results))
    if report.changes:
        yield _changes_table(report)
    yield _paragraph([*_method(report), *report.notes], "dim")


def _paragraph(lines: Iterable[str], style: str = "") -> Any:
    from rich.console import Group

    return Group(*[printer.text(line, style) for line in lines])


def _timings_table(results: list[BenchResult], sweep: Axis | None) -> Any:
    if sweep is not None:
        results = sorted(results, key=lambda result: result.workload.along(sweep))
    show_speedups = any(result.speedup for result in results)
    rows = [_timings_row(result, show_speedups) for result in results]
    headings = list(rows[0])
    return printer.table(headings, [list(row.values()) for row in rows])


def _timings_row(result: BenchResult, show_speedups: bool) -> dict[str, str]:
    """Returns the row's cells by their headings. A heading that starts with ">" is aligned to the right."""
    row = {}
    if result.sweep is not None:
        row[f">{_NOUNS[result.sweep]}"] = f"{result.workload.along(result.sweep):,}"
    row["mode"] = result.mode.value
    row["placement"] = result.placement.value
    row[">put ms"] = _figure(milliseconds(result.put_s))
    row[">get ms"] = _figure(milliseconds(result.get_s))
    if result.sweep is None:
        row[">put Gb/s"] = _figure(result.put_gbps)
        row[">get Gb/s"] = _figure(result.get_gbps)
    else:
        row[">Gb/s"] = _figure(result.total_gbps)
    row[">spread"] = f"±{result.spread:.0%}"
    if result.speedup:
        row[">vs Ray"] = f"{result.speedup:.2f}×"
    elif show_speedups:
        row[">vs Ray"] = ""
    return row


def _figure(value: float) -> str:
    """Rounds to about three digits: 1,234 or 12.3 or 1.23."""
    if value >= 100:
        return f"{value:,.0f}"
    if value >= 10:
        return f"{value:.1f}"
    return f"{value:.2f}"


def _verdict(result: BenchResult) -> str:
    assert result.speedup is not None and result.against is not None
    store_ms = milliseconds(result.total_s)
    ray_ms = store_ms * result.speedup
    return (
        f"{result.placement.value}: {result.mode.value} takes {_figure(store_ms)} ms; "
        f"Ray's best, {result.against.value}, {_figure(ray_ms)} ms."
    )


def _first_rounds(results: list[BenchResult]) -> Iterator[str]:
    heading = "First round, put + get in ms"
    ray_results = [result for result in results if result.mode.is_ray]
    if len(ray_results) > 1:
        heading += " (later Ray rows inherit warm pages)"
    yield heading

    times_by_placement: dict[str, list[str]] = {}
    for result in results:
        time = f"{result.mode.value} {_figure(milliseconds(result.first_round_s))}"
        times_by_placement.setdefault(result.placement.value, []).append(time)
    for placement, times in times_by_placement.items():
        yield f"{placement}: {', '.join(times)}"


def _changes_table(report: BenchReport) -> Any:
    rows = [_changes_row(change, result.sweep) for change, result in zip(report.changes, report.results)]
    return printer.table(["against the baseline", ">put time", ">get time", ""], rows)


def _changes_row(change: BaselineChange, sweep: Axis | None) -> list[Any]:
    label = f"{change.mode.value}, {change.placement.value}"
    if sweep is not None:
        label += f", {_NOUNS[sweep]} {change.workload.along(sweep)}"
    verdict: Any = "ok"
    if change.regressed:
        verdict = printer.text("regressed", "bold red")
    return [label, f"{change.put_percent:+,.0f}%", f"{change.get_percent:+,.0f}%", verdict]


def _method(report: BenchReport) -> Iterator[str]:
    """Yields the lines that say how the figures were measured, and how to read them."""
    checked = "NOT VERIFIED"
    if all(result.verified for result in report.results):
        checked = "verified"
    repeats = printer.count(report.repeats, "repeat")
    warm_ups = printer.count(report.warm_ups, "warm-up")
    yield f"{_sizes_moved(report.results)}, {checked}. Medians of {repeats} after {warm_ups}."
    yield "Spread is half the range of put + get."
    if any(result.speedup for result in report.results):
        yield "vs Ray is the better Ray mode's put + get over this one's: above 1 beats Ray."

    routes = [f"{result.mode.value} by {result.transport}" for result in report.results if not result.mode.is_ray]
    if routes:
        yield f"Transport: {', '.join(dict.fromkeys(routes))}."
    environment = [f"{name} {value}" for name, value in report.environment.items()]
    yield f"Environment: {', '.join(environment)}."


def _sizes_moved(results: list[BenchResult]) -> str:
    smallest = printer.size(min(result.bytes for result in results))
    largest = printer.size(max(result.bytes for result in results))
    if smallest == largest:
        return smallest
    return f"{smallest} to {largest}"
