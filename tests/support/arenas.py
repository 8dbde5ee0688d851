"""What the kernel says about arenas and their keepers."""

from pathlib import Path

import psutil


def arena_files(process):
    """The paths by which the arenas that this process has open can be opened."""
    paths = Path(f"/proc/{process.pid}/fd").iterdir()
    return [path for path in paths if "transfer-queue-arena" in str(path.resolve())]


def is_running(process):
    """A keeper is nobody's child, and in a container nobody may collect it once it has ended."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
