"""The pools of threads that all the clients in a process share, for copies and for the steps of async calls."""

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from transfer_queue.errors import OutOfResources
from transfer_queue.runtime.threads import supervised

T = TypeVar("T")


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


CORES = _usable_cores()


class Workers:
    """A pool of up to `most` threads, which start as they are needed. A job must not raise.

    Unlike an executor's, these threads never delay the exit of the process, and they serve until then.
    """

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._most = most
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.RLock()  # a finaliser may submit from inside `submit`
        self._threads = 0
        self._unfinished = 0  # jobs that are running or waiting

    @property
    def is_saturated(self) -> bool:
        """Whether a new job would have to wait for a thread."""
        return self._unfinished >= self._most

    def submit(self, job: Callable[[], None]) -> None:
        """Raises OutOfResources if there is no thread, and none can be started."""
        with self._lock:
            all_are_busy = self._unfinished >= self._threads
            if all_are_busy and self._threads < self._most:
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
            self._jobs.get()()  # a variable would keep the job, and its buffers, alive until the next one came
            with self._lock:
                self._unfinished -= 1

    def _on_crash(self, error: BaseException) -> None:
        """A job has raised, which none should. Another thread takes over the jobs that wait."""
        with self._lock:
            self._threads -= 1
            self._unfinished -= 1
            self._start_thread()


steppers = Workers("tq-async", 32)  # run the steps of async calls, between their waits
latecomers = Workers("tq-overdue", 16)  # run the async calls that are still waiting for a stepper at their deadline
copiers = Workers("tq-copy", 16)  # help in `run_each`
notifiers = Workers("tq-notices", 4)  # send a session's notices to the controller


def run_each(action: Callable[[T], None], items: Sequence[T], width: int) -> None:
    """Runs the action for each item, on up to `width` threads, this one included.

    After an error, no more items are begun, and the first error is raised. No action is still running when it returns.
    """
    if width <= 1 or len(items) <= 1:
        for item in items:
            action(item)
        return
    work = _SharedWork(action, items)
    # A copier has its lock while it works. To take the lock is to wait for the copier, or to keep it from starting.
    locks = [threading.Lock() for _ in range(min(width, len(items)) - 1)]
    try:
        for lock in locks:
            copiers.submit(functools.partial(work.run_unless_too_late, lock))
    except OutOfResources:
        pass  # this thread does it all
    except KeyboardInterrupt as error:  # the copiers that have started must stop too
        work.errors.append(error)
    work.run()
    for lock in locks:
        lock.acquire()
    if work.errors:
        raise work.errors[0]


class _SharedWork(Generic[T]):
    """The items of one `run_each`. Each thread takes the next, until none is left or an action has raised."""

    def __init__(self, action: Callable[[T], None], items: Sequence[T]) -> None:
        self.errors: list[BaseException] = []
        self._action = action
        self._remaining = iter(items)

    def run(self) -> None:
        try:
            for item in self._remaining:
                if self.errors:
                    return
                self._action(item)
        except BaseException as error:  # noqa: BLE001 - the caller's thread raises it
            self.errors.append(error)

    def run_unless_too_late(self, lock: threading.Lock) -> None:
        if lock.acquire(blocking=False):
            self.run()
            lock.release()
