"""The client. `api` has the calls, `access` and `transfers` move the bytes, and `session` talks to the controller."""

from typing import Any


def __getattr__(name: str) -> Any:
    # On first use, because they need torch and the rest of this package does not.
    if name in ("AsyncTransferQueueClient", "TransferQueueClient"):
        from transfer_queue.client import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
