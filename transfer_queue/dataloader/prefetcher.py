"""Fetches a loader's next steps on a background thread, while the training loop works on the current one."""

import atexit
import concurrent.futures
import queue
import sys
import threading
from collections.abc import Iterator

from transfer_queue.client.drivers.blocking import run
from transfer_queue.client.drivers.steps import EXIT_PATIENCE, Bell, Op
from transfer_queue.client.takes import Lease


class Prefetcher:
    """Runs the fetches in order, at most `depth` ahead of its consumer. It must be closed."""

    def __init__(self, fetches: Iterator[Op[Lease]], depth: int) -> None:
        self._fetches = fetches
        self._results: queue.SimpleQueue[Lease | BaseException] = queue.SimpleQueue()
        self._room = threading.Semaphore(depth)
        self._stop = Bell()
        self._thread = threading.Thread(target=self._fetch_ahead, name="tq-prefetch", daemon=True)
        self._thread.start()
        atexit.register(self._stop_at_exit)

    def next_lease(self) -> Lease:
        """Waits for the next fetch, and returns its lease or raises its error. No fetch follows an error."""
        result = self._results.get()
        if isinstance(result, BaseException):
            raise result
        self._room.release()
        return result

    def close(self) -> None:
        """Stops fetching, and gives back the leases that the consumer never got."""
        self._ask_to_stop()
        # The garbage collector may close a loader's iterator on any thread, even the prefetching one.
        if not sys.is_finalizing() and self._thread is not threading.current_thread():
            self._thread.join()
        atexit.unregister(self._stop_at_exit)
        while not self._results.empty():
            result = self._results.get()
            if isinstance(result, Lease):
                result.give_back()

    def _fetch_ahead(self) -> None:
        try:
            while True:
                self._room.acquire()
                if self._stop.has_rung:
                    raise concurrent.futures.CancelledError
                self._results.put(run(next(self._fetches), self._stop))
        except BaseException as error:  # noqa: BLE001 - raised in the consumer
            self._results.put(error)

    def _ask_to_stop(self) -> None:
        self._stop.ring()
        self._room.release()

    def _stop_at_exit(self) -> None:
        """The program has ended in the middle of an iteration. See `EXIT_PATIENCE`."""
        self._ask_to_stop()
        self._thread.join(EXIT_PATIENCE)
