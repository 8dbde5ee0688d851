"""All output. Results go to standard output, as tables or JSON; messages and progress go to standard error.

A string is only ever text: nothing in it is read as markup, and characters that a terminal would obey are spelled out.
"""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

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
        print(as_json(result, indent=2 if _STDOUT.isatty() else None), file=_STDOUT, flush=True)
    else:
        with console().capture() as page:
            console().print(_page(view(result)))
        print("\n".join(map(str.rstrip, page.get().split("\n"))), end="", file=_STDOUT, flush=True)


def watch(fetch: Callable[[], T], view: Callable[[T], Parts], interval: float = 1.0) -> None:
    """Until interrupted: redraws a terminal, or adds to a pipe, where JSON takes a line each time."""
    if shared.output is Output.json or not _STDOUT.isatty():
        while True:
            show(fetch(), view)
            if shared.output is Output.table:
                print(file=_STDOUT, flush=True)
            time.sleep(interval)
    from rich.live import Live

    with Live(_page(view(fetch())), console=console(), screen=True, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(interval)
            live.update(_page(view(fetch())))


def as_json(result: object, indent: int | None = None) -> str:
    import msgspec

    return json.dumps(msgspec.to_builtins(result, enc_hook=str, str_keys=True), indent=indent)


def _page(parts: Parts) -> "RenderableType":
    from rich.console import Group

    spaced = [item for part in parts for item in ("", text(part) if isinstance(part, str) else part)]
    return Group(*spaced[1:])


def say(message: str, style: str = "") -> None:
    """A message for the person, on one line of standard error."""
    console(stderr=True).print(text(message, style), soft_wrap=True)


def confirm(question: str, yes: bool) -> None:
    """Asks only on a terminal. Any answer but yes ends the command."""
    import typer

    if not yes and sys.stdin.isatty() and sys.stderr.isatty():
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


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """A header that starts with `>` marks a column of numbers: to the right, and never wrapped."""
    from rich import box
    from rich.table import Table

    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        if isinstance(header, str) and header.startswith(">"):
            made.add_column(text(header[1:]), justify="right", no_wrap=True)
        else:
            made.add_column(text(header), overflow="fold")
    for row in rows:
        made.add_row(*map(text, row))
    return made


def facts(pairs: Iterable[tuple[Any, object]]) -> "Table":
    """Labels, each beside its value."""
    from rich.table import Table

    made = Table.grid(padding=(0, 2))
    made.add_column(style="bold", overflow="fold", max_width=56)
    made.add_column(overflow="fold")
    for label, value in pairs:
        made.add_row(text(label), text(value))
    return made


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1023.95 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms"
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


def bar(part: float, whole: float, width: int = 10) -> str:
    filled = min(width, round(width * part / whole)) if whole else 0
    return "█" * filled + "░" * (width - filled)


def sparkline(values: Sequence[float]) -> str:
    top = max(values, default=0)
    return "".join(_LEVELS[round(value / top * 7)] if value else " " for value in values)
