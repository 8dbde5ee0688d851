"""The Ray actors. Ray starts, places, restarts and names them; no data goes through it."""

import contextlib
import shutil
import threading
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import ray

from transfer_queue.cluster import discovery, services
from transfer_queue.cluster.launch import Launch
from transfer_queue.cluster.starter import Starter
from transfer_queue.errors import TimedOut, TransferQueueError, Unreachable
from transfer_queue.protocol.endpoint import Endpoint, ZMQServerInfo
from transfer_queue.runtime.state_folder import StateFolder, state_folder_path
from transfer_queue.runtime.threads import supervised
from transfer_queue.unit.extents import UnitSettings
from transfer_queue.unit.server import UnitServer

START_SECONDS = 120.0
_POLL_SECONDS = 1.0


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

    def endpoint(self) -> Endpoint | None:
        """Likewise. Raises `Unreachable` while it waits to restart."""
        handle = self.find()
        if handle is None:
            return None
        return discovery.ask_endpoint(handle, timeout=None)


class _ServerActor:
    """What the controller's actor and a unit's have in common: a folder on their host, and a way to end."""

    def __init__(self, state_dir: str | None) -> None:
        context = ray.get_runtime_context()
        self._handle: Any = context.current_actor
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Ray uses a deprecated call of its own here, and would tell the user
            self._is_restart = bool(context.was_current_actor_reconstructed)
        self._host: str = ray.util.get_node_ip_address()
        self._folder = state_folder_path(str(context.get_actor_id()), state_dir)
        self._home: StateFolder | None = None

    def retire(self) -> None:
        """Leaves nothing on disk. The caller kills the actor next."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _open_home(self) -> StateFolder:
        if self._home is None:
            self._home = StateFolder.claim(self._folder)
        return self._home

    def _end(self) -> NoReturn:
        self.retire()
        ray.kill(self._handle)  # were the process to exit by itself, Ray would restart it
        while True:
            time.sleep(_POLL_SECONDS)


class ControllerActor(_ServerActor):
    def __init__(
        self,
        sampler: Any = None,
        polling_mode: bool = False,
        *,
        config: dict[str, Any] | None = None,
        starter: Starter | None = None,
    ) -> None:
        from transfer_queue.config import resolve

        chosen = {"polling_mode": polling_mode}
        if sampler is not None:
            chosen["sampler"] = sampler
        self._config = config or resolve({"controller": chosen})
        super().__init__(self._config["controller"]["state_dir"])
        self._starter = starter
        self._retiring = threading.Lock()
        self._launch = Launch("the controller", self._check, self._start)
        self._launch.begin(self._is_restart)
        if starter is not None:
            supervised("tq-job-watch", self._watch_job, services.die)

    def get_zmq_server_info(self) -> ZMQServerInfo:
        self._end_if_job_has()  # the next job must not attach in the moment before the watch notices
        return ZMQServerInfo(self._launch.serving().endpoint)

    def get_config(self) -> Any:
        from transfer_queue.config.sources import with_server_infos

        self.list_partitions()  # so that the roster has arrived
        service = self._launch.serving()
        return with_server_infos(self._config, service.endpoint, service.admin.connection.session.roster)

    def list_partitions(self) -> list[str]:
        return [summary.partition for summary in self._launch.serving().admin.partitions()]

    def clear_partition(self, partition_id: str) -> None:
        self._launch.serving().admin.clear(partition_id)

    def retire(self) -> None:
        """Also tells the clients."""
        is_first = self._retiring.acquire(blocking=False)
        if is_first and (service := self._launch.server):
            with contextlib.suppress(TransferQueueError):
                service.admin.announce_shutdown()
                service.stop()
        super().retire()

    def _check(self) -> None:
        if self._is_restart:
            services.check_journal(self._folder)
            services.check_ports(self._open_home())
        self._open_home().check_room()

    def _start(self) -> services.ControllerService:
        return services.ControllerService(self._host, self._config, self._open_home())

    def _watch_job(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self._end_if_job_has()

    def _end_if_job_has(self) -> None:
        if self._starter is not None and self._starter.has_finished():
            self._end()  # and the units follow


class UnitActor(_ServerActor):
    def __init__(
        self,
        storage_unit_size: int | None = None,
        *,
        settings: UnitSettings | None = None,
        state_dir: str | None = None,
        controller: ControllerName | None = None,
    ) -> None:
        super().__init__(state_dir)
        self._controller = controller
        self._settings = settings or UnitSettings(f"unit-{self._folder.name[:8]}", 0, row_limit=storage_unit_size)
        self._launch = Launch(self._settings.name, self._check, self._start)
        self._launch.begin(self._is_restart)
        if controller:
            supervised("tq-join", self._follow_controller, services.die)

    def get_zmq_server_info(self) -> ZMQServerInfo:
        return ZMQServerInfo(self._launch.serving().endpoint)

    def retire(self) -> None:
        self._controller = None
        super().retire()

    def _check(self) -> None:
        if not self._folder.exists():  # nothing in it is needed, so it is simply made again
            self._home = None
        self._open_home().check_room()

    def _start(self) -> UnitServer:
        return services.start_unit(self._host, self._settings, self._open_home(), self._follow_controller)

    def _follow_controller(self) -> None:
        """Waits while the controller starts or restarts, and ends this unit once it is gone for good."""
        while followed := self._controller:
            try:
                endpoint = followed.endpoint()
                if endpoint is None:
                    self._end()
                self._launch.serving().join(endpoint)
                return
            except (Unreachable, ray.exceptions.RayError):  # one of us is restarting, or Ray's head is away
                time.sleep(_POLL_SECONDS)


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
