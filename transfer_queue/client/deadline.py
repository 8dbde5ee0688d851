"""When a call gives up. Its deadline starts as the call is made, and covers connecting, queueing and locks."""

import math
import time

from transfer_queue.errors import TimedOut

# A server that is alive reports a timeout itself, with the reason. The client waits this much longer for that report.
GRACE = 1.0


class Deadline:
    """`at` is a reading of `time.monotonic()`, and `seconds` is the timeout that the call was given."""

    __slots__ = ("at", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.at = time.monotonic() + seconds

    def copy(self) -> "Deadline":
        other = Deadline(self.seconds)
        other.at = self.at
        return other

    def renew(self) -> None:
        """Gives the call its whole timeout again. This is for when it has got what it was waiting for."""
        self.at = time.monotonic() + self.seconds

    def excuse(self, since: float) -> None:
        """Gives back the time from `since` until now, which went into useful work such as a copy."""
        now = time.monotonic()
        self.at = min(self.at + now - since, now + self.seconds)

    def set_length(self, seconds: float) -> None:
        """Changes the timeout, which still counts from the same start."""
        if seconds != self.seconds:
            self.at += seconds - self.seconds
            self.seconds = seconds

    @property
    def left(self) -> float:
        return max(0.0, self.at - time.monotonic())

    @property
    def second(self) -> float:
        """The whole second of the clock in which the deadline falls."""
        if math.isinf(self.at):
            return self.at
        return math.floor(self.at)

    @property
    def last_moment(self) -> float:
        """When the client stops waiting even for the server's report of the timeout."""
        return self.at + GRACE

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self.at + GRACE

    def check(self, server: object) -> None:
        if self.is_overdue:
            raise TimedOut(f"{server} did not answer within {self.seconds:.3g} s")
