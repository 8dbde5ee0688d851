"""Describes the machine on which the command runs, for the report."""

import contextlib
import os
import platform
from importlib.metadata import version
from pathlib import Path


def host() -> str:
    return platform.node()


def cpu() -> str:
    """Returns the processor's model, or its architecture where the system names no model."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = line.partition(":")
            if name.strip() == "model name":
                return value.strip()
    return platform.machine()


def environment() -> dict[str, str]:
    found = {"cores": str(os.cpu_count())}
    for package in ("tqctl", "ray", "torch"):
        found[package] = version(package)
    return found
