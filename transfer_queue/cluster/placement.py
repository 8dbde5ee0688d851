"""Choosing the Ray nodes on which a deployment's units run."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import In, NodeAffinitySchedulingStrategy, NodeLabelSchedulingStrategy

from transfer_queue.config.settings import StorageGroup
from transfer_queue.config.sizes import MIB, parse_bytes
from transfer_queue.errors import ConfigError
from transfer_queue.protocol.limits import EXTENT_BYTES

_Node = dict[str, Any]  # an entry of `ray.nodes()`


def choose_nodes(
    storage: StorageGroup, count: int, occupied_hosts: Sequence[str] = (), allowed: Sequence[str] | None = None
) -> list[str]:
    """Returns a node id for each of `count` new units, so that all the units are spread evenly over the hosts.

    `occupied_hosts` has the host of each unit that runs already. `allowed` has the ids of the nodes that may be chosen.
    """
    resource = storage.required_node_resource
    nodes = _nodes_with(resource)
    if allowed is not None:
        nodes = [node for node in nodes if node["NodeID"] in allowed]
    if not nodes:
        raise ConfigError(f"no Ray node has the resource {resource!r}, which required_node_resource asks for")

    this_node = ray.get_runtime_context().get_node_id()
    units_by_host = Counter(occupied_hosts)
    chosen: list[str] = []

    def crowding(node: _Node) -> tuple[int, int, bool]:
        """The host with the fewest units wins, then its node with the fewest new ones, and then this node."""
        is_elsewhere = node["NodeID"] != this_node
        return units_by_host[node["NodeManagerAddress"]], chosen.count(node["NodeID"]), is_elsewhere

    for _ in range(count):
        node = min(nodes, key=crowding)
        units_by_host[node["NodeManagerAddress"]] += 1
        chosen.append(node["NodeID"])
    _check_memory(storage, units_on_a_host=max(units_by_host.values()))
    return chosen


def scheduling_strategy(node_id: str, resource: str | None) -> Any:
    """Tells Ray to put a unit on this node or, if that dies, on another that has the resource.

    The unit does not ask for the resource itself: the least share of a GPU would keep a job from having it whole.
    """
    if resource is None:
        return NodeAffinitySchedulingStrategy(node_id, soft=True)
    nodes = _nodes_with(resource)
    label = _id_label(nodes[0])
    suitable_ids = [node["NodeID"] for node in nodes]
    return NodeLabelSchedulingStrategy(hard={label: In(*suitable_ids)}, soft={label: In(node_id)})


def _nodes_with(resource: str | None) -> list[_Node]:
    alive = [node for node in ray.nodes() if node["Alive"]]
    if resource is None:
        return alive
    return [node for node in alive if node["Resources"].get(resource)]


def _id_label(node: _Node) -> str:
    """Ray labels each node with its id, under a name that differs between releases. This finds that name."""
    labels: dict[str, str] = node["Labels"]
    return next(name for name, value in labels.items() if value == node["NodeID"])


def _check_memory(storage: StorageGroup, units_on_a_host: int) -> None:
    """Raises unless each unit's share of its host's memory has room for an extent of the largest size."""
    if storage.memory_per_host is None:
        return
    least = int(units_on_a_host * EXTENT_BYTES / storage.high_water) + 1
    if parse_bytes(storage.memory_per_host, "memory_per_host") < least:
        raise ConfigError(
            f"memory_per_host must be at least {least // MIB + 1}MiB for {units_on_a_host} units on a host"
        )
