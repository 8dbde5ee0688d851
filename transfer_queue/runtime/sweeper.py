"""A thread that tidies up every so often. It is started when first needed, and again in a forked child."""

import contextlib
import os
import time
from collections.abc import Callable

from transfer_queue.runtime.threads import supervised


class Sweeper:
    def __init__(self, name: str, seconds: float, sweep: Callable[[], None]) -> None:
        self._name = name
        self._seconds = seconds
        self._sweep = sweep
        self._runs_in: int | None = None  # a pid, because a forked child inherits this but not the thread

    def start(self) -> None:
        """Does nothing if it is running, or if this process can start no thread."""
        if self._runs_in == os.getpid():
            return
        self._runs_in = os.getpid()
        with contextlib.suppress(RuntimeError):
            supervised(self._name, self._sweep_for_ever, self._on_crash)

    def _sweep_for_ever(self) -> None:
        while True:
            time.sleep(self._seconds)
            self._sweep()

    def _on_crash(self, error: BaseException) -> None:
        self._runs_in = None  # so that the next `start` starts another
