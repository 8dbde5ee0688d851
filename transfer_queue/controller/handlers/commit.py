"""The second half of a put: its bytes are on the units already, and the commit makes its rows visible."""

import itertools
from collections import Counter
from collections.abc import Iterable

from transfer_queue.controller.handlers.capacity import Capacity
from transfer_queue.controller.handlers.grants import GrantKeeper
from transfer_queue.controller.handlers.lookup import check_epoch, is_stale
from transfer_queue.controller.handlers.placement import Placement
from transfer_queue.controller.handlers.samplers import Samplers
from transfer_queue.controller.parked import Caller, Wait
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.puts import PreparedPut, prepare
from transfer_queue.controller.state.state import State
from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m


class Commits:
    def __init__(
        self,
        state: State,
        capacity: Capacity,
        placement: Placement,
        grants: GrantKeeper,
        samplers: Samplers,
        counters: Counter[str],
    ) -> None:
        self._state = state
        self._capacity = capacity
        self._placement = placement
        self._grants = grants
        self._samplers = samplers
        self._counters = counters

    def commit(self, request: m.Commit, caller: Caller) -> list[m.Written] | Wait:
        if _only_sets_tags(request):
            request.puts = self._without_cleared_rows(request)
            if not request.puts:
                return []
        puts = self._checked(request)
        self._state.catalog.check_storable(request.extents)
        self._placement.check_copies(request)
        wait = self._capacity.limits.admit(puts, caller)
        if wait and not request.wait:
            raise wait.failure(waited=0)
        if wait:
            return wait

        for put in puts:
            self._start_group_if_emptied(put)
        record(self._state, request, puts)
        self._count(request)
        return [self._written(sent, put) for sent, put in zip(request.puts, puts)]

    def await_admission(self, request: m.AwaitAdmission, caller: Caller) -> Wait | None:
        return self._capacity.limits.admit(self._checked(request.commit), caller)

    def _checked(self, request: m.Commit) -> list[PreparedPut]:
        check_epoch(self._state, request.epoch)
        self._grants.check_held(request.leases)
        puts = prepare(self._state.partitions, request)
        for put in puts:
            if put.new_rows and self._state.policy(put.partition).sealed:
                raise InvalidRequest(f"partition {put.partition!r} is sealed: it takes no more rows")
        return puts

    def _without_cleared_rows(self, request: m.Commit) -> list[m.Put]:
        """Tags for rows that have been cleared are dropped without an error."""
        if is_stale(self._state, request.epoch):
            return []
        puts = []
        for put in request.puts:
            _, exists = self._state.partition_or_empty(put.rows.partition).select(put.rows)
            is_malformed = len(exists) != len(put.tags or ())  # `prepare` says how
            if exists.all() or is_malformed:
                puts.append(put)
            elif exists.any():
                ids = c.ints(put.rows.ids or b"")[exists]
                tags = list(itertools.compress(put.tags or (), exists))
                puts.append(m.Put(m.Selection(put.rows.partition, ids=ids.tobytes()), len(ids), tags=tags))
        return puts

    def _start_group_if_emptied(self, put: PreparedPut) -> None:
        """Rows that have all been cleared, such as a placeholder, must not shift the groups that follow them."""
        partition = self._state.partitions.get(put.partition)
        if partition is None or partition.rows:
            return
        size = self._samplers.whole_group_size(put.new_rows)
        if partition.next_ordinal % size:
            record(self._state, ch.StartGroup(partition.name, size))

    def _count(self, request: m.Commit) -> None:
        for put in request.puts:
            self._counters["rows_put"] += put.count
        for stored in request.extents:
            self._counters["bytes_put"] += stored.size

    def _written(self, sent: m.Put, put: PreparedPut) -> m.Written:
        partition = self._state.partitions[put.partition]
        varying = {field: partition.columns[field].varying for field in put.columns}
        written = m.Written(self._state.deployment.epoch, partition.ids_of(put.slots), {}, varying, tags=None)
        written.reading_hosts = self._placement.reading_hosts(put.partition)
        if sent.rows.keys is not None:  # a put by key also returns what its rows had before
            written.fields = _fields_of_rows(partition, put)
            if not put.is_all_new:
                written.tags = partition.labels.tags_to_send(put.slots)
        return written


def _only_sets_tags(request: m.Commit) -> bool:
    """Whether it is a `set_custom_meta`."""
    if request.extents:
        return False
    return all(put.rows.ids is not None and not put.columns for put in request.puts)


def _fields_of_rows(partition: Partition, put: PreparedPut) -> dict[str, bytes | None]:
    """For each field that any of the put's rows has: a byte for each row that says whether it does, or None if all."""
    candidates: Iterable[str] = partition.columns
    if put.is_all_new:
        candidates = put.columns
    fields: dict[str, bytes | None] = {}
    for field in candidates:
        if field in put.columns and put.columns[field].positions is None:
            fields[field] = None
            continue
        present = partition.columns[field].present(put.slots)
        if present.all():
            fields[field] = None
        elif present.any():
            fields[field] = present.tobytes()
    return fields
