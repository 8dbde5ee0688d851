"""The Ray actors that hold the controller and the units.

Ray starts, places, restarts and names them. No rows go through Ray: clients talk to the servers inside the actors.
"""

import contextlib
import functools
import logging
import os
import shutil
import threading
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from transfer_queue.client.admin import Admin
from transfer_queue.cluster import discovery, restart_question, services
from transfer_queue.cluster.failover.follower import Follower
from transfer_queue.cluster.failover.witness import RayWitness
from transfer_queue.cluster.launch import Launch
from transfer_queue.cluster.scaler import Scaler
from transfer_queue.cluster.starter import Starter
from transfer_queue.config import Config, packaged, resolve
from transfer_queue.config.settings import DEFAULTS
from transfer_queue.controller.seat import Seat
from transfer_queue.errors import ConfigError, TimedOut, TransferQueueError, Unreachable
from transfer_queue.net.listening import Interface
from transfer_queue.protocol.endpoint import ZMQServerInfo
from transfer_queue.protocol.standby import CONFIG_FILE
from transfer_queue.runtime.state_folder import StateFolder, state_folder_path
from transfer_queue.runtime.threads import supervised
from transfer_queue.unit.keeper import Keeper
from transfer_queue.unit.server import UnitServer

START_SECONDS = 120.0
_POLL_SECONDS = 1.0
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 0.2
_TAKEOVER_SECONDS = 60.0  # how long a controller that has come back without its journal waits for its standby
_NAME_DIGITS = 8  # A unit that was given no name takes this many characters of its state folder's.


_log = logging.getLogger("transfer_queue")


@dataclass(frozen=True)
class ControllerName:
    """Identifies one deployment by its first controller's actor, and not a later deployment with the same name.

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

    @property
    def witness(self) -> RayWitness:
        return RayWitness(self.actor_id)


@dataclass(frozen=True)
class Succession:
    """What a controller that takes over from another is started with."""

    first: ControllerName
    seat: str
    copy: Path  # of the journal
    pickled_config: bytes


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
        self._actor_id = str(context.get_actor_id())
        self._folder = state_folder_path(self._actor_id, config["controller"]["state_dir"])
        self._state_folder: StateFolder | None = None
        self._interface: Interface | None = None

    def retire(self) -> None:
        """Removes the state folder. The caller kills the actor next."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _find_interface(self) -> Interface:
        """Raises ConfigError while this host lacks the address that `listen_on` asks for.

        No constructor may let that out after a restart: Ray would give the actor up, and its rows with it.
        """
        if self._interface is None:
            self._interface = services.interface_for(self._config, ray.util.get_node_ip_address())
        return self._interface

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
    """Holds the controller, until a successor takes over (see `failover/`).

    `deployment.start` gives it a `config`, and a standby gives it a `succession`. A program that starts its own actors
    gives `sampler` and `polling_mode`, and such a controller can't move.
    """

    def __init__(
        self,
        sampler: Any = None,
        polling_mode: bool = DEFAULTS.controller.polling_mode,
        *,
        config: Config | None = None,
        starter: Starter | None = None,
        succession: Succession | None = None,
    ) -> None:
        if succession is not None:
            config = cloudpickle.loads(succession.pickled_config)
        chosen = {"polling_mode": polling_mode}
        if sampler is not None:
            chosen["sampler"] = sampler
        super().__init__(config or resolve({"controller": chosen}))

        self._starter = starter
        self._succession = succession
        self._name = ControllerName(self._config["name"], self._actor_id)
        seat_name = self._actor_id
        if succession is not None:
            self._name = succession.first
            seat_name = succession.seat
        self._seat: Seat | None = None
        if config is not None:
            self._seat = self._make_seat(seat_name)

        self._created_at = time.monotonic()
        self._retiring = threading.Lock()
        self._launch = Launch("the controller", self._check, self._start)
        if self._is_deposed:
            shutil.rmtree(self._folder, ignore_errors=True)
        else:
            self._launch.begin(self._has_journal)
        if starter is not None or succession is not None:
            supervised("tq-lifetime", self._watch_lifetime, services.die)

    def get_zmq_server_info(self) -> ZMQServerInfo:
        # The next job must not attach in the moment before `_watch_lifetime` notices that the last one has ended.
        self._end_if_due()
        if not self._is_deposed:
            return ZMQServerInfo(self._launch.serving().endpoint)
        term = self._name.witness.latest()
        if term is None or term.endpoint is None:
            raise Unreachable("the controller is moving to another host")
        return ZMQServerInfo(term.endpoint)

    def get_config(self) -> Any:
        from transfer_queue.config.sources import with_server_infos

        with self._connect() as admin:
            admin.partitions()  # Once any call has been answered, the roster of units has arrived.
            return with_server_infos(self._config, admin.connection.controller, admin.connection.session.roster)

    def list_partitions(self) -> list[str]:
        with self._connect() as admin:
            return [summary.partition for summary in admin.partitions()]

    def clear_partition(self, partition_id: str) -> None:
        with self._connect() as admin:
            admin.clear(partition_id)

    def retire(self) -> None:
        """Tells the clients that the deployment is ending, and removes the state folder."""
        is_first_call = self._retiring.acquire(blocking=False)
        service = self._launch.server
        if is_first_call and service is not None:
            with contextlib.suppress(TransferQueueError):
                service.admin.announce_shutdown()
                service.stop()
        super().retire()

    @property
    def _is_deposed(self) -> bool:
        return self._seat is not None and self._seat.is_taken

    @property
    def _has_journal(self) -> bool:
        return self._is_restart or self._succession is not None

    def _make_seat(self, name: str) -> Seat:
        # Only the first term takes its host from here, and a first start without an address fails in `_start`.
        host = ""
        with contextlib.suppress(ConfigError):
            host = self._find_interface().host
        return Seat(self._name.witness, name, host, cloudpickle.dumps(self._config), _step_down)

    def _connect(self) -> contextlib.closing[Admin]:
        return contextlib.closing(Admin(self.get_zmq_server_info().endpoint, "the controller's own client"))

    def _check(self) -> None:
        if self._has_journal:
            self._check_seat()
            self._adopt_copy()
            services.check_journal(self._folder)
            services.check_port(self._claim_folder(), self._find_interface())
        self._claim_folder().check_room()

    def _check_seat(self) -> None:
        """Ray restarts this actor on another node if its own has died. Only the standby can go on from there."""
        if self._seat is None:
            return
        term = self._name.witness.latest()
        if term is None:
            return
        if term.seat != self._seat.name:
            _step_down()
        if term.host == self._find_interface().host:
            return
        if term.copy is not None and time.monotonic() < self._created_at + _TAKEOVER_SECONDS:
            raise OSError(f"its host, {term.host}, is gone, and its standby has yet to take over")
        _log.error("the deployment ends: its controller's host, %s, is gone, and no other has its journal", term.host)
        first = self._name.find()
        self.retire()
        if first is not None:
            ray.kill(first)
        self._end()

    def _adopt_copy(self) -> None:
        """Makes the standby's copy of the journal this actor's state folder."""
        if self._succession is not None and self._succession.copy.exists():
            os.utime(self._succession.copy)  # An old folder that nobody has locked would count as abandoned.
            os.rename(self._succession.copy, self._folder)

    def _start(self) -> services.ControllerService:
        folder = self._claim_folder()
        service = services.ControllerService(self._find_interface(), self._config, folder, self._seat)
        if self._seat is not None:  # A program that starts its own actors also keeps its own units.
            service.companions.append(Scaler(service.admin, self._config, self._name, SimpleStorageUnit, folder.log))
        return service

    def _watch_lifetime(self) -> None:
        while True:
            with contextlib.suppress(ray.exceptions.RayError):  # Ray's head is away.
                self._end_if_due()
            time.sleep(_POLL_SECONDS)

    def _end_if_due(self) -> None:
        """The units then find their controller gone, and end themselves."""
        if self._starter is not None and self._starter.has_finished():
            self._end()
        if self._succession is not None and (self._is_deposed or self._name.find() is None):
            self._end()


def _step_down() -> NoReturn:
    """Drops every connection and every unconfirmed change at once. Ray restarts the actor, which then serves nobody."""
    _log.warning("another controller has taken over, so this one stops serving")
    services.die()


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
        self._keeper = Keeper(self._folder, restart_question.about_this_actor())
        self._launch = Launch(self._settings.name, self._check, self._start)
        self._launch.begin(self._is_restart)
        if controller is not None:
            supervised("tq-follow", self._follow_controller, services.die)

    def get_zmq_server_info(self) -> ZMQServerInfo:
        return ZMQServerInfo(self._launch.serving().endpoint)

    def retire(self) -> None:
        self._controller = None  # This ends the loop in `_follow_controller`.
        self._keeper.retire()
        super().retire()

    def _check(self) -> None:
        self._keeper.claim()  # This comes first, so that the rows are kept however long the rest takes.
        self._find_interface()
        if not self._folder.exists():  # A unit needs nothing that was in it, so it is simply made again.
            self._state_folder = None
        self._claim_folder().check_room()

    def _start(self) -> UnitServer:
        return services.start_unit(self._find_interface(), self._settings, self._claim_folder(), self._keeper)

    def _follow_controller(self) -> None:
        """Keeps the unit with its controller through restarts and moves, and ends it once that is gone for good."""
        follower = None
        pause = _SHORTEST_PAUSE
        while True:
            controller = self._controller
            if controller is None:
                return
            # Either error means that this unit is waiting to start, or that Ray's head is away.
            with contextlib.suppress(Unreachable, ray.exceptions.RayError):
                if controller.find() is None:
                    controller.witness.forget()
                    self._end()
                follower = follower or self._make_follower(controller)
                if follower.follow_once():
                    pause = _SHORTEST_PAUSE
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _make_follower(self, controller: ControllerName) -> Follower:
        unit = self._launch.serving()
        start_successor = functools.partial(_start_successor, controller)
        copies = self._folder / "journal-copies"
        return Follower(unit.endpoint, controller.witness, copies, unit.log, unit.join, start_successor)


def _start_successor(first: ControllerName, seat: str, copy: Path) -> None:
    """Starts a controller on this node, unless it has been started already."""
    first_handle = first.find()
    try:
        succession = Succession(first, seat, copy, (copy / CONFIG_FILE).read_bytes())
    except FileNotFoundError:  # It has started, and has just taken the copy.
        return
    if first_handle is None:
        return
    name = discovery.successor_prefix(first_handle) + seat
    # It is detached, to outlive this unit. It ends itself when the first controller's actor is gone for good.
    controller_on_this_node(name=name, lifetime="detached", get_if_exists=True).remote(succession=succession)


def controller_on_this_node(**options: Any) -> Any:
    """Returns the controller's actor class with these options. Ray restarts it elsewhere only if this node dies."""
    return TransferQueueController.options(
        namespace=discovery.NAMESPACE,
        memory=1,  # With a soft affinity, Ray places an actor that asks for nothing at random.
        scheduling_strategy=NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True),
        **options,
    )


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
