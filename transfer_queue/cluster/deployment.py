"""Starting, resizing and ending a deployment on the Ray cluster that this process is connected to."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import In, NodeAffinitySchedulingStrategy, NodeLabelSchedulingStrategy

from transfer_queue.client.admin import Admin
from transfer_queue.cluster import discovery
from transfer_queue.cluster.actors import (
    START_SECONDS,
    ControllerName,
    SimpleStorageUnit,
    TransferQueueController,
    process_zmq_server_info,
)
from transfer_queue.cluster.discovery import NAMESPACE
from transfer_queue.cluster.services import unit_settings
from transfer_queue.cluster.starter import Starter
from transfer_queue.config import Config, checked
from transfer_queue.config.sizes import parse_bytes
from transfer_queue.errors import ConfigError, InvalidRequest, TransferQueueError, Unreachable
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.limits import EXTENT_BYTES

_RETIRE_SECONDS = 5.0
_UNIT = "TransferQueueStorageUnit"


@dataclass
class Deployment:
    name: str
    endpoint: Endpoint
    controller: Any
    units: list[Any]
    outlives_process: bool

    def stop(self) -> None:
        # Our own handles may be from before a `ray.shutdown`, and the name may be a later deployment's by now.
        if discovery.is_on_ray() and (controller := ControllerName.of(self.name, self.controller).find()):
            _stop(controller)


def start(config: Config, detached: bool, nodes: Sequence[str] | None = None) -> Deployment | None:
    """Returns when it serves; None if the name is taken. `nodes` are the ids of those that may hold units.

    Unless it is `detached`, it ends with this process's job.
    """
    name = config["name"]
    places = _places(config, checked(config).backend.storage.num_data_storage_units, Counter(), nodes)
    starter = None
    if not detached:
        starter = Starter.here()
    detached = detached or starter is not None
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)  # beside its journal
    try:
        controller = TransferQueueController.options(
            name=discovery.controller_name(name),
            namespace=NAMESPACE,
            lifetime="detached" if detached else None,
            scheduling_strategy=here,
        ).remote(config=config, starter=starter)
    except ValueError:
        if discovery.find_actor(discovery.controller_name(name)) is None:
            raise
        return None
    with _killing_on_failure([controller]) as actors:
        units = _launch(config, controller, {f"unit-{n}": node for n, node in enumerate(places)}, detached, actors)
        endpoint = process_zmq_server_info(controller).endpoint
        with contextlib.closing(Admin(endpoint)) as admin:
            admin.await_units(list(units), START_SECONDS)
    return Deployment(name, endpoint, controller, list(units.values()), outlives_process=detached)


def stop(name: str) -> bool:
    """False if there was no such deployment."""
    if controller := discovery.find_actor(discovery.controller_name(name)):
        _stop(controller)
    return controller is not None


def end_orphans() -> int:
    """Ends the units whose controller is gone, and counts them. They would end themselves unless they are stuck."""
    # Units are listed first: a controller is older than its units, so one that is just starting is not missed.
    units = [name for name in discovery.actor_names() if name.startswith(f"{_UNIT}/")]
    controllers = _actors([discovery.controller_name(name) for name in discovery.names_on_ray()])
    prefixes = tuple(_unit_prefix(controller) for controller in controllers)
    orphans = _actors([name for name in units if not name.startswith(prefixes)])
    _end(orphans)
    return len(orphans)


def scale(name: str, admin: Admin, count: int, progress: Callable[[str, int], None] = lambda unit, left: None) -> None:
    """Adds units on the nodes that have fewest, or drains the newest."""
    config, status, controller = admin.config(), admin.status(), _controller(name)
    if count < (replicas := config["backend"]["SimpleStorage"]["replicas"]):
        raise InvalidRequest(f"the deployment needs at least {replicas} units, not {count}")
    present = [unit.id for unit in status.units] + status.missing_units
    for unit in reversed(present[count:]):
        drain(name, admin, unit, lambda left, unit=unit: progress(unit, left))  # type: ignore[misc]
    taken = {*present, *(actor.rpartition("/")[2] for actor in _unit_actor_names(controller))}
    names = (unit for n in itertools.count() if (unit := f"unit-{n}") not in taken)
    places = _places(config, count - len(present), Counter(unit.host for unit in status.units), None)
    with _killing_on_failure([]) as actors:
        # Detached, to outlive this process. A unit ends itself when its controller is gone for good.
        units = _launch(config, controller, dict(zip(names, places)), True, actors)
        admin.await_units(list(units), START_SECONDS)


def drain(name: str, admin: Admin, unit: str, progress: Callable[[int], None] = lambda left: None) -> None:
    """Moves everything off the unit, then ends it."""
    controller = _controller(name)
    admin.drain(unit, progress)
    if actor := discovery.find_actor(_unit_prefix(controller) + unit):
        _end([actor])


def _controller(name: str) -> Any:
    if (controller := discovery.find_actor(discovery.controller_name(name))) is None:
        raise Unreachable(f"this Ray cluster has no deployment named {name!r}")
    return controller


def _actors(names: list[str]) -> list[Any]:
    """Those that are still alive."""
    return [actor for name in names if (actor := discovery.find_actor(name))]


def _unit_prefix(controller: Any) -> str:
    return f"{_UNIT}/{controller._actor_id.hex()[:12]}/"


def _unit_actor_names(controller: Any) -> list[str]:
    return [name for name in discovery.actor_names() if name.startswith(_unit_prefix(controller))]


def _nodes_with(resource: str | None) -> list[dict[str, Any]]:
    alive = [node for node in ray.nodes() if node["Alive"]]
    if resource is None:
        return alive
    return [node for node in alive if node["Resources"].get(resource)]


def _strategy(node_id: str, resource: str | None) -> Any:
    """Puts a unit on this node or, if that dies, on another that has the resource.

    The unit does not ask for the resource itself: the least share of a GPU would keep a job from having it whole.
    """
    if resource is None:
        return NodeAffinitySchedulingStrategy(node_id, soft=True)
    nodes = _nodes_with(resource)
    # Ray labels each node with its id, under a name that differs between releases.
    label = next(name for name, value in nodes[0]["Labels"].items() if value == nodes[0]["NodeID"])
    suitable = In(*(node["NodeID"] for node in nodes))
    return NodeLabelSchedulingStrategy(hard={label: suitable}, soft={label: In(node_id)})


def _places(config: Config, count: int, held: Counter[str], allowed: Sequence[str] | None) -> list[str]:
    """A node for each new unit. `held` counts the units that each host has already."""
    storage, here = checked(config).backend.storage, ray.get_runtime_context().get_node_id()
    resource = storage.required_node_resource
    nodes = [node for node in _nodes_with(resource) if allowed is None or node["NodeID"] in allowed]
    if not nodes:
        raise ConfigError(f"no Ray node has the resource {resource!r}, which required_node_resource asks for")
    places: list[str] = []
    for _ in range(count):
        node = min(
            nodes,
            key=lambda node: (held[node["NodeManagerAddress"]], places.count(node["NodeID"]), node["NodeID"] != here),
        )
        held[node["NodeManagerAddress"]] += 1
        places.append(node["NodeID"])
    least = int(max(held.values()) * EXTENT_BYTES / storage.high_water) + 1
    if storage.memory_per_host and parse_bytes(storage.memory_per_host, "memory_per_host") < least:
        raise ConfigError(
            f"memory_per_host must be at least {(least >> 20) + 1}MiB for {max(held.values())} units on a host"
        )
    return places


def _launch(
    config: Config, controller: Any, places: dict[str, str], detached: bool, actors: list[Any]
) -> dict[str, Any]:
    resource, units = checked(config).backend.storage.required_node_resource, {}
    followed = ControllerName.of(config["name"], controller)
    for unit, node in places.items():
        units[unit] = SimpleStorageUnit.options(
            name=_unit_prefix(controller) + unit,
            namespace=NAMESPACE,
            lifetime="detached" if detached else None,
            memory=1,  # with a soft affinity, Ray places an actor that asks for nothing at random
            scheduling_strategy=_strategy(node, resource),
        ).remote(settings=unit_settings(config, unit), state_dir=config["controller"]["state_dir"], controller=followed)
        actors.append(units[unit])
    process_zmq_server_info({"controller": controller, **units})
    return units


@contextlib.contextmanager
def _killing_on_failure(actors: list[Any]) -> Iterator[list[Any]]:
    try:
        yield actors
    except BaseException as error:
        for actor in actors:
            ray.kill(actor)
        if isinstance(error, ray.exceptions.RayActorError):
            cause = str(error).strip().splitlines()[-1]
            kind = ConfigError if "ConfigError: " in cause else TransferQueueError
            raise kind(f"the deployment did not start: {cause.rpartition('ConfigError: ')[2]}") from error
        raise


def _stop(controller: Any) -> None:
    # Units first, or they would go looking for their controller.
    _end(_actors(_unit_actor_names(controller)), [controller])


def _end(*stages: list[Any]) -> None:
    try:
        for actors in filter(None, stages):
            ray.wait([actor.retire.remote() for actor in actors], num_returns=len(actors), timeout=_RETIRE_SECONDS)
    finally:
        for actor in itertools.chain(*stages):
            ray.kill(actor)
