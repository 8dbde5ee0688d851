"""The ways of moving a batch. Each says which actors write and read, and what one put and one get are."""

import contextlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import Any

import ray

from tqctl.bench.choices import Mode, Placement
from tqctl.bench.cluster import BenchCluster, RayNode, live_nodes, uninterrupted
from tqctl.bench.plan import BenchPlan, Case, Workload
from tqctl.failures import Failure
from transfer_queue.admin import Admin, Endpoint, start_temporary

_DISCONNECT_SECONDS = 10.0
_FEWEST_ACTORS = 2  # A reader is never the process that wrote the batch, so even one client needs two.


class BatchTransfer(ABC):
    """One case with one workload. Client number `n` is `writers[n]` together with `readers[n]`."""

    def __init__(self, case: Case, cluster: BenchCluster, workload: Workload) -> None:
        self.case = case
        self.workload = workload
        self._cluster = cluster
        self.writers = cluster.actors(cluster.client_node, workload.clients)
        self.readers = self.writers
        self.keepers: list[Any] = []

    @property
    def actors(self) -> list[Any]:
        """Every actor that takes part, once each."""
        return list(dict.fromkeys([*self.writers, *self.readers, *self.keepers]))

    @abstractmethod
    def put(self) -> list[Any]:
        """Starts a put for each client. Returns Ray's references to the `TimedCall` results."""

    @abstractmethod
    def get(self) -> list[Any]:
        """Starts a get for each client. Returns Ray's references to the `TimedCall` results."""

    def route(self) -> tuple[Placement, str]:
        """Says where the last batch went, and by which transport."""
        return self.case.placement, "object-store"

    def release(self) -> None:
        """Frees the last batch everywhere."""
        ray.get([actor.drop_batches.remote() for actor in self.actors])

    def _neighbours(self) -> list[Any]:
        """Returns a reader on the same node for each writer. The next writer will do, as puts and gets take turns."""
        clients = self.workload.clients
        ring = self._cluster.actors(self._cluster.client_node, max(_FEWEST_ACTORS, clients))
        return [ring[(client + 1) % len(ring)] for client in range(clients)]

    def _actors_on_worker_node(self) -> list[Any]:
        assert self._cluster.worker_node is not None
        return self._cluster.actors(self._cluster.worker_node, self.workload.clients)


class ObjectStoreTransfer(BatchTransfer):
    """The mode ray-obj-store: a writer calls `ray.put`, and another process calls `ray.get`."""

    def __init__(self, case: Case, cluster: BenchCluster, workload: Workload) -> None:
        super().__init__(case, cluster, workload)
        if case.placement is Placement.SAME_NODE:
            self.readers = self._neighbours()
        else:
            self.readers = self._actors_on_worker_node()

    def put(self) -> list[Any]:
        return [writer.ray_put.remote() for writer in self.writers]

    def get(self) -> list[Any]:
        references = ray.get([writer.wrapped_reference.remote() for writer in self.writers])
        return [reader.ray_get.remote(reference) for reader, reference in zip(self.readers, references)]


class RemoteCallTransfer(BatchTransfer):
    """The mode ray-remote: a writer passes the batch to a keeper in one remote call, and gets it back in another."""

    def __init__(self, case: Case, cluster: BenchCluster, workload: Workload) -> None:
        super().__init__(case, cluster, workload)
        if case.placement is Placement.SAME_NODE:
            writers_and_keepers = cluster.actors(cluster.client_node, 2 * workload.clients)
            self.keepers = writers_and_keepers[workload.clients :]
        else:
            self.keepers = self._actors_on_worker_node()

    def put(self) -> list[Any]:
        return [writer.send.remote(keeper) for writer, keeper in zip(self.writers, self.keepers)]

    def get(self) -> list[Any]:
        return [reader.receive.remote(keeper) for reader, keeper in zip(self.readers, self.keepers)]


class StoreTransfer(BatchTransfer):
    """The modes tq-normal and tq-remote: a writer puts the batch in its own partition, and another process gets it."""

    def __init__(
        self, case: Case, cluster: BenchCluster, workload: Workload, controller: Endpoint, is_attached: bool
    ) -> None:
        super().__init__(case, cluster, workload)
        self.readers = self._neighbours()
        self._controller = controller
        self._admin = Admin(controller)
        self._partitions = [f"tqctl-bench-{secrets.token_hex(6)}" for _ in self.writers]

        # With this layout, tensors come back as they were written, as they do from Ray.
        self._settings = {"layout": "auto"}
        if case.mode is Mode.TQ_REMOTE:
            # The worker node may be on this machine, where the client would otherwise share the units' memory.
            self._settings["transport"] = "zmq"
        self._fetch_mode = "fetch"
        if is_attached:
            # The user's deployment may have a sampler that wants groups or ranks, or keeps state. This bypasses it.
            self._fetch_mode = "force_fetch"

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Connects the actors to the store. Leaving the block disconnects them, and clears what they wrote."""
        with contextlib.closing(self._admin):
            ray.get([actor.connect.remote(self._controller, self._settings) for actor in self.actors])
            try:
                yield
            finally:
                with uninterrupted():
                    # An actor's calls run in order, so no put can commit after its actor has disconnected.
                    disconnecting = [actor.disconnect.remote() for actor in self.actors]
                    ray.wait(disconnecting, num_returns=len(disconnecting), timeout=_DISCONNECT_SECONDS)
                    self._clear_partitions()

    def put(self) -> list[Any]:
        return [writer.tq_put.remote(partition) for writer, partition in zip(self.writers, self._partitions)]

    def get(self) -> list[Any]:
        fields = self.workload.field_names
        calls = []
        for client, reader in enumerate(self.readers):
            rows = self.workload.rows_of(client)
            calls.append(reader.tq_get.remote(self._partitions[client], fields, rows, self._fetch_mode))
        return calls

    def route(self) -> tuple[Placement, str]:
        routes = ray.get(self.readers[0].routes.remote(self._controller, self._settings, self._partitions[0]))
        transports = sorted({route.transport for route in routes}, key=lambda name: (name != "shm", name))

        placement = Placement.CROSS_NODE
        stayed_on_host = all(route.same_host or route.shared_memory for route in routes)
        if self.case.mode is Mode.TQ_NORMAL and stayed_on_host:
            placement = Placement.SAME_NODE
        return placement, "+".join(transports)

    def release(self) -> None:
        self._clear_partitions()
        super().release()

    def _clear_partitions(self) -> None:
        for partition in self._partitions:
            self._admin.clear(partition)


def transfers(case: Case, cluster: BenchCluster, plan: BenchPlan) -> Generator[BatchTransfer, None, None]:
    """Yields a transfer for each of the plan's points. Closing this generator removes whatever they needed."""
    if case.mode is Mode.RAY_OBJ_STORE:
        for point in plan.points:
            yield ObjectStoreTransfer(case, cluster, point.workload)
    elif case.mode is Mode.RAY_REMOTE:
        for point in plan.points:
            yield RemoteCallTransfer(case, cluster, point.workload)
    else:
        yield from _store_transfers(case, cluster, plan)


def _store_transfers(case: Case, cluster: BenchCluster, plan: BenchPlan) -> Generator[BatchTransfer, None, None]:
    # Starting the actors now lets them import torch while the deployment starts.
    cluster.actors(cluster.client_node, _FEWEST_ACTORS)
    with contextlib.ExitStack() as stack:
        if plan.attached is None:
            controller = stack.enter_context(_own_deployment(case, cluster, plan.units))
        else:
            controller = plan.attached.controller
        for point in plan.points:
            transfer = StoreTransfer(case, cluster, point.workload, controller, is_attached=plan.attached is not None)
            with transfer.connected():
                yield transfer


@contextlib.contextmanager
def _own_deployment(case: Case, cluster: BenchCluster, units: int) -> Iterator[Endpoint]:
    """Starts a deployment for this case, and gives its controller's endpoint. Leaving the block stops it."""
    node_ids = [node["NodeID"] for node in _nodes_for_units(case, cluster)]
    settings = {
        "name": f"bench-{secrets.token_hex(6)}",
        "backend": {"SimpleStorage": {"num_data_storage_units": units}},
    }
    deployment = start_temporary(settings, node_ids)
    try:
        # Ray sends a lambda to the unit whole. For a named function, the unit would have to import this module.
        asking = [
            unit.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()) for unit in deployment.units
        ]
        if not set(ray.get(asking)) <= set(node_ids):
            cause = f"Ray put a unit on the wrong node for {case.mode.value}"
            raise Failure(cause, "Check the nodes with `ray status`.")
        yield deployment.controller
    finally:
        with uninterrupted():
            deployment.stop()


def _nodes_for_units(case: Case, cluster: BenchCluster) -> list[RayNode]:
    if case.mode is Mode.TQ_REMOTE:
        assert cluster.worker_node is not None
        return [cluster.worker_node]
    # tq-normal spreads its units over the hosts. A second node on this machine is no further host.
    return [cluster.client_node, *filter(cluster.is_on_other_host, live_nodes())]
