"""Ray on this host: finding the clusters that run here, joining one, and starting and ending one of our own.

- `processes` reads Ray's processes, which is the only way to learn what runs here without joining it.
- `finding` tells which clusters there are, and whether they answer.
- `joining` connects this process to one.
- `own` starts and ends a Ray of our own, and `loopback` has the addresses at which that listens.

Other packages use the names below. Importing them does not load Ray.
"""

from transfer_queue.cluster.local.finding import Cluster, cluster_at, current_address, is_from_another_host, running
from transfer_queue.cluster.local.joining import client_environment, connect_or_start, connected
from transfer_queue.cluster.local.own import WORKER_RESOURCE, end, start, throwaway
from transfer_queue.cluster.local.processes import wake, wake_controller

__all__ = [
    "WORKER_RESOURCE",
    "Cluster",
    "client_environment",
    "cluster_at",
    "connect_or_start",
    "connected",
    "current_address",
    "end",
    "is_from_another_host",
    "running",
    "start",
    "throwaway",
    "wake",
    "wake_controller",
]
