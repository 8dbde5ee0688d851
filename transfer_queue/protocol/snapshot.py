"""The store's contents at one instant: the body of a checkpoint, and of the controller's snapshots.

These structs are a stored format. They are written with field names. Any change to them needs a new version of
checkpoints, and a migration such as `snapshot_v1`.
"""

from msgspec import Raw, Struct, field

from transfer_queue.protocol.messages import Cells, PlanSpec


class Policy(Struct):
    sealed: bool = False
    ttl: float | None = None
    max_bytes: int | None = None
    clear_when_consumed_by: list[str] = []
    replicas: int | None = None  # since version 3; None leaves it to the store's setting


class PackedTable(Struct):
    values: bytes
    positions: bytes | None = None  # int64: the rows that have a value other than zero; None if all have one listed


class TaskSnapshot(Struct):
    state: PackedTable  # uint8
    grant: PackedTable  # int64
    attempts: PackedTable  # int32
    fields: list[str]
    batches: list[tuple[int, int, bytes]]  # rank, batch index, row ids
    returned: list[tuple[int, int]]  # rank, batch index
    forgotten: dict[int, int]  # by rank, a batch index


class PartitionSnapshot(Struct):
    added: int
    next_ordinal: int
    ids: bytes
    ordinals: bytes
    born: bytes  # float64 per row
    # Each is a list with an item for every row, which may be None. They are long, so only who needs them decodes them.
    keys: Raw
    tags: Raw
    columns: dict[str, Cells]
    tasks: dict[str, TaskSnapshot]
    lost_on: list[str]


class Plan(Struct):
    """The steps dealt so far to the ranks of one task: for each, a partition and row ids."""

    id: int
    spec: PlanSpec = field(name="sharding")
    first: int = 0  # the number of the first step in `deals`; earlier ones have been cleared
    deals: list[tuple[str, bytes]] = []
    counts: dict[str, int] = {}  # steps dealt from each source
    ended: set[str] = set()  # sources that were sealed, then cleared

    @property
    def end(self) -> int:
        """The number of the next step to be dealt."""
        return self.first + len(self.deals)


class SamplerSnapshot(Struct):
    task: str | None  # None for the sampler of all other tasks
    state: bytes  # a pickle, without the batches that follow
    batches: dict[str, dict[int, bytes]] = {}  # by the place of a rank's dict in the state, and by index: pickles


class Snapshot(Struct):
    time: float
    next_row: int
    partitions: dict[str, PartitionSnapshot]
    policies: dict[str, Policy]
    plans: dict[str, Plan]
    samplers: list[SamplerSnapshot]  # users' own samplers only
