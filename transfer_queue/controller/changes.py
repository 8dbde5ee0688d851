"""What the journal records. A change holds a decision, so that applying it again needs no sampler or clock."""

from transfer_queue.wire import messages as m
from transfer_queue.wire.messages import Message, Part


class Drop(Message):
    partition: str
    ids: bytes


class Mark(Message):
    """Sets a task's state on rows."""

    partition: str
    task: str
    ids: bytes
    state: int


class Lease(Message):
    client: int
    partition: str
    task: str
    ids: bytes
    max_attempts: int | None  # None for a step of a plan, whose rows go back to that step however often
    since: float


class Remember(Message):
    partition: str
    task: str
    rank: int
    batch: int
    ids: bytes


class SamplerState(Message):
    task: str | None
    state: bytes


class StartPlan(Message):
    id: int
    sharding: m.Sharding
    step: int  # the next to be dealt
    past: list[tuple[str, bytes]] = []  # the steps before it, for a loader that cycles


class Deal(Message):
    task: str
    partition: str
    ids: bytes


class AddUnit(Message):
    info: m.UnitInfo


class RemoveUnit(Message):
    serial: int
    for_good: bool


class Load(Message):
    restore: m.Restore
    epoch: int


class OpenSession(Message):
    client: int
    floor: int


class EndSession(Message):
    client: int
    forget: bool


Change = (
    m.Commit | m.ClearPartition | m.Settle | m.Reset | m.Seal | m.Configure | m.Moved | m.Drain | Drop | Mark | Lease
    | Remember | SamplerState | StartPlan | Deal | AddUnit | RemoveUnit | Load | OpenSession | EndSession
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
    kept: list[int] = []  # the client's other outcomes that are still needed
