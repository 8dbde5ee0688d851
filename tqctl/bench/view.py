"""Shows a report in the terminal, as tables with a few lines of explanation."""

from collections.abc import Iterable, Iterator
from typing import Any

from tqctl.bench import wording
from tqctl.bench.results import BenchReport
from tqctl.bench.wording import Row
from tqctl.output import printer

# A narrow terminal loses these columns, in this order. They can all be worked out from the times.
_SPARE_COLUMNS = [(">put Gb/s", ">get Gb/s"), (">Gb/s",)]


def view(report: BenchReport) -> Iterator[Any]:
    """Yields the parts of the report, for `printer.show`."""
    yield printer.text(report.title, "bold")
    for sweep in report.sweeps:
        yield _timings_table(wording.timings(report, sweep))
    if not report.is_sweep:
        verdicts = wording.verdicts(report)
        if verdicts:
            yield _paragraph(verdicts)
        yield _paragraph(wording.first_rounds(report.results))
    if report.changes:
        yield _changes_table(wording.changes(report))
    yield _paragraph(wording.method(report), "dim")


def _paragraph(lines: Iterable[str], style: str = "") -> Any:
    return printer.lines([printer.text(line, style) for line in lines])


def _timings_table(rows: list[Row]) -> Any:
    headings = list(rows[0])
    for spare in _SPARE_COLUMNS:
        if _width(headings, rows) > printer.console().width:
            headings = [heading for heading in headings if heading not in spare]
    return printer.table(headings, [[row[heading] for heading in headings] for row in rows])


def _width(headings: list[str], rows: list[Row]) -> int:
    width = printer.COLUMN_GAP * (len(headings) - 1)
    for heading in headings:
        cells = [heading.removeprefix(">"), *[row[heading] for row in rows]]
        width += max(map(len, cells))
    return width


def _changes_table(rows: list[Row]) -> Any:
    return printer.table(list(rows[0]), [list(map(_highlighted, row.values())) for row in rows])


def _highlighted(cell: str) -> Any:
    if cell == "regressed":
        return printer.text(cell, "bold red")
    return cell
