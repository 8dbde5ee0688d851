"""Long work, which the controller does a slice at a time, between other calls.

A handler whose work may be long is a generator. It does a slice, yields, and in the end returns its reply. The state
may change at each `yield`, so the handler records its changes only after the last. Code further down, which can't
yield, raises `NotYet` instead.

A handler that must read much of the state at one instant, and changes none of it, calls `State.read_aside`. It is then
run again in a forked child, which has that instant to itself. `controller/jobs.py` does the rest.
"""

from collections import deque
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# It yields how many seconds it has nothing to do for, which is 0 unless it waits for something.
Work = Generator[float, None, T]

# A slice takes about a millisecond. It has this many rows if Python handles each of them,
ROWS = 1024
# and this many if only numpy does.
ARRAY_ROWS = 32 * ROWS
# Work on up to this many rows is done at once, as cutting it up would gain nothing.
ROWS_AT_ONCE = 4 * ROWS

# Freeing many objects is long work too. Whoever is done with them leaves here the work that frees them bit by bit.
leftovers: deque[Work[None]] = deque()


class NotYet(Exception):
    """The handler can go on only once this work is done. It is then run again from its start."""

    def __init__(self, work: Work[None], keeps: object = None) -> None:
        self.work = work
        self.keeps = keeps  # what the work builds, which must last until the handler has used it


class TooLong(Exception):
    """The handler is to be run again in a forked child."""


class Encoded(NamedTuple):
    """A reply that is msgpack already. It is in pieces, because joining those of a long one would be a pause."""

    pieces: list[bytes]


def retried(action: Callable[[], T]) -> Work[T]:
    """Calls the action until it no longer raises `NotYet`."""
    kept = set()
    while True:
        try:
            return action()
        except NotYet as not_yet:
            work = not_yet.work
            kept.add(not_yet.keeps)
        yield 0
        yield from work


def at_once(work: Work[T]) -> T:
    """Does all of the slices now."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result
