"""The controller's part in saving and loading a checkpoint. The bytes themselves go through the client."""

import contextlib
import logging
import secrets

from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.handlers.samplers import Samplers
from transfer_queue.controller.parked import Caller
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import slices
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.apply.checkpoints import prepare_load
from transfer_queue.controller.state.state import State
from transfer_queue.errors import RowsLost, some
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.values import encode


class Checkpoints:
    def __init__(self, state: State, units: Membership, samplers: Samplers, log: logging.Logger) -> None:
        self._state = state
        self._units = units
        self._samplers = samplers
        self._log = log

    def hold_snapshot(self, request: m.HoldSnapshot, caller: Caller) -> m.HeldSnapshot:
        state = self._state
        state.await_sweep()
        if state.lost_rows and not request.skip_lost:
            names = [name for name, partition in state.partitions.items() if partition.lost_rows]
            raise RowsLost(
                f"the checkpoint was not saved: {state.lost_rows:,} rows of {some(names)} were lost."
                " Load the last checkpoint, write or clear those rows, or pass skip_lost to save the rest"
            )
        self._units.hold(caller.client, request.hold, state.catalog.id_of_extent_key)
        state.read_aside(state.slots > 2 * slices.ROWS_AT_ONCE)
        return m.HeldSnapshot(encode(state.snapshot()), state.catalog.locations(state.catalog.extents))

    def load_snapshot(self, request: m.LoadSnapshot) -> None:
        prepared = prepare_load(request)
        self._state.catalog.check_storable(request.extents)
        # A user's sampler may refuse its saved state, and then all of them must be as they were.
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._samplers.adopt, self._state.samplers)
            self._samplers.adopt({saved.task: saved for saved in prepared.snapshot.samplers})
            on_failure.pop_all()
        record(self._state, ch.LoadCheckpoint(request, epoch=secrets.randbits(62)), prepared)
        rows = sum(partition.rows for partition in self._state.partitions.values())
        self._log.info("loaded a checkpoint of %d rows", rows)
