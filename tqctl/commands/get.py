import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tqctl import safety, target
from tqctl.failures import Code, Failure
from tqctl.options import AllowPickle, Output, Partition, Yes, shared
from tqctl.output import printer

if TYPE_CHECKING:
    from rich.table import Table

    from tqctl.output.preview import Row
    from transfer_queue.client.admin import Reading
    from transfer_queue.codec.batch import Batch
    from transfer_queue.protocol.reports import FieldStatus, PartitionStatus

_SHOWN = 10
_NARROWEST = 22  # for a column whose values are cut


@dataclass
class Exported:
    partition: str
    rows: int
    bytes: int
    file: str


def get(
    partition: Partition,
    key: Annotated[list[str] | None, typer.Option(metavar="K", help="Only this row. Can be repeated.")] = None,
    field: Annotated[list[str] | None, typer.Option(metavar="F", help="Only this field. Can be repeated.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, metavar="N", help=f"At most N rows. A table shows {_SHOWN} by default.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the rows; the extension tells the format.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Let --out replace a file.")] = False,
    task: Annotated[
        str | None, typer.Option(metavar="T", help="Take the rows that are ready for this task, and consume them.")
    ] = None,
    allow_pickle: AllowPickle = False,
    yes: Yes = False,
) -> None:
    """Show or export rows.

    Nothing is consumed without --task. With it, rows count as consumed only once all of them have been written.
    If another client uses that task, it asks first.
    """
    if key and task is not None:
        raise Failure("--task takes whichever rows are ready, so it can't go with --key", "Leave one out.", Code.USAGE)
    is_glance = limit is None and not (out or key) and task is None and shared.output is Output.table
    with target.admin(moves_rows=True, allow_pickle=allow_pickle) as admin, contextlib.ExitStack() as stack:
        total = target.existing(admin, partition).rows
        if task is None:
            reading = admin.read(partition, key or None, field or None, _SHOWN if is_glance else limit)
        else:
            safety.confirm_consuming(admin, partition, task, yes)
            reading = stack.enter_context(admin.consume(partition, task, field or None, limit))
        columns: dict[str, FieldStatus] = {}
        reason = None
        if not reading.rows:
            status = admin.partition(partition)
            columns = {name: status.fields[name] for name in field or status.fields if name in status.fields}
            if task is not None and limit != 0:
                reason = _why_nothing_is_ready(status, task, list(columns))
        if out is None:
            _show(reading, allow_pickle)
        else:
            _export(reading, out, force, allow_pickle, columns)
    if out is not None:
        printer.show(Exported(partition, reading.rows, reading.bytes, str(out)), _exported)
    if reason is not None:
        printer.say(f"Nothing was ready for {task!r}: {reason}.")
    elif task is not None:
        printer.say(f"{task!r} has consumed {printer.count(reading.rows, 'row')}.")
    elif is_glance and reading.rows < total:
        printer.say(f"{reading.rows:,} of {total:,} rows; --limit shows more.", "dim")


def _why_nothing_is_ready(status: "PartitionStatus", task: str, fields: list[str]) -> str:
    progress = status.tasks.get(task)
    if not status.rows or progress is None:
        return "the partition has no rows"
    facts = []
    if progress.consumed:
        facts.append(f"it has already consumed {progress.consumed:,}")
    if progress.leased:
        facts.append(f"it holds a lease on {progress.leased:,} elsewhere")
    if progress.set_aside:
        facts.append(f"it has set {progress.set_aside:,} aside after repeated failures")
    if status.lost:
        facts.append(f"a failed unit has lost {status.lost:,}")
    untaken = progress.ready + progress.waiting
    incomplete = []
    for name in dict.fromkeys([*fields, *progress.fields]):  # a task's sampler may need fields of its own
        having = status.fields[name].rows if name in status.fields else 0
        if untaken and having < status.rows:
            incomplete.append(f"{name!r} is missing from {status.rows - having:,}")
    if incomplete:
        facts.append(f"{', '.join(incomplete)} (--field chooses the fields that a row needs)")
    elif untaken > status.lost:
        facts.append(f"its sampler holds back {untaken - status.lost:,}, as it does the rows of an incomplete group")
    return f"of {printer.count(status.rows, 'row')}, {'; '.join(facts)}"


def _export(reading: "Reading", out: Path, force: bool, allow_pickle: bool, columns: "dict[str, FieldStatus]") -> None:
    from tqctl import formats

    with contextlib.ExitStack() as bar:
        update = bar.enter_context(printer.progress("Reading", in_bytes=True))

        def counted() -> "Iterator[Batch]":
            for batch in reading.batches:
                yield batch
                update(total=reading.bytes, advance=batch.nbytes)
            bar.close()  # the file's form depends on all of the rows, so it is written only now
            bar.enter_context(printer.progress("Writing"))

        formats.write(counted(), out, force=force, allow_pickle=allow_pickle, fields=columns)


def _show(reading: "Reading", allow_pickle: bool) -> None:
    from tqctl import formats
    from tqctl.output import preview

    if shared.output is Output.json:
        printer.stream_json(
            "rows", (row for batch in reading.batches for row in formats.json_rows(batch, allow_pickle))
        )
    else:
        printer.show([row for batch in reading.batches for row in preview.previews(batch, allow_pickle)], _view)


def _view(rows: "list[Row]") -> printer.Parts:
    """A line for each row if there is room, else a block."""
    if not rows:
        yield "No rows."
        return
    # Keys are never cut, since people copy them. The other columns share what room is left.
    key_columns: dict[str, list[str | None]] = {}
    if any(row.key is not None for row in rows):
        key_columns["key"] = [row.key for row in rows]
    names = dict.fromkeys(name for row in rows for name in row.fields)
    columns = [(name, [row.fields.get(name) for row in rows]) for name in names]
    if any(row.tag for row in rows):
        columns.append(("tag", [row.tag or None for row in rows]))

    gaps = 2 * (len(key_columns) + len(columns))
    room = printer.console().width - gaps - sum(_width(name, cells) for name, cells in key_columns.items())
    most = _widest_that_fits([_width(name, cells) for name, cells in columns], room)
    if most is None or not (key_columns or columns):
        yield from map(block, rows)
        return
    headers = [*key_columns, *(name for name, _ in columns)]
    cut_columns = [[printer.cut(cell, most) for cell in cells] for _, cells in columns]
    yield printer.table(list(map(printer.text, headers)), zip(*key_columns.values(), *cut_columns))


def _width(header: str, cells: list[str | None]) -> int:
    return max(printer.text(cell).cell_len for cell in [header, *cells])


def _widest_that_fits(widths: list[int], room: int) -> int | None:
    """The width to which the wider columns must be cut, unless that leaves them too narrow to read."""
    for most in range(room, _NARROWEST - 1, -1):
        if sum(min(width, most) for width in widths) <= room:
            return most
    return None


def block(row: "Row") -> "Table":
    labelled = [("key", row.key)] * (row.key is not None) + [*row.fields.items()] + [("tag", row.tag)] * bool(row.tag)
    room = (
        printer.console().width - 2 - min(40, max((printer.text(label).cell_len for label, _ in labelled), default=0))
    )
    return printer.facts((label, value if value is row.key else printer.cut(value, room)) for label, value in labelled)


def _exported(result: Exported) -> printer.Parts:
    yield f"Wrote {printer.amount(result.rows, result.bytes)} of {result.partition!r} to {result.file}."
