"""A report as tables."""

from collections.abc import Callable, Iterator
from typing import Any

from tqctl.bench.choices import Axis
from tqctl.bench.results import Change, Report, Result
from tqctl.output import printer

_NOUNS = {Axis.SIZES: "rows", Axis.FIELDS: "fields", Axis.CLIENTS: "clients"}


def view(report: Report) -> Iterator[Any]:
    from rich.console import Group

    yield printer.text(report.title, "bold")
    for sweep in dict.fromkeys(result.sweep for result in report.results):
        yield _timings([result for result in report.results if result.sweep is sweep], sweep)
    verdicts = [_verdict(result) for result in report.results if result.speedup and not result.sweep]
    if verdicts:
        yield Group(*map(printer.text, verdicts))
    if not any(result.sweep for result in report.results):
        yield Group(*map(printer.text, _first_rounds(report.results)))
    if report.changes:
        yield _changes(report.changes, report.results)
    yield Group(*(printer.text(line, "dim") for line in [*_method(report), *report.notes]))


def _timings(results: list[Result], sweep: Axis | None) -> Any:
    columns: dict[str, Callable[[Result], str]] = {}
    if sweep:
        results = sorted(results, key=lambda result: result.workload.along(sweep))
        columns[f">{_NOUNS[sweep]}"] = lambda result: f"{result.workload.along(sweep):,}"
    columns["mode"] = lambda result: result.mode.value
    columns["placement"] = lambda result: result.placement.value
    columns[">put ms"] = lambda result: _figure(1e3 * result.put_s)
    columns[">get ms"] = lambda result: _figure(1e3 * result.get_s)
    if sweep:
        columns[">Gb/s"] = lambda result: _figure(result.total_gbps)
    else:
        columns[">put Gb/s"] = lambda result: _figure(result.put_gbps)
        columns[">get Gb/s"] = lambda result: _figure(result.get_gbps)
    columns[">spread"] = lambda result: f"±{result.spread:.0%}"
    if any(result.speedup for result in results):
        columns[">vs Ray"] = lambda result: f"{result.speedup:.2f}×" if result.speedup else ""
    return printer.table(list(columns), ([cell(result) for cell in columns.values()] for result in results))


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _verdict(result: Result) -> str:
    assert result.speedup and result.against
    ours, theirs = _figure(1e3 * result.total_s), _figure(1e3 * result.total_s * result.speedup)
    rival = f"Ray's best, {result.against.value}, {theirs} ms"
    return f"{result.placement.value}: {result.mode.value} takes {ours} ms; {rival}."


def _first_rounds(results: list[Result]) -> Iterator[str]:
    shared = sum(result.mode.is_ray for result in results) > 1
    yield "First round, put + get in ms" + " (later Ray rows inherit warm pages)" * shared
    for placement in dict.fromkeys(result.placement for result in results):
        times = [f"{each.mode.value} {_figure(1e3 * each.first_s)}" for each in results if each.placement is placement]
        yield f"{placement.value}: {', '.join(times)}"


def _changes(changes: list[Change], results: list[Result]) -> Any:
    rows = [
        [
            f"{change.mode.value}, {change.placement.value}"
            + (f", {_NOUNS[result.sweep]} {result.workload.along(result.sweep)}" if result.sweep else ""),
            f"{change.put_percent:+,.0f}%",
            f"{change.get_percent:+,.0f}%",
            printer.text("regressed", "bold red") if change.regressed else "ok",
        ]
        for change, result in zip(changes, results)
    ]
    return printer.table(["against the baseline", ">put time", ">get time", ""], rows)


def _method(report: Report) -> Iterator[str]:
    sizes = sorted(result.bytes for result in report.results)
    moved = " to ".join(dict.fromkeys(map(printer.size, (sizes[0], sizes[-1]))))
    checked = "verified" if all(result.verified for result in report.results) else "NOT VERIFIED"
    repeats, warm_ups = printer.count(report.repeats, "repeat"), printer.count(report.warm_ups, "warm-up")
    yield f"{moved}, {checked}. Medians of {repeats} after {warm_ups}."
    yield "Spread is half the range of put + get."
    if any(result.speedup for result in report.results):
        yield "vs Ray is the better Ray mode's put + get over this one's: above 1 beats Ray."
    if routes := {f"{each.mode.value} by {each.transport}": None for each in report.results if not each.mode.is_ray}:
        yield f"Transport: {', '.join(routes)}."
    yield f"Environment: {', '.join(f'{name} {value}' for name, value in report.environment.items())}."
