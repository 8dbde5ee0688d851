"""What each process did, written so that a kill loses nothing. All times are on the kernel's one monotonic clock."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from transfer_queue.errors import TransferQueueError

TIMEOUT = 4.0  # of every call; a little more than it takes to notice a silent unit
MARGIN = 3.0  # the client's second of grace, the steps before it stalled, and a busy machine
GARBAGE = -1  # in place of a stamp, for a cell that no put could have written
FIELDS = PAYLOAD, TWIN, EXTRA = "payload", "twin", "extra"
TAG = "tag"

# The first four are on keyed rows, which change; the others are on a stream of rows that don't.
Kind = Literal["put", "clear", "get", "list", "append", "take", "acknowledge", "audit"]


class Call(msgspec.Struct, omit_defaults=True):
    stamp: int  # unique, and part of every cell that the call writes
    worker: str
    kind: Kind
    start: float
    rows: list[int] = []  # the numbers of keys, or the ids of a stream's rows
    fields: list[str] = []
    end: float | None = None  # None if it never returned
    error: str | None = None
    message: str = ""
    seen: dict[str, list[int | None]] = {}  # by field, the stamp in each row

    @property
    def succeeded(self) -> bool:
        return self.end is not None and self.error is None

    @property
    def uncertain(self) -> bool:
        return self.end is None or self.error == "OutcomeUnknown"

    @property
    def ended(self) -> float:
        return math.inf if self.end is None else self.end


class Fault(msgspec.Struct):
    kind: str
    target: str
    start: float
    end: float


class Recorder:
    def __init__(self, folder: Path, worker: str, life: int) -> None:
        """`life` is different for each process."""
        self._worker, self._stamps = worker, itertools.count(life << 32, 16)  # leaves a stamp for each row appended
        self._file, self._pulse = open(folder / f"{worker}.{life}.calls", "ab", buffering=0), pulse(folder, worker)  # noqa: SIM115

    @contextlib.contextmanager
    def call(self, kind: Kind, rows: Sequence[int] = (), fields: Sequence[str] = ()) -> Iterator[Call]:
        """Writes the call down before and after it. The store's own errors are results; any other ends the client."""
        call = Call(next(self._stamps), self._worker, kind, time.monotonic(), list(rows), list(fields))
        self._file.write(msgspec.json.encode(call) + b"\n")
        try:
            yield call
        except TransferQueueError as error:
            call.error, call.message = type(error).__name__, str(error)
        call.end = time.monotonic()
        self._file.write(msgspec.json.encode(call) + b"\n")
        if call.succeeded:
            self._pulse.touch()


def pulse(folder: Path, worker: str) -> Path:
    """A file that the worker makes whenever a call succeeds."""
    return folder / f"{worker}.pulse"


def read_calls(folder: Path) -> list[Call]:
    # What follows the last newline was cut short by a kill.
    lines = (line for path in folder.glob("*.calls") for line in path.read_bytes().split(b"\n")[:-1])
    calls = {call.stamp: call for call in map(msgspec.json.Decoder(Call).decode, lines)}
    return sorted(calls.values(), key=lambda call: call.start)
