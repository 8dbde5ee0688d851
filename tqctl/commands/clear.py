"""`tqctl clear`, which removes rows, and the parsing of its `--where` tests."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from tqctl import safety, target
from tqctl.arguments import Keys, Partition, Yes
from tqctl.failures import Code, Failure
from tqctl.output import printer

_COMPARISON = re.compile(
    r"""
    \s* (?P<name> [^=!<>]* [^=!<>\s] )
    \s* (?P<operator> == | != | <= | >= | = | < | > )
    \s* (?P<value> [^=<>\s] .*? ) \s*
    """,
    re.DOTALL | re.VERBOSE,
)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_WHERE_HINT = """Write status=done, 'version<7' or '{"version": {"in": [3, 4]}}'."""


@dataclass
class ClearResult:
    partition: str
    rows: int
    bytes: int
    dry_run: bool


def clear(
    partition: Partition,
    keys: Keys = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEST", help="Only rows whose tags pass: status=done, 'version<7', or JSON. Can be repeated."
        ),
    ] = None,
    lost: Annotated[bool, typer.Option("--lost", help="Only rows that were lost.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the rows, and remove none.")] = False,
    yes: Yes = False,
) -> None:
    """Remove rows, or a whole partition."""
    keys = keys or None
    tests = None
    if where:
        tests = _parse_where(where)

    with target.connect(moves_rows=True) as admin:
        target.existing_partition(admin, partition)
        if not dry_run:
            due = admin.clear(partition, keys, tests, dry_run=True, lost=lost)
            question = f"Remove {printer.amount(due.rows, due.bytes)} from {partition!r}?"
            safety.confirm_change(admin.clients(), question, yes, due.rows)
        amount = admin.clear(partition, keys, tests, dry_run=dry_run, lost=lost)
    printer.show(ClearResult(partition, amount.rows, amount.bytes, dry_run), _view)

    # With a test or --lost, a key that was left may simply not have matched.
    if keys and not tests and not lost:
        _warn_of_absent_keys(len(set(keys)) - amount.rows)


def _warn_of_absent_keys(absent: int) -> None:
    if absent == 1:
        printer.say("1 of the keys was not there.", "yellow")
    elif absent:
        printer.say(f"{absent:,} of the keys were not there.", "yellow")


def _parse_where(options: list[str]) -> dict[str, dict[str, Any]]:
    """Joins the tests as the store takes them: ["a>1", "a<5"] becomes `{"a": {">": 1, "<": 5}}`."""
    where: dict[str, dict[str, Any]] = {}
    for option in options:
        for name, tests in _parse_test(option).items():
            if not isinstance(tests, dict):
                tests = {"==": tests}
            earlier = where.setdefault(name, {})
            repeated = tests.keys() & earlier.keys()
            if repeated:
                raise Failure(f"--where tests {name!r} with {repeated.pop()} twice", _WHERE_HINT, Code.USAGE)
            earlier.update(tests)
    return where


def _parse_test(option: str) -> dict[str, Any]:
    """Reads one `--where`, which is a JSON object or a comparison."""
    if option.lstrip().startswith("{"):
        tests = _parse_value(option)
        if isinstance(tests, dict) and tests:
            return tests
    else:
        comparison = _COMPARISON.fullmatch(option)
        if comparison:
            operator = comparison["operator"]
            if operator == "=":
                operator = "=="
            return {comparison["name"]: {operator: _parse_value(comparison["value"])}}
    raise Failure(f"--where {option!r} is not a test of tags", _WHERE_HINT, Code.USAGE)


def _parse_value(text: str) -> Any:
    """Reads the text as JSON if it is that, so `7` is a number while `007` and `done` are text."""
    if text in _PYTHON_CONSTANTS:
        return _PYTHON_CONSTANTS[text]
    try:
        return json.loads(text)
    except ValueError:
        return text


def _view(result: ClearResult) -> printer.Parts:
    verb = "Removed"
    if result.dry_run:
        verb = "Would remove"
    yield f"{verb} {printer.amount(result.rows, result.bytes)} from {result.partition!r}."
