"""Asking Ray about its nodes, and which of them may hold units."""

import ray
from ray._private import state  # The public state API needs Ray's dashboard.

from transfer_queue.cluster.placement import Node
from transfer_queue.net.listening import numeric
from transfer_queue.protocol.messages import UnitTarget

_HEAD_RESOURCE = "node:__internal_head__"


def draining_ids() -> set[str]:
    """Returns the ids of the nodes that Ray is draining, as it does before a spot instance is taken back."""
    return set(state.state.get_draining_nodes())


def living(target: UnitTarget, required_resource: str | None) -> list[Node]:
    closed = draining_ids().union(target.closed_nodes)
    this_node = ray.get_runtime_context().get_node_id()
    nodes = []
    for entry in ray.nodes():
        if not entry["Alive"]:
            continue
        node = Node(entry["NodeID"], numeric(entry["NodeManagerAddress"]), is_here=entry["NodeID"] == this_node)
        resources = entry["Resources"]
        # A unit does not ask for the resource itself: the least share of a GPU would keep a job from having it whole.
        has_resource = required_resource is None or bool(resources.get(required_resource))
        node.is_open = has_resource and node.id not in closed
        if target.allowed_nodes is None:
            node.is_last_resort = _HEAD_RESOURCE in resources and not resources.get("CPU")
        elif node.id not in target.allowed_nodes:
            node.is_open = False
        nodes.append(node)
    return nodes
