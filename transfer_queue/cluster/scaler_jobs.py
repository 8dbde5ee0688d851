"""The scaler's slow work. Each start and each drain has a thread, and one that fails is not tried again at once."""

import logging
import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from transfer_queue.errors import TransferQueueError
from transfer_queue.protocol import messages as m
from transfer_queue.runtime.threads import supervised

_FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 300.0


class Cancelled(Exception):
    """A job raises this once it has seen that it is no longer wanted."""


@dataclass
class Job:
    subject: Hashable  # Jobs with the same subject share their failures.
    is_problem: bool = True  # whether its failure makes the deployment degraded
    began: float = field(default_factory=time.monotonic)
    is_cancelled: bool = False
    failure: TransferQueueError | None = None
    thread: threading.Thread = field(init=False)

    def check_wanted(self) -> None:
        if self.is_cancelled:
            raise Cancelled


@dataclass
class _Setback:
    failure: TransferQueueError
    is_problem: bool
    pause: float
    retry_at: float


class Jobs:
    """The jobs of one kind, by unit. Only the scaler's own thread calls the methods."""

    def __init__(self, log: logging.Logger, on_end: Callable[[], None]) -> None:
        self.running: dict[str, Job] = {}
        self._setbacks: dict[Hashable, _Setback] = {}
        self._log = log
        self._on_end = on_end

    def begin(self, unit: str, job: Job, work: Callable[[Job], None]) -> None:
        def run() -> None:
            try:
                work(job)
            except Cancelled:
                pass
            except TransferQueueError as error:
                job.failure = error
            self._on_end()

        def on_crash(error: BaseException) -> None:
            job.failure = TransferQueueError(f"the scaling of {unit} failed: {error!r}")

        self.running[unit] = job
        job.thread = supervised("tq-scaler-job", run, on_crash)

    def collect(self) -> list[str]:
        """Takes note of the jobs that have ended. Returns the units whose job has failed."""
        failed = []
        for unit, job in list(self.running.items()):
            if job.thread.is_alive():
                continue
            del self.running[unit]
            if job.failure is not None:
                self.note_failure(job.subject, job.failure, job.is_problem)
                failed.append(unit)
        return failed

    def note_failure(self, subject: Hashable, failure: TransferQueueError, is_problem: bool = True) -> None:
        if not self.may_try(subject):  # Another job has just failed in the same way.
            return
        pause = _FIRST_PAUSE
        if subject in self._setbacks:
            pause = min(2 * self._setbacks[subject].pause, _LONGEST_PAUSE)
        self._setbacks[subject] = _Setback(failure, is_problem, pause, time.monotonic() + pause)
        self._log.warning("%s; the next try is in %.0f s", failure, pause)

    def may_try(self, subject: Hashable) -> bool:
        return subject not in self._setbacks or self._setbacks[subject].retry_at <= time.monotonic()

    def forget_setbacks(self, due_by: float = math.inf) -> None:
        """Forgets the failures whose next try was due by then, unless that try is under way."""
        retried = {job.subject for job in self.running.values()}
        for subject, setback in list(self._setbacks.items()):
            if setback.retry_at <= due_by and subject not in retried:
                del self._setbacks[subject]

    def problems(self) -> list[m.Error]:
        return [m.Error.of(setback.failure) for setback in self._setbacks.values() if setback.is_problem]
