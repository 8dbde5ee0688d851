"""Starting a deployment that outlives this process, with a local Ray cluster if none is running."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transfer_queue.admin.errors import NameInUse
from transfer_queue.admin.finding import ANSWER_SECONDS, Location, location_of, search_ray
from transfer_queue.admin.ray_clusters import RayChoice, join_ray
from transfer_queue.admin.records import records_locked, refuse_if_out_of_reach
from transfer_queue.admin.resizing import present_target
from transfer_queue.cluster import discovery, local
from transfer_queue.cluster.discovery import Record
from transfer_queue.config import Config, published, resolve
from transfer_queue.protocol.reports import Status


@dataclass
class Startup:
    """What `start_deployment` started, or found to be up already."""

    location: Location
    is_new: bool
    status: Status
    settings: dict[str, Any]  # those that it runs with, and its present number of units
    asked: dict[str, Any]  # those that were asked for, in the same form
    on_local_ray: bool  # whether `stop_deployment` will end its Ray cluster too
    environment: dict[str, str]  # the variables that a program needs for a plain `ray.init()` to join that cluster


def start_deployment(settings: Mapping[str, Any] | None = None, ray: RayChoice | None = None) -> Startup:
    """Returns once the deployment serves. One that is up under this name already is left as it is.

    If it fails or is interrupted, it ends whatever it has started.
    """
    ray = ray or RayChoice()
    config = resolve(settings)
    _make_paths_absolute(config)
    with records_locked():
        record = _serving_record(config["name"], ray)
        if record is not None:
            return _await_serving(record, config, is_new=False)
        _clear_remains(config["name"])
        return _start(config, ray)


def _make_paths_absolute(config: Config) -> None:
    """The actors run in another folder than this process does."""
    offload = config["backend"]["SimpleStorage"]["ssd_offload"]
    for group, key in ((config["controller"], "state_dir"), (offload, "path")):
        if group[key]:
            group[key] = str(Path(group[key]).expanduser().absolute())


def _serving_record(name: str, ray: RayChoice) -> Record | None:
    record = discovery.read_record(name)
    if record is None or not discovery.find_recorded(name):
        return None
    if not ray.allows(record.ray_address):
        raise NameInUse(f"a deployment named {name!r} is up on another Ray cluster, at {record.ray_address}")
    return record


def _clear_remains(name: str) -> None:
    """If an earlier deployment of this name had a local Ray that has died in part, ends the rest of that Ray."""
    record = discovery.read_record(name)
    if record is None:
        return
    refuse_if_out_of_reach(record)
    if record.local_ray and not local.wake(record.local_ray):
        local.end(local.Cluster(record.ray_address, record.local_ray))


def _start(config: Config, ray: RayChoice) -> Startup:
    name = config["name"]
    with _ray_to_start_on(name, ray) as cluster:
        with join_ray(cluster.address, ray.quiet):
            # This imports Ray, which must come after joining has set the variables that Ray reads on import.
            from transfer_queue.cluster import deployment

            is_new = False
            controller = discovery.find_on_ray(name)
            while controller is None:
                # `start` gives None if another program has just taken the name. Its deployment is used then.
                is_new = deployment.start(config, detached=True) is not None
                controller = discovery.find_on_ray(name)

            record = Record(name, controller, cluster.address, cluster.ours)
            try:
                startup = _await_serving(record, config, is_new)
            except BaseException:
                if is_new:
                    deployment.stop(name)
                raise
        # The record comes last, so that an interrupt at any earlier point leaves nothing behind.
        record.save()
    return startup


@contextlib.contextmanager
def _ray_to_start_on(name: str, ray: RayChoice) -> Iterator[local.Cluster]:
    """Gives a running cluster if one will do. Otherwise it starts one, and ends that again if the block fails."""
    if not ray.wants_own:
        address = ray.address or _running_ray(name, ray)
        if address:
            yield local.cluster_at(address)
            return
    cluster = local.start()
    try:
        yield cluster
    except BaseException:
        local.end(cluster)
        raise


def _running_ray(name: str, ray: RayChoice) -> str | None:
    """A cluster that a job's own `ray.init()` started ends with that job, so it counts only if it has the name."""
    found = search_ray(name, ray)
    if found is not None:
        return found.ray_address
    current = local.current_address()
    if current:
        return current
    for cluster in local.running():
        if cluster.ours:
            return cluster.address
    return None


def _await_serving(record: Record, asked: Config, is_new: bool) -> Startup:
    location = location_of(record)
    with location.connect(timeout=ANSWER_SECONDS) as admin:
        admin.await_start()
        status = admin.status()
        settings = admin.config()
        record.controller = admin.connection.controller  # It now has its guides.
        target = present_target(admin)
    if target is not None:  # Scaling changes the target, and leaves the settings as they were.
        settings["backend"]["SimpleStorage"]["num_data_storage_units"] = target.count or "auto"
    return Startup(
        location=location,
        is_new=is_new,
        status=status,
        settings=settings,
        asked=published(asked),
        on_local_ray=record.local_ray is not None,
        environment=_environment_to_join(record),
    )


def _environment_to_join(record: Record) -> dict[str, str]:
    if record.local_ray is None:
        return {}
    environment = local.client_environment(record.ray_address)
    if local.current_address() != record.ray_address:
        environment["RAY_ADDRESS"] = record.ray_address
    return environment
