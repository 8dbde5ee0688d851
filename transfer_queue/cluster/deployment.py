"""Starting, resizing and ending a deployment on the Ray cluster that this process is connected to.

A deployment is one controller actor and its unit actors, all named, in one Ray namespace. A unit's name holds the id
of its controller's actor, as in "TransferQueueStorageUnit/1a2b3c4d5e6f/unit-0". So any process can find a deployment's
units, and can't confuse them with those of an earlier deployment that had the same name.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from transfer_queue.client.admin import Admin
from transfer_queue.cluster import discovery, placement
from transfer_queue.cluster.actors import (
    START_SECONDS,
    ControllerName,
    SimpleStorageUnit,
    controller_on_this_node,
    process_zmq_server_info,
)
from transfer_queue.cluster.discovery import NAMESPACE
from transfer_queue.cluster.failover.witness import RayWitness
from transfer_queue.cluster.starter import Starter
from transfer_queue.config import Config, checked, published
from transfer_queue.errors import ConfigError, InvalidRequest, TransferQueueError, Unreachable
from transfer_queue.protocol.endpoint import Endpoint

_RETIRE_SECONDS = 5.0
_UNIT = "TransferQueueStorageUnit"
_ACTOR_ID_DIGITS = 12  # how much of the controller's actor id goes into a unit's name


@dataclass
class Deployment:
    """A deployment that this process started. `controller` and `units` are the handles of its actors."""

    name: str
    endpoint: Endpoint
    controller: Any
    units: list[Any]
    outlives_process: bool

    def stop(self) -> None:
        """Ends the deployment, unless it has ended already."""
        if not discovery.is_on_ray():
            return
        # Our own handles may be from before a `ray.shutdown`, and the name may be a later deployment's by now.
        controller = ControllerName.of(self.name, self.controller).find()
        if controller is not None:
            _stop(controller)


def start(config: Config, detached: bool, nodes: Sequence[str] | None = None) -> Deployment | None:
    """Starts a deployment and returns once it serves. Returns None if its name is taken.

    Unless it is `detached`, it ends with this process's job. `nodes` has the ids of the nodes that may hold units.
    """
    storage = checked(config).backend.storage
    node_ids = placement.choose_nodes(storage, storage.starting_units, allowed=nodes)
    nodes_by_unit = {f"unit-{number}": node_id for number, node_id in enumerate(node_ids)}

    starter = None
    if not detached:
        starter = Starter.here()
    outlives_process = detached or starter is not None

    controller = _create_controller(config, outlives_process, starter)
    if controller is None:
        return None
    with _killing_on_failure([controller]) as actors:
        units = _create_units(config, controller, nodes_by_unit, outlives_process, actors)
        endpoint = process_zmq_server_info(controller).endpoint
        with contextlib.closing(Admin(endpoint)) as admin:
            admin.await_units(list(units), START_SECONDS)
    return Deployment(config["name"], endpoint, controller, list(units.values()), outlives_process)


def stop(name: str) -> bool:
    """Ends the named deployment. Returns False if there was none."""
    controller = discovery.find_controller(name)
    if controller is None:
        return False
    _stop(controller)
    return True


def end_orphans() -> int:
    """Ends the units whose controller is gone, and counts them. They would end themselves unless they are stuck."""
    # Units are listed first: a controller is older than its units, so one that is just starting is not missed.
    units = [name for name in discovery.actor_names() if name.startswith(f"{_UNIT}/")]
    controllers = _living_actors([discovery.controller_name(name) for name in discovery.names_on_ray()])
    prefixes = tuple(_unit_prefix(controller) for controller in controllers)
    orphans = _living_actors([name for name in units if not name.startswith(prefixes)])
    _end(orphans)
    return len(orphans)


def scale(name: str, admin: Admin, count: int, progress: Callable[[str, int], None] = lambda unit, left: None) -> None:
    """Brings the deployment to `count` units, by adding some on the hosts that have fewest, or draining the newest."""
    config = admin.config()
    status = admin.status()
    controller = _require_controller(name)
    storage = checked(config).backend.storage
    if count < storage.least_copies:
        raise InvalidRequest(f"the deployment needs at least {storage.least_copies} units, not {count}")

    present = [unit.id for unit in status.units] + status.missing_units
    for unit in reversed(present[count:]):
        drain(name, admin, unit, functools.partial(progress, unit))

    occupied_hosts = [unit.host for unit in status.units]
    node_ids = placement.choose_nodes(storage, count - len(present), occupied_hosts)
    nodes_by_unit = dict(zip(_unused_unit_names(controller, present), node_ids))
    with _killing_on_failure([]) as actors:
        # They are detached, to outlive this process. A unit ends itself when its controller is gone for good.
        units = _create_units(config, controller, nodes_by_unit, detached=True, created=actors)
        admin.await_units(list(units), START_SECONDS)


def drain(name: str, admin: Admin, unit: str, progress: Callable[[int], None] = lambda left: None) -> None:
    """Moves everything off the unit, then ends it."""
    controller = _require_controller(name)
    admin.drain(unit, progress)
    _end(_living_actors([_unit_prefix(controller) + unit]))


# Finding actors


def _require_controller(name: str) -> Any:
    controller = discovery.find_controller(name)
    if controller is None:
        raise Unreachable(f"this Ray cluster has no deployment named {name!r}")
    return controller


def _living_actors(actor_names: list[str]) -> list[Any]:
    found = [discovery.find_actor(actor_name) for actor_name in actor_names]
    return [actor for actor in found if actor is not None]


def _unit_prefix(controller: Any) -> str:
    """Returns how the names of this controller's unit actors begin."""
    return f"{_UNIT}/{controller._actor_id.hex()[:_ACTOR_ID_DIGITS]}/"


def _unit_actor_names(controller: Any) -> list[str]:
    prefix = _unit_prefix(controller)
    return [name for name in discovery.actor_names() if name.startswith(prefix)]


def _unused_unit_names(controller: Any, present: list[str]) -> Iterator[str]:
    """Yields "unit-0", "unit-1" and so on, except for the names that the controller or Ray still knows."""
    taken = set(present)
    for actor_name in _unit_actor_names(controller):
        taken.add(actor_name.removeprefix(_unit_prefix(controller)))
    for number in itertools.count():
        name = f"unit-{number}"
        if name not in taken:
            yield name


# Creating actors


def _lifetime(detached: bool) -> str | None:
    if detached:
        return "detached"
    return None


def _create_controller(config: Config, detached: bool, starter: Starter | None) -> Any:
    """Returns the handle of a new controller actor, or None if the deployment's name is taken."""
    name = discovery.controller_name(config["name"])
    try:
        return controller_on_this_node(name=name, lifetime=_lifetime(detached)).remote(config=config, starter=starter)
    except ValueError:  # Ray raises this for a name that is taken, and for other things too.
        if discovery.find_controller(config["name"]) is None:
            raise
        return None


def _create_units(
    config: Config, controller: Any, nodes_by_unit: dict[str, str], detached: bool, created: list[Any]
) -> dict[str, Any]:
    """Returns the new units' handles by name, once they listen. Each is also added to `created` as it is made."""
    settings = checked(config)
    controller_name = ControllerName.of(settings.name, controller)
    units = {}
    for name, node_id in nodes_by_unit.items():
        unit_class = SimpleStorageUnit.options(
            name=_unit_prefix(controller) + name,
            namespace=NAMESPACE,
            lifetime=_lifetime(detached),
            memory=1,  # With a soft affinity, Ray places an actor that asks for nothing at random.
            scheduling_strategy=placement.scheduling_strategy(node_id, settings.backend.storage.required_node_resource),
        )
        units[name] = unit_class.remote(name=name, config=published(config), controller=controller_name)
        created.append(units[name])
    process_zmq_server_info({"controller": controller, **units})  # This raises if any of them fails to start.
    return units


# Ending actors


@contextlib.contextmanager
def _killing_on_failure(actors: list[Any]) -> Iterator[list[Any]]:
    """If the block fails, kills these actors and those that the block has added to the list."""
    try:
        yield actors
    except BaseException as error:
        for actor in actors:
            ray.kill(actor)
        if isinstance(error, ray.exceptions.RayActorError):
            raise _start_failure(error) from error
        raise


def _start_failure(error: BaseException) -> TransferQueueError:
    """Ray reports a constructor's error as the text of a traceback, whose last line has the cause."""
    last_line = str(error).strip().splitlines()[-1]
    _, config_error, cause = last_line.rpartition("ConfigError: ")
    if config_error:
        return ConfigError(f"the deployment did not start: {cause}")
    return TransferQueueError(f"the deployment did not start: {last_line}")


def _stop(controller: Any) -> None:
    # The units go first, or they would go looking for their controller.
    units = _living_actors(_unit_actor_names(controller))
    successors = [name for name in discovery.actor_names() if name.startswith(discovery.successor_prefix(controller))]
    _end(units, [controller, *_living_actors(successors)])
    RayWitness(controller._actor_id.hex()).forget()


def _end(*groups: list[Any]) -> None:
    """Gives each group of actors in turn a moment to clean up, then kills them all."""
    try:
        for actors in groups:
            if actors:
                calls = [actor.retire.remote() for actor in actors]
                ray.wait(calls, num_returns=len(calls), timeout=_RETIRE_SECONDS)
    finally:
        for actor in itertools.chain(*groups):
            ray.kill(actor)
