"""Finding deployments, by their records or on Ray, and connecting to one."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from transfer_queue.admin.errors import DeploymentGone, NoDeployment
from transfer_queue.admin.ray_clusters import RayChoice, join_ray, skip_if_out_of_reach
from transfer_queue.admin.records import chosen_record, refuse_if_out_of_reach
from transfer_queue.client.admin import Admin
from transfer_queue.cluster import discovery
from transfer_queue.errors import TransferQueueError
from transfer_queue.protocol.endpoint import Endpoint

ANSWER_SECONDS = 10.0  # for a controller to answer a question, or to restart
_LISTING_SECONDS = 3.0  # for each controller of a listing to say where it listens


@dataclass(frozen=True)
class Location:
    """Where a deployment is."""

    name: str
    controller: Endpoint
    ray_address: str

    def answers(self) -> bool:
        """Whether the controller is there at this moment. One that is busy or stopped counts as there."""
        return discovery.follow(self.controller) is not None

    @contextlib.contextmanager
    def connect(self, **settings: Any) -> Iterator[Admin]:
        """Gives an `Admin` with these settings, and closes it afterwards.

        A controller that is silent at first fails within `ANSWER_SECONDS`, however long the calls' timeout is.
        """
        timeout = min(settings.get("timeout", ANSWER_SECONDS), ANSWER_SECONDS)
        with contextlib.closing(Admin(self.controller, **settings)) as admin:
            admin.connection.session.connect(timeout)
            yield admin


def deployment_name(name: str | None = None) -> str:
    """The name that is meant: this one, else TQCTL_NAME, else "default"."""
    return name or os.environ.get("TQCTL_NAME") or discovery.DEFAULT_NAME


def find_deployment(name: str | None = None, ray: RayChoice | None = None) -> Location:
    """Looks at the deployment's record first, which needs no Ray, and then on the chosen Ray clusters."""
    name = deployment_name(name)
    ray = ray or RayChoice()
    record = chosen_record(name, ray)
    if record is not None:
        controller = discovery.find_recorded(name, ANSWER_SECONDS)
        if controller is not None:
            return Location(name, controller, record.ray_address)

    found = search_ray(name, ray)
    if found is not None:
        if record is not None and record.controller.token == found.controller.token:
            record.note_move(found.controller)
        return found

    if record is not None:
        refuse_if_out_of_reach(record)
        raise DeploymentGone(f"the deployment {name!r} no longer answers")
    cause = f"no deployment named {name!r} is running"
    if ray.address:
        cause += f" on the Ray cluster at {ray.address}"
    raise NoDeployment(cause)


def recorded_deployment(name: str | None = None) -> Location | None:
    """Where the deployment's record says that it is. This only reads a file, so the deployment may have ended."""
    record = discovery.read_record(deployment_name(name))
    if record is None:
        return None
    return location_of(record)


def list_deployments(ray: RayChoice | None = None) -> list[Location]:
    """The deployments that have a record, whether they answer or not, and any others on the chosen Ray clusters."""
    ray = ray or RayChoice()
    found = [location_of(record) for record in discovery.all_records() if ray.allows(record.ray_address)]
    if found and ray.url:
        return found  # No cluster can be searched, but the records are worth having.
    for address in ray.candidates():
        with skip_if_out_of_reach(ray), join_ray(address, ray.quiet):
            known_tokens = {location.controller.token for location in found}
            for location in _serving_on_joined_ray(address):
                if location.controller.token not in known_tokens:
                    found.append(location)
    return found


def location_of(record: discovery.Record) -> Location:
    return Location(record.name, record.controller, record.ray_address)


def search_ray(name: str, ray: RayChoice) -> Location | None:
    """Joins each of the chosen clusters in turn, until one has the deployment."""
    for address in ray.candidates():
        with contextlib.ExitStack() as stack:
            # Only a failure to join is skipped. A controller that exists and does not serve is an error.
            has_joined = False
            with skip_if_out_of_reach(ray):
                stack.enter_context(join_ray(address, ray.quiet))
                has_joined = True
            if not has_joined:
                continue
            controller = discovery.find_on_ray(name, ANSWER_SECONDS)
            if controller is not None:
                return Location(name, controller, address)
    return None


def _serving_on_joined_ray(address: str) -> Iterator[Location]:
    for name in discovery.names_on_ray():
        try:
            controller = discovery.find_on_ray(name, _LISTING_SECONDS)
        except TransferQueueError:
            continue
        if controller is not None:
            yield Location(name, controller, address)
