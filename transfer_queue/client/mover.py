"""Carries out the controller's moves: compaction, draining, and restoring copies."""

import logging
import threading
from collections.abc import Callable

from transfer_queue.client.connection import Connection
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.session import Staging
from transfer_queue.client.steps import run
from transfer_queue.client.transfers import Missed, NoRoom
from transfer_queue.errors import TimedOut
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.runtime.buffers import allocate
from transfer_queue.runtime.threads import supervised

_TIMEOUT = 20.0
_IDLE_TIMEOUT = 3600.0
_PAUSE = 0.5


class Mover:
    """An ordinary client, on a thread beside the controller."""

    def __init__(self, connection: Connection, log: logging.Logger, on_crash: Callable[[BaseException], None]) -> None:
        self._connection = connection
        self._log = log
        self._stopped = threading.Event()
        supervised("tq-mover", self._work, on_crash)

    def stop(self) -> None:
        self._stopped.set()

    def _work(self) -> None:
        # After any failure, the controller offers the move again if it is still needed.
        while not self._stopped.is_set():
            try:
                self._move_once()
            except (Missed, NoRoom, TimedOut):
                self._stopped.wait(_PAUSE)
            except Exception as error:  # noqa: BLE001 - such as a MemoryError, which the next move need not meet
                if not self._stopped.wait(_PAUSE):
                    self._log.warning("a move failed: %r", error)

    def _move_once(self) -> None:
        access, _ = run(self._connection.open(None))
        move: m.Move = run(access.call(m.NextMove(), m.Move, Deadline(_IDLE_TIMEOUT)))
        deadline = Deadline(_TIMEOUT)
        sizes = c.ints(move.sizes)
        data = allocate(int(sizes.sum()))
        access.transfers.read([data], c.ints(move.addresses), sizes, c.starts(sizes), move.extents, deadline)
        move.extents = {}
        with Staging(access.session) as staging:
            access.transfers.write_above_high_water(staging, [data], deadline)
            run(access.call(m.Moved(move, staging.extents), None, deadline))
