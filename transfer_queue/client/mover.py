"""Carries out the controller's moves: compaction, draining, and restoring copies."""

import logging
import threading

from transfer_queue.client.access import Access
from transfer_queue.client.connection import Connection
from transfer_queue.client.steps import run
from transfer_queue.client.transfers import Missed, NoRoom
from transfer_queue.errors import TimedOut, TransferQueueError
from transfer_queue.wire import cells as c
from transfer_queue.wire import messages as m
from transfer_queue.wire.buffers import allocate

_TIMEOUT = 20.0
_PAUSE = 0.5


class Mover:
    """An ordinary client, on a thread beside the controller."""

    def __init__(self, connection: Connection, log: logging.Logger) -> None:
        self._connection, self._log = connection, log
        self._stopped = threading.Event()
        threading.Thread(target=self._work, name="tq-mover", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _work(self) -> None:
        while not self._stopped.is_set():
            try:
                access = self._connection.open(None)[0]
                self._move(access, run(access.call(m.NextMove(), m.Move, 3600.0)))
            except (Missed, NoRoom, TimedOut):  # the controller will offer it again if it is still needed
                self._stopped.wait(_PAUSE)
            except TransferQueueError as error:
                if not self._stopped.wait(_PAUSE):
                    self._log.warning("a move failed: %s", error)

    @staticmethod
    def _move(access: Access, move: m.Move) -> None:
        sizes = c.ints(move.sizes)
        data = allocate(int(sizes.sum()))
        access.transfers.read([data], c.ints(move.addresses), sizes, c.starts(sizes), move.extents, _TIMEOUT)
        move.extents = {}
        run(access.commit(m.Moved(move, access.transfers.write([data], 1.0, _TIMEOUT)), None, _TIMEOUT))
