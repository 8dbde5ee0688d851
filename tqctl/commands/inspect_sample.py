"""`tqctl inspect sample`, which shows one row."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from tqctl import target
from tqctl.arguments import AllowPickle, Partition, Watch
from tqctl.options import shared
from tqctl.output import printer, rows
from tqctl.output.watching import show_or_watch
from transfer_queue.admin import Admin, SampleStatus
from transfer_queue.errors import StorageKeyNotFoundError

_ROW_ID = re.compile(r"#([0-9]{1,18})")  # A longer number might not fit in a row id's 64 bits.


@dataclass
class RowReport:
    partition: str
    id: int
    key: str | None
    age: float
    lost: bool
    tag: Any
    fields: dict[str, Any]  # for a table, only the start of each value
    tasks: dict[str, str]


def sample(
    partition: Partition,
    key: Annotated[str, typer.Argument(metavar="KEY", help="The row's key or, for a row with none, '#ID'.")],
    watch: Watch = False,
    allow_pickle: AllowPickle = False,
) -> None:
    """Show one row's fields and tag, and who has consumed it."""
    with target.connect(allow_pickle=allow_pickle) as admin:
        show_or_watch(lambda: _report(admin, partition, key, allow_pickle), _view, watch)


def _look_up(admin: Admin, partition: str, key: str) -> SampleStatus:
    """A key may itself look like '#7', so it is tried as a key first."""
    try:
        return admin.sample(partition, key)
    except StorageKeyNotFoundError:
        row_id = _ROW_ID.fullmatch(key)
        if row_id is None:
            raise
        return admin.sample(partition, int(row_id[1]))


def _report(admin: Admin, partition: str, key: str, allow_pickle: bool) -> RowReport:
    status = _look_up(admin, partition, key)
    tag, fields = _tag_and_fields(admin, partition, status, allow_pickle)
    return RowReport(
        partition=partition,
        id=status.id,
        key=status.key,
        age=status.age,
        lost=status.lost,
        tag=tag,
        fields=fields,
        tasks=status.tasks,
    )


def _tag_and_fields(
    admin: Admin, partition: str, status: SampleStatus, allow_pickle: bool
) -> tuple[Any, dict[str, Any]]:
    """Reads the row, and gives it whole for JSON, or as short texts for a table."""
    # These need numpy, which completing the partition's name must not wait for.
    from tqctl.formats import json_rows
    from tqctl.output.preview import previews
    from transfer_queue.admin import Batch

    if status.lost:
        batch = Batch(size=1, columns={}, tags=[status.tag])
    else:
        batch = next(admin.read(partition, status.id).batches)
    if shared.wants_json:
        whole = json_rows(batch, allow_pickle)[0]
        return whole["tag"], whole["fields"]
    preview = previews(batch, allow_pickle)[0]
    return preview.tag, preview.fields


def _view(report: RowReport) -> printer.Parts:
    name = f"#{report.id}"
    if report.key is not None:
        name = f"{report.key!r} ({name})"
    yield printer.text(f"{name} in {report.partition!r}, put {printer.duration(report.age)} ago", "bold")
    if report.lost:
        yield printer.text("Its fields were lost.", "red")
    yield rows.block(rows.RowPreview(None, report.tag, report.fields))
    if report.tasks:
        yield printer.table(["task", "state"], report.tasks.items())
    else:
        yield "No task has asked for it."
