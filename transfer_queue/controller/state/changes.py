"""The ways in which the state can change. The journal is a list of these.

A change holds a decision that has been made, so applying it again after a restart needs no sampler and no clock.
Some requests, such as `Seal`, already say exactly what to do, and are recorded as they are. Rows are named by `ids`,
which are int64 values as bytes.
"""

from typing import Literal

from transfer_queue.protocol import messages as m
from transfer_queue.protocol.messages import Message, Part

# Rows


class Drop(Message):
    """Clears rows."""

    partition: str
    ids: bytes


class DropMany(Message):
    """Clears many rows at one instant. Their keys, tags and cells stay until `Sweep` comes to them."""

    partition: str
    bits: bytes  # one for each of the partition's rows, oldest first, as `numpy.packbits` gives them


class Sweep(Message):
    """Frees what is left of up to this many cleared rows."""

    rows: int


class SetTags(Message):
    """Replaces rows' tags."""

    partition: str
    ids: bytes
    tags: list[m.Tag]


class StartGroup(Message):
    """The partition's next row is the first of a group of this size."""

    partition: str
    size: int


# Handing rows out

GrantKind = Literal["outright", "lease", "step", "receipt"]


class Grant(Message):
    """Hands rows to a client. `apply/grants.py` says how each kind is settled."""

    kind: GrantKind
    client: int
    partition: str
    task: str
    ids: bytes
    since: float
    fields: list[str]  # that the taker asked for
    max_attempts: int = 0  # of a lease
    batch: tuple[int, int] | None = None  # the rank and batch index that a lease's rows are kept for if it fails


class NoteRead(Message):
    """These fields of some of a receipt's rows have been read."""

    receipt: int
    ids: bytes
    fields: list[str]


class Mark(Message):
    """Puts rows into one of a task's states, without handing them to anybody."""

    partition: str
    task: str
    ids: bytes
    state: int


class RememberBatch(Message):
    """These rows are the rank's batch, if it asks for that index again."""

    partition: str
    task: str
    rank: int
    index: int
    ids: bytes


class ReturnBatch(Message):
    """The rank can't have this batch. The rows that are kept for it are chosen anew once the rank moves on."""

    partition: str
    task: str
    rank: int
    index: int


class ForgetBatch(Message):
    partition: str
    task: str
    rank: int
    index: int
    refuse_from_now: bool  # otherwise, asking for it again chooses new rows


class StartPlan(Message):
    """Begins a loader's plan, in place of any that the task has over the same sources."""

    id: int
    spec: m.PlanSpec
    step: int  # the next to be dealt
    past: list[tuple[str, bytes]] = []  # the steps before it, for a loader that cycles or goes back


class Deal(Message):
    """Adds a step to a plan, and keeps its rows for the plan's ranks."""

    task: str
    partition: str
    ids: bytes


class SamplerState(Message):
    """What has changed in the `SamplerSnapshot` of a user's sampler."""

    task: str | None
    state: bytes | None = None
    batches: dict[str, dict[int, bytes | None]] = {}  # None removes a batch
    dropped_ranks: list[str] = []


# The deployment


class AddUnit(Message):
    info: m.UnitInfo


class UpdateUnit(Message):
    """The unit has restarted, and still has its extents."""

    unit_id: int
    info: m.UnitInfo


class RemoveUnit(Message):
    unit_id: int
    for_good: bool  # it was drained or replaced, so nobody expects it back


class AddCopies(Message):
    """The unit has copied these extents."""

    unit_id: int
    extent_ids: list[int]


class DropCopies(Message):
    """These extents have enough copies without those on these units."""

    unit_ids: list[int]
    extent_ids: list[int]


class LoseExtents(Message):
    """These extents had their last copies on a unit that has gone."""

    unit: str
    extent_ids: list[int]


class NameExtents(Message):
    """Uses up this many of the controller's own extent keys, for a move."""

    count: int


class Moved(Message):
    """These cells, of rows with ids in `span`, now lie end to end in these extents too."""

    addresses: bytes
    sizes: bytes
    span: tuple[int, int]
    extents: list[m.StoredExtent]


class LoadCheckpoint(Message):
    request: m.LoadSnapshot
    epoch: int


class OpenSession(Message):
    client: int
    first_extent_number: int


class EndSession(Message):
    client: int
    forget: bool  # otherwise its outcomes are kept, in case it was only cut off


Change = (
    m.Commit
    | m.ClearPartition
    | m.Seal
    | m.Configure
    | m.Settle
    | m.Reset
    | m.Drain
    | m.SetUnitTarget
    | Drop
    | DropMany
    | Sweep
    | SetTags
    | StartGroup
    | Grant
    | NoteRead
    | Mark
    | RememberBatch
    | ReturnBatch
    | ForgetBatch
    | StartPlan
    | Deal
    | SamplerState
    | AddUnit
    | UpdateUnit
    | RemoveUnit
    | AddCopies
    | DropCopies
    | LoseExtents
    | NameExtents
    | Moved
    | LoadCheckpoint
    | OpenSession
    | EndSession
)

Undo = Mark | m.Settle


class Outcome(Part):
    """The answer to a call that changed something. It is kept until the client has it, so a repeat changes nothing."""

    answer: bytes
    undo: Undo | None = None  # for a take: how to get the rows back if the client gives the call up


class Entry(Part):
    """One step of the controller, in the journal. All of it is replayed, or none."""

    time: float
    changes: list[Change]
    client: int | None = None
    seq: int = 0
    outcome: Outcome | None = None
    dropped: list[int] = []  # the client's earlier outcomes that are no longer needed
