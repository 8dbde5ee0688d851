"""Starting the server in an actor, for the first time or after its process died.

Ray gives an actor up for good if its constructor raises. That suits a first start, whose caller wants the cause at
once. After a restart there are rows to lose, so the constructor returns and a thread waits for the cause to pass.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from transfer_queue.cluster.services import die
from transfer_queue.errors import ConfigError, Unreachable
from transfer_queue.runtime.threads import supervised

Server = TypeVar("Server")

_CHECK_SECONDS = 0.5
_PAUSE_AFTER_FAILURE = 5.0
_log = logging.getLogger("transfer_queue")


class Launch(Generic[Server]):
    """Starts one server, and lets the actor's methods wait for it."""

    def __init__(self, what: str, check: Callable[[], None], start: Callable[[], Server]) -> None:
        """`check` raises OSError or ConfigError while `start` can't succeed. It is repeated, so it must not leak."""
        self._what = what
        self._check = check
        self._start = start
        self._has_news = threading.Event()  # It is set while there is a server, or a reason why there is none.
        self._reason = ""
        self.server: Server | None = None

    def begin(self, is_restart: bool) -> None:
        if is_restart:
            supervised("tq-restart", self._restart, self._try_in_new_process)
            return
        self._check()
        self.server = self._start()
        self._has_news.set()

    def serving(self) -> Server:
        """Returns the server. Raises `Unreachable`, with the reason, while the server waits to start."""
        self._has_news.wait()
        if self.server is None:
            raise Unreachable(self._reason)
        return self.server

    def _restart(self) -> None:
        while True:
            try:
                self._check()
                break
            except (OSError, ConfigError) as error:
                self._explain(error)
            time.sleep(_CHECK_SECONDS)
        self._has_news.clear()
        self.server = self._start()
        self._has_news.set()

    def _try_in_new_process(self, error: BaseException) -> None:
        """Exits, so that Ray restarts the actor. A start that failed part-way may still hold ports and files."""
        self._explain(error)
        time.sleep(_PAUSE_AFTER_FAILURE)
        die()

    def _explain(self, error: BaseException) -> None:
        reason = f"{self._what} has restarted, and waits until it can serve: {error}"
        if reason != self._reason:
            # Ray shows this in the job's output. The server's own log may be on the disk that is full.
            _log.warning(reason)
        self._reason = reason
        self._has_news.set()
