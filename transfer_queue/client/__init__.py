"""The client: everything that runs in the process of a program that puts, takes or gets rows.

`api` has the public calls, and `admin` has the operator's. Each call is written once, as a generator, and `drivers`
runs it either on the caller's thread or for an event loop.

A put goes through these files:

1. `api` asks `connection` for this process's session and a deadline, and has `codec` turn the data into bytes.
2. `put` lays the columns end to end.
3. `write_extents` cuts the bytes into extents, and chooses units. `place_copies` gives the extents their copies, each
   through a `unit_client`. If no unit has room, `put` waits for a ticket from the controller, and writes again.
4. `put` sends a `Commit` through `session`. Only now do readers see the rows.

A get goes through these:

1. `api` asks `connection` for the session and a deadline.
2. `get` sends a `Locate` through `session`, learns where each cell is, and allocates a buffer for each field.
3. `read_extents` chooses a unit for each extent, and `spares` may bring the extent to this host. `mapped_reads` maps
   the large fields. `ranges` groups the other bytes into requests, and `unit_client` copies them into the buffers. If
   an extent has gone meanwhile, `get` starts again.
4. `api` has `codec` turn the buffers into tensors.

Only `api`, `metas` and `takes` need torch. `admin`, `connection` and `session` don't need numpy either.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    # The client classes are imported on first use, because they load torch.
    if name in ("AsyncTransferQueueClient", "TransferQueueClient"):
        from transfer_queue.client import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
