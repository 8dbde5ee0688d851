"""The copies that the controller has told units to make, and that they have not yet reported on.

An order goes out in the reply to a heartbeat, and its result comes back in a later heartbeat. Orders are not in the
journal. If one is forgotten, what it made is freed like any extent that was never committed.
"""

import itertools
import secrets
from collections import defaultdict
from collections.abc import Callable

from transfer_queue.protocol import messages as m

# Is given the keys of the extents that the order has made: none, if it has failed or been cancelled.
OnEnd = Callable[[list[int]], None]


class Orders:
    def __init__(self) -> None:
        # A unit may still report on an order of the controller before this one, so the numbers must differ from its.
        self._numbers = itertools.count(secrets.randbits(62))
        self._unsent: defaultdict[int, dict[int, m.Order]] = defaultdict(dict)  # by unit id, and by number
        self._unended: defaultdict[int, dict[int, OnEnd]] = defaultdict(dict)
        # A unit lists these as unconfirmed, but they must not be freed. Whoever gives an order adds and removes them.
        self.expected: set[m.ExtentCopy] = set()

    def give(self, unit_id: int, order: m.Order, on_end: OnEnd) -> None:
        number = next(self._numbers)
        self._unsent[unit_id][number] = order
        self._unended[unit_id][number] = on_end

    def count(self, unit_id: int) -> int:
        return len(self._unended.get(unit_id, ()))

    def take_unsent(self, unit_id: int) -> dict[int, m.Order]:
        return self._unsent.pop(unit_id, {})

    def note_results(self, unit_id: int, copied: dict[int, list[int]]) -> None:
        for number, extent_keys in copied.items():
            on_end = self._unended[unit_id].pop(number, None)
            if on_end is not None:
                on_end(extent_keys)

    def cancel_all_of(self, unit_id: int) -> None:
        """For when the unit may not have had its orders, or may never report on them."""
        self._unsent.pop(unit_id, None)
        for on_end in self._unended.pop(unit_id, {}).values():
            on_end([])
