"""Every message that crosses a socket, in sections by who sends it to whom.

Arrays of row ids, addresses and sizes travel as little-endian int64 bytes. A message travels as an array without field
names, so a change to its fields needs a new `PROTOCOL_VERSION`. The controller's journal holds some of these too.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from transfer_queue import errors
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import (
    EXTENT_BYTES,
    INLINE_BYTES,
    MAX_BATCH_SIZE,
    MAX_COUNT,
    MAX_FIELDS,
    MAX_NAME_LENGTH,
    MAX_PUT_ROWS,
)

Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Positive = Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)]
ExtentSize = Annotated[int, Meta(ge=1, le=EXTENT_BYTES)]
ExtentCopy = tuple[Count, Count]  # an extent's key, and the unit_id of a unit that holds it
Tag = dict[Any, Any]


class Part(Struct, array_like=True):
    """A piece of a message."""


class Message(Struct, array_like=True, tag=True):
    """Something that is sent, tagged with its class's name."""


class Error(Part):
    """A typed error, as it travels."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: errors.TransferQueueError) -> "Error":
        return cls(type(error).__name__, str(error))

    def error(self) -> errors.TransferQueueError:
        return errors.BY_NAME.get(self.kind, errors.TransferQueueError)(self.message)


class Answer(Message):
    """Any server's reply. A parked call is answered again later, on the client's lifeline."""

    seq: int = 0
    body: Raw = Raw(b"\xc0")
    failure: Error | None = None
    parked: bool = False


decode_answer = msgspec.msgpack.Decoder(Answer).decode


# Rows and where their bytes are


class Cells(Part):
    """A matrix of cells, as `protocol.cells` describes it."""

    data: bytes
    width: int
    varying: int = 0  # in replies: a bit for each axis that varies over the partition's whole column
    repeat: Annotated[int, Meta(ge=0, le=MAX_PUT_ROWS)] = 0  # in puts: this many like the one cell, end to end
    # If only some rows have the field, `data` has only their cells. These say which they are, and of how many.
    positions: bytes | None = None
    rows: Count = 0


class StoredExtent(Part, gc=False):
    """An extent, and the units that hold it."""

    extent_key: Count
    size: ExtentSize
    units: tuple[int, ...]  # which may name some that have gone
    single_for: str | None = None  # the partition that had opted out of a second copy when this was committed


class Selection(Part):
    """Rows of one partition: by key, by id, or else all of them."""

    partition: Name
    keys: list[Name] | None = None
    ids: bytes | None = None


class Rows(Part):
    """Rows of one partition, with the cells of the fields that were asked for."""

    partition: str
    epoch: int
    ids: bytes = b""
    columns: dict[str, Cells] = {}
    keys: list[str | None] | None = None
    tags: list[Tag | None] | None = None
    lease: int | None = None
    receipt: int | None = None  # the reader must send `HasRead`
    repeated: int = 0  # how many of the last rows only fill a short step


class Located(Part):
    """The reply to `Locate`: the rows, and the extents that their cells lie in, by extent id."""

    rows: list[Rows]
    extents: dict[int, StoredExtent]


class Written(Part):
    """What a commit made of one `Put`."""

    epoch: int
    ids: bytes
    fields: dict[str, bytes | None]  # a byte per row that says whether it has the field; None if all do
    varying: dict[str, int]
    tags: list[Tag | None] | None
    reading_hosts: tuple[str, ...] = ()  # where the partition's next second copies had best go


class Amount(Part):
    """How much was cleared, or would be."""

    rows: int
    bytes: int


class UnitInfo(Part):
    """What a unit says of itself."""

    endpoint: Endpoint
    budget: int  # bytes, for all the units of its host
    high_water: float
    row_limit: int | None
    spills: bool


class UnitEntry(Part):
    """A unit as clients see it. One that restarts without its extents gets a new unit_id."""

    unit_id: int
    endpoint: Endpoint
    alive: bool
    draining: bool


# From a client to the controller


class Put(Part):
    """Fields and tags for the selected rows, or for `count` new ones if the selection names none."""

    rows: Selection
    count: Annotated[int, Meta(ge=0, le=MAX_PUT_ROWS)]
    columns: Annotated[dict[Name, Cells], Meta(max_length=MAX_FIELDS)] = {}
    tags: list[Tag] | None = None
    has_key: bytes | None = None  # a byte for each row, if the keys are those of only some rows; the others are new


class Commit(Message):
    """Makes written extents visible. Addresses count from the first of `extents`."""

    puts: list[Put]
    extents: list[StoredExtent] = []
    epoch: int | None = None
    wait: bool = True
    can_write_again: bool = False  # so while it waits, its extents may be dropped to make room for others
    leases: list[int] = []  # those that its rows were handed out under


class AwaitAdmission(Message):
    """Waits until the limits on rows and partitions would let this commit in."""

    commit: Commit


class Abandon(Message):
    """These extents will not be committed."""

    copies: list[ExtentCopy]


class Abort(Message):
    """The client gave this call up: it must not start, and a take is undone."""

    seq: int


class HasRead(Message):
    """These fields of these rows have been read. A row under a receipt may be cleared once all its fields have."""

    receipts: list[int]
    ids: bytes
    fields: list[Name]
    epoch: int | None = None


class AwaitSpace(Message):
    """Waits until `size` bytes fit, and keeps that room for the ticket. Replies with a limit for each unit."""

    rows: list[Selection]
    size: Count
    ticket: int = 0  # chosen by the client, which can so return it even if no reply comes
    already_written: Count = 0  # bytes that the same put has on the units, and keeps
    again: bool = False  # the put had a ticket, and was turned away all the same


class ReturnTicket(Message):
    """The room kept by `AwaitSpace` is no longer needed."""

    ticket: int


class Locate(Message):
    """Asks where the cells of these rows are. Replies with `Located`."""

    rows: list[Selection]
    fields: list[Name] | None = None
    epoch: int | None = None
    with_extents: bool = True
    with_labels: bool = False  # keys and tags
    limit: Count | None = None
    where: Tag | None = None
    none_is_fine: bool = False  # if not one of the rows exists
    hold: int | None = None  # as in `HoldSnapshot`, for the extents located


class Take(Message):
    """Asks for a batch of rows that the task has not had. Replies with `Rows`."""

    partition: Name
    task: Name
    fields: list[Name]
    count: Positive
    config: Tag = {}
    where: Tag | None = None
    lease: bool = False
    max_attempts: Positive = 3
    wait: bool = False  # even in polling mode
    until_consumed: bool = False
    whatever_is_ready: bool = False  # up to `count` rows, at once


class Settle(Message):
    """Ends a grant: its rows are consumed, have failed an attempt, or go back untried."""

    grant: int
    verdict: Literal["done", "failed", "untried"]


class PlanSpec(Part):
    """How the ranks of one task share several partitions."""

    task: Name
    sources: list[Name]
    fields: list[Name]
    count: Positive
    world: Positive
    weights: list[Annotated[float, Meta(gt=0)]] | None
    pad: bool
    cycle: bool = False


class OpenPlan(Message):
    """Joins the task's plan, or starts one. `resume` is a plan's id and a step in it."""

    spec: PlanSpec
    rank: Count
    resume: tuple[int, int] | None = None


class OpenedPlan(Part):
    plan: int
    first: int  # the oldest step that can be taken again
    step: int  # the first that some rank has not finished
    end: int | None  # known once the sources are sealed


class TakeStep(Message):
    """Asks for one rank's share of one step of a plan. Replies with `Rows`."""

    task: Name
    plan: int
    rank: Count
    step: int


class AwaitRows(Message):
    """Waits until these keys have these fields, and tags that match."""

    partition: Name
    keys: list[Name]
    fields: list[Name]
    where: Tag | None


class AwaitChange(Message):
    """Waits until the partition is next written."""

    partition: Name
    fields: list[Name]


class ListKeys(Message):
    """Replies with keys and their tags, for one partition or for all."""

    partition: Name | None
    where: Tag | None = None
    prefix: str | None = None
    limit: Count | None = None


class ListPartitions(Message):
    """Replies with the partitions' names."""


class KeysOf(Message):
    """Replies with the key of each row, or None for a row that has none."""

    rows: Selection


class Progress(Message):
    """Replies with the row ids and a matrix of flags: a field's presence, or the task's consumption."""

    partition: Name
    fields: list[Name] = []
    task: Name | None = None
    summary: bool = False  # only whether all are set
    count_cleared: bool = False  # a partition that the task has emptied by consuming it is consumed


class Clear(Message):
    """Removes the selected rows, or those of them whose tags match."""

    rows: list[Selection]
    where: Tag | None = None
    epoch: int | None = None
    dry_run: bool = False
    only_lost: bool = False
    # In place of a long list of keys in the one selection: lists of keys that the controller decodes one at a time.
    key_pages: list[Raw] = []


class ClearPartition(Message):
    """Removes a partition, with its rows and its tasks."""

    partition: Name


class Reset(Message):
    """Lets one task, or all, have every row of the partition again."""

    partition: Name
    task: Name | None


class Seal(Message):
    """No more rows will be added to the partition."""

    partition: Name


class Configure(Message):
    """Sets a partition's policy."""

    partition: Name
    ttl: Annotated[float, Meta(gt=0)] | None = None
    max_bytes: Count | None = None
    clear_when_consumed_by: list[Name] = []
    replicas: Literal[1] | None = None  # None leaves it to the store's setting


class HoldSnapshot(Message):
    """Replies with a snapshot of the store, whose extents are kept until `ReleaseHold`."""

    hold: int  # chosen by the client, which can so release it even if no reply comes
    skip_lost: bool = False


class HeldSnapshot(Part):
    snapshot: bytes  # an encoded `Snapshot`
    extents: dict[int, StoredExtent]


class ReleaseHold(Message):
    """Releases the extents that have these keys, or the whole hold."""

    hold: int
    extent_keys: list[int] | None = None


class LoadSnapshot(Message):
    """Replaces the contents of the store. The extents have been written already."""

    snapshot: bytes  # an encoded `Snapshot`
    extents: list[StoredExtent]


class AwaitUnits(Message):
    """Waits until these units serve, and at least one."""

    names: list[Name]
    until_started: bool = False  # also until as many units have joined as the deployment starts with


class Drain(Message):
    """Waits until the unit is empty, then removes it. With `start` off, puts it back in service."""

    unit: Name
    start: bool = True


class UnitTarget(Part):
    """Which units the scaler is to keep. The deployment's start sets it, and `tqctl scale` and `drain` change it."""

    serial: int  # new with each change, so that the scaler's report can say which target it is about
    count: Positive | None  # None for auto
    allowed_nodes: list[Name] | None = None  # the ids of the only Ray nodes that may hold units
    closed_nodes: list[Name] = []  # the ids of those that an operator has emptied
    dismissed: list[Name] = []  # units that an operator wants gone


class ScalerReport(Part):
    """How far the scaler has come with a target."""

    serial: int = 0
    state: Literal["working", "met", "stuck"] = "working"
    failures: list[Error] = []
    node_of_unit: dict[str, str] = {}


class UnitSurvey(Part):
    """The reply to `SurveyUnits`."""

    target: UnitTarget | None  # None unless the deployment was started on Ray
    units: list[UnitEntry]
    missing: list[str]
    client_addresses: list[str]
    report: ScalerReport


class SetUnitTarget(Message):
    """Replaces the scaler's target."""

    target: UnitTarget


class SurveyUnits(Message):
    """Replies with `UnitSurvey`. The scaler sends its report along."""

    report: ScalerReport | None = None


class GiveUpUnit(Message):
    """From the scaler: this unit's node or actor is dead, so the controller need not wait for it."""

    unit: Name


class Inspect(Message):
    """Replies with one of the structs of `protocol.reports`."""

    what: Literal["status", "partitions", "partition", "sample", "why", "config", "log"]
    partition: Name = ""
    key: Name = ""
    row: Count | None = None


class ListClients(Message):
    """Replies with the clients in other processes than the caller's and the controller's."""


class Shutdown(Message):
    """Tells every client that the deployment is ending."""


class Ping(Message):
    """Does nothing, but carries notices and shows that the controller answers."""


# `controller/routes.py` names the handler of each.
Request = (
    Commit
    | AwaitSpace
    | Locate
    | Take
    | Settle
    | OpenPlan
    | TakeStep
    | AwaitRows
    | AwaitChange
    | ListKeys
    | ListPartitions
    | KeysOf
    | Progress
    | Clear
    | ClearPartition
    | Reset
    | Seal
    | Configure
    | HoldSnapshot
    | LoadSnapshot
    | AwaitAdmission
    | AwaitUnits
    | Drain
    | SetUnitTarget
    | SurveyUnits
    | GiveUpUnit
    | Inspect
    | ListClients
    | Shutdown
    | Ping
)
# Clean-up that nobody waits for. A notice rides on every call until one is answered, so repeats are harmless.
Notice = Abort | Abandon | Settle | HasRead | ReleaseHold | ReturnTicket


class Call(Message):
    """A request. Sent again with the same `seq`, it takes effect once."""

    client: int
    link: int  # which lifeline of this client: calls from an older one are refused
    seq: int
    request: Request
    timeout: float
    received: list[int] = []  # calls whose replies can be forgotten
    notices: list[Notice] = []
    timings: list[tuple[Literal["put", "get"], float]] = []


# Between a client and the controller, on a lifeline: the stream whose end tells the controller that a process has gone


class Hello(Message):
    """The first message on a lifeline."""

    name: Name
    host: Name
    pid: int
    client: int | None = None  # to resume
    next_extent_number: Count = 0
    addresses: list[Name] = []  # all of its host's, which tell its Ray node; an operator's client gives none


class Wanted(Struct, array_like=True, frozen=True):
    """How many copies an extent must have, and on how many different hosts."""

    copies: int = 1
    hosts: int = 1


class Roster(Message):
    """All the units. It is sent again whenever any of this changes."""

    units: list[UnitEntry]
    wanted: Wanted = Wanted()  # of a put
    single_copy: frozenset[str] = frozenset()  # the partitions that have opted out of that


class Welcome(Message):
    """The reply to `Hello`."""

    client: int
    link: int
    remembered: bool
    config: dict[str, Any]
    roster: Roster


class StillWriting(Message):
    """Units hold these extents of the client's, and no commit has named them. It abandons those it has no use for."""

    copies: list[ExtentCopy]


class Goodbye(Message):
    """From a client, or from the controller when the deployment ends."""


# Copies from unit to unit. Extents are named by their keys.


class CopyExtents(Message):
    """Has a unit copy whole extents from another. Replies with `Copied`."""

    source: Endpoint
    sizes: dict[Count, ExtentSize]  # by extent key
    limit: Count = 0  # how full the unit may then be; 0 for its open limit
    spare: bool = False  # they are only for readers on its host, and may be dropped at any time


class Copied(Part):
    extent_keys: list[Count]  # those that the unit now holds
    is_full: bool = False


class Piece(Part):
    """Ranges of one extent, which this unit holds."""

    source: Endpoint
    extent_key: Count
    extent_size: ExtentSize
    offsets: bytes
    sizes: bytes


class GatherExtent(Message):
    """Has a unit make a new extent out of these pieces, end to end."""

    extent_key: Count
    size: ExtentSize
    pieces: list[Piece]
    limit: Count


Order = CopyExtents | GatherExtent


class OpenCopyStream(Message):
    """After its empty reply, the stream carries only `CopyExtents` and `SendExtents`, and has a thread of its own."""


class SendExtents(Message):
    """The reply has no framing: a byte for each extent, 1 if the unit has it at this size, and then their bytes."""

    sizes: dict[Count, ExtentSize]  # by extent key


# Between a unit and the controller


class Heartbeat(Message):
    """A unit's heartbeat."""

    info: UnitInfo
    used: int = 0
    resident: int = 0
    spilled: int = 0
    refused: int = 0
    unconfirmed: list[Count] = []  # extents that may never have been committed
    spill_room: int = 0  # how many more bytes its disk would take
    mapped: int = 0  # bytes that have been freed, and that readers still map
    has_obeyed: bool = True  # the last `HeartbeatReply`; the first heartbeat on a stream can't know that
    copied: dict[int, list[Count]] = {}  # by the number of each order that has ended, the extents that it has made
    new_spares: list[Count] = []


class UnitLimits(Part):
    capacity: int  # the unit's share of its host's budget
    open_limit: int  # how full it may be after a write that has no ticket


class HeartbeatReply(Message):
    """The controller's decisions for one unit. Extents are named by their keys."""

    limits: UnitLimits | None = None
    free: list[int] = []
    confirmed: list[int] = []
    start_over: bool = False  # the unit was given up for lost: it must drop everything and join again
    orders: dict[int, Order] = {}  # by number


# From a client to a unit


class WriteInline(Message):
    """A small extent. Replies False if the unit is full."""

    extent_key: Count
    data: Annotated[bytes, Meta(min_length=1, max_length=INLINE_BYTES)]
    limit: Count = 0  # how full the unit may then be, by the writer's ticket; 0 for the unit's open limit


class ReadInline(Message):
    """A few small ranges, each a key, an offset and a size. Replies with their bytes, or None if an extent is gone."""

    ranges: Annotated[
        list[tuple[Count, Count, Annotated[int, Meta(ge=1, le=INLINE_BYTES)]]], Meta(max_length=MAX_FIELDS)
    ]


class WriteFrames(Message):
    """The extent's bytes follow as frames. Replies False if the unit is full."""

    extent_key: Count
    size: ExtentSize
    limit: Count = 0  # how full the unit may then be, by the writer's ticket; 0 for the unit's open limit


class ReadFrames(Message):
    """Replies False if an extent is gone; else the ranges follow, end to end, as frames."""

    extent_keys: list[Count]
    extents: bytes  # for each range, an index into `extent_keys`
    offsets: bytes
    sizes: bytes


class Allocate(Message):
    """Same host. Replies with the places in the arena of the first few extents, pinned until `Unpin`; None if full."""

    sizes: dict[Count, ExtentSize]  # by extent key
    limit: Count = 0  # how full the unit may then be, by the writer's ticket; 0 for the unit's open limit


class Pin(Message):
    """Same host. Replies with the extents' places, pinned until `Unpin`, or None if any is not in memory."""

    extent_keys: list[Count]


class Unpin(Message):
    """Has no reply."""


class MapArena(Message):
    """Same host. Replies with the arena's descriptor."""


class Join(Message):
    """Tells a unit where to send its heartbeats."""

    controller: Endpoint


class ReadLog(Message):
    """Replies with the last lines of the unit's log."""
