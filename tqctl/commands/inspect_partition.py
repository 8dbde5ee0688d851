"""`tqctl inspect partition`, which lists the partitions or describes one."""

from dataclasses import dataclass

from tqctl import target
from tqctl.arguments import AnyPartition, Watch
from tqctl.output import printer
from tqctl.output.watching import show_or_watch
from transfer_queue.admin import FieldStatus, PartitionStatus, PartitionSummary, TaskStatus
from transfer_queue.errors import some

_FLOW_GAUGE_WIDTH = 20
_WIDEST_TAG_VALUE = 30
_MOST_TASKS_NAMED = 20


@dataclass
class PartitionList:
    partitions: list[PartitionSummary]


def partition(partition: AnyPartition = None, watch: Watch = False) -> None:
    """List the partitions, or show one's fields, tasks and tags."""
    with target.connect() as admin:
        if partition is None:
            show_or_watch(lambda: PartitionList(admin.partitions()), _list_view, watch)
        else:
            show_or_watch(lambda: admin.partition(partition), _view, watch)


def _list_view(result: PartitionList) -> printer.Parts:
    summaries = result.partitions
    if not summaries:
        yield "No partitions. Load some rows with `tqctl put`."
        return
    yield printer.table(["partition", ">rows", ">bytes", ">fields", "backlog"], map(_summary_line, summaries))
    total_rows = sum(summary.rows for summary in summaries)
    total_bytes = sum(summary.bytes for summary in summaries)
    yield f"{printer.amount(total_rows, total_bytes)} in {printer.count(len(summaries), 'partition')}"


def _summary_line(summary: PartitionSummary) -> list[object]:
    notes = [f"{task} {rows:,}" for task, rows in summary.backlog.items()]
    if summary.sealed:
        notes.append("(sealed)")
    if summary.lost:
        notes.append(f"({summary.lost:,} lost)")
    return [summary.partition, summary.rows, printer.size(summary.bytes), summary.fields, ", ".join(notes) or None]


def _view(status: PartitionStatus) -> printer.Parts:
    yield printer.text(f"{status.partition!r}: {printer.amount(status.rows, status.bytes)}", "bold")
    rules = _rules(status)
    if rules:
        yield printer.facts(rules.items())
    yield from _progress_tables(status)
    yield from _contents_tables(status)


def _progress_tables(status: PartitionStatus) -> printer.Parts:
    """How far the rows have come: which fields they have, and which tasks have consumed them."""
    if status.fields:
        lines = [_field_line(name, field, status.rows) for name, field in status.fields.items()]
        yield printer.table(["field", "dtype", "shape", "<lengths", ">ready", ">bytes"], lines)

    if status.tasks:
        lines = [_task_line(name, task) for name, task in status.tasks.items()]
        yield printer.table(["task", ">waiting", ">ready", ">leased", ">consumed", ">set aside"], lines)

    stages = _flow(status)
    if len(stages) > 1:
        lines = [[stage, rows, printer.gauge(rows, status.rows, _FLOW_GAUGE_WIDTH)] for stage, rows in stages]
        yield printer.table(["flow", ">rows", "<"], lines)


def _contents_tables(status: PartitionStatus) -> printer.Parts:
    """What the rows' tags hold, and which units hold their bytes."""
    if status.tags:
        counted = "rows"
        if status.tags_sampled < status.rows:
            counted += f", of {status.tags_sampled:,} sampled"
        lines = [[name, _commonest(counts)] for name, counts in status.tags.items()]
        yield printer.table(["tag", f"commonest values ({counted})"], lines)

    total = sum(status.units.values())
    lines = [[unit, printer.size(nbytes), printer.gauge(nbytes, total)] for unit, nbytes in status.units.items()]
    yield printer.table(["unit", ">bytes", "share"], lines)


def _rules(status: PartitionStatus) -> dict[str, object]:
    rules: dict[str, object] = {}
    if status.sealed:
        rules["sealed"] = "takes no more rows"
    if status.lost:
        rules["lost"] = printer.text(printer.count(status.lost, "row"), "red")
    if status.ttl:
        rules["rows expire after"] = printer.duration(status.ttl)
    if status.max_bytes:
        rules["limit"] = printer.size(status.max_bytes)
    if status.clear_when_consumed_by:
        rules["cleared once consumed by"] = some(status.clear_when_consumed_by, _MOST_TASKS_NAMED)
    return rules


def _field_line(name: str, field: FieldStatus, rows: int) -> list[object]:
    shape = None
    if field.shape is not None:
        shape = str(field.shape).replace("None", "*")  # An axis has no length if the rows differ on it.
    lengths = None
    if field.lengths:
        shortest, longest = field.lengths
        lengths = f"{shortest} {printer.sparkline(field.histogram)} {longest}"
    return [name, field.dtype, shape, lengths, printer.percent(field.rows, rows), printer.size(field.bytes)]


def _task_line(name: str, task: TaskStatus) -> list[object]:
    return [name, task.waiting, task.ready, task.leased, task.consumed, task.set_aside]


def _flow(status: PartitionStatus) -> list[tuple[str, int]]:
    """The stages that rows pass through, each with the number of rows that have reached it.

    Fields come in the order in which they were first written, and neighbours that equally many rows have share a
    stage. Each task follows the last field that it needs. For example: "have prompt", "→ consumed by rollout",
    "have response, reward", "→ consumed by train".
    """
    names = list(status.fields)
    tasks_after: dict[str | None, list[tuple[str, int]]] = {}
    for task, progress in status.tasks.items():
        stage = (f"→ consumed by {task}", progress.consumed)
        tasks_after.setdefault(_last_needed(progress, names), []).append(stage)

    stages = []
    sharing_a_stage = []
    for name, next_name in zip(names, [*names[1:], None]):
        sharing_a_stage.append(name)
        rows = status.fields[name].rows
        next_is_as_far = next_name is not None and status.fields[next_name].rows == rows
        if name in tasks_after or not next_is_as_far:
            stages.append((f"have {', '.join(sharing_a_stage)}", rows))
            stages += tasks_after.get(name, [])
            sharing_a_stage = []
    return stages + tasks_after.get(None, [])


def _last_needed(task: TaskStatus, written: list[str]) -> str | None:
    """None if the task needs no field, or one that has not been written yet. Such a task comes last."""
    if not task.fields or any(field not in written for field in task.fields):
        return None
    return max(task.fields, key=written.index)


def _commonest(counts: dict[str, int]) -> str:
    return ", ".join(f"{printer.cut(value, _WIDEST_TAG_VALUE)} ({rows:,})" for value, rows in counts.items())
