"""Writes a report for `-o markdown`, to paste into a page or a pull request."""

from collections.abc import Iterable

from tqctl.bench import wording
from tqctl.bench.results import BenchReport
from tqctl.bench.wording import Row
from tqctl.output import printer


def as_markdown(report: BenchReport) -> str:
    blocks = [f"**{report.title}**"]
    for sweep in report.sweeps:
        blocks.append(_table(wording.timings(report, sweep)))
    if report.changes:
        blocks.append(_table(wording.changes(report)))

    sentences = list(wording.method(report))
    if not report.is_sweep:
        sentences = wording.verdicts(report) + sentences
    blocks.append("\n".join(f"- {printer.printable(sentence)}" for sentence in sentences))
    return "\n\n".join(blocks) + "\n"


def _table(rows: list[Row]) -> str:
    headings = list(rows[0])
    lines = [_line(heading.removeprefix(">") for heading in headings), _line(map(_rule, headings))]
    lines += [_line(row.values()) for row in rows]
    return "\n".join(lines)


def _rule(heading: str) -> str:
    if heading.startswith(">"):
        return "---:"
    return "---"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
