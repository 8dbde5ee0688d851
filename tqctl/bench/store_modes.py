"""The two ways of moving rows through the store. They differ in where the units and the readers are."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from typing import Any

import ray

from tqctl.bench.choices import Mode, Trip
from tqctl.bench.cluster import BenchCluster, uninterrupted
from tqctl.bench.plan import BenchPlan, Case
from tqctl.bench.routes import Route, route_of
from tqctl.bench.transfer import Call, Transfer
from tqctl.bench.workload import Workload
from transfer_queue.admin import INLINE_BYTES, Admin, Endpoint

_DISCONNECT_SECONDS = 10.0
_OVER_TCP = {"transport": "zmq"}
_SMALLEST_COPIED_PUT = 2 * INLINE_BYTES  # This leaves a margin, as ragged puts vary in size.


class StoreTransfer(Transfer):
    """The modes tq-normal and tq-remote: a writer puts rows in its own partition, and other processes get them."""

    def __init__(
        self, case: Case, cluster: BenchCluster, workload: Workload, controller: Endpoint, plan: BenchPlan
    ) -> None:
        super().__init__(case, cluster, workload)
        self._controller = controller
        self._is_attached = plan.attached is not None
        self._admin = Admin(controller)
        self._partitions = [f"tqctl-bench-{secrets.token_hex(6)}" for _ in self.writers]
        self._writer_settings: dict[str, Any] = {}
        self._reader_settings: dict[str, Any] = {}
        self._only_gets_cross = False

        self._fetch_mode = "fetch"
        has_own_sampler = any(name.startswith("controller.sampler") for name in plan.settings)
        if self._is_attached or has_own_sampler:
            # The user's sampler may want groups or ranks, or keep state. This bypasses it.
            self._fetch_mode = "force_fetch"

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        """Connects the actors to the store. Leaving the block disconnects them, and clears what they wrote."""
        with contextlib.closing(self._admin):
            self._choose_settings()
            settings = dict.fromkeys(self.writers, self._writer_settings)
            settings |= dict.fromkeys(self.readers, self._reader_settings)
            ray.get([actor.connect.remote(self._controller, its_own) for actor, its_own in settings.items()])
            try:
                yield
            finally:
                with uninterrupted():
                    # An actor's calls run in order, so no put can commit after its actor has disconnected.
                    disconnecting = [actor.disconnect.remote() for actor in self.actors]
                    ray.wait(disconnecting, num_returns=len(disconnecting), timeout=_DISCONNECT_SECONDS)
                    self._clear_partitions()

    def _choose_settings(self) -> None:
        """On one machine, this keeps shared memory from standing in for the network."""
        # With this layout, tensors come back as they were written, as they do from Ray.
        layout = {"layout": "auto"}
        if self.workload.trip is Trip.STEP:
            layout = {"layout": "jagged"}
        self._writer_settings = layout
        self._reader_settings = layout

        if self.case.mode is Mode.TQ_REMOTE:
            if any(reach.same_host or reach.shared_memory for reach in self._admin.reach().values()):
                self._writer_settings = layout | _OVER_TCP
                self._reader_settings = layout | _OVER_TCP
        elif self.goes_one_way and self._cluster.one_machine and not self._units_copy_each_put():
            self._only_gets_cross = True
            self._reader_settings = layout | _OVER_TCP

    def _units_copy_each_put(self) -> bool:
        """Whether a put goes from the writer's unit to the other node's, as it does between hosts by default."""
        if self._is_attached:
            return False  # The deployment's units have nothing to do with this run's second node.
        config = self._admin.config()
        return (
            not all(reach.same_host for reach in self._admin.reach().values())
            and config["backend"]["SimpleStorage"]["replicas"] != 1
            and config["client"]["placement"] == "local_first"
            and self.workload.usual_put_bytes >= _SMALLEST_COPIED_PUT
        )

    def _put_batches(self) -> list[Call]:
        return [writer.tq_put.remote(partition) for writer, partition in zip(self.writers, self._partitions)]

    def _get_batches(self) -> list[Call]:
        return [self._get(reader=client, client=client) for client in range(self.workload.clients)]

    def _get_shared(self) -> list[Call]:
        return [self._get(reader, client=0) for reader in range(self.workload.readers)]

    def _get(self, reader: int, client: int) -> Call:
        partition = self._partitions[client]
        rows = self.workload.rows_of(client)
        return self.readers[reader].tq_get.remote(partition, self.workload.field_names, rows, self._fetch_mode, reader)

    def _produce(self, writer: Any) -> Call:
        return writer.tq_produce.remote(self._partitions[0])

    def _score(self, scorer: Any) -> Call:
        return scorer.tq_score.remote(self._partitions[0], self.workload.batch_size, self._fetch_mode)

    def _train(self, trainer: Any) -> Call:
        return trainer.tq_train.remote(self._partitions[0], self.workload.batch_size, self._fetch_mode)

    def route(self) -> Route:
        writer = ray.get(self.writers[0].reach.remote(self._controller, self._writer_settings))
        reader = ray.get(self.readers[0].reach.remote(self._controller, self._reader_settings))
        route = route_of(self._admin.status(), self._admin.partition(self._partitions[0]), writer, reader)
        if self._only_gets_cross:
            # On one machine, the writer made any second copy itself, in shared memory.
            return dataclasses.replace(route, transport="zmq")
        return route

    def release(self) -> None:
        # The readers go first. The units can't reuse pages that a reader's result still maps.
        super().release()
        self._clear_partitions()

    def _clear_partitions(self) -> None:
        for partition in self._partitions:
            self._admin.clear(partition)
