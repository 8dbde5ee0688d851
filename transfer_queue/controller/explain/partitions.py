"""Reports on a partition and on one row, for `tqctl inspect`."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from transfer_queue.controller.state import slices
from transfer_queue.controller.state.column import CellColumn
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import ReadySet
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import CONSUMED, DEALT, FRESH, LEASED, SET_ASIDE, TAKEN, Task
from transfer_queue.errors import StorageKeyNotFoundError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import reports as r
from transfer_queue.protocol.cells import KIND, SHAPE, Ints
from transfer_queue.protocol.messages import Tag
from transfer_queue.protocol.tags import comparable

_HISTOGRAM_BINS = 16
_TAG_KEYS_SHOWN = 16
_TAG_VALUES_SHOWN = 8
_TAG_VALUE_LENGTH = 200
_TAGS_SEARCHED_FOR_KEYS = 4096
_TAG_VALUES_COUNTED = 2_000_000  # past this, a sample of the rows is counted
_SCALARS = {str, int, float, bool, type(None)}
_STATE_NAMES = {
    FRESH: "not taken",
    DEALT: "dealt",
    TAKEN: "consumed",
    CONSUMED: "consumed",
    SET_ASIDE: "set aside",
    LEASED: "leased",
}


def natural_order(unit_name: str) -> tuple[int, str]:
    """So that unit-9 comes before unit-10."""
    return len(unit_name), unit_name


def summarize(state: State, partition: Partition) -> r.PartitionSummary:
    slots = slice(partition.size)
    backlog = {}
    for name, task in partition.tasks.items():
        backlog[name] = int(np.count_nonzero(partition.alive[slots] & ~task.consumed(slots)))
    return r.PartitionSummary(
        partition=partition.name,
        rows=partition.rows,
        bytes=partition.nbytes,
        fields=len(partition.columns),
        sealed=state.policy(partition.name).sealed,
        lost=partition.lost_rows,
        backlog=backlog,
    )


def describe(state: State, partition: Partition) -> r.PartitionStatus:
    state.await_sweep()
    state.read_aside(partition.size > slices.ROWS_AT_ONCE)
    policy = state.policy(partition.name)
    # The tasks come first. Each may raise `NotYet`, and all that was done before it is then done again.
    tasks = {name: _describe_task(partition, task) for name, task in partition.tasks.items()}
    tags, tags_sampled = _tag_counts(partition)
    return r.PartitionStatus(
        partition=partition.name,
        rows=partition.rows,
        bytes=partition.nbytes,
        sealed=policy.sealed,
        lost=partition.lost_rows,
        ttl=policy.ttl,
        max_bytes=policy.max_bytes,
        clear_when_consumed_by=policy.clear_when_consumed_by,
        fields={name: _describe_field(column) for name, column in partition.columns.items()},
        tasks=tasks,
        tags=tags,
        tags_sampled=tags_sampled,
        units=_bytes_by_unit(state, partition),
    )


def describe_row(state: State, partition: Partition, key: str, row_id: int | None) -> r.SampleStatus:
    """By its id, or if that is None, by its key."""
    label = f"#{row_id}"
    if row_id is None:
        label = repr(key)
        (row_id,) = partition.id_of_key.find([key])
    slots, exists = partition.find(np.array([row_id]))
    if not exists.all():
        raise StorageKeyNotFoundError(f"{label} not found in partition {partition.name!r}")
    slot = int(slots[0])
    return r.SampleStatus(
        id=row_id,
        key=partition.labels.keys(slots)[0],
        tag=partition.tags(slots)[0],
        age=state.now - float(partition.born[slot]),
        fields=[name for name, column in partition.columns.items() if column.present(slots).all()],
        lost=bool(partition.lost[slot]),
        tasks={name: _STATE_NAMES[task.state[slots].item()] for name, task in partition.tasks.items()},
    )


def _bytes_by_unit(state: State, partition: Partition) -> dict[str, int]:
    catalog = state.catalog
    names = sorted((unit.name for unit in catalog.units.values()), key=natural_order)
    totals = dict.fromkeys(names, 0)
    for column in partition.columns.values():
        _, cells = column.cells.entries()
        sizes = c.bytes_by_extent([cells])
        scale = column.nbytes / max(1, sum(sizes.values()))  # so that a shared value counts once
        for extent_id, size in sizes.items():
            for unit_id in catalog.extents[extent_id].stored.units:
                if unit_id in catalog.units:  # an extent may still name a unit that has gone
                    totals[catalog.units[unit_id].name] += round(size * scale)
    return totals


def _describe_field(column: CellColumn) -> r.FieldStatus:
    _, cells = column.cells.entries()
    kinds = cells[:1, KIND]
    if not c.uniform(cells[:, KIND]):
        kinds = np.unique(cells[:, KIND])
    dtypes = sorted({c.dtype_of(kind) or "object" for kind in kinds.tolist()})
    status = r.FieldStatus(column.count, column.nbytes, "|".join(dtypes), shape=None, lengths=None, histogram=[])
    if "object" in dtypes or not c.uniform(c.rank_of(kinds)):
        return status
    status.shape = list(c.shape_of(cells[0].tolist()))
    varying_axes = [axis for axis in range(len(status.shape)) if column.varying >> axis & 1]
    for axis in varying_axes:
        status.shape[axis] = None
    if varying_axes:
        lengths = cells[:, SHAPE + varying_axes[0]]
        status.lengths = (int(lengths.min()), int(lengths.max()))
        status.histogram = _histogram(lengths, *status.lengths)
    return status


def _histogram(lengths: Ints, shortest: int, longest: int) -> list[int]:
    possible = longest - shortest + 1
    bins = min(_HISTOGRAM_BINS, possible)
    counts: list[int] = np.bincount((lengths - shortest) * bins // possible).tolist()
    return counts


def _describe_task(partition: Partition, task: Task) -> r.TaskStatus:
    slots = partition.live_slots()
    row_states = task.state[slots]
    untaken = row_states <= DEALT
    spec = task.last_take
    if spec is None:  # it has not asked since the controller started
        ready = int((untaken & ~partition.lost[slots] & partition.having(task.fields, slots)).sum())
    else:
        ready = ReadySet.of(partition, spec).picker.available
        if not spec.takes_dealt:  # they are ready too, each for its own rank
            ready += int((row_states == DEALT).sum())
    return r.TaskStatus(
        fields=task.fields,
        ready=ready,
        waiting=int(untaken.sum()) - ready,
        leased=int((row_states == LEASED).sum()),
        consumed=int(task.consumed(slots).sum()),
        set_aside=int((row_states == SET_ASIDE).sum()),
    )


def _tag_counts(partition: Partition) -> tuple[dict[str, dict[str, int]], int]:
    """The commonest values of the commonest keys, and how many rows those counts cover."""
    tagged = partition.labels.has_tag(slice(0, partition.size)).nonzero()[0]
    searched = partition.tags(tagged[:: len(tagged) // _TAGS_SEARCHED_FOR_KEYS + 1])
    key_counts = Counter(itertools.chain.from_iterable(searched))
    counts: dict[Any, Counter[Any]] = {key: Counter() for key, _ in key_counts.most_common(_TAG_KEYS_SHOWN)}

    rows_covered = partition.rows
    one_in = len(tagged) * len(counts) // (_TAG_VALUES_COUNTED + 1) + 1
    if one_in > 1:  # at random, since a fixed stride could fall in step with groups
        tagged = tagged[np.random.default_rng(0).random(len(tagged)) < 1 / one_in]
        rows_covered = len(tagged)
    for first in range(0, len(tagged), slices.ARRAY_ROWS):  # so that few tags are decoded at any time
        tags = partition.tags(tagged[first : first + slices.ARRAY_ROWS])
        for key, its_counts in counts.items():
            its_counts.update(_countable_values(tags, key))
    return {str(key): _commonest(its_counts) for key, its_counts in counts.items()}, rows_covered


def _countable_values(tags: list[Tag], key: Any) -> list[Any]:
    values = [tag[key] for tag in tags if key in tag]
    if not set(map(type, values)) <= _SCALARS:  # a list or a dict can't be counted as it is
        values = [str(comparable(value)) for value in values]
    return values


def _commonest(counts: Counter[Any]) -> dict[str, int]:
    shown: Counter[str] = Counter()
    for value, count in counts.most_common(_TAG_VALUES_SHOWN):
        shown[str(value)[:_TAG_VALUE_LENGTH]] += count
    return dict(shown)
