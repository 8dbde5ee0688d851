"""Provides the Ray cluster for a run: the user's if it will do, and otherwise one that lasts as long as the run."""

import contextlib
import ipaddress
import os
import shutil
import signal
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tqctl.bench.actor import BenchActor
from tqctl.bench.plan import BenchPlan
from tqctl.failures import Failure
from tqctl.options import shared
from transfer_queue.admin import join_ray, throwaway_ray
from transfer_queue.errors import InvalidRequest, Refused, Unreachable, some

RayNode = dict[str, Any]  # One entry of `ray.nodes()`.

_MIB = 1 << 20
_GIB = 1 << 30
_ZERO_COPY_VARIABLE = "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS"
# Ray's object store needs room for the batch as an argument and as a return value, and once more for fragments.
# With that much, it evicts the batches of earlier rounds without spilling.
_BATCHES_IN_OBJECT_STORE = 3
_SPARE_OBJECT_STORE_BYTES = 128 * _MIB
_BATCHES_IN_MEMORY = 5
_PROCESS_BYTES = 220 * _MIB  # This is an actor's private memory, with torch imported.


@dataclass
class BenchCluster:
    """The nodes of a run, and its actors on them."""

    client_node: RayNode  # The command and all the writers run here.
    worker_node: RayNode | None  # This is the other end of the cross-node cases, if the run has any.
    zero_copy: bool
    notes: list[str]
    _actors_by_node: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def one_machine(self) -> bool:
        return self.worker_node is None or _is_on_this_machine(self.worker_node, self.client_node)

    def actors(self, node: RayNode, count: int) -> list[Any]:
        """Returns a node's first actors, and starts those it lacks. Modes share them, as torch is slow to import."""
        started = self._actors_by_node.setdefault(node["NodeID"], [])
        while len(started) < count:
            started.append(self._start_actor(node))
        return started[:count]

    def _start_actor(self, node: RayNode) -> Any:
        actor_class: Any = ray.remote(BenchActor)
        return actor_class.options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            runtime_env={"env_vars": {_ZERO_COPY_VARIABLE: str(int(self.zero_copy))}},
        ).remote()


@contextlib.contextmanager
def open_cluster(plan: BenchPlan) -> Iterator[BenchCluster]:
    """Connects to Ray, or starts it. Leaving the block disconnects, which ends every actor that the run started."""
    _check_memory(plan)
    connection = contextlib.ExitStack()
    notes = []
    try:
        if plan.ray_address:
            shortcoming = _join(plan.ray_address, plan, connection)
            if shortcoming is not None:
                notes.append(f"The running Ray cluster {shortcoming}, so the run used one of its own.")
                connection.close()
        if not ray.is_initialized():
            connection.enter_context(_own_cluster(plan))

        client_node = _this_node()
        worker_node = None
        if plan.crosses_nodes:
            worker_node = _choose_worker_node(client_node, plan.worker_node)
        _check_object_store(plan, client_node)
        if worker_node is not None:
            _check_object_store(plan, worker_node)
        yield BenchCluster(client_node, worker_node, zero_copy=not plan.ray_defaults, notes=notes)
    finally:
        with uninterrupted():
            connection.close()


def address_of(node: RayNode) -> str:
    return str(node["NodeManagerAddress"])


def _is_on_this_machine(node: RayNode, client_node: RayNode) -> bool:
    address = address_of(node)
    own_addresses = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    if address == address_of(client_node) or address in own_addresses:
        return True
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:  # Ray knows the node by its name.
        return address == socket.gethostname()


def _live_nodes() -> list[RayNode]:
    return [node for node in ray.nodes() if node["Alive"]]


def _this_node() -> RayNode:
    node_id = ray.get_runtime_context().get_node_id()
    return next(node for node in _live_nodes() if node["NodeID"] == node_id)


def _join(address: str, plan: BenchPlan, connection: contextlib.ExitStack) -> str | None:
    """Joins a running cluster. If the run should start its own instead, this says why: for example, "has one node".

    A cluster of several nodes is always kept, since one on this machine could not stand in for it.
    """
    try:
        connection.enter_context(join_ray(address))
    except (Refused, Unreachable):
        user_named_it = shared.ray_address or plan.worker_node
        if user_named_it:
            raise
        return "could not be joined"
    nodes = _live_nodes()
    if len(nodes) > 1 or plan.worker_node:
        return None
    if plan.crosses_nodes:
        return "has one node"  # We never add a node to it, because other jobs' actors could land there.
    if _could_spill(plan, nodes[0]):
        return "would spill this batch"
    return None


def _could_spill(plan: BenchPlan, node: RayNode) -> bool:
    size: float = node["Resources"].get("object_store_memory", 0)
    return plan.uses_object_store and size < _BATCHES_IN_OBJECT_STORE * plan.most_bytes


def _check_object_store(plan: BenchPlan, node: RayNode) -> None:
    if _could_spill(plan, node):
        needed = _BATCHES_IN_OBJECT_STORE * plan.most_bytes
        raise Failure(
            f"Ray could spill this batch to disk, which is unfair to it: the object store on "
            f"{address_of(node)} needs {needed // _MIB:,} MiB",
            "Choose a smaller batch, or start Ray with a larger --object-store-memory.",
        )


def _check_memory(plan: BenchPlan) -> None:
    processes = plan.most_readers + 1
    if plan.uses_object_store:
        processes += max(point.workload.clients for point in plan.points)  # the keepers
    if plan.crosses_nodes:
        processes += plan.most_readers
    needed = _BATCHES_IN_MEMORY * plan.most_bytes + processes * _PROCESS_BYTES
    free = psutil.virtual_memory().available
    if needed > free:
        raise Failure(
            f"this batch and these clients need about {needed / _GIB:,.1f} GiB of memory, "
            f"and {free / _GIB:,.1f} GiB is free",
            "Choose a smaller batch or fewer clients.",
        )


def _choose_worker_node(client_node: RayNode, wanted: str | None) -> RayNode:
    """Returns the node that the user named. If they named none, it prefers one on another host."""

    def preference(node: RayNode) -> tuple[bool, str]:
        return _is_on_this_machine(node, client_node), node["NodeID"]

    others = [node for node in _live_nodes() if node["NodeID"] != client_node["NodeID"]]
    others.sort(key=preference)
    for node in others:
        names = (node["NodeID"], address_of(node), node["NodeManagerHostname"])
        if wanted is None or wanted in names:
            return node
    addresses = some([address_of(node) for node in others]) or "none"
    raise InvalidRequest(f"--worker-node {wanted!r} is not one of the other Ray nodes, which are: {addresses}")


def _own_cluster(plan: BenchPlan) -> contextlib.AbstractContextManager[str]:
    """Returns a cluster on this machine, with a second node if the plan crosses nodes. Entering it starts it."""
    if plan.worker_node:
        raise InvalidRequest("--worker-node names a node of a running Ray cluster, and none was found")
    object_store_bytes = _SPARE_OBJECT_STORE_BYTES
    if plan.uses_object_store:
        object_store_bytes += (_BATCHES_IN_OBJECT_STORE + 1) * plan.most_bytes
        _check_shared_memory(plan, object_store_bytes)
    options = [f"--object-store-memory={object_store_bytes}", "--min-worker-port=0", "--max-worker-port=0"]
    return throwaway_ray(plan.crosses_nodes, options, {"RAY_enable_worker_prestart": "0"})


def _check_shared_memory(plan: BenchPlan, object_store_bytes: int) -> None:
    needed = object_store_bytes
    if plan.crosses_nodes:
        needed *= 2  # Each of the two nodes has an object store.
    if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free < needed:
        raise Failure(
            f"Ray would keep objects on disk, which is unfair to it: /dev/shm needs {needed // _MIB:,} MiB",
            "Choose a smaller batch, or enlarge /dev/shm (Docker's --shm-size).",
        )


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delays Ctrl-C, and the other signals that end the command, until the block has finished cleaning up."""
    caught: list[int] = []

    def remember(number: int, frame: object) -> None:
        caught.append(number)

    old_handlers = {}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # A signal that is ignored, as under nohup, or that has no handler in Python is left as it is.
        if callable(signal.getsignal(number)):
            old_handlers[number] = signal.signal(number, remember)
    try:
        yield
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)
    if caught:
        raise KeyboardInterrupt
