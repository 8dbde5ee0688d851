from dataclasses import dataclass
from typing import TYPE_CHECKING

from tqctl import target
from tqctl.options import AnyPartition, Watch
from tqctl.output import printer
from transfer_queue.errors import some

if TYPE_CHECKING:
    from transfer_queue.protocol.reports import FieldStatus, PartitionStatus, PartitionSummary


@dataclass
class Listing:
    partitions: "list[PartitionSummary]"


def partition(partition: AnyPartition = None, watch: Watch = False) -> None:
    """List the partitions, or show one's fields, tasks and tags."""
    with target.admin() as admin:
        if partition is None:
            printer.present(lambda: Listing(admin.partitions()), _list_view, watch)
        else:
            printer.present(lambda: admin.partition(partition), _view, watch)


def _list_view(listing: Listing) -> printer.Parts:
    if not (found := listing.partitions):
        yield "No partitions. Load some rows with `tqctl put`."
        return
    rows = []
    for one in found:
        notes = [f"{task} {rows:,}" for task, rows in one.backlog.items()]
        notes += ["(sealed)"] * one.sealed + [f"({one.lost:,} lost)"] * bool(one.lost)
        rows.append([one.partition, one.rows, printer.size(one.bytes), one.fields, ", ".join(notes) or None])
    yield printer.table(["partition", ">rows", ">bytes", ">fields", "backlog"], rows)
    total = printer.amount(sum(one.rows for one in found), sum(one.bytes for one in found))
    yield f"{total} in {printer.count(len(found), 'partition')}"


def _view(status: "PartitionStatus") -> printer.Parts:
    yield printer.text(f"{status.partition!r}: {printer.amount(status.rows, status.bytes)}", "bold")
    if rules := _rules(status):
        yield printer.facts(rules)
    if status.fields:
        yield printer.table(
            ["field", "dtype", "shape", "<lengths", ">ready", ">bytes"],
            (_field(name, field, status.rows) for name, field in status.fields.items()),
        )
    if status.tasks:
        yield printer.table(
            ["task", ">waiting", ">ready", ">leased", ">consumed", ">set aside"],
            ([name, t.waiting, t.ready, t.leased, t.consumed, t.set_aside] for name, t in status.tasks.items()),
        )
    if len(stages := _flow(status)) > 1:
        yield printer.table(
            ["flow", ">rows", "<"], ([stage, rows, printer.gauge(rows, status.rows, 20)] for stage, rows in stages)
        )
    if status.tags:
        sampled = f", of {status.tags_sampled:,} sampled" * (status.tags_sampled < status.rows)
        yield printer.table(["tag", f"commonest values (rows{sampled})"], map(_tag, status.tags.items()))
    total = sum(status.units.values())
    yield printer.table(
        ["unit", ">bytes", "share"],
        ([unit, printer.size(held), printer.gauge(held, total)] for unit, held in status.units.items()),
    )


def _rules(status: "PartitionStatus") -> list[tuple[str, object]]:
    rules = {
        "sealed": status.sealed and "takes no more rows",
        "lost": status.lost and printer.text(printer.count(status.lost, "row"), "red"),
        "rows expire after": status.ttl and printer.duration(status.ttl),
        "limit": status.max_bytes and printer.size(status.max_bytes),
        "cleared once consumed by": some(status.clear_when_consumed_by, 20),
    }
    return [(label, value) for label, value in rules.items() if value]


def _field(name: str, field: "FieldStatus", rows: int) -> list[object]:
    shape = lengths = None
    if field.shape is not None:
        shape = f"[{', '.join('*' if length is None else str(length) for length in field.shape)}]"
    if field.lengths:
        lengths = f"{field.lengths[0]} {printer.sparkline(field.histogram)} {field.lengths[1]}"
    return [name, field.dtype, shape, lengths, printer.percent(field.rows, rows), printer.size(field.bytes)]


def _flow(status: "PartitionStatus") -> list[tuple[str, int]]:
    """Fields in the order written, those equally far along together; each task after the last that it needs."""
    names = list(status.fields)
    last_needed = {
        task: max(
            (names.index(field) if field in names else len(names) for field in progress.fields), default=len(names)
        )
        for task, progress in status.tasks.items()
    }
    stages: list[tuple[str, int]] = []
    group: list[str] = []
    for index, name in enumerate([*names, None]):
        tasks = [task for task, last in last_needed.items() if last == index]
        if name is not None:
            group.append(name)
            rows = status.fields[name].rows
            if tasks or index + 1 == len(names) or status.fields[names[index + 1]].rows != rows:
                stages.append((f"have {', '.join(group)}", rows))
                group = []
        stages += [(f"→ consumed by {task}", status.tasks[task].consumed) for task in tasks]
    return stages


def _tag(item: tuple[str, dict[str, int]]) -> list[object]:
    key, counts = item
    return [key, ", ".join(f"{printer.cut(value, 30)} ({rows:,})" for value, rows in counts.items())]
