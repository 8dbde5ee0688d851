"""Which Ray clusters have a node on this host, and whether they answer. None of this loads Ray."""

import contextlib
import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from transfer_queue.cluster.discovery import LocalRay, Record, home, is_listening
from transfer_queue.cluster.local import processes
from transfer_queue.errors import InvalidRequest, Unreachable

_ANSWER_SECONDS = 5.0
_HIGHEST_PORT = 65535

# Ray's head is a gRPC server. It answers the HTTP/2 greeting with a frame of settings, and a frame's type follows
# the three bytes of its length.
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_LENGTH_BYTES = 3
_SETTINGS_FRAME = b"\x04"


@dataclass
class Cluster:
    """A Ray cluster, known by its head's HOST:PORT."""

    address: str
    ours: LocalRay | None = None  # It is set if `start` began the cluster, under this TQCTL_HOME.


def running() -> list[Cluster]:
    """Returns the clusters of which this user has a node here, newest first. RAY_TMPDIR limits it to those under it."""
    clusters: dict[str, Cluster] = {}
    for raylet in processes.raylets():
        with contextlib.suppress(psutil.Error, OSError):  # It has just ended, or it is another user's.
            cluster = _cluster_of(raylet)
            if cluster is not None:
                clusters.setdefault(cluster.address, cluster)
    return list(clusters.values())


def _cluster_of(raylet: psutil.Process) -> Cluster | None:
    """Returns the raylet's cluster, or None if `running` should not list it."""
    flags = processes.flags_of(raylet)
    owner = raylet.environ().get(processes.OWNER_VARIABLE)
    if raylet.uids().real != os.getuid() or owner == processes.THROWAWAY_OWNER:
        return None
    temporary_folder = Path(flags.get("--temp_dir", "/"))
    if not temporary_folder.is_relative_to(os.environ.get("RAY_TMPDIR", "/")):
        return None
    address = flags.get("--gcs-address")
    if address is None:
        return None
    if owner == this_owner():
        return Cluster(address, ours=processes.led_by(os.getsid(raylet.pid)))
    return Cluster(address)


def this_owner() -> str:
    """Returns the mark of the clusters that were started under this TQCTL_HOME."""
    return str(home().resolve())


def cluster_at(address: str) -> Cluster:
    """Describes the cluster at this address, whether or not it has a node here."""
    for cluster in running():
        if cluster.address == address:
            return cluster
    return Cluster(address)


def require_node_here(address: str) -> str:
    """Returns the IP address of this host's node of that cluster, or raises `Unreachable` if it has none.

    Without a node here, `ray.init` may end the process with no explanation.
    """
    port = address.rpartition(":")[2]  # A head has many names, but one port.
    for raylet in processes.raylets():
        with contextlib.suppress(psutil.Error):
            flags = processes.flags_of(raylet)
            if flags.get("--gcs-address", "").endswith(f":{port}"):
                return flags["--node_ip_address"]
    raise Unreachable(
        f"this host is not a node of the Ray cluster at {address}: run this on one that is,"
        f" or first run `ray start --address {address} --num-cpus 0` here"
    )


def is_from_another_host(record: Record) -> bool:
    """Tells whether the record was written elsewhere, so that its process ids and loopback addresses mean nothing."""
    if record.host != socket.gethostname():
        return True
    if record.local_ray is None:
        return False
    return any(processes.has_another_network(process.pid) for process in processes.members_of(record.local_ray))


def current_address() -> str | None:
    """Returns the address of the cluster that a plain `ray.init()` would join, if that is up."""
    address = address_in(current_cluster_file(os.environ))
    if is_listening(address) and responds(address):  # After a reboot, another program may have the port.
        return address
    return None


def current_cluster_file(environment: Mapping[str, str]) -> Path:
    """Returns the file in which a `ray start` with this environment leaves its address, for `ray.init()` to find."""
    temporary_folder = "/tmp"
    if sys.platform == "linux":
        temporary_folder = environment.get("TMPDIR", temporary_folder)
    return Path(environment.get("RAY_TMPDIR", temporary_folder), "ray", "ray_current_cluster")


def address_in(cluster_file: Path) -> str:
    """Returns the address in a `current_cluster_file`, or "" if there is no such file."""
    if not cluster_file.exists():
        return ""
    return cluster_file.read_text().strip()


def responds(address: str) -> bool:
    """Tells within seconds whether a Ray head answers at this address. Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    is_host = bool(host) and "/" not in host
    is_port = port.isdigit() and int(port) <= _HIGHEST_PORT
    if not (is_host and is_port):
        raise InvalidRequest(f"a Ray address is HOST:PORT, of the head node, not {address!r}")
    if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
        return is_listening(address)  # It would not answer a greeting that is not encrypted.
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            frame_start = connection.recv(_FRAME_LENGTH_BYTES + 1)
    except OSError:
        return False
    return frame_start[_FRAME_LENGTH_BYTES:] == _SETTINGS_FRAME
