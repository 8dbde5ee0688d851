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


def private_mappings():
    """The first address and the end of each piece of an arena that a result of this process maps."""
    spans = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, *_ = line.split()
        if "transfer-queue-arena" in line and permissions.endswith("p"):
            spans.append([int(address, 16) for address in addresses.split("-")])
    return spans


def mapped_share(tensor):
    """How much of a dense tensor lies in an arena, from 0 to 1."""
    start = tensor.data_ptr()
    end = start + tensor.nbytes
    return sum(max(0, min(end, last) - max(start, first)) for first, last in private_mappings()) / tensor.nbytes


def arena_bytes(store):
    """What the kernel holds for the arenas of a `Standalone`."""
    units = [process for name, process in store.processes.items() if name != "controller"]
    return sum(512 * path.stat().st_blocks for unit in units for path in arena_files(unit))
