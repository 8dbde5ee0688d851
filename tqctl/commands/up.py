"""`tqctl up`, which starts a deployment."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from tqctl.arguments import parse_units
from tqctl.failures import Code, Failure
from tqctl.options import shared
from tqctl.output import printer
from tqctl.output.settings import flattened
from transfer_queue import admin  # as a module, so that completing an option doesn't load OmegaConf

_UNITS_SETTING = "backend.SimpleStorage.num_data_storage_units"


@dataclass
class UpResult:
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
    units: Annotated[str | None, typer.Option(metavar="N", help="The number of units; by default auto.")] = None,
    config: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, metavar="FILE", help="Settings, as YAML.")
    ] = None,
) -> None:
    """Start a deployment, and a local Ray if none is running.

    The deployment outlives this command, and another program's tq.init() attaches to it.
    --address local starts a Ray of its own even if one is running.
    """
    pairs = list(settings or [])
    for pair in pairs:
        _check_pair(pair)
    if units is not None:
        pairs.append(f"{_UNITS_SETTING}={parse_units(units)}")
    asked = admin.read_settings(config, pairs, shared.name)

    with printer.progress("Starting"):
        startup = admin.start_deployment(asked, shared.ray)
    gave_settings = bool(pairs or config)
    if gave_settings and not startup.is_new:
        _refuse_differences(startup)
    printer.show(_result(startup), _view)


def _check_pair(pair: str) -> None:
    name, equals, _ = pair.partition("=")
    if not (name and equals):
        raise Failure(f"{pair!r} is not a setting", "Write it as KEY=VALUE, such as metrics.enabled=true.", Code.USAGE)


def _refuse_differences(startup: "admin.Startup") -> None:
    """A deployment that is up keeps its settings, so `up` must not seem to have applied others."""
    asked = flattened(startup.asked)
    current = flattened(startup.settings)
    differences = []
    for name in asked | current:
        if asked.get(name) != current.get(name):
            current_value = json.dumps(current.get(name), default=str)
            asked_value = json.dumps(asked.get(name), default=str)
            differences.append(f"{name} is {current_value}, not {asked_value}")
    if differences:
        hint = "`tqctl scale` changes the number of units; for the rest, `tqctl down` first or use another --name."
        raise Failure(f"{startup.location.name!r} is up with other settings: {'; '.join(differences)}", hint)


def _result(startup: "admin.Startup") -> UpResult:
    units = startup.status.units
    return UpResult(
        name=startup.location.name,
        started=startup.is_new,
        ray_address=startup.location.ray_address,
        local_ray=startup.on_local_ray,
        controller=startup.location.controller.address,
        units=len(units),
        hosts=len({unit.host for unit in units}),
        capacity=sum(unit.capacity for unit in units),
        metrics_endpoint=startup.status.controller.metrics_endpoint,
        environment=startup.environment,
    )


def _view(result: UpResult) -> printer.Parts:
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
