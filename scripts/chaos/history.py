"""What each process did, written so that a kill loses nothing. All times are on the kernel's one monotonic clock."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from transfer_queue.config.settings import DEFAULTS
from transfer_queue.errors import TransferQueueError

HEAD = "a"  # the host of Ray's head
TIMEOUT = 4.0  # of most clients' calls; a little more than it takes to notice a silent unit
# These keep the default timeout, so their calls stay in flight through a fault, and must then succeed.
_PATIENT_WORKERS = ("writer-a", "writer-c", "reader-a", "consumer-c", "filler-a", "auditor-b", "inspector-a")
OUTAGES = ("TimedOut", "Unreachable", "UnitUnavailable", "OutcomeUnknown")
GARBAGE = -1  # in place of a stamp, for a cell that no put could have written

PAYLOAD = "payload"
TWIN = "twin"  # always put together with the payload
EXTRA = "extra"  # always put alone
FIELDS = (PAYLOAD, TWIN, EXTRA)
TAG = "tag"  # the history treats a row's tag as one more field

_LIFE_BITS = 32
_MOST_ROWS_APPENDED = 16  # each appended row gets a stamp of its own, after the call's

Kind = Literal[
    # On the table, whose rows have keys and change.
    "put",
    "clear",
    "get",
    "list",
    # On the stream, whose rows have no keys and never change.
    "append",
    "take",  # get_meta
    "lease",  # entering consume
    "acknowledge",  # leaving consume
    "audit",
    # On checkpoints.
    "save",
    "load",
]
Cell = tuple[int, str]  # a row's number, and a field
Seen = dict[str, list[int | None]]  # by field, the stamp in each row; None if the row lacks the field


class Loaded(msgspec.Struct):
    """What a copy of the checkpoint's folder held, besides the table."""

    copied_at: float
    saved_by: int | None = None  # the stamp of the save
    stream_size: int = 0
    sampled_rows: list[int] = []  # of the stream
    seen: Seen = {}
    consumed: list[bool] = []


class Call(msgspec.Struct, omit_defaults=True):
    stamp: int  # unique, and part of every cell that the call writes
    worker: str
    kind: Kind
    start: float
    rows: list[int] = []  # the numbers of keys, or the ids of the stream's rows
    fields: list[str] = []
    asked_for: int = 0  # rows, by a take
    end: float = math.inf  # stays so if the process was killed
    error: str | None = None
    message: str = ""
    seen: Seen = {}
    loaded: Loaded | None = None

    @property
    def process(self) -> int:
        return self.stamp >> _LIFE_BITS

    @property
    def host(self) -> str:
        return self.worker[-1]

    @property
    def killed(self) -> bool:
        return self.end == math.inf

    @property
    def succeeded(self) -> bool:
        return not self.killed and self.error is None

    @property
    def uncertain(self) -> bool:
        """Whether the caller can't tell if the call took effect."""
        return self.killed or self.error in ("OutcomeUnknown", "Cancelled")

    @property
    def may_have_happened(self) -> bool:
        return self.succeeded or self.uncertain


class Fault(msgspec.Struct):
    kind: str
    start: float
    end: float = math.inf  # when the link was mended or the host began to return, for example
    target: str = ""
    killed: list[str] = []  # clients
    hit_controller: bool = False  # whether the target is the controller's host

    @property
    def is_hosts_death(self) -> bool:
        return self.kind in ("kill-host", "lose-host")

    @property
    def is_cut(self) -> bool:
        return self.kind in ("cut-link", "cut-controller")

    def overlaps(self, call: Call) -> bool:
        return self.start < call.end and call.start < self.end


class Order(msgspec.Struct):
    """Tells a host to start a client."""

    folder: str
    name: str  # a role and a host, such as "writer-a"
    life: int  # different for each process
    seed: int
    pause: float
    bugs: list[str]


class Stuck(Exception):
    """The store or a client did not get back to work."""


class Violation(NamedTuple):
    kind: str  # checker.py lists them
    detail: str


class Recorder:
    def __init__(self, folder: Path, worker: str, life: int) -> None:
        self._worker = worker
        self._stamps = itertools.count(life << _LIFE_BITS, _MOST_ROWS_APPENDED)
        self._file = (folder / f"{worker}.{life}.calls").open("ab", buffering=0)
        self._pulse = pulse(folder, worker)

    @contextlib.contextmanager
    def call(
        self, kind: Kind, rows: Sequence[int] = (), fields: Sequence[str] = (), asked_for: int = 0
    ) -> Iterator[Call]:
        """Writes the call down before and after it. The store's own errors are results; any other ends the client."""
        call = Call(next(self._stamps), self._worker, kind, time.monotonic(), list(rows), list(fields), asked_for)
        self._write(call)
        try:
            yield call
        except TransferQueueError as error:
            call.error = type(error).__name__
            call.message = str(error)
        except asyncio.CancelledError:
            call.error = "Cancelled"
            self._finish(call)
            raise
        self._finish(call)

    def _finish(self, call: Call) -> None:
        call.end = time.monotonic()
        self._write(call)
        if call.succeeded:
            self._pulse.touch()

    def _write(self, call: Call) -> None:
        self._file.write(msgspec.json.encode(call) + b"\n")


def timeout_of(worker: str) -> float:
    if worker in _PATIENT_WORKERS:
        return DEFAULTS.client.timeout
    return TIMEOUT


def key_of(row: int) -> str:
    return f"k{row:03}"


def cells_in(rows: Sequence[int], seen: Seen) -> dict[Cell, int | None]:
    cells = {}
    for field, stamps in seen.items():
        for row, stamp in zip(rows, stamps, strict=True):
            cells[row, field] = stamp
    return cells


def pulse(folder: Path, worker: str) -> Path:
    """A file that the worker makes once it is attached, and whenever a call succeeds."""
    return folder / f"{worker}.pulse"


def read_calls(folder: Path) -> list[Call]:
    """In the order of their starts."""
    calls = {}
    for path in folder.glob("*.calls"):
        # What follows the last newline was cut short by a kill.
        for line in path.read_bytes().split(b"\n")[:-1]:
            call = msgspec.json.decode(line, type=Call)
            calls[call.stamp] = call
    return sorted(calls.values(), key=lambda call: call.start)
