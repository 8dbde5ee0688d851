"""The Ray actors that hold the controller and the units.

Ray starts, places, restarts and names them. No rows go through Ray: clients talk to the servers inside the actors.
"""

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
from transfer_queue.config import Config, packaged, resolve
from transfer_queue.config.settings import DEFAULTS
from transfer_queue.errors import TimedOut, TransferQueueError, Unreachable
from transfer_queue.protocol.endpoint import Endpoint, ZMQServerInfo
from transfer_queue.runtime.state_folder import StateFolder, state_folder_path
from transfer_queue.runtime.threads import supervised
from transfer_queue.unit.server import UnitServer

START_SECONDS = 120.0
_POLL_SECONDS = 1.0
_NAME_DIGITS = 8  # A unit that was given no name takes this many characters of its state folder's.


@dataclass(frozen=True)
class ControllerName:
    """Identifies one deployment's controller, and not that of a later deployment with the same name.

    A unit is given this instead of a handle, since a handle among an actor's arguments can keep Ray from restarting it.
    """

    deployment: str
    actor_id: str

    @classmethod
    def of(cls, deployment: str, handle: Any) -> "ControllerName":
        return cls(deployment, handle._actor_id.hex())

    def find(self) -> Any:
        """Returns the actor's handle, or None once it is gone for good."""
        handle = discovery.find_controller(self.deployment)
        if handle is None or handle._actor_id.hex() != self.actor_id:
            return None
        return handle

    def endpoint(self) -> Endpoint | None:
        """Returns where it listens, or None once it is gone for good. Raises `Unreachable` while it restarts."""
        handle = self.find()
        if handle is None:
            return None
        return discovery.ask_endpoint(handle, timeout=None)


class _ServerActor:
    """What the controller's actor and a unit's have in common: a state folder, and a way to end."""

    def __init__(self, config: Config) -> None:
        self._config = config
        context = ray.get_runtime_context()
        self._handle: Any = context.current_actor
        with warnings.catch_warnings():
            # Ray uses a deprecated call of its own here, and would tell the user.
            warnings.simplefilter("ignore")
            self._is_restart = bool(context.was_current_actor_reconstructed)
        self._interface = services.interface_for(config, ray.util.get_node_ip_address())
        self._folder = state_folder_path(str(context.get_actor_id()), config["controller"]["state_dir"])
        self._state_folder: StateFolder | None = None

    def retire(self) -> None:
        """Removes the state folder. The caller kills the actor next."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _claim_folder(self) -> StateFolder:
        if self._state_folder is None:
            self._state_folder = StateFolder.claim(self._folder)
        return self._state_folder

    def _end(self) -> NoReturn:
        """Ends this actor for good. If its process simply exited, Ray would restart it."""
        self.retire()
        ray.kill(self._handle)
        while True:
            time.sleep(_POLL_SECONDS)


class ControllerActor(_ServerActor):
    """Holds the controller.

    `deployment.start` gives it a `config`. A program that starts its own actors gives `sampler` and `polling_mode`.
    """

    def __init__(
        self,
        sampler: Any = None,
        polling_mode: bool = DEFAULTS.controller.polling_mode,
        *,
        config: Config | None = None,
        starter: Starter | None = None,
    ) -> None:
        chosen = {"polling_mode": polling_mode}
        if sampler is not None:
            chosen["sampler"] = sampler
        super().__init__(config or resolve({"controller": chosen}))
        self._starter = starter
        self._retiring = threading.Lock()
        self._launch = Launch("the controller", self._check, self._start)
        self._launch.begin(self._is_restart)
        if starter is not None:
            supervised("tq-job-watch", self._watch_job, services.die)

    def get_zmq_server_info(self) -> ZMQServerInfo:
        # The next job must not attach in the moment before `_watch_job` notices that the last one has ended.
        self._end_with_job()
        return ZMQServerInfo(self._launch.serving().endpoint)

    def get_config(self) -> Any:
        from transfer_queue.config.sources import with_server_infos

        self.list_partitions()  # Once any call has been answered, the roster of units has arrived.
        service = self._launch.serving()
        return with_server_infos(self._config, service.endpoint, service.admin.connection.session.roster)

    def list_partitions(self) -> list[str]:
        return [summary.partition for summary in self._launch.serving().admin.partitions()]

    def clear_partition(self, partition_id: str) -> None:
        self._launch.serving().admin.clear(partition_id)

    def retire(self) -> None:
        """Tells the clients that the deployment is ending, and removes the state folder."""
        is_first_call = self._retiring.acquire(blocking=False)
        service = self._launch.server
        if is_first_call and service is not None:
            with contextlib.suppress(TransferQueueError):
                service.admin.announce_shutdown()
                service.stop()
        super().retire()

    def _check(self) -> None:
        if self._is_restart:
            services.check_journal(self._folder)
            services.check_port(self._claim_folder())
        self._claim_folder().check_room()

    def _start(self) -> services.ControllerService:
        return services.ControllerService(self._interface, self._config, self._claim_folder())

    def _watch_job(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self._end_with_job()

    def _end_with_job(self) -> None:
        if self._starter is not None and self._starter.has_finished():
            self._end()  # The units then find their controller gone, and end themselves.


class UnitActor(_ServerActor):
    """Holds a unit.

    `deployment.start` gives it a `name`, a `config` and a `controller` to join. A program that starts its own actors
    gives at most `storage_unit_size`, a limit on rows, and its client introduces the unit to the controller.
    """

    def __init__(
        self,
        storage_unit_size: int | None = None,
        *,
        name: str | None = None,
        config: Config | None = None,
        controller: ControllerName | None = None,
    ) -> None:
        super().__init__(config or packaged())
        self._controller = controller
        name = name or f"unit-{self._folder.name[:_NAME_DIGITS]}"
        self._settings = services.unit_settings(self._config, name, row_limit=storage_unit_size)
        self._launch = Launch(self._settings.name, self._check, self._start)
        self._launch.begin(self._is_restart)
        if controller is not None:
            supervised("tq-join", self._follow_controller, services.die)

    def get_zmq_server_info(self) -> ZMQServerInfo:
        return ZMQServerInfo(self._launch.serving().endpoint)

    def retire(self) -> None:
        self._controller = None  # This ends the loop in `_follow_controller`.
        super().retire()

    def _check(self) -> None:
        if not self._folder.exists():  # A unit needs nothing that was in it, so it is simply made again.
            self._state_folder = None
        self._claim_folder().check_room()

    def _start(self) -> UnitServer:
        return services.start_unit(self._interface, self._settings, self._claim_folder(), self._follow_controller)

    def _follow_controller(self) -> None:
        """Waits while the controller starts or restarts, and ends this unit once it is gone for good."""
        while True:
            controller = self._controller
            if controller is None:
                return
            try:
                endpoint = controller.endpoint()
                if endpoint is None:
                    self._end()
                self._launch.serving().join(endpoint)
                return
            except (Unreachable, ray.exceptions.RayError):  # A server is restarting, or Ray's head is away.
                time.sleep(_POLL_SECONDS)


# Reserving no CPU lets them start on a cluster that is full.
_actor: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
TransferQueueController = _actor(ControllerActor)
SimpleStorageUnit = _actor(UnitActor)


def process_zmq_server_info(handlers: Any) -> Any:
    """Waits for the actors to start. Returns the server info of one handle, or a dict of infos for a dict of them."""
    if not isinstance(handlers, Mapping):
        return process_zmq_server_info({"only": handlers})["only"]
    calls = [handle.get_zmq_server_info.remote() for handle in handlers.values()]
    try:
        return dict(zip(handlers, ray.get(calls, timeout=START_SECONDS)))
    except ray.exceptions.GetTimeoutError:
        free = ray.available_resources()
        raise TimedOut(
            f"the actors did not start in {START_SECONDS:.0f} s; the cluster's free resources are {free}"
        ) from None
