"""`tqctl logs`, which merges the logs of the controller and the units by time."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import typer

from tqctl import target
from tqctl.failures import Code, Failure
from tqctl.output import printer
from transfer_queue.admin import Admin
from transfer_queue.errors import some

_STAMPED_LINE = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+) (\w+) (.*)")  # the time, the level and the message
_LEVEL_STYLES = {"WARNING": "yellow", "ERROR": "red", "CRITICAL": "red"}
_FOLLOW_SECONDS = 1.0
_MOST_SOURCES_NAMED = 10


@dataclass(frozen=True)
class LogLine:
    time: str  # by its host's clock
    source: str
    level: str
    message: str


@dataclass
class LogLines:
    lines: list[LogLine]


def logs(
    source: Annotated[
        str | None, typer.Argument(metavar="SOURCE", help="'controller' or a unit. By default, all.")
    ] = None,
    tail: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the last N lines.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on showing new lines, until Ctrl-C.")] = False,
) -> None:
    """Show the logs of the controller and the units."""
    with target.connect() as admin:
        by_source = admin.logs()
        _check_sources(by_source, source)
        lines = _merged(by_source, source)
        first_shown = 0
        if tail is not None:
            first_shown = max(0, len(lines) - tail)
        printer.show(LogLines(lines[first_shown:]), _view)
        if follow:
            _follow(admin, source, seen=set(lines))


def _check_sources(by_source: dict[str, list[str] | None], chosen: str | None) -> None:
    if chosen is not None and chosen not in by_source:
        hint = f"Choose one of {some(list(by_source), _MOST_SOURCES_NAMED)}."
        raise Failure(f"no log is named {chosen!r}", hint, Code.NOT_FOUND)
    for source, texts in by_source.items():
        if texts is None and chosen in (None, source):
            printer.say(f"{source} does not answer, so its log is left out.", "yellow")


def _follow(admin: Admin, chosen: str | None, seen: set[LogLine]) -> None:
    while True:
        time.sleep(_FOLLOW_SECONDS)
        new_lines = [line for line in _merged(admin.logs(), chosen) if line not in seen]
        if new_lines:
            seen.update(new_lines)
            printer.show(LogLines(new_lines), _view)


def _merged(by_source: dict[str, list[str] | None], chosen: str | None) -> list[LogLine]:
    lines: list[LogLine] = []
    for source, texts in by_source.items():
        if texts and chosen in (None, source):
            lines.extend(_parsed(source, texts))
    return sorted(lines, key=lambda line: line.time)


def _parsed(source: str, texts: list[str]) -> Iterator[LogLine]:
    """A line with no time, such as one of a traceback, takes the time and the level of the line before it."""
    stamp = ""
    level = ""
    for message in texts:
        stamped = _STAMPED_LINE.fullmatch(message)
        if stamped:
            stamp, level, message = stamped.groups()
        yield LogLine(stamp, source, level, message)


def _view(result: LogLines) -> printer.Parts:
    texts = []
    for line in result.lines:
        to_the_second = line.time.partition(",")[0]
        style = _LEVEL_STYLES.get(line.level, "")
        texts.append(printer.text(f"{to_the_second} {line.source:<10} {line.message}", style))
    if texts:
        yield printer.unwrapped(texts)
