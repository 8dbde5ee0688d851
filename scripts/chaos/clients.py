"""One process on each host imports torch once, and forks a client for each line of its input."""

import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

import torch

from scripts.chaos.async_worker import AsyncWorker
from scripts.chaos.blocking_workers import Auditor, Clearer, Consumer, Filler, Reader, Writer
from scripts.chaos.bugs import BUGS
from scripts.chaos.checkpoint_workers import Inspector, Saver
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


def live(folder: Path, name: str, life: int, seed: int, pause: float) -> None:
    role = ROLES[name.partition("-")[0]]
    role(folder, name, life, seed, pause).run()
    (folder / f"{name}.finished").touch()
    # The end of a process would free the leases and the memory that its cancelled calls failed to give back.
    while True:
        signal.pause()


def serve(folder: Path, seed: int, pause: float, bugs: list[str]) -> None:
    warnings.filterwarnings("ignore", ".*left out of the result")
    torch.set_num_threads(1)
    for bug in bugs:
        BUGS[bug]()
    children = []  # never reaped, so that their ids stay theirs
    try:
        for line in sys.stdin:
            name, life = line.split()
            pid = os.fork()
            if pid == 0:
                try:
                    live(folder, name, int(life), seed, pause)
                except BaseException:  # noqa: BLE001 - it must not return into its parent's loop
                    (folder / f"{name}.crash").write_text(traceback.format_exc())
                os._exit(1)
            children.append(pid)
            print(pid, flush=True)
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4:])
