"""What the journal records. A change holds a decision, so that applying it again needs no sampler or clock."""

from typing import Literal

from transfer_queue.protocol import messages as m
from transfer_queue.protocol.messages import Message, Part


class Drop(Message):
    partition: str
    ids: bytes


class Mark(Message):
    """Sets a task's state on rows."""

    partition: str
    task: str
    ids: bytes
    state: int


GrantKind = Literal["lease", "step", "receipt"]


class Grant(Message):
    """Hands rows to a client until it settles them. `grants.py` describes the kinds."""

    kind: GrantKind
    client: int
    partition: str
    task: str
    ids: bytes
    since: float
    max_attempts: int = 0  # of a lease
    batch: tuple[int, int] | None = None  # the rank and batch index that a lease's rows are kept for if it fails
    fields: list[str] = []  # that the taker asked for


class Read(Message):
    receipt: int
    ids: bytes
    fields: list[str]


class RememberBatch(Message):
    partition: str
    task: str
    rank: int
    batch: int
    ids: bytes


class ReturnBatch(Message):
    """The rank can't have this batch. The rows that are kept for it are chosen anew once the rank moves on."""

    partition: str
    task: str
    rank: int
    batch: int


class ForgetBatch(Message):
    partition: str
    task: str
    rank: int
    batch: int
    refuse_from_now: bool  # else asking for it again chooses new rows


class StartGroup(Message):
    """The partition's next row is the first of a group of this size."""

    partition: str
    size: int


class SetTags(Message):
    partition: str
    ids: bytes
    tags: list[m.Tag]


class SamplerState(Message):
    """What has changed in a `SamplerSnapshot`."""

    task: str | None
    state: bytes | None = None
    batches: dict[str, dict[int, bytes | None]] = {}  # None removes a batch
    dropped_ranks: list[str] = []


class StartPlan(Message):
    id: int
    sharding: m.PlanSpec
    step: int  # the next to be dealt
    past: list[tuple[str, bytes]] = []  # the steps before it, for a loader that cycles or goes back


class Deal(Message):
    task: str
    partition: str
    ids: bytes


class AddUnit(Message):
    info: m.UnitInfo


class RemoveUnit(Message):
    unit_id: int
    for_good: bool


class Load(Message):
    restore: m.LoadSnapshot
    epoch: int


class OpenSession(Message):
    client: int
    floor: int


class EndSession(Message):
    client: int
    forget: bool


Change = (
    m.Commit | m.ClearPartition | m.Settle | m.Reset | m.Seal | m.Configure | m.Moved | m.Drain | Drop | Mark | Grant
    | Read | RememberBatch | ReturnBatch | ForgetBatch | StartGroup | SetTags | SamplerState | StartPlan | Deal
    | AddUnit | RemoveUnit | Load | OpenSession | EndSession
)  # fmt: skip


class Outcome(Part):
    """The answer to a call that changed something, kept until the client has it."""

    answer: bytes
    undo: Mark | m.Settle | None = None


class Entry(Part):
    """One step of the controller: all of it is replayed, or none."""

    time: float
    changes: list[Change]
    client: int | None = None
    seq: int = 0
    outcome: Outcome | None = None
    dropped: list[int] = []  # the client's earlier outcomes that are no longer needed
