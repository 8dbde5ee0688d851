"""All output. Results go to standard output, as tables or JSON; messages and progress go to standard error.

A string is only ever text: nothing in it is read as markup, and characters that a terminal would obey are spelled out.
"""

import contextlib
import functools
import itertools
import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from tqctl.options import Output, shared

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table
    from rich.text import Text

T = TypeVar("T")
Parts = Iterable["RenderableType"]  # what a view gives; a blank line goes between them

_STDOUT = sys.stdout  # as it is before a connection to Ray diverts it
_LEVELS = "▁▂▃▄▅▆▇█"


@functools.cache
def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    on_terminal = (sys.stderr if stderr else _STDOUT).isatty()
    file, width = None if stderr else _STDOUT, None if on_terminal else 80
    return Console(
        file=file, stderr=stderr, force_terminal=on_terminal, width=width, markup=False, emoji=False, highlight=False
    )


def show(result: T, view: Callable[[T], Parts]) -> None:
    """Prints a result (dataclasses, structs and plain values) as JSON, or else as its view draws it."""
    if shared.output is Output.json:
        _write(as_json(result, indent=2 if _STDOUT.isatty() else None) + "\n")
    else:
        with console().capture() as page:
            console().print(_page(view(result)), crop=False)
        _write("\n".join(map(str.rstrip, page.get().split("\n"))))


def stream_json(name: str, items: Iterable[object]) -> None:
    """Prints `{name: [items]}`, an item on each line, without holding them all."""
    _STDOUT.write(f"{{{json.dumps(name)}: [")
    for number, item in enumerate(items):
        _STDOUT.write(f"{',' * bool(number)}\n{json.dumps(item)}")
    _write("\n]}\n")


def present(fetch: Callable[[], T], view: Callable[[T], Parts], watching: bool) -> T:
    """Shows a result once, or watches it. Gives the last one."""
    if watching:
        return watch(fetch, view)
    show(result := fetch(), view)
    return result


def watch(fetch: Callable[[], T], view: Callable[[T], Parts], interval: float = 1.0, frames: int | None = None) -> T:
    """Redraws a terminal until q is pressed. In a pipe, or for a number of frames, each follows the one before."""
    if frames is None and shared.output is Output.table and _STDOUT.isatty():
        return _watch_screen(fetch, view, interval)
    for frame in itertools.count(1):
        show(result := fetch(), view)
        if frame == frames:
            break
        _write("\n" * (shared.output is Output.table))
        time.sleep(interval)
    return result


def _watch_screen(fetch: Callable[[], T], view: Callable[[T], Parts], interval: float) -> T:
    from rich.live import Live

    result = fetch()
    with _keyboard() as keyboard, Live(console=console(), screen=True, auto_refresh=False) as live:
        while True:
            live.update(_page(view(result)), refresh=True)
            if select.select(keyboard, [], [], interval)[0] and os.read(keyboard[0], 64)[:1] in b"qQ":
                return result
            result = fetch()


@contextlib.contextmanager
def _keyboard() -> Iterator[list[int]]:
    """The descriptor from which single keys can be read, if there is one."""
    import termios
    import tty

    if not os.isatty(0):
        yield []
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _write(output: str) -> None:
    _STDOUT.write(output)
    _STDOUT.flush()


def as_json(result: object, indent: int | None = None) -> str:
    import msgspec

    loose = json.dumps(msgspec.to_builtins(result, enc_hook=str, str_keys=True))
    return json.dumps(json.loads(loose, parse_constant=str), indent=indent)  # JSON has no Infinity or NaN


def _page(parts: Parts) -> "RenderableType":
    spaced = [item for part in parts for item in ("", text(part) if isinstance(part, str) else part)]
    return lines(spaced[1:])


def say(message: str, style: str = "") -> None:
    """A message for the person, on one line of standard error."""
    console(stderr=True).print(text(message, style), soft_wrap=True)


def can_ask(yes: bool) -> bool:
    return not yes and os.isatty(0) and sys.stderr.isatty()


def confirm(question: str) -> None:
    """Any answer but yes ends the command."""
    import typer

    typer.confirm(printable(question), abort=True, err=True)


@contextlib.contextmanager
def progress(doing: str, in_bytes: bool = False) -> Iterator[Callable[..., None]]:
    """A bar on a terminal, gone afterwards. Gives `update(completed=, total=, advance=, description=)`."""
    if not sys.stderr.isatty():
        yield lambda **_: None
        return
    from rich import progress as p

    amount = [p.DownloadColumn(binary_units=True), p.TransferSpeedColumn()] if in_bytes else [p.TaskProgressColumn()]
    columns = [p.TextColumn("{task.description}", markup=False), p.BarColumn(20), *amount, p.TimeElapsedColumn()]
    with p.Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield functools.partial(bar.update, bar.add_task(printable(doing), total=None))


# What views are made of


def printable(value: str) -> str:
    return value if value.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in value)


def text(value: object, style: str = "") -> "Text":
    from rich.text import Text

    if isinstance(value, Text):
        return value
    shown = "-" if value is None else f"{value:,}" if type(value) is int else str(value)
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
    """A column whose header starts with `>` (to the right) or `<` is never wrapped. Pass a user's header as `text`."""
    from rich import box
    from rich.table import Table

    marks = [header[0] if isinstance(header, str) and header.startswith((">", "<")) else "" for header in headers]
    titles = [text(header[1:] if mark else header) for header, mark in zip(headers, marks)]
    cells = [list(map(text, row)) for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(titles, *cells)]
    if sum(widths) + 2 * (len(widths) - 1) <= console().width:
        return _aligned(titles, cells, widths, marks)
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for title, mark in zip(titles, marks):
        made.add_column(title, justify="right" if mark == ">" else "left", no_wrap=bool(mark), overflow="fold")
    for row in cells:
        made.add_row(*row)
    return made


def _aligned(titles: "list[Text]", rows: "list[list[Text]]", widths: list[int], marks: list[str]) -> "RenderableType":
    """A table in which nothing wraps. Rich's own would take a quarter of a second for each thousand rows."""
    from rich.segment import Segment, Segments

    def line(cells: "list[Text]", style: str = "") -> Iterator[Segment]:
        for number, (cell, width, mark) in enumerate(zip(cells, widths, marks)):
            gap = " " * (width - cell.cell_len)
            padded = "  " * bool(number) + (gap + cell.plain if mark == ">" else cell.plain + gap)
            yield Segment(padded, console().get_style(style or cell.style or "none"))
        yield Segment.line()

    rule = Segment("─" * (sum(widths) + 2 * (len(widths) - 1)))
    return Segments([*line(titles, "bold"), rule, Segment.line(), *itertools.chain(*map(line, rows))])


def facts(pairs: Iterable[tuple[str, object]], indent: int = 0) -> "Table":
    """Labels, each beside its value."""
    from rich.table import Table

    made = Table.grid(padding=(0, 2))
    made.add_column(style="cyan", overflow="fold", max_width=40)
    made.add_column(overflow="fold")
    for label, value in pairs:
        made.add_row(text(" " * indent + label), text(value))
    return made


def amount(rows: int, nbytes: int) -> str:
    return f"{count(rows, 'row')} ({size(nbytes)})"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1023.95 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{round(seconds * 1000, 2):.3g} ms"
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def percent(part: float, whole: float) -> str:
    """Only all is 100%, and only none is 0%."""
    share = 100 * part / whole if whole else 0
    return f"{min(max(share, 1), 99) if 0 < share < 100 else share:.0f}%"


def gauge(part: float, whole: float, width: int = 10) -> str:
    filled = min(width - (part < whole), round(width * part / whole)) if whole else 0
    return f"{'█' * filled}{'░' * (width - filled)} {percent(part, whole):>4}"


def sparkline(values: Sequence[float]) -> str:
    top = max(values, default=0)
    return "".join(_LEVELS[round(value / top * 7)] if value else " " for value in values)
