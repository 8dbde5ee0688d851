"""Only this package makes a put wait for room.

A unit only keeps to the limits that it gets from here, and a client that can't place a copy only asks here.

The rule is that the store always keeps room to finish the rows that it has. So new rows stop at each limit, and at
the high-water mark of the memory. What is above that mark, the reserve, is for fields that are added to rows.

A put meets two checks:

1. Before it writes, the units' memory (`UnitMemory`). It normally asks nobody: a unit takes its bytes if they fit
   under its open limit, which is how full it may get without a ticket. A put that is turned away calls `await_space`,
   and waits there for a ticket, which keeps room for it.
2. At its commit, `CommitLimits.admit` checks the other limits: a partition's `max_bytes`, the store's rows, its
   large tags, and the controller's own memory.

Puts that wait for one limit stand in one line, and are served in order, unless the first has stalled (`lines`).
"""

from transfer_queue.controller.explain.stalls import Stalls
from transfer_queue.controller.handlers.capacity.commit_limits import CommitLimits
from transfer_queue.controller.handlers.capacity.lines import Lines
from transfer_queue.controller.handlers.capacity.unit_memory import UnitMemory
from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.parked import WaitingRoom
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state.state import State

_REVIEW_SECONDS = 1.0


class Capacity:
    def __init__(
        self, state: State, settings: ControllerSettings, units: Membership, waiting: WaitingRoom, stalls: Stalls
    ) -> None:
        self._state = state
        self._reviewed_at = state.now
        self.lines = Lines(state, waiting, stalls)
        self.memory = UnitMemory(state, units, self.lines)
        self.limits = CommitLimits(state, settings, self.memory, self.lines)

    def keep_house(self) -> None:
        self.lines.forget_empty()
        self.memory.expire_tickets()
        if self._state.now >= self._reviewed_at + _REVIEW_SECONDS:
            self._reviewed_at = self._state.now
            self.limits.count_controller_memory()
            self.lines.try_again()
