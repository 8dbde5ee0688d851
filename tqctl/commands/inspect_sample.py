import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tqctl import formats, target
from tqctl.commands.get import block
from tqctl.options import AllowPickle, Output, Partition, Watch, shared
from tqctl.output import printer
from transfer_queue.errors import StorageKeyNotFoundError

if TYPE_CHECKING:
    from transfer_queue.client.admin import Admin
    from transfer_queue.protocol.reports import SampleStatus


@dataclass
class Sample:
    partition: str
    id: int
    key: str | None
    age: float
    lost: bool
    tag: Any
    fields: dict[str, Any]  # in a table, the start of each value
    tasks: dict[str, str]


def sample(
    partition: Partition,
    key: Annotated[str, typer.Argument(metavar="KEY", help="The row's key or, for a row with none, '#ID'.")],
    watch: Watch = False,
    allow_pickle: AllowPickle = False,
) -> None:
    """Show one row's fields and tag, and who has consumed it."""
    with target.admin(allow_pickle=allow_pickle) as admin:
        printer.present(lambda: _fetch(admin, partition, key, allow_pickle), _view, watch)


def _look_up(admin: "Admin", partition: str, key: str) -> "SampleStatus":
    try:
        return admin.sample(partition, key)
    except StorageKeyNotFoundError:
        if not re.fullmatch(r"#[0-9]{1,18}", key):
            raise
        return admin.sample(partition, int(key[1:]))


def _fetch(admin: "Admin", partition: str, key: str, allow_pickle: bool) -> Sample:
    from tqctl.output import preview
    from transfer_queue.codec.batch import Batch

    status = _look_up(admin, partition, key)
    batch = Batch(1, {}, None, [status.tag]) if status.lost else next(admin.read(partition, status.id).batches)
    if shared.output is Output.json:
        row = formats.json_rows(batch, allow_pickle)[0]
    else:
        row = vars(preview.previews(batch, allow_pickle)[0])
    return Sample(partition, status.id, status.key, status.age, status.lost, row["tag"], row["fields"], status.tasks)


def _view(sample: Sample) -> printer.Parts:
    from tqctl.output.preview import Row

    name = f"#{sample.id}" if sample.key is None else f"{sample.key!r} (#{sample.id})"
    yield printer.text(f"{name} in {sample.partition!r}, put {printer.duration(sample.age)} ago", "bold")
    if sample.lost:
        yield printer.text("Its fields were lost with a unit.", "red")
    yield block(Row(None, sample.tag, sample.fields))
    yield printer.table(["task", "state"], sample.tasks.items()) if sample.tasks else "No task has asked for it."
