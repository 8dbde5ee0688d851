import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tqctl import target
from tqctl.commands.inspect_config import flattened
from tqctl.failures import Code, Failure
from tqctl.options import shared
from tqctl.output import printer

if TYPE_CHECKING:
    from transfer_queue.cluster.discovery import Record
    from transfer_queue.cluster.local import Cluster
    from transfer_queue.config import Config

_UNITS = "backend.SimpleStorage.num_data_storage_units"


@dataclass
class Up:
    name: str
    started: bool  # False if it was up already
    ray_address: str
    local_ray: bool
    controller: str
    units: int
    hosts: int
    capacity: int
    metrics_endpoint: str | None
    environment: dict[str, str]  # what a program needs for a plain `ray.init()` to join


def up(
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Settings, such as metrics.enabled=true.")
    ] = None,
    units: Annotated[int | None, typer.Option(min=1, metavar="N", help="Storage units; by default 2.")] = None,
    config: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, metavar="FILE", help="Settings, as YAML.")
    ] = None,
) -> None:
    """Start a deployment, and a local Ray if none is running.

    The deployment outlives this command, and another program's tq.init() attaches to it.
    --address local starts a Ray of its own even if one is running.
    """
    pairs = [*(settings or []), *([] if units is None else [f"{_UNITS}={units}"])]
    wanted = _settings(config, pairs)
    with printer.progress("Starting"), target.exclusively():
        record = _serving(wanted["name"])
        result, current = _describe(record, started=False) if record else _start(wanted)
    if not result.started and (pairs or config):
        _refuse_differences(wanted, current)
    printer.show(result, _view)


def _describe(record: "Record", started: bool) -> tuple[Up, dict[str, Any]]:
    """Once it serves. Also gives its settings, flattened."""
    with target.admin(target.Target(record.name, record.controller, record.ray_address)) as admin:
        admin.await_units([])
        status, current = admin.status(), flattened(admin.config())
    result = Up(
        name=record.name,
        started=started,
        ray_address=record.ray_address,
        local_ray=record.local_ray is not None,
        controller=record.controller.address,
        units=len(status.units),
        hosts=len({unit.host for unit in status.units}),
        capacity=sum(unit.capacity for unit in status.units),
        metrics_endpoint=status.controller.metrics_endpoint,
        environment=_environment(record),
    )
    return result, current | {_UNITS: len(status.units) + len(status.missing_units)}


def _environment(record: "Record") -> dict[str, str]:
    from transfer_queue.cluster import local

    if record.local_ray is None:
        return {}
    environment = local.client_environment(record.ray_address)
    if local.current_address() != record.ray_address:
        environment["RAY_ADDRESS"] = record.ray_address
    return environment


def _settings(file: Path | None, pairs: list[str]) -> "Config":
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    from transfer_queue.config import resolve
    from transfer_queue.errors import ConfigError

    for pair in pairs:
        if not all(pair.partition("=")[:2]):
            hint = "Write it as KEY=VALUE, such as metrics.enabled=true."
            raise Failure(f"{pair!r} is not a setting", hint, Code.USAGE)
    try:
        named = {"name": shared.name} if shared.name else {}
        loaded: Any = OmegaConf.load(file) if file else {}
        if OmegaConf.is_list(loaded):
            raise ConfigError(f"{file} must hold a mapping of settings, not a list")
        merged: Any = OmegaConf.merge(loaded, OmegaConf.from_dotlist(pairs), named)
    except (OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError, TypeError, OSError) as error:
        raise ConfigError(f"the settings can't be read: {' '.join(str(error).split())}") from error
    config = resolve(merged)
    for group, key in (
        (config["controller"], "state_dir"),
        (config["backend"]["SimpleStorage"]["ssd_offload"], "path"),
    ):
        group[key] = group[key] and str(Path(group[key]).expanduser().absolute())  # the actors run elsewhere
    return config


def _serving(name: str) -> "Record | None":
    from transfer_queue.cluster import discovery

    record = discovery.read_record(name)
    if record is None or not discovery.find_recorded(name):
        return None
    if shared.ray_address and not target.same_address(shared.ray_address, record.ray_address):
        cause = f"a deployment named {name!r} is up on another Ray cluster, at {record.ray_address}"
        raise Failure(cause, "Give this one a --name of its own, or end that one with `tqctl down`.")
    return record


def _start(wanted: "Config") -> tuple[Up, dict[str, Any]]:
    from transfer_queue.cluster import discovery, local

    name = wanted["name"]
    if old := discovery.read_record(name):
        target.refuse_if_out_of_reach(old)
        if old.local_ray and not local.wake(old.local_ray):
            local.end(local.Cluster(old.ray_address, old.local_ray))
    with _ray(name) as cluster:
        with target.joined(cluster.address):
            from transfer_queue.cluster import deployment

            started = False
            while (controller := discovery.find_on_ray(name)) is None:
                started = deployment.start(wanted, detached=True) is not None  # else someone else was first
            record = discovery.Record(name, controller, cluster.address, cluster.ours)
            try:
                described = _describe(record, started)
            except BaseException:
                if started:
                    deployment.stop(name)
                raise
        record.save()  # last: until here, an interrupt undoes everything
    return described


def _running_ray(name: str) -> str | None:
    """A cluster that a job's own `ray.init()` started ends with it, so counts only if it has the deployment."""
    from transfer_queue.cluster import local

    if found := target.find_on_ray(name):
        return found.ray_address
    return local.current_address() or next((cluster.address for cluster in local.running() if cluster.ours), None)


@contextlib.contextmanager
def _ray(name: str) -> "Iterator[Cluster]":
    from transfer_queue.cluster import local

    if not shared.wants_own_ray and (address := shared.ray_address or _running_ray(name)):
        yield local.cluster_at(address)
        return
    cluster = local.start()
    try:
        yield cluster
    except BaseException:
        local.end(cluster)
        raise


def _refuse_differences(wanted: "Config", current: dict[str, Any]) -> None:
    from transfer_queue.config import published

    asked = flattened(published(wanted))
    if differences := [
        f"{key} is {json.dumps(current.get(key), default=str)}, not {json.dumps(asked.get(key), default=str)}"
        for key in asked | current
        if asked.get(key) != current.get(key)
    ]:
        hint = "`tqctl scale` changes the number of units; for the rest, `tqctl down` first or use another --name."
        raise Failure(f"{wanted['name']!r} is up with other settings: {'; '.join(differences)}", hint)


def _view(result: Up) -> printer.Parts:
    if result.started:
        yield printer.text(f"{result.name!r} is up.", "bold green")
    else:
        yield printer.text(f"{result.name!r} is already up.", "bold green")

    ray = result.ray_address
    if result.local_ray:
        ray += " (local; `tqctl down` ends it)"
    units = f"{result.units:,} on {printer.count(result.hosts, 'host')}, for {printer.size(result.capacity)} at most"
    facts = [("Ray", ray), ("controller", result.controller), ("units", units)]
    if result.metrics_endpoint:
        facts.append(("metrics", f"http://{result.metrics_endpoint}/metrics"))
    yield printer.facts(facts)

    if result.environment:
        exports = [f"  export {name}={value}" for name, value in result.environment.items()]
        yield printer.unwrapped(map(printer.text, ["Before you run a program that calls ray.init():", *exports]))
