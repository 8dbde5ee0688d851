"""Puts a report into cells and sentences, which the terminal and Markdown both show."""

from collections.abc import Iterator

from tqctl.bench.choices import Axis
from tqctl.bench.results import BaselineChange, BenchReport, BenchResult, milliseconds
from tqctl.output import printer

Row = dict[str, str]  # A row's cells, by their headings. A heading that starts with ">" is aligned to the right.

NOISY = "A ratio with ? means little: its repeats were too few, or varied too much."

_MOST_TIMES_IN_A_LINE = 3
_NOUNS = {Axis.SIZES: "rows", Axis.FIELDS: "fields", Axis.CLIENTS: "clients"}


def timings(report: BenchReport, sweep: Axis | None) -> list[Row]:
    """Returns a row for each result along this axis. A column with nothing in it is left out."""
    results = report.results_of(sweep)
    if sweep is not None:
        results = sorted(results, key=lambda result: result.workload.along(sweep))
    rows = [_timings_row(result) for result in results]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return [{heading: row[heading] for heading in headings} for row in rows]


def _timings_row(result: BenchResult) -> Row:
    row = {}
    if result.sweep is not None:
        row[f">{_NOUNS[result.sweep]}"] = f"{result.workload.along(result.sweep):,}"
    row["mode"] = result.mode.value
    row["placement"] = result.placement.value
    row["via"] = ""
    row[">copies"] = ""
    if not result.mode.is_ray:
        row["via"] = result.transport
        row[">copies"] = str(result.copies)
    row[">put ms"] = _figure(milliseconds(result.put_s))
    row[">get ms"] = _figure(milliseconds(result.get_s))
    row[">put Gb/s"] = _figure(result.put_gbps)
    row[">get Gb/s"] = _figure(result.get_gbps)
    row[">Gb/s"] = _figure(result.total_gbps)
    row[">spread"] = f"±{result.spread:.0%}"
    row[">vs Ray"] = ratio(result)
    return row


def ratio(result: BenchResult) -> str:
    if result.speedup is None:
        return ""
    if result.noisy:
        return f"{result.speedup:.2f}×?"
    return f"{result.speedup:.2f}×"


def _figure(value: float) -> str:
    """Rounds to about three digits: 1,234 or 12.3 or 1.23."""
    if value >= 100:
        return f"{value:,.0f}"
    if value >= 10:
        return f"{value:.1f}"
    return f"{value:.2f}"


def verdicts(report: BenchReport) -> list[str]:
    return [_verdict(result) for result in report.results if result.speedup]


def _verdict(result: BenchResult) -> str:
    assert result.speedup is not None and result.against is not None
    store_ms = milliseconds(result.total_s)
    ray_ms = store_ms * result.speedup
    return (
        f"{result.placement.value}: {result.mode.value} takes {_figure(store_ms)} ms; "
        f"{result.against.value}, {_figure(ray_ms)} ms."
    )


def first_rounds(results: list[BenchResult]) -> Iterator[str]:
    heading = "First round, put + get in ms"
    ray_results = [result for result in results if result.mode.is_ray]
    if len(ray_results) > 1:
        heading += " (later Ray rows inherit warm pages)"
    yield heading

    for placement in dict.fromkeys(result.placement for result in results):
        placed = [result for result in results if result.placement is placement]
        times = [f"{result.mode.value} {_figure(milliseconds(result.first_round_s))}" for result in placed]
        if len(times) > _MOST_TIMES_IN_A_LINE:
            half = len(times) // 2
            yield f"{placement.value}: {', '.join(times[:half])}"
            times = times[half:]
        yield f"{placement.value}: {', '.join(times)}"


def changes(report: BenchReport) -> list[Row]:
    return [_changes_row(change) for change in report.changes]


def _changes_row(change: BaselineChange) -> Row:
    label = f"{change.mode.value}, {change.placement.value}"
    if change.sweep is not None:
        label += f", {_NOUNS[change.sweep]} {change.workload.along(change.sweep)}"
    verdict = "ok"
    if change.regressed:
        verdict = "regressed"
    return {
        "against the baseline": label,
        ">put time": f"{change.put_percent:+,.0f}%",
        ">get time": f"{change.get_percent:+,.0f}%",
        "": verdict,
    }


def method(report: BenchReport) -> Iterator[str]:
    """Yields the lines that say how the figures were measured, and how to read them."""
    checked = "NOT VERIFIED"
    if all(result.verified for result in report.results):
        checked = "verified"
    repeats = printer.count(report.repeats, "repeat")
    warm_ups = printer.count(report.warm_ups, "warm-up")
    yield f"{_sizes_moved(report.results)}, {checked}. Medians of {repeats} after {warm_ups}."
    yield "Gb/s is the size over put + get. Spread is half the range of put + get."
    if any(result.speedup for result in report.results):
        yield "vs Ray is Ray's put + get on the same trip over this one's: above 1 beats Ray."
    if any(result.noisy for result in report.results):
        yield NOISY
    yield from report.notes

    if report.settings:
        settings = [f"{name}={value}" for name, value in report.settings.items()]
        yield f"Store settings: {', '.join(settings)}."
    yield provenance(report)
    environment = [f"{name} {value}" for name, value in report.environment.items()]
    yield f"Environment: {', '.join(environment)}."


def provenance(report: BenchReport) -> str:
    day, _, _ = str(report.date).partition("T")
    return f"Measured on {day}, on {report.host} ({report.cpu})."


def _sizes_moved(results: list[BenchResult]) -> str:
    smallest = printer.size(min(result.bytes for result in results))
    largest = printer.size(max(result.bytes for result in results))
    if smallest == largest:
        return smallest
    return f"{smallest} to {largest}"
