"""Creating, finding and ending the Ray actors of one deployment's units.

A unit's actor is named "TransferQueueStorageUnit/CONTROLLER/NODE/unit-0", with the ids of its controller's actor and of
its node. So any process can find a deployment's units and their nodes, and can't confuse them with those of an earlier
deployment that had the same name.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from transfer_queue.client.admin import Admin
from transfer_queue.cluster import discovery
from transfer_queue.errors import ConfigError, TransferQueueError, UnitUnavailable

KIND = "TransferQueueStorageUnit"
_ACTOR_ID_DIGITS = 12  # how much of the controller's actor id goes into a unit's name
_RETIRE_SECONDS = 5.0
_JOIN_SECONDS = 30.0


@dataclass(frozen=True)
class UnitActors:
    controller_id: str  # of the actor that holds the deployment's name

    @property
    def prefix(self) -> str:
        return f"{KIND}/{self.controller_id[:_ACTOR_ID_DIGITS]}/"

    def nodes(self) -> dict[str, str]:
        """Returns the node id of each unit that Ray runs, is starting or is restarting."""
        nodes = {}
        for actor_name in discovery.actor_names():
            if actor_name.startswith(self.prefix):
                node_id, _, unit = actor_name.removeprefix(self.prefix).partition("/")
                nodes[unit] = node_id
        return nodes

    def handles(self, nodes: dict[str, str]) -> list[Any]:
        """Returns the handles of those of these units that live. `nodes` has each unit's node id."""
        return living(self._actor_name(unit, node_id) for unit, node_id in nodes.items())

    def create(self, actor_class: Any, unit: str, node_id: str, lifetime: str | None, **arguments: Any) -> Any:
        """Returns a handle at once. Ray restarts the unit only on this node, since its memory is there."""
        return actor_class.options(
            name=self._actor_name(unit, node_id),
            namespace=discovery.NAMESPACE,
            lifetime=lifetime,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        ).remote(name=unit, **arguments)

    def _actor_name(self, unit: str, node_id: str) -> str:
        return f"{self.prefix}{node_id}/{unit}"


def living(actor_names: Iterable[str]) -> list[Any]:
    found = [discovery.find_actor(actor_name) for actor_name in actor_names]
    return [actor for actor in found if actor is not None]


def end(*groups: list[Any]) -> None:
    """Gives each group of actors in turn a moment to clean up, then kills them all."""
    try:
        for actors in groups:
            if actors:
                calls = [actor.retire.remote() for actor in actors]
                ray.wait(calls, num_returns=len(calls), timeout=_RETIRE_SECONDS)
    finally:
        for actor in itertools.chain(*groups):
            ray.kill(actor)


def await_joined(admin: Admin, units: list[str], what: str) -> None:
    """For units that listen already, so that only the network can keep them from the controller."""
    try:
        admin.await_units(units, _JOIN_SECONDS)
    except UnitUnavailable as error:
        raise UnitUnavailable(
            f"{what} can't reach {admin.connection.controller!r} ({error}); check listen_on, ports and any firewall"
        ) from None


def start_failure(what: str, error: BaseException) -> TransferQueueError:
    """Ray reports a constructor's error as the text of a traceback, whose last line has the cause."""
    last_line = str(error).strip().splitlines()[-1]
    _, config_error, cause = last_line.rpartition("ConfigError: ")
    if config_error:
        return ConfigError(f"{what} did not start: {cause}")
    return TransferQueueError(f"{what} did not start: {last_line}")
