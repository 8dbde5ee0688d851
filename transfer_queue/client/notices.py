"""Notices are the clean-up that nobody waits for, such as aborting a call or returning a ticket.

A notice must reach the controller before any later call is served. So it rides on every call until one of those has
been answered. In case the program makes no more calls, it is also *flushed*: sent on the lifeline, with a ping.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

from transfer_queue.client.lifeline import Link
from transfer_queue.protocol import messages as m

T = TypeVar("T")


class Outbox:
    """The notices of one session that the controller is not yet known to have read.

    Any thread may use it, and so may a finaliser. It has no lock, which a KeyboardInterrupt could leave held.
    """

    def __init__(self, numbers: Iterator[int]) -> None:
        self._numbers = numbers  # These are shared with the session, since a flush needs a `seq` that no call has.
        self._notices: dict[int, m.Notice] = {}
        self._unflushed: deque[int] = deque()  # The numbers of the notices that have not been sent on the lifeline.
        self._flushes: dict[int, list[int]] = {}  # The numbers of the notices in each unanswered flush, by its `seq`.

    def add(self, notice: m.Notice) -> None:
        number = next(self._numbers)
        self._notices[number] = notice
        self._unflushed.append(number)

    def pending(self) -> dict[int, m.Notice]:
        """The notices that the next call must carry, by their numbers."""
        return self._notices.copy()

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._notices.pop(number, None)

    def flush(self, link: Link | None) -> None:
        """Sends the new notices that no call has happened to deliver."""
        if link is None or link.broken or not self._unflushed:
            return
        notices = {number: self._notices.get(number) for number in drain(self._unflushed)}
        undelivered = [notice for notice in notices.values() if notice is not None]
        if undelivered:
            seq = next(self._numbers)
            self._flushes[seq] = list(notices)
            link.send(m.Call(link.client, link.number, seq, m.Ping(), timeout=0, notices=undelivered))

    def flush_again(self, link: Link | None) -> None:
        """Sends whatever a refusal, a broken link or an interrupt has left undelivered."""
        if not self._flushes:
            self._unflushed.extend(self._notices.copy())
            self.flush(link)

    def on_answer(self, seq: int) -> None:
        """If this is the answer to a flush, that flush's notices have been read."""
        self.forget(self._flushes.pop(seq, ()))

    def give_up_flushes(self) -> None:
        """No answer will come to the flushes in flight. Their notices stay, for `flush_again`."""
        self._flushes.clear()


def drain(items: "deque[T]") -> list[T]:
    """Takes all the items out, while other threads may be adding or taking some."""
    drained = []
    while items:
        try:
            drained.append(items.popleft())
        except IndexError:  # Another thread took the last.
            break
    return drained
