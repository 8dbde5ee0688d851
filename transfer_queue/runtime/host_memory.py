"""How much memory this host has, which sets the default budgets of the units and the controller."""

from collections.abc import Iterator
from pathlib import Path

import psutil


def host_memory() -> int:
    """Returns the host's memory in bytes, or the limit of this process's container if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _memory_limit_files():
        if not path.exists():
            continue
        text = path.read_text().strip()
        if text.isdigit():  # It is "max" where there is no limit.
            limits.append(int(text))
    return min(limits)


def _memory_limit_files() -> Iterator[Path]:
    """Yields where Linux would keep the limit of this process's cgroup, and of each cgroup around it."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, subsystems, group = line.split(":", 2)
        if subsystems == "":  # cgroups version 2
            file_name = "memory.max"
        elif subsystems == "memory":  # cgroups version 1
            file_name = "memory.limit_in_bytes"
        else:
            continue
        for folder in (Path(group), *Path(group).parents):
            yield Path("/sys/fs/cgroup", subsystems, *folder.parts[1:], file_name)
