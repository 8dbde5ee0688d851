import json
import re
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from tqctl import safety, target
from tqctl.failures import Code, Failure
from tqctl.options import Partition, Yes
from tqctl.output import printer

_COMPARISON = re.compile(r"\s*([^=!<>]*[^=!<>\s])\s*(==|!=|<=|>=|=|<|>)\s*([^=<>\s].*?)\s*", re.DOTALL)
_HINT = """Write status=done, 'version<7' or '{"version": {"in": [3, 4]}}'."""


@dataclass
class Cleared:
    partition: str
    rows: int
    bytes: int
    dry_run: bool


def clear(
    partition: Partition,
    key: Annotated[list[str] | None, typer.Option(metavar="K", help="Only this row. Can be repeated.")] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEST", help="Only rows whose tags pass: status=done, 'version<7', or JSON. Can be repeated."
        ),
    ] = None,
    lost: Annotated[bool, typer.Option("--lost", help="Only rows that were lost with a unit.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the rows, and remove none.")] = False,
    yes: Yes = False,
) -> None:
    """Remove rows, or a whole partition."""
    keys, tests = key or None, parse_where(where) if where else None
    with target.admin(moves_rows=True) as admin:
        target.existing(admin, partition)
        if not dry_run:
            due = admin.clear(partition, keys, tests, dry_run=True, lost=lost)
            question = f"Remove {printer.amount(due.rows, due.bytes)} from {partition!r}?"
            safety.confirm_change(admin, question, yes, due.rows)
        amount = admin.clear(partition, keys, tests, dry_run, lost)
    printer.show(Cleared(partition, amount.rows, amount.bytes, dry_run), _view)
    if keys and not (tests or lost) and (absent := len(set(keys)) - amount.rows):
        printer.say(f"{absent:,} of the keys {'was' if absent == 1 else 'were'} not there.", "yellow")


def parse_where(texts: list[str]) -> dict[str, dict[str, Any]]:
    """All of the tests together, as the store takes them."""
    where: dict[str, dict[str, Any]] = {}
    for text in texts:
        for key, wanted in _parse(text).items():
            tests = wanted if isinstance(wanted, dict) else {"==": wanted}
            if twice := tests.keys() & where.setdefault(key, {}):
                raise Failure(f"--where tests {key!r} with {twice.pop()} twice", _HINT, Code.USAGE)
            where[key] |= tests
    return where


def _parse(text: str) -> dict[str, Any]:
    if text.lstrip().startswith("{"):
        if isinstance(tests := _value(text), dict) and tests:
            return tests
    elif match := _COMPARISON.fullmatch(text):
        return {match[1]: {"==" if match[2] == "=" else match[2]: _value(match[3])}}
    raise Failure(f"--where {text!r} is not a test of tags", _HINT, Code.USAGE)


def _value(text: str) -> Any:
    """JSON if it is that, so `7` is a number while `007` and `done` are text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _view(result: Cleared) -> printer.Parts:
    verb = "Would remove" if result.dry_run else "Removed"
    yield f"{verb} {printer.amount(result.rows, result.bytes)} from {result.partition!r}."
