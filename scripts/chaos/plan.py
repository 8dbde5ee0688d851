"""Which faults come, and in what order. `faults.py` says what each kind does."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# How often each kind comes, in 40 faults. Those that take long are the fewest.
_MIX = {
    "kill-unit": 5,
    "kill-controller": 4,
    "kill-actors": 2,
    "kill-client": 5,
    "kill-host": 3,
    "lose-host": 0,
    "stop-unit": 5,
    "stop-controller": 4,
    "stop-client": 3,
    "cut-link": 5,
    "cut-controller": 2,
    "drain-unit": 2,
}
KINDS = tuple(_MIX)
# In seconds. A unit counts as silent after 3, impatient calls time out after 4, and one that lasts 7 has hung.
LENGTHS = (0.0, 0.02, 0.05, 0.1, 0.2, 0.4) * 4 + (0.8, 0.8, 2.0, 2.5, 3.5, 5.5, 8.0)


class Planned(NamedTuple):
    kind: str
    seconds: float
    turn: int  # chooses among the targets that there are when the fault comes


# These take longest, so each comes once in 200 faults, at this position.
_RARE = {
    30: Planned("cut-controller", 30.0, turn=0),  # TCP keepalive ends the connections.
    90: Planned("lose-host", 0.0, turn=0),
    150: Planned("cut-link", 80.0, turn=0),  # Ray gives the node up.
}


def plan(seed: int, count: int, kinds: Sequence[str] | None, lengths: Sequence[float]) -> Iterator[Planned]:
    """Kinds and lengths are dealt like cards, and each kind's targets take turns, so that a short run has them all."""
    chance = random.Random(seed)

    def dealt(deck: Sequence[T]) -> Iterator[T]:
        while True:
            yield from chance.sample(deck, len(deck))

    mix = [kind for kind, times in _MIX.items() for _ in range(times)]
    turns = dict.fromkeys(KINDS, seed)
    for number, kind, seconds in zip(range(count), dealt(kinds or mix), dealt(lengths)):
        if kinds is None and number % 200 in _RARE:
            yield _RARE[number % 200]
        else:
            yield Planned(kind, seconds, turns[kind])
            turns[kind] += 1
