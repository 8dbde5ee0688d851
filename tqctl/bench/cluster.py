"""The Ray cluster that a run uses: the user's if it will do, else one that lasts as long as the run."""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tqctl.bench.actor import BenchActor
from tqctl.bench.plan import Plan
from tqctl.failures import Failure
from tqctl.options import shared
from transfer_queue.cluster import local
from transfer_queue.errors import InvalidRequest, Refused, Unreachable, some

_ZERO_COPY = "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS"
_STORED_COPIES = 3  # an argument, a return value, and room for fragments; Ray evicts older ones without spilling
_COPIES_IN_MEMORY = 5
_PROCESS_BYTES = 220 << 20  # private memory, with torch imported
_SPARE_BYTES = 128 << 20


@dataclass
class Site:
    """The nodes of a run, and its actors on them. Writers are always on the client node."""

    client: dict[str, Any]
    worker: dict[str, Any] | None
    zero_copy: bool
    notes: list[str]
    _actors: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def one_machine(self) -> bool:
        return self.worker is None or not self.is_far(self.worker)

    def is_far(self, node: dict[str, Any]) -> bool:
        return bool(node["NodeManagerAddress"] != self.client["NodeManagerAddress"])

    def actors(self, node: dict[str, Any], count: int) -> list[Any]:
        """Starts those that the node lacks. Modes share them, since importing torch takes seconds."""
        started = self._actors.setdefault(node["NodeID"], [])
        kind: Any = ray.remote(BenchActor)
        while len(started) < count:
            options = kind.options(
                num_cpus=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
                runtime_env={"env_vars": {_ZERO_COPY: str(int(self.zero_copy))}},
            )
            started.append(options.remote())
        return started[:count]


@contextlib.contextmanager
def open_site(plan: Plan) -> Iterator[Site]:
    """Leaving disconnects from Ray, which ends every actor that the run started."""
    _check_memory(plan)
    connection, notes = contextlib.ExitStack(), []
    try:
        if plan.ray_address and (lack := _join(plan.ray_address, plan, connection)):
            notes.append(f"The running Ray cluster {lack}, so the run used one of its own.")
            connection.close()
        if not ray.is_initialized():
            connection.enter_context(_own_cluster(plan))
        client = next(node for node in _nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        worker = _worker(client, plan.worker_node) if plan.crosses_nodes else None
        _check_object_stores(plan, [client, worker or client])
        yield Site(client, worker, not plan.ray_defaults, notes)
    finally:
        with uninterrupted():
            connection.close()


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _store_is_small(plan: Plan, node: dict[str, Any]) -> bool:
    size: float = node["Resources"].get("object_store_memory", 0)
    return plan.uses_object_store and size < _STORED_COPIES * plan.most_bytes


def _join(address: str, plan: Plan, connection: contextlib.ExitStack) -> str | None:
    """Says why the cluster will not do, if one on this machine would do as well."""
    try:
        connection.enter_context(local.connected(address))
    except (Refused, Unreachable):
        if shared.ray_address or plan.worker_node:
            raise
        return "could not be joined"
    if len(_nodes()) > 1 or plan.worker_node:
        return None
    if plan.crosses_nodes:  # a node is never added to it, since other jobs' actors could land there
        return "has one node"
    return "would spill this batch" if _store_is_small(plan, _nodes()[0]) else None


def _check_object_stores(plan: Plan, nodes: list[dict[str, Any]]) -> None:
    for node in nodes:
        if _store_is_small(plan, node):
            raise Failure(
                f"Ray could spill this batch to disk, which is unfair to it: the object store on "
                f"{node['NodeManagerAddress']} needs {_STORED_COPIES * plan.most_bytes >> 20:,} MiB",
                "Choose a smaller batch, or start Ray with a larger --object-store-memory.",
            )


def _check_memory(plan: Plan) -> None:
    processes = plan.most_clients * (3 if plan.uses_object_store else 1)
    needed, free = _COPIES_IN_MEMORY * plan.most_bytes + processes * _PROCESS_BYTES, psutil.virtual_memory().available
    if needed > free:
        raise Failure(
            f"this batch and these clients need about {needed / 2**30:,.1f} GiB of memory, "
            f"and {free / 2**30:,.1f} GiB is free",
            "Choose a smaller batch or fewer clients.",
        )


def _worker(client: dict[str, Any], wanted: str | None) -> dict[str, Any]:
    others = [node for node in _nodes() if node["NodeID"] != client["NodeID"]]
    others.sort(key=lambda node: (node["NodeManagerAddress"] == client["NodeManagerAddress"], node["NodeID"]))
    for node in others:
        if wanted in (None, node["NodeID"], node["NodeManagerAddress"], node["NodeManagerHostname"]):
            return node
    addresses = some([node["NodeManagerAddress"] for node in others]) or "none"
    raise InvalidRequest(f"--worker-node {wanted!r} is not one of the other Ray nodes, which are: {addresses}")


def _own_cluster(plan: Plan) -> contextlib.AbstractContextManager[str]:
    if plan.worker_node:
        raise InvalidRequest("--worker-node names a node of a running Ray cluster, and none was found")
    store_bytes = _SPARE_BYTES + plan.uses_object_store * (_STORED_COPIES + 1) * plan.most_bytes
    needed = store_bytes * (1 + plan.crosses_nodes)
    if plan.uses_object_store and os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free < needed:
        raise Failure(
            f"Ray would keep objects on disk, which is unfair to it: /dev/shm needs {needed >> 20:,} MiB",
            "Choose a smaller batch, or enlarge /dev/shm (Docker's --shm-size).",
        )
    options = [f"--object-store-memory={store_bytes}", "--min-worker-port=0", "--max-worker-port=0"]
    return local.throwaway(plan.crosses_nodes, options, {"RAY_enable_worker_prestart": "0"})


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the cleaning up is done."""
    caught: list[int] = []
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if callable(signal.getsignal(n))]
    handlers = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if caught:
        raise KeyboardInterrupt
