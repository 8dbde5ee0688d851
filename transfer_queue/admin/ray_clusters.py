"""Choosing the Ray cluster on which to look for a deployment or to start one, and joining it.

Looking at a deployment that has a record needs no Ray cluster. So `cluster.local`, which searches this host's
processes, is imported only by the functions that use it.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from transfer_queue.admin.errors import RayAddressIsURL
from transfer_queue.cluster import discovery
from transfer_queue.errors import TransferQueueError, Unreachable


class RayChoice:
    """Says which Ray cluster is meant.

    `address` is the head's HOST:PORT, or "auto" for any cluster that runs on this host, or "local" to make
    `start_deployment` start a cluster even if one is running. Without it, RAY_ADDRESS decides, and then "auto".
    If `quiet`, Ray's own messages are hidden while this process is joined to the cluster.
    """

    def __init__(self, address: str | None = None, quiet: bool = True) -> None:
        given = address or os.environ.get("RAY_ADDRESS") or "auto"
        self.quiet = quiet
        self.wants_own = given == "local"
        self.url: str | None = None  # RAY_ADDRESS, if it is a URL
        self.address: str | None = None  # None if no particular cluster is named
        if not address and "://" in given:
            self.url = given
        elif given not in ("auto", "local"):
            self.address = given

    def allows(self, address: str) -> bool:
        """Whether a deployment on the cluster at this address may be the one that is meant."""
        if self.address is None or self.address == address:
            return True
        return _resolved(self.address) == _resolved(address)

    def candidates(self) -> list[str]:
        """The addresses to search for a deployment that has no record: the named one, else those of this host."""
        if self.url:
            raise RayAddressIsURL(f"RAY_ADDRESS is the URL {self.url}, by which a Ray cluster can't be joined")
        if self.address:
            return [self.address]
        from transfer_queue.cluster import local

        return [cluster.address for cluster in local.running()]


def join_ray(address: str, quiet: bool = True) -> AbstractContextManager[None]:
    """Connects this process to a Ray cluster during a block. If `quiet`, `sys.stdout` leads nowhere meanwhile.

    A process can be connected to one cluster only. If it is connected to this one already, that connection is used.
    """
    if discovery.is_on_ray():
        joined = sys.modules["ray"].get_runtime_context().gcs_address
        if not RayChoice(address).allows(joined):
            raise Unreachable(f"this process has joined the Ray cluster at {joined}, so it can't join {address}")
        return contextlib.nullcontext()

    from transfer_queue.cluster import local

    return local.connected(address, quiet)


def throwaway_ray(
    second_node: bool = False, options: Sequence[str] = (), environment: Mapping[str, str] | None = None
) -> AbstractContextManager[str]:
    """Starts and joins a Ray cluster that no other program finds, for the length of a block. Gives its address.

    `options` go to each node's `ray start`, and `environment` to its processes.
    """
    from transfer_queue.cluster import local

    return local.throwaway(second_node, options, environment)


def skip_if_out_of_reach(ray: RayChoice) -> AbstractContextManager[None]:
    """Ignores a failure to use one of this host's clusters. A failure to use a cluster that was named is raised."""
    if ray.address:
        return contextlib.nullcontext()
    return contextlib.suppress(TransferQueueError)


def _resolved(address: str) -> tuple[str, str]:
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError, UnicodeError):
        host = socket.gethostbyname(host)
    return host, port
