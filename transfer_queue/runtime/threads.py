"""Starts background threads. None of them may die unnoticed, so whoever starts one says what to do if it fails."""

import logging
import threading
from collections.abc import Callable

_log = logging.getLogger("transfer_queue")


def supervised(name: str, work: Callable[[], None], on_crash: Callable[[BaseException], None]) -> threading.Thread:
    """Starts a daemon thread. If `work` raises, the error is logged and `on_crash` is called with it."""

    def run() -> None:
        try:
            work()
        except BaseException as error:  # noqa: BLE001 - `on_crash` passes it on
            _log.exception("the thread %s failed", name)
            on_crash(error)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
