"""One process on each host imports torch once, and forks a client for each line of its input."""

import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

import msgspec
import torch

from scripts.chaos.async_worker import AsyncWorker
from scripts.chaos.blocking_workers import Auditor, Clearer, Consumer, Filler, Reader, Writer
from scripts.chaos.bugs import BUGS
from scripts.chaos.checkpoint_workers import Inspector, Saver
from scripts.chaos.history import Order
from scripts.chaos.worker import Worker

ROLES: dict[str, type[Worker]] = {
    "filler": Filler,
    "writer": Writer,
    "reader": Reader,
    "consumer": Consumer,
    "clearer": Clearer,
    "async": AsyncWorker,
    "saver": Saver,
    "inspector": Inspector,
    "auditor": Auditor,
}


def live(order: Order) -> None:
    os.environ["TQCTL_HOME"] = order.folder
    for bug in order.bugs:
        BUGS[bug]()
    role = ROLES[order.name.partition("-")[0]]
    role(order).run()
    Path(order.folder, f"{order.name}.finished").touch()
    # The end of a process would free the leases and the memory that its cancelled calls failed to give back.
    while True:
        signal.pause()


def serve() -> None:
    """The children are never reaped, so that their ids stay theirs."""
    warnings.filterwarnings("ignore", ".*left out of the result")
    torch.set_num_threads(1)
    for line in sys.stdin:
        order = msgspec.json.decode(line, type=Order)
        pid = os.fork()
        if pid == 0:
            try:
                live(order)
            except BaseException:  # noqa: BLE001 - it must not return into its parent's loop
                Path(order.folder, f"{order.name}.crash").write_text(traceback.format_exc())
            os._exit(1)
        print(pid, flush=True)


if __name__ == "__main__":
    serve()
