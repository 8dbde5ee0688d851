"""Everything that the controller must still know after a restart. Only `apply.record` changes it."""

from collections.abc import Container, Iterator

import numpy as np
from msgspec import Struct

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import slices
from transfer_queue.controller.state.extents import Catalog
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.partition_snapshot import partition_from, snapshot_of
from transfer_queue.controller.state.topics import Topic
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import Bools, Ints
from transfer_queue.protocol.snapshot import Plan, Policy, SamplerSnapshot, Snapshot

_NO_POLICY = Policy()
_NO_PARTITION = Partition("")
_EXTENT_OVERHEAD = 400  # bytes of the controller's memory
_SWEEP_POLL_SECONDS = 0.005


class SessionState(Struct):
    """What must outlive a client's link."""

    first_extent_number: int = 0  # it has given up any uncommitted extent with a lower number
    link: int = 0  # the number of its latest link; calls that came by an earlier one are refused
    ended: float | None = None
    outcomes: dict[int, ch.Outcome] = {}  # by the call's `seq`


class DeploymentState(Struct):
    """The state that belongs to this deployment, and so is not part of a checkpoint."""

    epoch: int  # new at each load of a checkpoint, so that older metadata is refused
    catalog: Catalog
    sessions: dict[int, SessionState] = {}
    grants: dict[int, ch.Grant] = {}  # that have not been settled, oldest first
    fields_read: dict[int, dict[str, bytes]] = {}  # for a receipt that is read in parts: by field, the rows' ids
    abandoned_receipts: dict[int, float] = {}  # whose taker has gone, and when they were last in use
    lost_leases: dict[int, None] = {}  # the latest that ended without being acknowledged
    next_client: int = 1
    next_grant: int = 1


class State:
    def __init__(self, deployment: DeploymentState, snapshot: Snapshot | None = None) -> None:
        self.deployment = deployment
        self.catalog = deployment.catalog

        # What a snapshot holds.
        self.next_row = 0
        self.partitions: dict[str, Partition] = {}
        self.policies: dict[str, Policy] = {}  # a partition may have one before its first row
        self.plans: list[Plan] = []  # a task's plans have no source in common
        self.samplers: dict[str | None, SamplerSnapshot] = {}

        # Partitions that have been removed, and still have unswept rows. A snapshot is taken only when no row is.
        self.removed: list[Partition] = []
        self.unswept = 0
        self.wasteful: set[str] = set()  # partitions that may be worth compacting

        # What the machine sets.
        self.now = 0.0
        self.may_pause = False  # true in a forked child
        self.watched_keys: Container[str] = ()  # the partitions in which somebody waits for a key

        # What applying a change leaves for others.
        self.changes: list[ch.Change] = []  # for the journal
        self.announced: set[Topic] = set()  # for the parked calls
        self.cleared_at = 0.0

        if snapshot:
            self.adopt(snapshot, partitions_of(snapshot))

    # Partitions

    def policy(self, partition: str) -> Policy:
        return self.policies.get(partition, _NO_POLICY)

    def partition_or_empty(self, name: str) -> Partition:
        """For reading only: all unknown partitions share one empty stand-in."""
        return self.partitions.get(name, _NO_PARTITION)

    def with_cells(self) -> list[Partition]:
        """Every partition whose cells may refer to extents."""
        return [*self.removed, *self.partitions.values()]

    def plan_for(self, task: str, source: str) -> Plan | None:
        for plan in self.plans:
            if plan.spec.task == task and source in plan.spec.sources:
                return plan
        return None

    @property
    def lost_rows(self) -> int:
        return sum(partition.lost_rows for partition in self.partitions.values())

    def memory(self) -> int:
        """About how many bytes the controller spends on all this."""
        for_extents = _EXTENT_OVERHEAD * len(self.catalog.extents)
        return for_extents + sum(partition.memory() for partition in self.with_cells())

    # Long work

    def read_aside(self, is_long: bool) -> None:
        """Has a long read done in a forked child. The rest of the handler must change nothing."""
        if is_long and not self.may_pause:
            raise slices.TooLong

    def await_sweep(self) -> None:
        """For a handler that needs the counts of bytes and cells to be exact."""
        if self.unswept:
            raise slices.NotYet(self._until_swept())

    def _until_swept(self) -> slices.Work[None]:
        while self.unswept:
            yield _SWEEP_POLL_SECONDS

    @property
    def slots(self) -> int:
        return sum(partition.size for partition in self.partitions.values())

    # Grants

    def grants_of(self, partition: str, task: str, kinds: Container[str]) -> Iterator[int]:
        """Their ids, oldest first."""
        for grant_id, grant in self.deployment.grants.items():
            if grant.partition == partition and grant.task == task and grant.kind in kinds:
                yield grant_id

    def held_by(self, grant_id: int) -> Ints:
        """The slots of the grant's rows that have not been cleared, reset or granted anew."""
        grant = self.deployment.grants[grant_id]
        partition = self.partition_or_empty(grant.partition)
        if grant.task not in partition.tasks:
            return c.NOTHING
        slots = partition.surviving(grant.ids)
        is_held: Bools = partition.tasks[grant.task].grant[slots] == grant_id
        return slots[is_held]

    # From extents back to cells

    def span_of(self, extent_ids: list[int]) -> tuple[int, int]:
        """The lowest and highest id of the rows that may have cells in these extents."""
        spans = [self.catalog.extents[extent_id].span for extent_id in extent_ids]
        return min(span[0] for span in spans), max(span[1] for span in spans)

    def cells_within(self, span: tuple[int, int]) -> Iterator[tuple[Partition, str, Ints, Ints]]:
        """For rows with ids in the span: each column's partition, field and slots, and a copy of their cells."""
        lowest, highest = span
        for partition in self.with_cells():
            first, end = partition.ids[: partition.size].searchsorted((lowest, highest + 1)).tolist()
            if first == end:
                continue
            for field, column in partition.columns.items():
                slots, cells = column.cells.entries(first, end)
                yield partition, field, slots, cells

    # Snapshots

    def snapshot(self) -> Snapshot:
        return Snapshot(
            time=self.now,
            next_row=self.next_row,
            partitions={name: snapshot_of(partition) for name, partition in self.partitions.items()},
            policies=self.policies,
            plans={str(number): plan for number, plan in enumerate(self.plans)},
            samplers=list(self.samplers.values()),
        )

    def adopt(self, snapshot: Snapshot, partitions: dict[str, Partition]) -> None:
        self.partitions = partitions
        self.policies = snapshot.policies
        self.plans = list(snapshot.plans.values())
        self.samplers = {saved.task: saved for saved in snapshot.samplers}
        self.next_row = max(self.next_row, snapshot.next_row)  # ids are never reused, even after going back

    def check_invariants(self) -> None:
        """For tests."""
        ids = [c.NOTHING]
        cells = []
        assert self.unswept == sum(partition.unswept for partition in self.with_cells())
        for partition in self.with_cells():
            partition.check_invariants()
            self._check_grants(partition)
            ids.append(partition.ids[partition.live_slots()])
            cells += partition.all_cells()
        all_ids = np.concatenate(ids)
        assert len(np.unique(all_ids)) == len(all_ids)
        assert (all_ids < self.next_row).all()
        self.catalog.check_invariants(c.bytes_by_extent(cells))

    def _check_grants(self, partition: Partition) -> None:
        for name, task in partition.tasks.items():
            for grant_id in set(task.grant[partition.live_slots()].tolist()) - {0}:
                grant = self.deployment.grants[grant_id]
                assert (grant.partition, grant.task) == (partition.name, name)
                if grant_id not in self.deployment.abandoned_receipts:
                    assert self.deployment.sessions[grant.client].ended is None


def partitions_of(snapshot: Snapshot) -> dict[str, Partition]:
    return {name: partition_from(name, saved) for name, saved in snapshot.partitions.items()}
