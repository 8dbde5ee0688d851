"""What the settings given to `init` mean when the deployment is running already, with settings of its own."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transfer_queue.config import published
from transfer_queue.config.catalog import Setting, declared
from transfer_queue.config.merging import merged
from transfer_queue.config.samplers import make_sampler, written
from transfer_queue.config.settings import DEFAULTS, ClientGroup, Config, Kind
from transfer_queue.config.sizes import parse_bytes
from transfer_queue.config.sources import Source, plain
from transfer_queue.errors import ConfigError

# The name is what found the deployment, and samplers have a comparison of their own.
_NOT_COMPARED = ("name", "controller.sampler", "controller.samplers")


@dataclass
class _Difference:
    """A setting that this process gave, and for which the running deployment has another value."""

    path: str
    wanted: Any
    current: Any
    is_default: bool

    @property
    def is_conflict(self) -> bool:
        # Many programs pass every setting, so a default value may not be a choice.
        return self.path.startswith("controller.") and not self.is_default

    def __str__(self) -> str:
        return f"{self.path} is {self.current!r}, not {self.wanted!r}"


def reconcile(conf: Source, running: Config) -> Config:
    """Returns the `client.*` settings in `conf`, which are this process's to choose.

    The other settings can't change, so a difference gives a warning. The controller's settings decide which rows a
    task gets, so a difference in one of those raises ConfigError.
    """
    given = plain(conf)
    if not given:
        return {}
    wanted = merged(given)

    differences = list(_sampler_differences(given.get("controller") or {}, running["controller"]))
    differences += _differences(given, wanted, running)
    conflicts = [difference for difference in differences if difference.is_conflict]
    if conflicts:
        raise ConfigError(
            f"the deployment {running['name']!r} is running with other settings: {_listed(conflicts)}."
            " End it and start it with these, or give this one another name"
        )
    if differences:
        warnings.warn(
            f"the deployment {running['name']!r} is running, and keeps its own settings: {_listed(differences)}",
            stacklevel=2,
        )
    return _client_settings(given.get("client") or {}, wanted["client"], running["client"])


def _listed(differences: list[_Difference]) -> str:
    return "; ".join(str(difference) for difference in differences)


def _client_settings(given: Config, wanted: Config, running: Config) -> Config:
    chosen = {key: wanted[key] for key in given if key in ClientGroup.__struct_fields__}
    if "ragged_axis" in chosen:
        # The given axes are added to the deployment's, not to the default ones.
        given_axes = {field: wanted["ragged_axis"][field] for field in given["ragged_axis"] or {}}
        chosen["ragged_axis"] = running["ragged_axis"] | given_axes
    return chosen


def _differences(given: Config, wanted: Config, running: Config) -> Iterator[_Difference]:
    """Compares only the settings that were given. `wanted` holds those with their proper types."""
    for path, setting in declared().items():
        if path in _NOT_COMPARED or path.startswith("client.") or not setting.is_in(given):
            continue
        value = setting.value_in(wanted)
        current = setting.value_in(running)
        if _comparable(setting, value) != _comparable(setting, current):
            yield _Difference(path, value, current, is_default=value == setting.default)


def _comparable(setting: Setting, value: Any) -> Any:
    """Returns the same thing for two ways of writing one value."""
    if value is None:
        return None
    if setting.kind is Kind.SIZE:
        return parse_bytes(value, setting.path)
    if setting.kind is Kind.FOLDER:
        return os.path.abspath(os.path.expanduser(value))
    return value


def _sampler_differences(given: Config, running: Config) -> Iterator[_Difference]:
    """Compares the samplers in two `controller` groups."""
    if "sampler" in given:
        wanted = _described(given["sampler"])
        current = _described(running["sampler"])
        if not _is_same_sampler(wanted, current):
            default = _described(DEFAULTS.controller.sampler)
            yield _Difference("controller.sampler", wanted, current, is_default=wanted == default)

    specs_by_task = given.get("samplers") or {}
    for task, spec in specs_by_task.items():
        wanted = _described(spec)
        current = _described(running["samplers"].get(task, running["sampler"]))
        if not _is_same_sampler(wanted, current):
            yield _Difference(f"controller.samplers.{task}", wanted, current, is_default=False)


def _described(spec: Any) -> Config:
    """Returns a sampler's name and arguments, the same whether it came as a name, a path, a class or an instance."""
    try:
        made = written(make_sampler(spec))
    except ConfigError:
        # For example, its class is in the starting program's own script, which only that program can import.
        made = None
    if isinstance(made, Mapping):
        return dict(made)  # It is a built-in, and this has all of its arguments.

    if not isinstance(spec, Mapping):
        spec = {"name": spec}
    description = published(dict(spec))
    name = str(made or description.get("name"))
    # A class that was defined in a function loses the function's name on its way to the controller.
    description["name"] = re.sub(r"\.\w+\.<locals>", "", name)
    return description


def _is_same_sampler(one: Config, other: Config) -> bool:
    """Compares only what both descriptions have: a user's sampler that came as an instance has no known arguments."""
    return all(one[key] == other[key] for key in one.keys() & other.keys())
