import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import typer

from tqctl import target
from tqctl.failures import Code, Failure
from tqctl.output import printer
from transfer_queue.errors import some

_STAMP = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+) (\w+) (.*)")
_STYLES = {"WARNING": "yellow", "ERROR": "red", "CRITICAL": "red"}


@dataclass(frozen=True)
class Line:
    time: str  # by its host's clock
    source: str
    level: str
    message: str


@dataclass
class Logs:
    lines: list[Line]


def logs(
    source: Annotated[
        str | None, typer.Argument(metavar="SOURCE", help="'controller' or a unit. By default, all.")
    ] = None,
    tail: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the last N lines.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on showing new lines, until Ctrl-C.")] = False,
) -> None:
    """Show the logs of the controller and the units."""
    with target.admin() as admin:
        found = admin.logs()
        if source not in (None, *found):
            raise Failure(f"no log is named {source!r}", f"Choose one of {some(list(found), 10)}.", Code.NOT_FOUND)
        for name in found:
            if found[name] is None and source in (None, name):
                printer.say(f"{name} does not answer, so its log is left out.", "yellow")
        lines = _merged(found, source)
        printer.show(Logs(lines if tail is None else lines[max(0, len(lines) - tail) :]), _view)
        seen = set(lines)
        while follow:
            time.sleep(1)
            if new := [line for line in _merged(admin.logs(), source) if line not in seen]:
                seen.update(new)
                printer.show(Logs(new), _view)


def _merged(found: dict[str, list[str] | None], only: str | None) -> list[Line]:
    lines = [line for name, texts in found.items() if only in (None, name) for line in _parsed(name, texts or [])]
    return sorted(lines, key=lambda line: line.time)


def _parsed(source: str, texts: list[str]) -> Iterator[Line]:
    stamp = level = ""
    for message in texts:
        if match := _STAMP.fullmatch(message):  # a traceback's lines take the time of their first
            stamp, level, message = match.groups()
        yield Line(stamp, source, level, message)


def _view(result: Logs) -> printer.Parts:
    if result.lines:
        yield printer.unwrapped(
            printer.text(f"{line.time[:19]} {line.source:<10} {line.message}", _STYLES.get(line.level, ""))
            for line in result.lines
        )
