"""Ray's processes on this host, as the operating system shows them.

Each node of a Ray cluster has one process named "raylet", whose command line says which cluster it belongs to.
A Ray that we start gets a Unix session of its own, by which its processes are told from all others.
"""

import contextlib
import os

import psutil

from transfer_queue.cluster.discovery import LocalRay

# Every Ray that we start has this variable in its environment. It holds the TQCTL_HOME that the Ray belongs to, or
# THROWAWAY_OWNER.
OWNER_VARIABLE = "TQCTL_RAY_OWNER"
THROWAWAY_OWNER = "throwaway"

_START_TIME_TOLERANCE = 2  # seconds by which two readings of one process's start time may differ


def raylets() -> list[psutil.Process]:
    """Returns this host's raylets, newest first."""
    found = []
    for process in psutil.process_iter(["name", "create_time"]):
        if process.info["name"] == "raylet" and not has_another_network(process.pid):
            found.append(process)
    found.sort(key=lambda raylet: raylet.info["create_time"], reverse=True)
    return found


def flags_of(process: psutil.Process) -> dict[str, str]:
    """Returns the `--flag=value` words of its command line, such as {"--gcs-address": "10.0.0.1:6379"}."""
    flags = {}
    for word in process.cmdline():
        flag, _, value = word.partition("=")
        flags[flag] = value
    return flags


def has_another_network(pid: int) -> bool:
    """Tells whether a process that we can see has addresses of its own, as one in a container does."""
    try:
        return os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
    except OSError:
        return False


def led_by(pid: int) -> LocalRay:
    """Identifies the Ray whose Unix session this process leads."""
    return LocalRay(pid, psutil.Process(pid).create_time())


def members_of(ours: LocalRay) -> list[psutil.Process]:
    """Returns the live processes of a Ray that we started."""
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) != ours.pid or process.status() == psutil.STATUS_ZOMBIE:
                continue
            is_leader = process.pid == ours.pid
            if is_leader and abs(process.create_time() - ours.started) > _START_TIME_TOLERANCE:
                return []  # Another program has the id now, as can happen after a reboot.
            # Ray's workers write their titles over their environments, so they are known by name.
            if process.name().startswith("ray::") or OWNER_VARIABLE in process.environ():
                members.append(process)
    return members


def keepers_on(address: str) -> list[psutil.Process]:
    """Returns the keepers of this host's units on the Ray at this address, which is a word of their command lines."""
    keepers = []
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        is_keeper = any(word.endswith("keeper_process.py") for word in words)
        if is_keeper and address in words and not has_another_network(process.pid):
            keepers.append(process)
    return keepers


def wake(ours: LocalRay) -> bool:
    """Resumes any of its processes that are stopped. Returns False if the Ray has died, even in part."""
    names = set()
    for process in members_of(ours):
        with contextlib.suppress(psutil.Error):
            process.resume()
            names.add(process.name())
    return "raylet" in names and "gcs_server" in names


def wake_controller(pid: int) -> None:
    """Resumes a stopped controller, which Ray could not end. Does nothing if the controller is on another host."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.name().startswith("ray::Controller"):
            process.resume()
