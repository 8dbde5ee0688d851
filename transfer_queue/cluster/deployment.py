"""Starting and ending a deployment on the Ray cluster that this process is connected to.

A deployment is one controller actor and its unit actors, all named, in one Ray namespace. This module creates the first
units, while the controller is still starting. From then on, `scaler` adds and removes them.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from transfer_queue.client.admin import Admin
from transfer_queue.client.drivers.blocking import run
from transfer_queue.cluster import discovery, placement, ray_nodes, unit_actors
from transfer_queue.cluster.actors import (
    START_SECONDS,
    ControllerName,
    SimpleStorageUnit,
    controller_on_this_node,
    process_zmq_server_info,
)
from transfer_queue.cluster.failover.witness import RayWitness
from transfer_queue.cluster.starter import Starter
from transfer_queue.cluster.unit_actors import UnitActors
from transfer_queue.config import Config, checked, published
from transfer_queue.config.settings import StorageGroup
from transfer_queue.errors import ConfigError
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint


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
    target = _first_target(storage, nodes)
    first_nodes = _choose_first_nodes(storage, target)

    starter = None
    if not detached:
        starter = Starter.here()
    outlives_process = detached or starter is not None
    lifetime = None
    if outlives_process:
        lifetime = "detached"

    controller = _create_controller(config, lifetime, starter)
    if controller is None:
        return None
    units: dict[str, Any] = {}
    with _ending_on_failure(controller, units):
        controller_name = ControllerName.of(config["name"], controller)
        arguments = {"config": published(config), "controller": controller_name}
        for number, node in enumerate(first_nodes):
            name = f"unit-{number}"
            units[name] = _units_of(controller).create(SimpleStorageUnit, name, node.id, lifetime, **arguments)
        # This raises if any of them fails to start.
        endpoint = process_zmq_server_info({"controller": controller, **units})["controller"].endpoint
        with contextlib.closing(Admin(endpoint)) as admin:
            unit_actors.await_joined(admin, list(units), "the units")
            run(admin.connection.call(m.SetUnitTarget(target), None, START_SECONDS))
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
    units = [name for name in discovery.actor_names() if name.startswith(f"{unit_actors.KIND}/")]
    controllers = unit_actors.living(discovery.controller_name(name) for name in discovery.names_on_ray())
    prefixes = tuple(_units_of(controller).prefix for controller in controllers)
    orphans = unit_actors.living(name for name in units if not name.startswith(prefixes))
    unit_actors.end(orphans)
    return len(orphans)


def _units_of(controller: Any) -> UnitActors:
    return UnitActors(controller._actor_id.hex())


def _first_target(storage: StorageGroup, nodes: Sequence[str] | None) -> m.UnitTarget:
    target = m.UnitTarget(serial=1, count=None)
    if storage.num_data_storage_units != "auto":
        target.count = storage.num_data_storage_units
    if nodes is not None:
        target.allowed_nodes = list(nodes)
    return target


def _choose_first_nodes(storage: StorageGroup, target: m.UnitTarget) -> list[placement.Node]:
    """Returns a node for each of the first units."""
    resource = storage.required_node_resource
    nodes = ray_nodes.living(target, resource)
    decision = placement.decide(nodes, [], storage.starting_units, follows_clients=False)
    if decision.shortfall and resource is not None:
        raise ConfigError(f"no Ray node has the resource {resource!r}, which required_node_resource asks for")
    if decision.shortfall:
        raise ConfigError("every Ray node that may hold a unit has died or is being drained")
    for host in {node.host for node in decision.start}:
        placement.check_memory(storage, decision, host)
    return decision.start


def _create_controller(config: Config, lifetime: str | None, starter: Starter | None) -> Any:
    """Returns the handle of a new controller actor, or None if the deployment's name is taken."""
    name = discovery.controller_name(config["name"])
    try:
        return controller_on_this_node(name=name, lifetime=lifetime).remote(config=config, starter=starter)
    except ValueError:  # Ray raises this for a name that is taken, and for other things too.
        if discovery.find_controller(config["name"]) is None:
            raise
        return None


@contextlib.contextmanager
def _ending_on_failure(controller: Any, units: dict[str, Any]) -> Iterator[None]:
    """If the block fails, kills the controller and the units that the block has added."""
    try:
        yield
    except BaseException as error:
        for actor in (controller, *units.values()):
            ray.kill(actor)
        if isinstance(error, ray.exceptions.RayActorError | ray.exceptions.ActorUnschedulableError):
            raise unit_actors.start_failure("the deployment", error) from error
        raise


def _stop(controller: Any) -> None:
    """A unit that the scaler creates at this very moment is missed here, and ends itself."""
    units = _units_of(controller)
    successors = [name for name in discovery.actor_names() if name.startswith(discovery.successor_prefix(controller))]
    # The units go first, or they would go looking for their controller.
    unit_actors.end(units.handles(units.nodes()), [controller, *unit_actors.living(successors)])
    RayWitness(controller._actor_id.hex()).forget()
