"""Requests that write, find, list and clear rows."""

import itertools
import random
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from transfer_queue.controller.handlers.capacity import Capacity
from transfer_queue.controller.handlers.grants import Grants
from transfer_queue.controller.handlers.samplers import Samplers
from transfer_queue.controller.parked import Caller, KeyTopic, Wait
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.partition import Partition, large_tag_bytes
from transfer_queue.controller.state.state import LOADED, State
from transfer_queue.controller.state.writes import Write, missing_rows, prepare
from transfer_queue.errors import InvalidRequest, RowsLost, StorageKeyNotFoundError, some
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import ADDRESS, Bools, Ints
from transfer_queue.protocol.reports import Cause, Stall
from transfer_queue.protocol.values import compile_where

_ABSENT = Partition("")


def describe_rows(store: State, partition: Partition, slots: Ints, fields: Iterable[str] | None) -> m.Rows:
    """The rows' ids, and the cells of those fields that the partition has."""
    rows = m.Rows(partition.name, store.books.epoch, partition.ids[slots].tobytes())
    for field in partition.columns if fields is None else fields:
        if column := partition.columns.get(field):
            rows.columns[field] = column.packed(slots)
    return rows


def _matching(partition: Partition, slots: Ints, where: m.Tag | None) -> Ints:
    if where is None:
        return slots
    return slots[partition.matching(slots, compile_where(where))]


def _labels(partition: Partition) -> Iterator[tuple[str, m.Tag]]:
    """The keys, oldest first, with their tags; a piece at a time, since a listing with a limit stops early."""

    def piece(at: int) -> Iterator[tuple[str, m.Tag]]:
        keys, tags = (array[at : min(at + 4096, partition.size)].tolist() for array in (partition.keys, partition.tags))
        pairs = zip(keys, tags if all(tags) else [tag or {} for tag in tags])
        return pairs if all(keys) else (pair for pair in pairs if pair[0] is not None)

    return itertools.chain.from_iterable(map(piece, range(0, partition.size if partition.id_of_key else 0, 4096)))


def is_consumed(partition: Partition | None, task_name: str, expected_rows: int) -> bool:
    """Lost rows count as consumed: nobody can ever take them."""
    if partition is None or not partition.rows or partition.added < expected_rows or task_name not in partition.tasks:
        return False
    task = partition.tasks[task_name]

    def unconsumed(slots: slice) -> Bools:
        return partition.alive[slots] & ~partition.lost[slots] & ~task.consumed(slots)

    # One row is enough to say no. As in `ReadySet.any_unfinished`, a random one lasts longest.
    slot = task.unconsumed_slot
    if slot is not None and unconsumed(slice(slot, slot + 1)).any():
        return False
    slots = unconsumed(slice(partition.size)).nonzero()[0]
    if len(slots):
        task.unconsumed_slot = int(slots[random.randrange(len(slots))])
    return not len(slots)


def is_used_up(store: State, name: str, task: str, expected_rows: int) -> bool:
    """As `is_consumed`, but also true of a partition that the task's consumption has emptied."""
    partition = store.partitions.get(name)
    if partition and not partition.rows and task in store.policy(name).clear_when_consumed_by:
        return partition.added >= expected_rows
    return is_consumed(partition, task, expected_rows)


def write_topics(name: str, fields: Iterable[str]) -> list[Hashable]:
    return [(name, "all", None), (name, "rows", None), *((name, "field", field) for field in fields)]


class RowRequests:
    def __init__(
        self,
        store: State,
        settings: ControllerSettings,
        capacity: Capacity,
        grants: Grants,
        samplers: Samplers,
        counters: Counter[str],
    ) -> None:
        self._store = store
        self._settings = settings
        self._capacity = capacity
        self._grants = grants
        self._samplers = samplers
        self._counters = counters

    def commit(self, commit: m.Commit, caller: Caller) -> list[m.Written] | Wait:
        store = self._store
        if not commit.extents and all(put.rows.ids is not None and not put.columns for put in commit.puts):
            commit.puts = [] if self._is_stale(commit.epoch) else list(filter(None, map(self._surviving, commit.puts)))
            if not commit.puts:
                return []
        writes = self._checked(commit)
        store.catalog.check_storable(commit.extents)
        if wait := self._capacity.admit(writes, caller):
            if not commit.wait:
                raise wait.failure(0)
            return wait
        for write in writes:
            self._start_group_if_emptied(write)
        store.record(commit, writes)
        self._counters["rows_put"] += sum(put.count for put in commit.puts)
        self._counters["bytes_put"] += sum(stored.size for stored in commit.extents)
        return [self._written(put, write) for put, write in zip(commit.puts, writes)]

    def await_admission(self, request: m.AwaitAdmission, caller: Caller) -> Wait | None:
        return self._capacity.admit(self._checked(request.commit), caller)

    def _checked(self, commit: m.Commit) -> list[Write]:
        self._check_epoch(commit.epoch)
        self._grants.check_held(commit.leases)
        writes = prepare(self._store.partitions, commit)
        for write in writes:
            if write.new_rows and self._store.policy(write.partition).sealed:
                raise InvalidRequest(f"partition {write.partition!r} is sealed: it takes no more rows")
        return writes

    def _start_group_if_emptied(self, write: Write) -> None:
        """Rows that have all been cleared, such as a placeholder, must not shift the groups that follow them."""
        partition = self._store.partitions.get(write.partition)
        if partition is not None and not partition.rows:
            size = self._samplers.whole_group_size(write.new_rows)
            if partition.next_ordinal % size:
                self._store.record(ch.StartGroup(partition.name, size))

    def _surviving(self, put: m.Put) -> m.Put | None:
        """Tags for rows that have been cleared are dropped without an error."""
        found = self._store.partitions.get(put.rows.partition, _ABSENT).select(put.rows)[1]
        if found.all() or len(found) != len(put.tags or ()):
            return put
        rows = m.Selection(put.rows.partition, ids=c.ints(put.rows.ids or b"")[found].tobytes())
        return (
            m.Put(rows, int(found.sum()), tags=list(itertools.compress(put.tags or (), found))) if found.any() else None
        )

    def _written(self, put: m.Put, write: Write) -> m.Written:
        partition, slots = self._store.partitions[write.partition], write.slots
        varying = {field: partition.columns[field].varying for field in write.columns}
        written = m.Written(self._store.books.epoch, partition.ids[slots].tobytes(), {}, varying, None)
        if put.rows.keys is not None:
            all_new = write.new_rows == len(slots)
            for field in write.columns if all_new else partition.columns:
                if field in write.columns and write.columns[field][0] is None:
                    written.fields[field] = None
                elif (present := partition.columns[field].present(slots)).any():
                    written.fields[field] = None if present.all() else present.tobytes()
            written.tags = None if all_new else partition.tags[slots].tolist()
        return written

    def _is_stale(self, epoch: int | None) -> bool:
        return epoch is not None and epoch != self._store.books.epoch

    def _check_epoch(self, epoch: int | None) -> None:
        if self._is_stale(epoch):
            raise StorageKeyNotFoundError(
                "this metadata is from another deployment, or from before a checkpoint was loaded"
            )

    def locate(self, request: m.Locate) -> m.Located:
        self._check_epoch(request.epoch)
        located = m.Located([], {})
        columns: list[Ints] = []
        for selection in request.rows:
            partition = self._store.partitions.get(selection.partition, _ABSENT)
            slots, found = partition.select(selection)
            if partition is _ABSENT and selection.keys is None and selection.ids is None:
                raise StorageKeyNotFoundError(f"partition {selection.partition!r} not found")
            if np.count_nonzero(found) < len(found):
                if found.any() or not request.none_is_fine:
                    raise missing_rows(selection, found)
                slots = slots[found]
            slots = _matching(partition, slots, request.where)[: request.limit]
            rows = describe_rows(self._store, partition, slots, request.fields)
            if request.with_labels:
                rows.keys, rows.tags = partition.keys[slots].tolist(), partition.tags[slots].tolist()
            if request.with_extents:
                self._check_not_lost(partition, slots, rows)
                self._counters["rows_read"] += len(slots)
                columns += map(c.lines_of, rows.columns.values())
            located.rows.append(rows)
        if columns:
            sizes = c.bytes_by_extent(columns)
            located.extents = self._store.catalog.locations(sizes)
            self._counters["bytes_read"] += sum(sizes.values())
        return located

    @staticmethod
    def _check_not_lost(partition: Partition, slots: Ints, rows: m.Rows) -> None:
        if not partition.lost_rows:
            return
        is_lost = np.zeros(len(slots), bool)
        for packed in rows.columns.values():
            is_lost |= c.unpack(packed)[:, ADDRESS] == c.LOST
        if len(lost := slots[is_lost]):
            units = some(sorted(partition.lost_on))
            raise RowsLost(
                f"{len(lost):,} rows of {partition.name!r} were lost with {units}: {some(partition.labels(lost))}"
            )

    def list_keys(self, request: m.ListKeys) -> dict[str, dict[str, m.Tag]]:
        partitions = self._store.partitions
        matches = compile_where(request.where) if request.where is not None else None
        listing = {}
        for name in partitions if request.partition is None else partitions.keys() & {request.partition}:
            pairs = _labels(partitions[name])
            if prefix := request.prefix:
                pairs = (pair for pair in pairs if pair[0].startswith(prefix))
            if matches:
                pairs = (pair for pair in pairs if matches(pair[1]))
            listing[name] = dict(itertools.islice(pairs, request.limit))
        return listing

    def list_partitions(self, request: m.ListPartitions) -> list[str]:
        return list(self._store.partitions)

    def keys_of(self, request: m.KeysOf) -> list[str | None]:
        if (partition := self._store.partitions.get(request.rows.partition)) is None:
            raise StorageKeyNotFoundError(f"partition {request.rows.partition!r} not found")
        slots, found = partition.select(request.rows)
        keys = np.empty(len(slots), object)
        keys[found] = partition.keys[slots[found]]
        return list(keys)

    def progress(self, request: m.Progress) -> tuple[bytes, bytes] | bool | None:
        partition, fields = self._store.partitions.get(request.partition), request.fields
        if request.count_cleared and request.task is not None:
            return is_used_up(self._store, request.partition, request.task, self._settings.expected_rows)
        if request.summary and request.task is not None:
            return is_consumed(partition, request.task, self._settings.expected_rows)
        if partition is None or (request.task is None and not (fields and all(map(partition.count, fields)))):
            return False if request.summary else None
        if request.summary:
            complete = all(partition.count(field) == partition.rows for field in fields)
            return complete and partition.added >= self._settings.expected_rows
        slots = partition.live_slots()
        if request.task is None:
            flags = np.stack([partition.columns[field].present(slots) for field in fields], axis=1)
        elif request.task in partition.tasks:
            flags = partition.tasks[request.task].consumed(slots)
        else:
            flags = np.zeros(len(slots), bool)
        return partition.ids[slots].tobytes(), flags.tobytes()

    def clear(self, request: m.Clear) -> m.Amount:
        cleared = m.Amount(0, 0)
        for selection in () if self._is_stale(request.epoch) else request.rows:
            partition = self._store.partitions.get(selection.partition, _ABSENT)
            slots, found = partition.select(selection)
            slots = _matching(partition, np.unique(slots[found]), request.where)
            if request.only_lost:
                slots = slots[partition.lost[slots]]
            cleared.rows += len(slots)
            if request.dry_run:
                cleared.bytes += sum(c.weight(column.cells[slots]) for column in partition.columns.values())
                cleared.bytes += large_tag_bytes(partition.tag_sizes[slots].tolist())
            elif len(slots):
                cleared.bytes += partition.nbytes
                self._store.record(ch.Drop(partition.name, partition.ids[slots].tobytes()))
                cleared.bytes -= partition.nbytes
                self._counters["rows_cleared"] += len(slots)
        return cleared

    def clear_partition(self, request: m.ClearPartition) -> m.Amount:
        partition = self._store.partitions.get(request.partition, _ABSENT)
        self._store.record(request)
        self._counters["rows_cleared"] += partition.rows
        return m.Amount(partition.rows, partition.nbytes)

    def expire(self) -> None:
        store = self._store
        for name, policy in list(store.policies.items()):
            if policy.ttl is not None and (partition := store.partitions.get(name)):
                old = int(partition.born[: partition.size].searchsorted(store.now - policy.ttl, "right"))
                if len(slots := partition.alive[:old].nonzero()[0]):
                    store.record(ch.Drop(name, partition.ids[slots].tobytes()))
                    self._counters["rows_expired"] += len(slots)

    def await_rows(self, request: m.AwaitRows) -> m.Rows | Wait:
        awaited = _AwaitedKeys(self._store, request)
        if wait := awaited.wait():
            return wait
        locate = m.Locate([m.Selection(request.partition, request.keys)], with_extents=False, with_labels=True)
        return self.locate(locate).rows[0]


class _AwaitedKeys:
    """A wait for many keys watches one at a time, so that a put wakes only those who wait for its keys."""

    def __init__(self, store: State, request: m.AwaitRows) -> None:
        self._store = store
        self._request = request
        self._matches = compile_where(request.where or {})
        self._remaining = self._pending(request.keys)

    def wait(self) -> Wait | None:
        """None once each key has been seen ready. The request is then tried whole, since some may have changed."""
        checked = 1
        while self._remaining:
            pending = self._pending(self._remaining[-checked:])
            self._remaining[-checked:] = pending
            if pending:
                name = self._request.partition
                topics = [KeyTopic(name, pending[-1]), LOADED]
                return Wait(topics, self._why, role="reader", partition=name, recheck=self.wait)
            checked *= 2
        return None

    def _pending(self, keys: list[str]) -> list[str]:
        name = self._request.partition
        partition = self._store.partitions.get(name, _ABSENT)
        slots, done = partition.select(m.Selection(name, keys))
        slots = slots[done]
        done[done] = partition.having(self._request.fields, slots) & partition.matching(slots, self._matches)
        return list(itertools.compress(keys, ~done))

    def _why(self) -> Stall:
        request = self._request
        keys = self._pending(request.keys)
        sentence = f"a reader waits for {len(keys):,} of {len(request.keys):,} keys in {request.partition!r}"
        if request.fields:
            sentence += f" with {some(request.fields)}"
        if request.where:
            sentence += f" where {request.where}"
        sentence += f": {some(keys)}"
        cause = Cause("missing_keys", sentence, len(keys), keys[:5])
        return Stall(request.partition, "reader", None, None, 1, 0.0, sentence, [cause])
