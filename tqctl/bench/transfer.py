"""What every mode has in common: which actors write and read, and how one round of each workload goes."""

from abc import ABC, abstractmethod
from typing import Any

import ray

from tqctl.bench.actor import Made
from tqctl.bench.choices import Mode, Placement, Trip
from tqctl.bench.cluster import BenchCluster
from tqctl.bench.plan import Case
from tqctl.bench.routes import Route
from tqctl.bench.workload import Workload

Call = Any  # This is Ray's reference to an actor's `TimedCall`.

FEWEST_ACTORS = 2  # A reader is never the process that wrote the batch, so even one client needs two.


class Transfer(ABC):
    """One case with one workload.

    In `batch`, `readers[n]` reads what `writers[n]` wrote. The other workloads have one writer, and in `step` the
    readers are the scorer and the trainer.
    """

    def __init__(self, case: Case, cluster: BenchCluster, workload: Workload) -> None:
        self.case = case
        self.workload = workload
        self._cluster = cluster
        self.writers = cluster.actors(cluster.client_node, workload.clients)
        self.readers = self._choose_readers()
        self.keepers: list[Any] = []

    @property
    def actors(self) -> list[Any]:
        """Every actor that takes part, once each."""
        return list(dict.fromkeys([*self.writers, *self.readers, *self.keepers]))

    @property
    def goes_one_way(self) -> bool:
        """Whether the readers are on the worker node. In the other cross-node cases, the rows come back from it."""
        is_cross_node = self.case.placement is Placement.CROSS_NODE
        return is_cross_node and self.case.mode in (Mode.RAY_OBJ_STORE, Mode.TQ_NORMAL)

    def make(self, round_number: int) -> Made:
        """Has the writers make their rows. The result has a checksum for each reader."""
        workload = self.workload
        if workload.trip is Trip.STEP:
            making = [self.writers[0].make_rollouts.remote(workload, round_number)]
        else:
            making = [
                writer.make_batch.remote(workload, client, round_number) for client, writer in enumerate(self.writers)
            ]
        parts: list[Made] = ray.get(making)
        checksums = [checksum for part in parts for checksum in part.checksums]
        if workload.trip is Trip.SHARED:
            checksums *= workload.readers
        return Made(sum(part.bytes for part in parts), checksums)

    def put(self) -> float:
        """Writes the rows, and returns the seconds that it took."""
        if self.workload.trip is Trip.STEP:
            return _seconds([self._produce(self.writers[0])])
        return _seconds(self._put_batches())

    def get(self) -> float:
        """Does the rest of the trip, and returns the seconds that it took."""
        if self.workload.trip is Trip.STEP:
            scorer, trainer = self.readers
            scoring_s = _seconds([self._score(scorer)])
            training_s = _seconds([self._train(trainer)])
            return scoring_s + training_s
        if self.workload.trip is Trip.SHARED:
            return _seconds(self._get_shared())
        return _seconds(self._get_batches())

    def route(self) -> Route:
        """Says how the last round's rows travelled."""
        return Route("object-store")

    def release(self) -> None:
        """Frees the last round's rows everywhere."""
        ray.get([actor.drop_batches.remote() for actor in self.actors])

    # Each of these starts some actors' calls, and does not wait for them.

    @abstractmethod
    def _put_batches(self) -> list[Call]: ...

    @abstractmethod
    def _get_batches(self) -> list[Call]: ...

    @abstractmethod
    def _get_shared(self) -> list[Call]: ...

    @abstractmethod
    def _produce(self, writer: Any) -> Call: ...

    @abstractmethod
    def _score(self, scorer: Any) -> Call: ...

    @abstractmethod
    def _train(self, trainer: Any) -> Call: ...

    def _choose_readers(self) -> list[Any]:
        count = self.workload.readers
        if self.goes_one_way:
            return self._actors_on_worker_node(count)
        if self.workload.trip is not Trip.BATCH:
            return self._cluster.actors(self._cluster.client_node, 1 + count)[1:]
        # The next writer will do as a writer's reader, since puts and gets take turns.
        ring = self._cluster.actors(self._cluster.client_node, max(FEWEST_ACTORS, count))
        return [ring[(client + 1) % len(ring)] for client in range(count)]

    def _actors_on_worker_node(self, count: int) -> list[Any]:
        assert self._cluster.worker_node is not None
        return self._cluster.actors(self._cluster.worker_node, count)


def _seconds(calls: list[Call]) -> float:
    """Returns the time from the first call's start to the last one's end. They share a host, and so a clock."""
    timed = ray.get(calls)
    start = min(call.start for call in timed)
    end = max(call.end for call in timed)
    return float(end - start)
