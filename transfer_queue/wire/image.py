"""The store's contents at one instant: the body of a checkpoint, and of the controller's snapshots.

These structs are a stored format. They are written with field names; add only fields that have a default.
"""

from msgspec import Struct

from transfer_queue.wire.messages import Cells, Sharding, Tag


class Policy(Struct):
    sealed: bool = False
    ttl: float | None = None
    max_bytes: int | None = None
    clear_when_consumed_by: list[str] = []


class TaskImage(Struct):
    state: bytes  # int64 per row
    attempts: bytes  # int32 per row
    fields: list[str]
    replays: list[tuple[int, int, bytes]]  # rank, batch index, row ids
    forgotten: dict[int, int]


class PartitionImage(Struct):
    added: int
    ids: bytes
    ordinals: bytes
    born: bytes  # float64 per row
    keys: list[str | None]
    tags: list[Tag | None]
    columns: dict[str, Cells]
    tasks: dict[str, TaskImage]
    lost_on: list[str]


class Plan(Struct):
    """The steps dealt so far to the ranks of one task: for each, a partition and row ids."""

    id: int
    sharding: Sharding
    first: int = 0
    deals: list[tuple[str, bytes]] = []
    counts: dict[str, int] = {}  # steps dealt from each source
    ended: set[str] = set()  # sources that were sealed, then cleared

    @property
    def end(self) -> int:
        return self.first + len(self.deals)


class Image(Struct):
    time: float
    next_row: int
    partitions: dict[str, PartitionImage]
    policies: dict[str, Policy]
    plans: dict[str, Plan]
    sampler_states: list[tuple[str | None, bytes]]  # by task; pickles, of users' own samplers only
