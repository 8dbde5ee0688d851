"""The process's threads for copies and for the blocking steps of async calls."""

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from transfer_queue.errors import OutOfResources
from transfer_queue.runtime.threads import supervised

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Unlike an executor's, these threads never delay the exit of the process, and serve until then."""

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._most = most
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.RLock()  # a finaliser may submit from inside `submit`
        self._threads = 0
        self._unfinished = 0

    @property
    def is_saturated(self) -> bool:
        """Whether a new job would have to wait for a thread."""
        return self._unfinished >= self._most

    def submit(self, job: Callable[[], None]) -> None:
        """Raises OutOfResources if there is no thread, and none can be started."""
        with self._lock:
            if self._threads <= self._unfinished and self._threads < self._most:
                self._start_thread()
            self._unfinished += 1
        self._jobs.put(job)

    def _start_thread(self) -> None:
        try:
            supervised(self._name, self._work, self._on_crash)
        except RuntimeError as error:
            if not self._threads:
                raise OutOfResources(f"this process is out of threads, or of address space for one: {error}") from error
        else:
            self._threads += 1

    def _work(self) -> None:
        while True:
            self._jobs.get()()
            with self._lock:
                self._unfinished -= 1

    def _on_crash(self, error: BaseException) -> None:
        """A job has raised, which none should. Another thread takes over the jobs that wait."""
        with self._lock:
            self._threads -= 1
            self._unfinished -= 1
            self._start_thread()


steppers = Workers("tq-async", 32)
latecomers = Workers("tq-overdue", 16)  # for async calls that are still waiting for a stepper at their deadline
copiers = Workers("tq-copy", 16)
notifiers = Workers("tq-notices", 4)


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
    except OutOfResources:
        pass  # this thread does it all
    except KeyboardInterrupt as error:  # the helpers that have started must stop too
        errors.append(error)
    work()
    for lock in locks:
        lock.acquire()
    if errors:
        raise errors[0]
