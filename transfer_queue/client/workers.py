"""The process's threads for copies and for the blocking steps of async calls."""

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Unlike an executor's, these threads never delay the exit of the process, and serve until then."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.RLock()  # a finaliser may submit from inside `submit`
        self._threads = self._unfinished = 0

    def submit(self, job: Callable[[], None]) -> None:
        """The job must not raise."""
        with self._lock:
            self._unfinished += 1
            short = self._threads < min(self._unfinished, self._most)
            self._threads += short
        self._jobs.put(job)
        if short:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def _work(self) -> None:
        while True:
            self._jobs.get()()
            with self._lock:
                self._unfinished -= 1


steppers = Workers("tq-async", 32)
copiers = Workers("tq-copy", 16)


def run_each(action: Callable[[T], None], items: Sequence[T], width: int) -> None:
    """Runs the action on up to `width` threads, this one included. None is still running when it returns."""
    if width <= 1 or len(items) <= 1:
        for item in items:
            action(item)
        return
    remaining, errors = iter(items), list[BaseException]()

    def work() -> None:
        try:
            for item in remaining:
                if errors:
                    return
                action(item)
        except BaseException as error:  # noqa: BLE001 - raised by the caller's thread
            errors.append(error)

    def help_out(busy: threading.Lock) -> None:
        if busy.acquire(blocking=False):  # else the work was over before this thread got to it
            work()
            busy.release()

    locks = [threading.Lock() for _ in range(min(width, len(items)) - 1)]
    try:
        for lock in locks:
            copiers.submit(functools.partial(help_out, lock))
    except KeyboardInterrupt as error:  # the helpers that have started must stop too
        errors.append(error)
    work()
    for lock in locks:
        lock.acquire()
    if errors:
        raise errors[0]
