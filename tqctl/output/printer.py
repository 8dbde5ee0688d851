"""All output. Results go to standard output, as tables or JSON. Messages and progress go to standard error.

A string is only ever text: nothing in it is read as markup, and characters that a terminal would obey are spelled out.
Rich is slow to import, and neither `--help` nor JSON needs it, so each function here imports the part that it uses.
"""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import typer

from tqctl.options import shared

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.progress import ProgressColumn
    from rich.table import Table
    from rich.text import Text

T = TypeVar("T")
Parts = Iterable["RenderableType"]  # what a view gives; a blank line goes between them

COLUMN_GAP = 2
WIDEST_LABEL = 40

_STDOUT = sys.stdout  # as it is before a connection to Ray diverts it
_WIDTH_IN_A_PIPE = 80
_BAR_WIDTH = 20
_LEFT = "<"
_RIGHT = ">"
_SPARK_LEVELS = "▁▂▃▄▅▆▇█"
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_TIME_UNITS = {"d": 24 * 60 * 60, "h": 60 * 60, "min": 60}


# Printing


@functools.cache
def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    if stderr:
        file = None  # Rich then looks up `sys.stderr` each time, and so follows it while Ray's messages are hidden.
        on_terminal = sys.stderr.isatty()
    else:
        file = _STDOUT
        on_terminal = _STDOUT.isatty()
    width = None
    if not on_terminal:
        width = _WIDTH_IN_A_PIPE
    return Console(
        file=file, stderr=stderr, force_terminal=on_terminal, width=width, markup=False, emoji=False, highlight=False
    )


def is_terminal() -> bool:
    return _STDOUT.isatty()


def show(result: T, view: Callable[[T], Parts]) -> None:
    """Prints a result (dataclasses, structs and plain values) as JSON, or else as its view draws it."""
    if shared.wants_json:
        write(_as_json(result) + "\n")
        return
    with console().capture() as capture:
        console().print(page(view(result)), crop=False)
    write("\n".join(line.rstrip() for line in capture.get().split("\n")))


def stream_json(name: str, items: Iterable[object]) -> None:
    """Prints `{name: [items]}`, an item on each line, without holding them all."""
    _STDOUT.write("{" + json.dumps(name) + ": [")
    separator = "\n"
    for item in items:
        _STDOUT.write(separator + json.dumps(item))
        separator = ",\n"
    write("\n]}\n")


def write(output: str) -> None:
    _STDOUT.write(output)
    _STDOUT.flush()


def _as_json(result: object) -> str:
    import msgspec

    loose = json.dumps(msgspec.to_builtins(result, enc_hook=str, str_keys=True))
    strict = json.loads(loose, parse_constant=str)  # JSON has no Infinity or NaN, so they become strings.
    if is_terminal():
        return json.dumps(strict, indent=2)
    return json.dumps(strict)


def page(parts: Parts) -> "RenderableType":
    """Parts with a blank line between them."""
    spaced: list[RenderableType] = []
    for part in parts:
        if spaced:
            spaced.append("")
        if isinstance(part, str):
            part = text(part)
        spaced.append(part)
    return lines(spaced)


# Talking to the person


def say(message: str, style: str = "") -> None:
    """A message for the person, on one line of standard error."""
    console(stderr=True).print(text(message, style), soft_wrap=True)


def can_ask(yes: bool) -> bool:
    """Whether there is a person at a terminal who has not answered already with --yes."""
    return not yes and os.isatty(0) and sys.stderr.isatty()


def confirm(question: str) -> None:
    """Any answer but yes ends the command."""
    typer.confirm(printable(question), abort=True, err=True)


@contextlib.contextmanager
def progress(doing: str, in_bytes: bool = False) -> Iterator[Callable[..., None]]:
    """Shows a bar on a terminal during a block. Gives `update(completed=, total=, advance=, description=)`."""
    if not sys.stderr.isatty():
        yield lambda **_: None
        return
    from rich import progress as bars

    columns: list[ProgressColumn] = [bars.TextColumn("{task.description}", markup=False), bars.BarColumn(_BAR_WIDTH)]
    if in_bytes:
        columns += [bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn()]
    else:
        columns.append(bars.TaskProgressColumn())
    columns.append(bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(doing), total=None)
        yield functools.partial(bar.update, task)


# What views are made of


def printable(value: str) -> str:
    """The text, with each character that is not printable spelled as in a Python string."""
    if value.isprintable():
        return value
    return "".join(map(_printable_character, value))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return repr(character)[1:-1]


def text(value: object, style: str = "") -> "Text":
    """Any value as styled text. None is a dash, and an integer has commas between its thousands."""
    from rich.text import Text

    if isinstance(value, Text):
        return value
    if value is None:
        shown = "-"
    elif type(value) is int:
        shown = f"{value:,}"
    else:
        shown = str(value)
    return Text(printable(shown), style, overflow="fold")


def cut(value: object, width: int) -> "Text":
    shortened = text(value)
    shortened.truncate(width, overflow="ellipsis")
    return shortened


def lines(parts: Parts) -> "RenderableType":
    """Parts with no blank line between them."""
    from rich.console import Group

    return Group(*parts)


def unwrapped(texts: "Iterable[Text]") -> "RenderableType":
    """Lines that stay whole, for grep."""
    from rich.segment import Segments

    return Segments(segment for line in texts for segment in line.render(console(), end="\n"))


def table(headers: "Sequence[str | Text]", rows: Iterable[Sequence[object]]) -> "RenderableType":
    """A header may start with a mark: `>` aligns its column to the right, and both `>` and `<` keep it from wrapping.

    Pass a header that a user chose as `text(header)`, so that its first character is never taken for a mark.
    """
    marks = []
    titles = []
    for header in headers:
        mark = ""
        if isinstance(header, str) and header.startswith((_LEFT, _RIGHT)):
            mark = header[0]
            header = header[1:]
        marks.append(mark)
        titles.append(text(header))

    cells = [list(map(text, row)) for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(titles, *cells)]
    if _total_width(widths) <= console().width:
        return _aligned_table(titles, cells, widths, marks)
    return _wrapping_table(titles, cells, marks)


def _total_width(widths: list[int]) -> int:
    return sum(widths) + COLUMN_GAP * (len(widths) - 1)


def _aligned_table(
    titles: "list[Text]", rows: "list[list[Text]]", widths: list[int], marks: list[str]
) -> "RenderableType":
    """A table in which nothing wraps. Rich's own would take a quarter of a second for each thousand rows."""
    from rich.segment import Segment, Segments

    def line(cells: "list[Text]", style: str = "") -> Iterator[Segment]:
        gap = ""
        for cell, width, mark in zip(cells, widths, marks):
            padding = " " * (width - cell.cell_len)
            padded = cell.plain + padding
            if mark == _RIGHT:
                padded = padding + cell.plain
            yield Segment(gap + padded, console().get_style(style or cell.style or "none"))
            gap = " " * COLUMN_GAP
        yield Segment.line()

    segments = [*line(titles, "bold"), Segment("─" * _total_width(widths)), Segment.line()]
    for row in rows:
        segments.extend(line(row))
    return Segments(segments)


def _wrapping_table(titles: "list[Text]", rows: "list[list[Text]]", marks: list[str]) -> "Table":
    from rich import box
    from rich.table import Table

    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for title, mark in zip(titles, marks):
        if mark == _RIGHT:
            made.add_column(title, justify="right", no_wrap=True, overflow="fold")
        else:
            made.add_column(title, no_wrap=mark == _LEFT, overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made


def facts(pairs: Iterable[tuple[str, object]], indent: int = 0) -> "Table":
    """Labels, each beside its value."""
    from rich.table import Table

    made = Table.grid(padding=(0, COLUMN_GAP))
    made.add_column(style="cyan", overflow="fold", max_width=WIDEST_LABEL)
    made.add_column(overflow="fold")
    for label, value in pairs:
        made.add_row(text(" " * indent + label), text(value))
    return made


# Numbers in words and pictures


def amount(rows: int, nbytes: int) -> str:
    """For example, "3 rows (1.5 KiB)"."""
    return f"{count(rows, 'row')} ({size(nbytes)})"


def size(nbytes: float) -> str:
    for unit in _SIZE_UNITS:
        would_round_to_1024 = nbytes >= 1023.95
        if not would_round_to_1024 or unit == _SIZE_UNITS[-1]:
            break
        nbytes /= 1024
    if unit == "B":
        return f"{nbytes:.0f} B"
    return f"{nbytes:.1f} {unit}"


def duration(seconds: float) -> str:
    """Gives the time in the largest unit of which it has at least two, or in milliseconds if it is under a second."""
    rounds_to_under_a_second = seconds < 0.9995
    if rounds_to_under_a_second:
        return f"{round(seconds * 1000, 2):.3g} ms"
    for unit, length in _TIME_UNITS.items():
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def count(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def percent(part: float, whole: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if not whole:
        return "0%"
    share = 100 * part / whole
    if 0 < share < 100:
        share = min(max(share, 1), 99)
    return f"{share:.0f}%"


def gauge(part: float, whole: float, width: int = 10) -> str:
    """A bar with its percentage. Only all of the whole fills it."""
    filled = 0
    if whole:
        filled = min(round(width * part / whole), width)
        if part < whole:
            filled = min(filled, width - 1)
    return f"{'█' * filled}{'░' * (width - filled)} {percent(part, whole):>4}"


def sparkline(values: Sequence[float]) -> str:
    """A character for each value, as high as its share of the largest. Zero is a space."""
    largest = max(values, default=0)
    top_level = len(_SPARK_LEVELS) - 1
    line = ""
    for value in values:
        if value:
            line += _SPARK_LEVELS[round(value / largest * top_level)]
        else:
            line += " "
    return line
