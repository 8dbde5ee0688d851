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
    from transfer_queue.cluster.discovery import Record
    from transfer_queue.protocol.endpoint import Endpoint
    from transfer_queue.protocol.reports import PartitionSummary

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

    name = shared.deployment
    recorded = record()
    if recorded and discovery.find_recorded(name, ANSWER_SECONDS):
        return Target(name, recorded.controller, recorded.ray_address)
    if found := find_on_ray(name):
        return found
    if recorded:
        refuse_if_out_of_reach(recorded)
        hint = "`tqctl up` starts it anew; `tqctl down` forgets it."
        raise Failure(f"the deployment {name!r} no longer answers", hint, Code.UNREACHABLE)
    cause = f"no deployment named {name!r} is running"
    if shared.ray_address:
        cause += f" on the Ray cluster at {shared.ray_address}"
    raise NotRunning(cause, "Start one with `tqctl up`, or choose one from `tqctl ls`.", Code.UNREACHABLE)


def record() -> "Record | None":
    """What `up` left for this deployment, unless the command names another Ray cluster."""
    from transfer_queue.cluster import discovery

    found = discovery.read_record(shared.deployment)
    if found and shared.ray_address and not same_address(shared.ray_address, found.ray_address):
        return None
    return found


def refuse_if_out_of_reach(recorded: "Record") -> None:
    """Hosts may share a home folder. Silence from another host's deployment doesn't show that it has ended."""
    from transfer_queue.cluster import discovery, local

    presence = discovery.presence(recorded.controller)
    if presence is discovery.Presence.THERE:
        return
    if recorded.local_ray is None and discovery.is_listening(recorded.ray_address):
        return  # its Ray cluster can say
    if presence is discovery.Presence.GONE and not local.is_from_another_host(recorded):
        return
    cause = f"the deployment {recorded.name!r} was started on another host, {recorded.host}, and can't be reached here"
    hint = f"Run this there, or use another --name. If that host is gone for good, remove {recorded.path}."
    raise Failure(cause, hint, Code.UNREACHABLE)


def find_on_ray(name: str) -> Target | None:
    from transfer_queue.cluster import discovery

    for address in ray_addresses():
        with contextlib.ExitStack() as connection:
            with unless_named():
                connection.enter_context(joined(address))
            if not discovery.is_on_ray():
                continue
            if controller := discovery.find_on_ray(name, ANSWER_SECONDS):
                return Target(name, controller, address)
    return None


def joined(address: str) -> contextlib.AbstractContextManager[None]:
    """Connects this process to a Ray cluster for the length of a block."""
    from transfer_queue.cluster import local

    return local.connected(address, quiet=not shared.debug)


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
    """The clusters to search for a deployment that has no record."""
    from transfer_queue.cluster import local

    refuse_ray_url()
    if shared.ray_address:
        return [shared.ray_address]
    return [cluster.address for cluster in local.running()]


def refuse_ray_url() -> None:
    if shared.ray_url:
        cause = f"RAY_ADDRESS is the URL {shared.ray_url}, by which a Ray cluster can't be joined"
        hint = "Give the head's HOST:PORT with --address, or --address auto for a cluster on this machine."
        raise Failure(cause, hint, Code.USAGE)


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
