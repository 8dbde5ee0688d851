"""Requests that write, find, list and clear rows."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from transfer_queue.controller import changes as ch
from transfer_queue.controller.partition import Partition
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.store import SPACE, UNITS, Store
from transfer_queue.controller.waiting import Wait
from transfer_queue.controller.writes import Write, missing_rows, prepare
from transfer_queue.errors import CapacityError, InvalidRequest, RowsLost, StorageKeyNotFoundError, some
from transfer_queue.wire import cells as c
from transfer_queue.wire import messages as m
from transfer_queue.wire.cells import ADDRESS, KIND, Bools, Ints
from transfer_queue.wire.reports import Cause, Stall
from transfer_queue.wire.values import compile_where

_ABSENT = Partition("")


def describe_rows(store: Store, partition: Partition, slots: Ints, fields: Iterable[str] | None) -> m.Rows:
    """The rows' ids, and the cells of those fields that the partition has."""
    rows = m.Rows(partition.name, store.books.epoch, partition.ids[slots].tobytes())
    for field in partition.columns if fields is None else fields:
        if column := partition.columns.get(field):
            rows.columns[field] = c.pack(column.cells.take(slots, axis=0), column.varying)
    return rows


def matching(partition: Partition, slots: Ints, where: m.Tag) -> Bools:
    return np.fromiter(map(compile_where(where), partition.tags[slots].tolist()), bool, len(slots))


def _labels(partition: Partition) -> Iterator[tuple[str, m.Tag]]:
    """The keys, oldest first, with their tags; a piece at a time, since a listing with a limit stops early."""

    def piece(at: int) -> Iterator[tuple[str, m.Tag]]:
        keys, tags = (array[at : min(at + 4096, partition.size)].tolist() for array in (partition.keys, partition.tags))
        pairs = zip(keys, tags if all(tags) else [tag or {} for tag in tags])
        return pairs if all(keys) else (pair for pair in pairs if pair[0] is not None)

    return itertools.chain.from_iterable(map(piece, range(0, partition.size if partition.id_of_key else 0, 4096)))


def is_consumed(partition: Partition | None, task: str, expected_rows: int) -> bool:
    """Lost rows count as consumed: nobody can ever take them."""
    if partition is None or not partition.rows or partition.added < expected_rows or task not in partition.tasks:
        return False
    used = slice(partition.size)
    return bool((partition.tasks[task].consumed(used) | ~partition.alive[used] | partition.lost[used]).all())


def is_used_up(store: Store, name: str, task: str, expected_rows: int) -> bool:
    """As `is_consumed`, but also true of a partition that the task's consumption has emptied."""
    partition = store.partitions.get(name)
    if partition and not partition.rows and task in store.policy(name).clear_when_consumed_by:
        return partition.added >= expected_rows
    return is_consumed(partition, task, expected_rows)


def write_topics(name: str, fields: Iterable[str]) -> list[Hashable]:
    return [(name, "all", None), (name, "rows", None), *((name, "field", field) for field in fields)]


def blocked_writer(partition: str, sentence: str, topics: Iterable[Hashable] = ()) -> Wait:
    stall = Stall(partition, "writer", None, None, 1, 0.0, sentence, [Cause("full", sentence)])
    return Wait([SPACE, (partition, "all", None), *topics], lambda: stall, CapacityError, "writer")


class RowRequests:
    def __init__(self, store: Store, settings: ControllerSettings, counters: Counter[str]) -> None:
        self._store, self._settings, self._counters = store, settings, counters

    @property
    def row_limit(self) -> int | None:
        limits = [unit.info.row_limit for unit in self._store.catalog.units.values()]
        if self._settings.row_limit is None and limits and None not in limits:
            return sum(filter(None, limits))
        return self._settings.row_limit

    def commit(self, commit: m.Commit) -> list[m.Written] | Wait:
        store = self._store
        if not commit.extents and all(put.rows.ids is not None and not put.columns for put in commit.puts):
            commit.puts = [] if self._is_stale(commit.epoch) else list(filter(None, map(self._surviving, commit.puts)))
            if not commit.puts:
                return []
        self._check_epoch(commit.epoch)
        writes = prepare(store.partitions, commit)
        store.catalog.check_storable(commit.extents)
        if wait := self._admit(writes):
            if not commit.wait:
                raise wait.failure(0)
            return wait
        store.record(commit, writes)
        self._counters["rows_put"] += sum(put.count for put in commit.puts)
        self._counters["bytes_put"] += sum(stored.size for stored in commit.extents)
        return [self._written(put, write) for put, write in zip(commit.puts, writes)]

    def await_admission(self, request: m.AwaitAdmission) -> Wait | None:
        return self._admit(prepare(self._store.partitions, request.commit))

    def _surviving(self, put: m.Put) -> m.Put | None:
        """Tags for rows that have been cleared are dropped without an error."""
        found = self._store.partitions.get(put.rows.partition, _ABSENT).select(put.rows)[1]
        if found.all() or len(found) != len(put.tags or ()):
            return put
        rows = m.Selection(put.rows.partition, ids=c.ints(put.rows.ids or b"")[found].tobytes())
        return (
            m.Put(rows, int(found.sum()), tags=list(itertools.compress(put.tags or (), found))) if found.any() else None
        )

    def _admit(self, writes: list[Write]) -> Wait | None:
        """Limits hold back only rows that get their first field, so a full store can still finish its rows."""
        store, limit, starting = self._store, self.row_limit, 0
        for write in writes:
            name, policy = write.partition, store.policy(write.partition)
            if write.new_rows and policy.sealed:
                raise InvalidRequest(f"partition {name!r} is sealed: it takes no more rows")
            if not write.columns or (limit is None and policy.max_bytes is None):
                continue
            partition, holding = store.partitions.get(name, _ABSENT), np.zeros(len(write.slots), bool)
            holding[~write.is_new] = partition.holds_field[write.slots[~write.is_new]]
            starting += (first_fields := int(np.count_nonzero(~holding[write.gets_field])))
            if first_fields and policy.max_bytes is not None:
                size = sum(c.weight(cells) for _, cells in write.columns.values())
                if size > policy.max_bytes:
                    raise CapacityError(
                        f"{size:,} bytes can never fit in {name!r}: its max_bytes is {policy.max_bytes:,}"
                    )
                if partition.nbytes + size > policy.max_bytes:
                    state = f"{name!r} holds {partition.nbytes:,} of its max_bytes {policy.max_bytes:,}"
                    return blocked_writer(name, f"a put of {size:,} bytes waits: the partition is full; {state}")
        if limit is None or not starting:
            return None
        if starting > limit:
            raise CapacityError(f"{starting:,} new rows can never fit in {name!r}: the store's limit is {limit:,} rows")
        held = sum(partition.rows_with_fields for partition in store.partitions.values())
        if held + starting <= limit:
            return None
        state = f"the store is full, with {held:,} of its limit of {limit:,} rows"
        return blocked_writer(name, f"a put of {starting:,} new rows into {name!r} waits: {state}", [UNITS])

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
        located, columns = m.Located([], {}), []
        for selection in request.rows:
            partition = self._store.partitions.get(selection.partition, _ABSENT)
            slots, found = partition.select(selection)
            if partition is _ABSENT and selection.keys is None and selection.ids is None:
                raise StorageKeyNotFoundError(f"partition {selection.partition!r} not found")
            if np.count_nonzero(found) < len(found):
                if found.any() or not request.none_is_fine:
                    raise missing_rows(selection, found)
                slots = slots[found]
            if request.where is not None:
                slots = slots[matching(partition, slots, request.where)]
            slots = slots[: request.limit]
            rows = describe_rows(self._store, partition, slots, request.fields)
            if request.with_labels:
                rows.keys, rows.tags = partition.keys[slots].tolist(), partition.tags[slots].tolist()
            if request.with_extents:
                its = list(map(c.unpack, rows.columns.values()))
                self._check_not_lost(partition, slots, its)
                self._counters["rows_read"] += len(slots)
                columns += its
            located.rows.append(rows)
        if columns:
            sizes = c.bytes_by_extent(columns)
            located.extents = self._store.catalog.locations(sizes)
            self._counters["bytes_read"] += sum(sizes.values())
        return located

    @staticmethod
    def _check_not_lost(partition: Partition, slots: Ints, columns: list[Ints]) -> None:
        if partition.lost_rows and columns:
            lost = slots[np.any([cells[:, ADDRESS] == c.LOST for cells in columns], axis=0)]
            if len(lost):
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
            flags = np.stack([partition.columns[field].cells[slots, KIND] != c.ABSENT for field in fields], axis=1)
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
            slots = np.unique(slots[found])
            if request.where is not None:
                slots = slots[matching(partition, slots, request.where)]
            if request.only_lost:
                slots = slots[partition.lost[slots]]
            cleared.rows += len(slots)
            if request.dry_run:
                cleared.bytes += sum(c.weight(column.cells[slots]) for column in partition.columns.values())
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
        store, name = self._store, request.partition

        def pending(keys: list[str]) -> list[str]:
            partition = store.partitions.get(name, _ABSENT)
            slots, done = partition.select(m.Selection(name, keys))
            slots = slots[done]
            done[done] = partition.having(request.fields, slots) & matching(partition, slots, request.where or {})
            return list(itertools.compress(keys, ~done))

        def why() -> Stall:
            keys = pending(request.keys)
            wanted = f" with {some(request.fields)}" * bool(request.fields) + f" where {request.where}" * bool(
                request.where
            )
            sentence = (
                f"a reader waits for {len(keys):,} of {len(request.keys):,} keys in {name!r}{wanted}: {some(keys)}"
            )
            return Stall(
                name, "reader", None, None, 1, 0.0, sentence, [Cause("missing_keys", sentence, len(keys), keys[:5])]
            )

        if not (waiting := pending(request.keys)):
            locate = m.Locate([m.Selection(name, request.keys)], with_extents=False, with_labels=True)
            return self.locate(locate).rows[0]

        def last_is_pending() -> bool:
            return waiting[-1] not in store.partitions.get(name, _ABSENT).id_of_key or bool(pending(waiting[-1:]))

        return Wait(write_topics(name, request.fields), why, role="reader", still_blocked=last_is_pending)
