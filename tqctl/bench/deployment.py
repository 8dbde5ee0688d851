"""Provides the deployment that one of the store's cases measures."""

import contextlib
import json
import secrets
from collections.abc import Iterator

import ray

from tqctl.bench.choices import Mode, Placement
from tqctl.bench.cluster import BenchCluster, RayNode, uninterrupted
from tqctl.bench.plan import UNITS_SETTING, BenchPlan, Case
from tqctl.failures import Failure
from transfer_queue.admin import Endpoint, TemporaryDeployment, read_settings, start_temporary


@contextlib.contextmanager
def open_deployment(case: Case, cluster: BenchCluster, plan: BenchPlan) -> Iterator[Endpoint]:
    """Gives the controller's endpoint. Unless the run is attached, it starts a deployment for the length of a block."""
    if plan.attached is not None:
        yield plan.attached.controller
        return
    node_ids = [node["NodeID"] for node in _nodes_for_units(case, cluster)]
    settings = dict(plan.settings)
    if UNITS_SETTING in settings:
        settings[UNITS_SETTING] = max(settings[UNITS_SETTING], len(node_ids))  # Each node needs a unit.
    pairs = [f"{name}={json.dumps(value)}" for name, value in settings.items()]
    deployment = start_temporary(read_settings(pairs=pairs, name=f"bench-{secrets.token_hex(6)}"), node_ids)
    try:
        if _nodes_of_units(deployment) != set(node_ids):
            cause = f"the units are not on the nodes that {case.mode.value}, {case.placement.value} needs"
            raise Failure(cause, "Check the nodes with `ray status`, and any required_node_resource.")
        yield deployment.controller
    finally:
        with uninterrupted():
            deployment.stop()


def _nodes_for_units(case: Case, cluster: BenchCluster) -> list[RayNode]:
    if case.placement is Placement.SAME_NODE:
        return [cluster.client_node]  # A unit on another host would get a copy of each put.
    assert cluster.worker_node is not None
    if case.mode is Mode.TQ_REMOTE:
        return [cluster.worker_node]
    return [cluster.client_node, cluster.worker_node]


def _nodes_of_units(deployment: TemporaryDeployment) -> set[str]:
    # Ray sends a lambda to the unit whole. For a named function, the unit would have to import this module.
    asking = [unit.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()) for unit in deployment.units]
    return set(ray.get(asking))
