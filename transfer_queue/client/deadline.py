"""When a call gives up. It starts as the call is made, and covers connecting, queueing and locks."""

import math
import time

from transfer_queue.errors import TimedOut

# A server that is there reports a timeout itself, with the reason. This is how much longer we wait for that.
GRACE = 1.0


class Deadline:
    __slots__ = ("at", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.at = time.monotonic() + seconds

    def copy(self) -> "Deadline":
        other = Deadline(self.seconds)
        other.at = self.at
        return other

    def renew(self) -> None:
        """The call has got what it waited for, so its next part has the whole time again."""
        self.at = time.monotonic() + self.seconds

    def excuse(self, since: float) -> None:
        """The time from then until now went into useful work, such as a copy, and does not count."""
        now = time.monotonic()
        self.at = min(self.at + now - since, now + self.seconds)

    def set_length(self, seconds: float) -> None:
        """Keeps its start."""
        if seconds != self.seconds:
            self.at += seconds - self.seconds
            self.seconds = seconds

    @property
    def left(self) -> float:
        return max(0.0, self.at - time.monotonic())

    @property
    def second(self) -> float:
        """The same for deadlines that fall within one second of the clock."""
        return self.at if math.isinf(self.at) else math.floor(self.at)

    @property
    def last_moment(self) -> float:
        return self.at + GRACE

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self.at + GRACE

    def check(self, server: object) -> None:
        if self.is_overdue:
            raise TimedOut(f"{server} did not answer within {self.seconds:.3g} s")
