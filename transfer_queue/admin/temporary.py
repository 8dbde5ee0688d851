"""A deployment for the use of this process alone, such as a benchmark needs. It has no record."""

from collections.abc import Mapping, Sequence
from typing import Any

from transfer_queue.cluster import deployment
from transfer_queue.config import resolve
from transfer_queue.errors import InvalidRequest


class TemporaryDeployment:
    """A deployment that ends with this process's Ray job, if `stop` has not ended it before."""

    def __init__(self, started: deployment.Deployment) -> None:
        self.controller = started.endpoint
        self.units = started.units  # their Ray actors
        self._started = started

    def stop(self) -> None:
        self._started.stop()


def start_temporary(settings: Mapping[str, Any], nodes: Sequence[str] | None = None) -> TemporaryDeployment:
    """Starts a deployment on the Ray cluster that this process has joined, and returns once it serves.

    `nodes` are the ids of the Ray nodes that may hold its units.
    """
    config = resolve(settings)
    started = deployment.start(config, detached=False, nodes=nodes)
    if started is None:
        raise InvalidRequest(f"this Ray cluster has a deployment named {config['name']!r} already")
    return TemporaryDeployment(started)
