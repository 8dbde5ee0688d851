"""Laying a user's settings over the defaults, and catching the names that are misspelt or misplaced."""

import difflib
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from transfer_queue.config.catalog import declared
from transfer_queue.config.settings import DEFAULTS, Config, checked, packaged
from transfer_queue.config.sources import Source, plain
from transfer_queue.errors import ConfigError

# TransferQueue has these settings, or verl passes them. They mean nothing here, and raise no warning.
_IGNORED = {
    "enable",
    "metrics.endpoint",
    "controller.zmq_info",
    "backend.SimpleStorage.zmq_info",
    "backend.SimpleStorage.ssd_offload.glibc_mmap_threshold_bytes",
}
_TYPO_LIKENESS = 0.8  # An unknown name that difflib finds this close to a known one is taken for a typo.


def merged(conf: Source) -> Config:
    """Returns the defaults with these settings merged over them.

    It checks each setting's name, type and bounds. Unlike `resolve`, it does not check that a store can start.
    """
    given = plain(conf)
    given["name"] = name_of(given)
    config = packaged()
    _merge_group(config, given, prefix="")
    _adopt_types(config, checked(config))
    return config


def name_of(conf: Source = None, current: str | None = None) -> str:
    """Returns the deployment's name: the one in `conf`, else `current`, else TQCTL_NAME, else the default."""
    if not isinstance(conf, Mapping):
        conf = plain(conf)
    return str(conf.get("name") or current or os.environ.get("TQCTL_NAME") or DEFAULTS.name)


def _merge_group(group: Config, given: Mapping[str, Any], prefix: str) -> None:
    """Writes the given settings into a group of defaults. `prefix` is the group's path, such as "client."."""
    known = list(group)
    for key, value in given.items():
        path = f"{prefix}{key}"
        if key not in known:
            _check_unknown(prefix, str(key), known, value)
            group[key] = value
        elif isinstance(group[key], dict):
            _merge_mapping(group[key], value, path)
        elif isinstance(value, os.PathLike):
            group[key] = os.fspath(value)
        else:
            group[key] = value


def _merge_mapping(defaults: Config, given: Any, path: str) -> None:
    if given is None:  # YAML gives this for a heading with nothing under it.
        return
    if not isinstance(given, Mapping):
        raise ConfigError(f"{path} is a group of settings, not {given!r}")
    if path in declared():
        # This is one setting, such as `client.ragged_axis`, and the user chooses the names in it.
        defaults.update(given)
    else:
        _merge_group(defaults, given, prefix=f"{path}.")


def _adopt_types(group: Config, typed: msgspec.Struct) -> None:
    """Replaces each value with its typed form, such as the string "8" with the number 8. Unknown settings stay."""
    for field in msgspec.structs.fields(typed):
        value = getattr(typed, field.name)
        if isinstance(value, msgspec.Struct):
            _adopt_types(group[field.encode_name], value)
        else:
            group[field.encode_name] = value


def _check_unknown(prefix: str, name: str, known: list[str], value: Any) -> None:
    """Raises if the unknown setting looks like a mistake for one of ours, and otherwise warns."""
    path = prefix + name
    if path in _IGNORED:
        return
    meant = _misspelt(prefix, name, known) or _misplaced(path, name)
    if meant:
        raise ConfigError(f"unknown setting {path}; did you mean {meant}?")
    is_other_backend = prefix == "backend." and isinstance(value, Mapping | None)
    if not is_other_backend:
        warnings.warn(f"unknown setting {path} is kept, but has no effect", stacklevel=2)


def _misspelt(prefix: str, name: str, known: list[str]) -> str | None:
    """Returns the path of a setting in the same group that has nearly this name."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=_TYPO_LIKENESS)
    if not close:
        return None
    return prefix + by_lower_case[close[0]]


def _misplaced(path: str, name: str) -> str | None:
    """Returns the path of a setting in another group that has this name."""
    # A single word, such as "path" or "enabled", could well be another program's setting.
    is_distinctive = "_" in name
    for candidate in _paths(packaged(), prefix=""):
        lacks_outer_groups = candidate.endswith(f".{path}")
        has_same_name = f".{candidate}".endswith(f".{name}")
        if lacks_outer_groups or (has_same_name and is_distinctive):
            return candidate
    return None


def _paths(group: Config, prefix: str) -> Iterator[str]:
    """Yields the path of everything in the group, outer ones first."""
    for key in group:
        yield prefix + key
    for key, value in group.items():
        if isinstance(value, dict):
            yield from _paths(value, prefix=f"{prefix}{key}.")
