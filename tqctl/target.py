"""Finding the deployment that a command is about."""

import contextlib
import fcntl
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tqctl.failures import Code, Failure
from tqctl.options import shared
from transfer_queue.errors import TransferQueueError

if TYPE_CHECKING:
    from transfer_queue.client.admin import Admin
    from transfer_queue.wire.info import Endpoint
    from transfer_queue.wire.reports import PartitionSummary

ANSWER_SECONDS = 10.0  # for a controller to answer a question, or to restart


class NotRunning(Failure):
    """There is no sign of the deployment."""


@dataclass
class Target:
    name: str
    controller: "Endpoint"
    ray_address: str


def find() -> Target:
    """By its record, else on the given Ray cluster, else on those that run here."""
    from transfer_queue.cluster import discovery

    name, given = shared.deployment, shared.ray_address
    record = discovery.read_record(name)
    is_recorded = record and (given is None or same_address(given, record.ray_address))
    if record and is_recorded and discovery.find_recorded(name, ANSWER_SECONDS):
        return Target(name, record.controller, record.ray_address)
    if found := find_on_ray(name):
        return found
    if is_recorded:
        hint = "`tqctl up` starts it anew; `tqctl down` forgets it."
        raise Failure(f"the deployment {name!r} no longer answers", hint, Code.UNREACHABLE)
    cause = f"no deployment named {name!r} is running" + (f" on the Ray cluster at {given}" if given else "")
    raise NotRunning(cause, "Start one with `tqctl up`, or choose one from `tqctl ls`.", Code.UNREACHABLE)


def find_on_ray(name: str) -> Target | None:
    from transfer_queue.cluster import discovery, local

    for address in ray_addresses():
        with unless_named(), local.connected(address):
            if controller := discovery.find_on_ray(name, ANSWER_SECONDS):
                return Target(name, controller, address)
    return None


def unless_named() -> contextlib.AbstractContextManager[None]:
    """Passes over a cluster that is out of our reach, unless it is the one asked for."""
    return contextlib.nullcontext() if shared.ray_address else contextlib.suppress(TransferQueueError)


def same_address(one: str, other: str) -> bool:
    import socket

    def resolved(address: str) -> tuple[str, str]:
        host, _, port = address.rpartition(":")
        with contextlib.suppress(OSError, UnicodeError):
            host = socket.gethostbyname(host)
        return host, port

    return one == other or resolved(one) == resolved(other)


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """One `up` or `down` at a time, so that they neither start two Rays nor end one that is gaining a deployment."""
    from transfer_queue.cluster.discovery import home

    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(home() / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def ray_addresses() -> list[str]:
    from transfer_queue.cluster import local

    return [shared.ray_address] if shared.ray_address else [cluster.address for cluster in local.running()]


@contextlib.contextmanager
def admin(target: Target | None = None, *, moves_rows: bool = False, **settings: Any) -> Iterator["Admin"]:
    """A controller that is silent fails soon. With `moves_rows`, later calls get the deployment's own timeout."""
    from transfer_queue.client.admin import Admin

    timeout: dict[str, Any] = {} if moves_rows else {"timeout": ANSWER_SECONDS}
    with contextlib.closing(Admin((target or find()).controller, **timeout, **settings)) as opened:
        opened.connection.session.connect(ANSWER_SECONDS)
        yield opened


def existing(opened: "Admin", partition: str) -> "PartitionSummary":
    for summary in opened.partitions():
        if summary.partition == partition:
            return summary
    raise Failure(f"partition {partition!r} not found", "`tqctl inspect partition` lists them.", Code.NOT_FOUND)


def recorded_partitions(name: str) -> list[str]:
    """For shell completion, which must be quick and silent."""
    from transfer_queue.client.admin import Admin
    from transfer_queue.cluster import discovery

    with contextlib.suppress(TransferQueueError):
        if controller := discovery.find_recorded(name, patience=0):
            with contextlib.closing(Admin(controller, timeout=1.0)) as opened:
                return [summary.partition for summary in opened.partitions()]
    return []
