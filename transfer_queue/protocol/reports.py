"""What the controller tells an operator."""

from typing import Any

from msgspec import Struct

# Upper bounds, in seconds, of the latency histograms' buckets; one more bucket takes the rest.
LATENCY_BUCKETS = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0)
COUNTERS = (
    "requests",
    "rows_put",
    "rows_taken",
    "rows_read",
    "rows_cleared",
    "rows_expired",
    "bytes_put",
    "bytes_read",
)
MOST_STALLS = 50
MOST_EXAMPLES = 5  # rows that a cause names


class UnitStatus(Struct):
    id: str
    host: str
    port: int
    pid: int
    alive: bool
    draining: bool
    bytes: int  # in committed extents, spilled ones included
    extents: int
    capacity: int
    used: int  # of its memory
    resident: int  # used, plus free pages kept warm
    spilled: int
    refused: int
    mapped: int = 0  # cleared, but still mapped by readers, and so in neither `used` nor `resident`


class ControllerStatus(Struct):
    host: str
    port: int
    pid: int
    version: str
    uptime: float
    clients: int
    parked: int
    journal_bytes: int
    refused: int
    metrics_endpoint: str | None
    memory: int = 0  # about how many bytes it spends on keys, tags, shapes and tasks
    max_memory: int | None = None
    term: int = 0  # 0 for a controller that can't move to another host
    standby: str | None = None  # the unit that keeps a copy of its journal


class ClientStatus(Struct):
    name: str
    host: str
    pid: int
    tasks: list[tuple[str, str]]  # each partition and task that it has lately asked for rows of
    addresses: list[str] = []  # all of its host's; an operator's client gives none


class Latency(Struct):
    counts: list[int]
    seconds: float = 0.0


class Status(Struct):
    healthy: bool
    problems: list[str]
    controller: ControllerStatus
    units: list[UnitStatus]
    missing_units: list[str]  # dead, and not yet back
    partitions: int
    rows: int
    bytes: int
    lost_rows: int
    row_limit: int | None
    waiting_readers: int
    waiting_writers: int
    longest_wait: float
    counters: dict[str, int]  # since the controller started
    latency: dict[str, Latency]  # of whole puts and gets, as clients report it
    unit_transport: str = "tcp"  # how units copy to each other


class TaskStatus(Struct):
    fields: list[str]  # those of its last take
    ready: int
    waiting: int  # not taken, and not ready for it
    leased: int
    consumed: int
    set_aside: int


class PartitionSummary(Struct):
    partition: str
    rows: int
    bytes: int
    fields: int
    sealed: bool
    lost: int
    backlog: dict[str, int]  # for each task, the rows that it has not finished


class FieldStatus(Struct):
    rows: int
    bytes: int
    dtype: str  # "object" for Python values; several are joined with "|"
    shape: list[int | None] | None  # of one row, None where rows differ; None for objects or mixed ranks
    lengths: tuple[int, int] | None  # the range on the first axis that varies
    histogram: list[int]  # of those lengths, in equal bins


class PartitionStatus(Struct):
    partition: str
    rows: int
    bytes: int
    sealed: bool
    lost: int
    ttl: float | None
    max_bytes: int | None
    clear_when_consumed_by: list[str]
    fields: dict[str, FieldStatus]  # in the order first written
    tasks: dict[str, TaskStatus]
    tags: dict[str, dict[str, int]]  # each tag key's most common values
    tags_sampled: int  # how many rows those counts cover
    units: dict[str, int]


class SampleStatus(Struct):
    id: int
    key: str | None
    tag: dict[Any, Any]
    age: float
    fields: list[str]
    lost: bool
    tasks: dict[str, str]


class Cause(Struct):
    # missing_field, missing_keys, incomplete_group, leased, unread, filtered, lost, set_aside, too_few_rows, sampler
    # or full
    kind: str
    sentence: str
    rows: int = 0
    examples: list[str] = []  # keys, or "#id" for rows with none


class Stall(Struct):
    partition: str
    role: str  # reader or writer
    task: str | None
    client: str | None  # None for a task that is not waiting right now
    callers: int
    waited: float
    sentence: str
    causes: list[Cause]

    @classmethod
    def of_call(cls, partition: str, role: str, sentence: str, causes: list[Cause], task: str | None = None) -> "Stall":
        """Before it is known who waits, and for how long."""
        return cls(partition, role, task, client=None, callers=1, waited=0.0, sentence=sentence, causes=causes)
