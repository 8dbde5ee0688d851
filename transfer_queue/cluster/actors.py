"""The Ray actors. Ray starts, places, restarts and names them; no data goes through it."""

import contextlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from transfer_queue.cluster import discovery, local, services
from transfer_queue.errors import TimedOut
from transfer_queue.storage.shelf import UnitSettings
from transfer_queue.wire.home import Home
from transfer_queue.wire.info import ZMQServerInfo

START_SECONDS = 120.0


def _home(state_dir: str | None) -> Home:
    return Home.named(str(ray.get_runtime_context().get_actor_id()), state_dir)


@dataclass(frozen=True)
class ControllerName:
    """One deployment's controller. A handle among an actor's arguments could make Ray unable to restart that actor."""

    deployment: str
    actor_id: str

    @classmethod
    def of(cls, deployment: str, handle: Any) -> "ControllerName":
        return cls(deployment, handle._actor_id.hex())

    def find(self) -> Any:
        """None once it is gone for good."""
        handle = discovery.find_actor(discovery.controller_name(self.deployment))
        return handle if handle and self.of(self.deployment, handle) == self else None


class ControllerActor:
    def __init__(
        self, sampler: Any = None, polling_mode: bool = False, *, config: dict[str, Any] | None = None
    ) -> None:
        from transfer_queue.config import resolve

        chosen = {"polling_mode": polling_mode} | ({} if sampler is None else {"sampler": sampler})
        self._config = config or resolve({"controller": chosen})
        self._home = _home(self._config["controller"]["state_dir"])
        self._service = services.ControllerService(ray.util.get_node_ip_address(), self._config, self._home)

    def get_zmq_server_info(self) -> ZMQServerInfo:
        return ZMQServerInfo(self._service.endpoint)

    def get_config(self) -> Any:
        from transfer_queue.config import with_server_infos

        self.list_partitions()  # so that the roster has arrived
        return with_server_infos(self._config, self._service.endpoint, self._service.admin.connection.session.roster)

    def list_partitions(self) -> list[str]:
        return [summary.partition for summary in self._service.admin.partitions()]

    def clear_partition(self, partition_id: str) -> None:
        self._service.admin.clear(partition_id)

    def retire(self) -> None:
        """Tells the clients, and leaves nothing on disk. The caller kills the actor next."""
        self._service.admin.announce_shutdown()
        self._service.stop()
        self._home.close(remove=True)


class UnitActor:
    def __init__(
        self,
        storage_unit_size: int | None = None,
        *,
        settings: UnitSettings | None = None,
        state_dir: str | None = None,
        controller: ControllerName | None = None,
    ) -> None:
        self._home, self._controller = _home(state_dir), controller
        self._self = ray.get_runtime_context().current_actor if controller else None
        settings = settings or UnitSettings(f"unit-{self._home.path.name[:8]}", 0, row_limit=storage_unit_size)
        self._server = services.start_unit(
            ray.util.get_node_ip_address(), settings, self._home, self._follow_controller
        )
        if controller:
            threading.Thread(target=self._follow_controller, name="tq-join", daemon=True).start()

    def get_zmq_server_info(self) -> ZMQServerInfo:
        return ZMQServerInfo(self._server.endpoint)

    def retire(self) -> None:
        """Leaves nothing on disk. The caller kills the actor next."""
        self._controller = None
        self._home.close(remove=True)

    def _follow_controller(self) -> None:
        """Waits while the controller starts or restarts, and ends this unit once it is gone for good."""
        if (followed := self._controller) is None:
            return
        with contextlib.suppress(ray.exceptions.ActorDiedError):
            if controller := followed.find():
                self._server.join(ray.get(controller.get_zmq_server_info.remote()).endpoint)
                return
        self.retire()
        ray.kill(self._self)  # type: ignore[arg-type]


# Reserving no CPU lets them start on a cluster that is full.
_actor: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
TransferQueueController = _actor(ControllerActor)
SimpleStorageUnit = _actor(UnitActor)


def process_zmq_server_info(handlers: Any) -> Any:
    """An actor's handle gives its info, and a dict of handles a dict of infos."""
    if not isinstance(handlers, Mapping):
        return process_zmq_server_info({None: handlers})[None]
    calls = [handle.get_zmq_server_info.remote() for handle in handlers.values()]
    try:
        return dict(zip(handlers, ray.get(calls, timeout=START_SECONDS)))
    except ray.exceptions.GetTimeoutError:
        free = ray.available_resources()
        raise TimedOut(
            f"the actors did not start in {START_SECONDS:.0f} s; the cluster's free resources are {free}"
        ) from None


def get_placement_group(num_ray_actors: int, num_cpus_per_actor: float = 1) -> PlacementGroup:
    """A bundle for each actor, spread over the nodes. The actors need no CPU, so it settles for what is free."""
    local.connect_or_start()
    free = ray.available_resources().get("CPU", 0)
    fits = free >= num_ray_actors * num_cpus_per_actor > 0
    for bundle in [{"CPU": num_cpus_per_actor}] * fits + [{"memory": 1.0}]:
        group: PlacementGroup = ray.util.placement_group([bundle] * num_ray_actors, strategy="SPREAD")
        if group.wait(5):
            return group
        ray.util.remove_placement_group(group)
    raise TimedOut(
        f"{num_ray_actors} bundles could not be placed; the cluster's free resources are {ray.available_resources()}"
    )
