"""The two ways of moving rows with Ray alone."""

from typing import Any

import ray

from tqctl.bench.choices import Placement, Trip
from tqctl.bench.cluster import BenchCluster
from tqctl.bench.plan import Case
from tqctl.bench.transfer import Call, Transfer
from tqctl.bench.workload import Workload


class ObjectStoreTransfer(Transfer):
    """The mode ray-obj-store: a writer calls `ray.put`, and another process calls `ray.get`."""

    def _put_batches(self) -> list[Call]:
        return [writer.ray_put.remote() for writer in self.writers]

    def _get_batches(self) -> list[Call]:
        references = _references_of(self.writers)
        return [reader.ray_get.remote(reference) for reader, reference in zip(self.readers, references)]

    def _get_shared(self) -> list[Call]:
        (reference,) = _references_of(self.writers)
        return [reader.ray_get.remote(reference) for reader in self.readers]

    def _produce(self, writer: Any) -> Call:
        return writer.ray_produce.remote()

    def _score(self, scorer: Any) -> Call:
        (chunks,) = _references_of(self.writers)
        return scorer.ray_score.remote(chunks)

    def _train(self, trainer: Any) -> Call:
        scorer = self.readers[0]
        chunks, scores = _references_of([*self.writers, scorer])
        return trainer.ray_train.remote(chunks, scores, self.workload.batch_size)


def _references_of(actors: list[Any]) -> list[Any]:
    return ray.get([actor.wrapped_reference.remote() for actor in actors])


class RemoteCallTransfer(Transfer):
    """The mode ray-remote: a writer passes the rows to a keeper in a remote call, and they come back in another."""

    def __init__(self, case: Case, cluster: BenchCluster, workload: Workload) -> None:
        super().__init__(case, cluster, workload)
        if workload.trip is Trip.BATCH:
            self.readers = self.writers
        if case.placement is Placement.SAME_NODE:
            taken = len(self.actors)
            self.keepers = cluster.actors(cluster.client_node, taken + workload.clients)[taken:]
        else:
            self.keepers = self._actors_on_worker_node(workload.clients)

    def _put_batches(self) -> list[Call]:
        return [writer.send.remote(keeper) for writer, keeper in zip(self.writers, self.keepers)]

    def _get_batches(self) -> list[Call]:
        return [reader.receive.remote(keeper) for reader, keeper in zip(self.readers, self.keepers)]

    def _get_shared(self) -> list[Call]:
        (writer,) = self.writers
        asking = writer.ask_back.remote(self.keepers[0])
        reference = writer.wrapped_reference.remote()
        return [asking, *[reader.ray_get.remote(reference) for reader in self.readers]]

    def _produce(self, writer: Any) -> Call:
        return writer.send_chunks.remote(self.keepers[0])

    def _score(self, scorer: Any) -> Call:
        return scorer.remote_score.remote(self.keepers[0])

    def _train(self, trainer: Any) -> Call:
        return trainer.remote_train.remote(self.keepers[0], self.workload.batch_size)
