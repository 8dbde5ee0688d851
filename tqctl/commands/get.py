"""`tqctl get`, which shows rows or writes them to a file, and consumes them if it is given a task."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tqctl import safety, target
from tqctl.arguments import AllowPickle, Keys, Partition, Yes
from tqctl.failures import Code, Failure
from tqctl.options import shared
from tqctl.output import printer, rows
from transfer_queue.admin import Admin, FieldStatus, PartitionStatus, Reading, TaskStatus

if TYPE_CHECKING:
    from transfer_queue.admin import Batch

_GLANCE_ROWS = 10


@dataclass
class Exported:
    partition: str
    rows: int
    bytes: int
    file: str


@dataclass
class _Destination:
    """Where the rows go: to a file if there is one, and otherwise to standard output."""

    file: Path | None
    force: bool
    allow_pickle: bool


def get(
    partition: Partition,
    keys: Keys = None,
    fields: Annotated[
        list[str] | None, typer.Option("--field", metavar="F", help="Only this field. Can be repeated.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, metavar="N", help=f"At most N rows. A table shows {_GLANCE_ROWS} by default.")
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
    if keys and task is not None:
        raise Failure("--task takes whichever rows are ready, so it can't go with --key", "Leave one out.", Code.USAGE)
    destination = _Destination(out, force, allow_pickle)
    with target.connect(moves_rows=True, allow_pickle=allow_pickle) as admin:
        if task is None:
            _read(admin, partition, keys or None, fields or None, limit, destination)
        else:
            target.existing_partition(admin, partition)
            safety.confirm_consuming(admin.clients(), partition, task, yes)
            _consume(admin, partition, task, fields or None, limit, destination)


def _read(
    admin: Admin,
    partition: str,
    keys: list[str] | None,
    fields: list[str] | None,
    limit: int | None,
    destination: _Destination,
) -> None:
    total = target.existing_partition(admin, partition).rows
    is_table = destination.file is None and not shared.wants_json
    is_glance = is_table and limit is None and keys is None
    if is_glance:
        limit = _GLANCE_ROWS

    reading = admin.read(partition, keys, fields, limit)
    empty_fields = {}
    if not reading.rows:
        empty_fields = _chosen_fields(admin.partition(partition), fields)
    _deliver(reading, destination, empty_fields)
    _report_export(partition, reading, destination)
    if is_glance and reading.rows < total:
        printer.say(f"{reading.rows:,} of {total:,} rows; --limit shows more.", "dim")


def _consume(
    admin: Admin, partition: str, task: str, fields: list[str] | None, limit: int | None, destination: _Destination
) -> None:
    with admin.consume(partition, task, fields, limit) as reading:
        outcome = f"{task!r} has consumed {printer.count(reading.rows, 'row')}."
        empty_fields = {}
        if not reading.rows:
            status = admin.partition(partition)
            empty_fields = _chosen_fields(status, fields)
            if limit != 0:
                outcome = f"Nothing was ready for {task!r}: {_why_nothing_is_ready(status, task, list(empty_fields))}."
        _deliver(reading, destination, empty_fields)
    # The rows count as consumed only now that the block has ended.
    _report_export(partition, reading, destination)
    printer.say(outcome)


def _chosen_fields(status: PartitionStatus, names: list[str] | None) -> dict[str, FieldStatus]:
    return {name: status.fields[name] for name in names or status.fields if name in status.fields}


def _why_nothing_is_ready(status: PartitionStatus, task: str, fields: list[str]) -> str:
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
        facts.append(f"the store has lost {status.lost:,}")
    facts += _why_rows_are_untaken(status, progress, fields)
    return f"of {printer.count(status.rows, 'row')}, {'; '.join(facts)}"


def _why_rows_are_untaken(status: PartitionStatus, progress: TaskStatus, fields: list[str]) -> list[str]:
    untaken = progress.ready + progress.waiting
    if not untaken:
        return []
    incomplete = []
    for name in dict.fromkeys([*fields, *progress.fields]):  # A task's sampler may need fields of its own.
        lacking = status.rows
        if name in status.fields:
            lacking -= status.fields[name].rows
        if lacking > 0:
            incomplete.append(f"{name!r} is missing from {lacking:,}")
    if incomplete:
        return [f"{', '.join(incomplete)} (--field chooses the fields that a row needs)"]
    if untaken > status.lost:
        return [f"its sampler holds back {untaken - status.lost:,}, as it does the rows of an incomplete group"]
    return []


def _deliver(reading: Reading, destination: _Destination, empty_fields: dict[str, FieldStatus]) -> None:
    """If there are no rows, a file gets `empty_fields` as its columns."""
    # These need numpy, which completing the partition's name must not wait for.
    from tqctl import formats
    from tqctl.output.preview import previews

    allow_pickle = destination.allow_pickle
    if destination.file is not None:
        with contextlib.ExitStack() as bars:
            batches = _with_progress(reading, bars)
            formats.write(
                batches, destination.file, force=destination.force, allow_pickle=allow_pickle, fields=empty_fields
            )
    elif shared.wants_json:
        json_rows = (row for batch in reading.batches for row in formats.json_rows(batch, allow_pickle))
        printer.stream_json("rows", json_rows)
    else:
        shown = [row for batch in reading.batches for row in previews(batch, allow_pickle)]
        printer.show(shown, rows.view)


def _with_progress(reading: Reading, bars: contextlib.ExitStack) -> "Iterator[Batch]":
    """Shows a bar while the batches are read, and then another that lasts until `bars` is closed.

    A file's form depends on all of its rows, so it is written only after the last has been read.
    """
    update = bars.enter_context(printer.progress("Reading", in_bytes=True))
    for batch in reading.batches:
        yield batch
        update(total=reading.bytes, advance=batch.nbytes)
    bars.close()
    bars.enter_context(printer.progress("Writing"))


def _report_export(partition: str, reading: Reading, destination: _Destination) -> None:
    if destination.file is not None:
        printer.show(Exported(partition, reading.rows, reading.bytes, str(destination.file)), _export_view)


def _export_view(result: Exported) -> printer.Parts:
    yield f"Wrote {printer.amount(result.rows, result.bytes)} of {result.partition!r} to {result.file}."
