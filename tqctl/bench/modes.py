"""The ways of moving a batch. Each says who writes, who reads, and what one put and one get are."""

import contextlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import Any

import ray

from tqctl.bench.choices import Mode, Placement
from tqctl.bench.cluster import Site, uninterrupted
from tqctl.bench.plan import Case, Plan, Workload
from tqctl.failures import Failure
from transfer_queue.client.admin import Admin
from transfer_queue.cluster import deployment
from transfer_queue.config import resolve
from transfer_queue.protocol.endpoint import Endpoint

_FINISH_SECONDS = 10.0


class Transfer(ABC):
    """`put` and `get` start one call for each client, and return the references to their spans."""

    def __init__(self, case: Case, site: Site, workload: Workload) -> None:
        self.case, self.site, self.workload = case, site, workload
        self.writers = site.actors(site.client, workload.clients)
        self.readers = self.writers
        self.keepers: list[Any] = []

    @property
    def actors(self) -> list[Any]:
        return list(dict.fromkeys([*self.writers, *self.readers, *self.keepers]))

    def neighbours(self) -> list[Any]:
        """For each writer, another process on its node. Puts and gets don't overlap, so the next writer will do."""
        ring = self.site.actors(self.site.client, max(2, self.workload.clients))
        return [*ring[1:], ring[0]][: self.workload.clients]

    def on_worker(self) -> list[Any]:
        assert self.site.worker
        return self.site.actors(self.site.worker, self.workload.clients)

    @abstractmethod
    def put(self) -> list[Any]: ...

    @abstractmethod
    def get(self) -> list[Any]: ...

    def route(self) -> tuple[Placement, str]:
        """Where the last batch went, and by which transport."""
        return self.case.placement, "object-store"

    def release(self) -> None:
        ray.get([actor.drop_batches.remote() for actor in self.actors])


class ObjectStore(Transfer):
    def __init__(self, case: Case, site: Site, workload: Workload) -> None:
        super().__init__(case, site, workload)
        self.readers = self.neighbours() if case.placement is Placement.SAME_NODE else self.on_worker()

    def put(self) -> list[Any]:
        return [writer.ray_put.remote() for writer in self.writers]

    def get(self) -> list[Any]:
        references = ray.get([writer.reference.remote() for writer in self.writers])
        return [reader.ray_get.remote(reference) for reader, reference in zip(self.readers, references)]


class RemoteCall(Transfer):
    def __init__(self, case: Case, site: Site, workload: Workload) -> None:
        super().__init__(case, site, workload)
        if case.placement is Placement.SAME_NODE:
            self.keepers = site.actors(site.client, 2 * workload.clients)[workload.clients :]
        else:
            self.keepers = self.on_worker()

    def put(self) -> list[Any]:
        return [writer.send.remote(keeper) for writer, keeper in zip(self.writers, self.keepers)]

    def get(self) -> list[Any]:
        return [reader.receive.remote(keeper) for reader, keeper in zip(self.readers, self.keepers)]


class Store(Transfer):
    def __init__(self, case: Case, site: Site, workload: Workload, admin: Admin, attached: bool) -> None:
        super().__init__(case, site, workload)
        self.readers, self._admin, self._attached = self.neighbours(), admin, attached
        self._partitions = [f"tqctl-bench-{secrets.token_hex(6)}" for _ in self.writers]

    @contextlib.contextmanager
    def connected(self) -> Iterator["Store"]:
        settings = {"layout": "auto"}  # tensors come back as they were written, as from Ray
        if self.case.mode is Mode.TQ_REMOTE:
            settings["transport"] = "zmq"
        ray.get([actor.connect.remote(self._admin.connection.controller, settings) for actor in self.actors])
        try:
            yield self
        finally:
            with uninterrupted():  # an actor's calls run in order, so no put can commit after these
                closing = [actor.disconnect.remote() for actor in self.actors]
                ray.wait(closing, num_returns=len(closing), timeout=_FINISH_SECONDS)
                self._clear()

    def put(self) -> list[Any]:
        return [writer.tq_put.remote(partition) for writer, partition in zip(self.writers, self._partitions)]

    def get(self) -> list[Any]:
        # Another's deployment may have a sampler that wants groups or ranks, and that keeps state.
        fields, fetch = self.workload.field_names, "force_fetch" if self._attached else "fetch"
        return [
            reader.tq_get.remote(partition, fields, self.workload.rows_of(client), fetch)
            for client, (reader, partition) in enumerate(zip(self.readers, self._partitions))
        ]

    def route(self) -> tuple[Placement, str]:
        routes = ray.get(self.readers[0].routes.remote(self._partitions[0]))
        transport = "+".join(sorted({"shm" if shared else "zmq" for _, shared in routes}))
        local = self.case.mode is Mode.TQ_NORMAL and all(same_host or shared for same_host, shared in routes)
        return Placement.SAME_NODE if local else Placement.CROSS_NODE, transport

    def release(self) -> None:
        self._clear()
        super().release()

    def _clear(self) -> None:
        for partition in self._partitions:
            self._admin.clear(partition)


def transfers(case: Case, site: Site, plan: Plan) -> Generator[Transfer, None, None]:
    """One for each of the plan's points. Closing this generator removes whatever they needed."""
    if case.mode.is_ray:
        kind = ObjectStore if case.mode is Mode.RAY_OBJ_STORE else RemoteCall
        yield from (kind(case, site, point.workload) for point in plan.points)
        return
    site.actors(site.client, 2)  # they import torch while the deployment starts
    serving = (
        contextlib.nullcontext(plan.attached.controller) if plan.attached else _own_deployment(case, site, plan.units)
    )
    with serving as controller, contextlib.closing(Admin(controller)) as admin:
        for point in plan.points:
            with Store(case, site, point.workload, admin, plan.attached is not None).connected() as store:
                yield store


@contextlib.contextmanager
def _own_deployment(case: Case, site: Site, units: int) -> Iterator[Endpoint]:
    if case.mode is Mode.TQ_REMOTE:
        assert site.worker
        hosts = [site.worker]
    else:  # spread over the hosts, of which a second node on this machine is not one
        hosts = [site.client, *(node for node in ray.nodes() if node["Alive"] and site.is_far(node))]
    nodes, storage = [host["NodeID"] for host in hosts], {"num_data_storage_units": units}
    config = resolve({"name": f"bench-{secrets.token_hex(6)}", "backend": {"SimpleStorage": storage}})
    started = deployment.start(config, False, nodes)
    assert started, "the name is random"
    try:
        asking = [unit.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()) for unit in started.units]
        if not set(ray.get(asking)) <= set(nodes):
            raise Failure(
                f"Ray put a unit on the wrong node for {case.mode.value}", "Check the nodes with `ray status`."
            )
        yield started.endpoint
    finally:
        with uninterrupted():
            started.stop()
