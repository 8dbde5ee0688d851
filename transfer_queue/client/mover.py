"""Carries out the moves that the controller asks for, to compact extents, drain a unit or restore copies."""

import logging
import threading
from collections.abc import Callable

from transfer_queue.client.connection import Connection
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.blocking import run
from transfer_queue.client.read_extents import ExtentMissing, read_ranges
from transfer_queue.client.write_extents import NoRoom, Staging, write_above_high_water
from transfer_queue.errors import TimedOut
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.runtime.buffers import allocate
from transfer_queue.runtime.threads import supervised

_MOVE_SECONDS = 20.0
_IDLE_SECONDS = 3600.0
_PAUSE_SECONDS = 0.5


class Mover:
    """An ordinary client, on a thread in the controller's process. The controller never touches a row's bytes."""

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
            except (ExtentMissing, NoRoom, TimedOut):
                self._stopped.wait(_PAUSE_SECONDS)
            except Exception as error:  # noqa: BLE001 - such as a MemoryError, which the next move need not meet
                if not self._stopped.wait(_PAUSE_SECONDS):
                    self._log.warning("a move failed: %r", error)

    def _move_once(self) -> None:
        """Waits for a move, reads its cells end to end, and writes them as new extents."""
        session, _ = run(self._connection.open(None))
        move: m.Move = run(session.call(m.NextMove(), m.Move, Deadline(_IDLE_SECONDS)))
        deadline = Deadline(_MOVE_SECONDS)
        sizes = c.ints(move.sizes)
        data = allocate(int(sizes.sum()))
        read_ranges(session, [data], c.ints(move.addresses), sizes, c.starts(sizes), move.extents, deadline)
        move.extents = {}  # The controller needs only the addresses back.
        with Staging(session) as staging:
            write_above_high_water(session, staging, [data], deadline)
            run(session.call(m.Moved(move, staging.extents), None, deadline))
