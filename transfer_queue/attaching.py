"""What the settings given to `init` mean when the deployment is running already, with settings of its own."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transfer_queue import config as configs
from transfer_queue.config import Config
from transfer_queue.errors import ConfigError


@dataclass
class _Difference:
    setting: str
    wanted: Any
    current: Any
    is_default: bool  # many programs pass every setting, so a default may not be a choice

    def __str__(self) -> str:
        return f"{self.setting} is {self.current!r}, not {self.wanted!r}"


def reconcile(conf: configs.Source, running: Config) -> Config:
    """Gives the `client.*` settings in `conf`, which are this process's to choose.

    The others can't change. Those of the controller decide which rows a task gets, so asking for another raises.
    """
    given = configs.plain(conf)
    if not given:
        return {}
    wanted = configs.merged(given)

    differences = list(_sampler_differences(given.get("controller") or {}, running["controller"]))
    differences += _differences(given, wanted, running, configs.packaged(), "")
    conflicts = [one for one in differences if one.setting.startswith("controller.") and not one.is_default]
    if conflicts:
        raise ConfigError(
            f"the deployment {running['name']!r} is running with other settings: {'; '.join(map(str, conflicts))}."
            " End it and start it with these, or give this one another name"
        )
    if differences:
        warnings.warn(
            f"the deployment {running['name']!r} is running, and keeps its own settings: "
            + "; ".join(map(str, differences)),
            stacklevel=2,
        )
    return _client_settings(given.get("client") or {}, wanted["client"], running["client"])


def _client_settings(given: Config, wanted: Config, running: Config) -> Config:
    chosen = {key: wanted[key] for key in given if key in configs.packaged()["client"]}
    if "ragged_axis" in chosen:
        chosen["ragged_axis"] = running["ragged_axis"] | (given["ragged_axis"] or {})
    return chosen


def _differences(
    given: Config, wanted: Config, running: Config, defaults: Config, prefix: str
) -> Iterator[_Difference]:
    """Only among the settings that were given. `wanted` has those with their proper types."""
    for key in given:
        setting = f"{prefix}{key}"
        if key not in defaults or setting in ("name", "client", "controller.sampler", "controller.samplers"):
            continue
        if isinstance(defaults[key], dict):
            yield from _differences(given[key] or {}, wanted[key], running[key], defaults[key], f"{setting}.")
        elif _meaning(key, wanted[key]) != _meaning(key, running.get(key)):
            yield _Difference(setting, wanted[key], running.get(key), is_default=wanted[key] == defaults[key])


def _meaning(key: str, value: Any) -> Any:
    """The same for two ways of writing one value."""
    if value is None:
        return None
    if key in ("memory_per_host", "max_memory"):
        return configs.parse_bytes(value, key)
    if key in ("state_dir", "path"):
        return os.path.abspath(os.path.expanduser(value))
    return value


def _sampler_differences(given: Config, running: Config) -> Iterator[_Difference]:
    if "sampler" in given:
        wanted = _described(given["sampler"])
        current = _described(running["sampler"])
        if not _same_sampler(wanted, current):
            default = _described(configs.packaged()["controller"]["sampler"])
            yield _Difference("controller.sampler", wanted, current, is_default=wanted == default)
    for task, spec in (given.get("samplers") or {}).items():
        wanted = _described(spec)
        current = _described(running["samplers"].get(task, running["sampler"]))
        if not _same_sampler(wanted, current):
            yield _Difference(f"controller.samplers.{task}", wanted, current, is_default=False)


def _described(spec: Any) -> Config:
    """A sampler's name and arguments, the same whether it came as a name, a path, a class or an instance."""
    try:
        made = configs.published({"sampler": configs.make_sampler(spec)})["sampler"]
    except ConfigError:  # such as a class in the starting program's own script, which only that can import
        made = None
    if isinstance(made, Mapping):  # a built-in, with all of its arguments
        return dict(made)
    written = configs.published({"sampler": spec})["sampler"]
    if not isinstance(written, Mapping):
        written = {"name": written}
    # A class that was defined in a function loses the function's name on its way to the controller.
    name = re.sub(r"\.\w+\.<locals>", "", str(made or written.get("name")))
    return {**written, "name": name}


def _same_sampler(one: Config, other: Config) -> bool:
    """The arguments of a user's sampler are not known if it came as an instance."""
    return all(one[key] == other[key] for key in one.keys() & other.keys())
