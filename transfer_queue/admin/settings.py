"""The settings that a deployment starts with, read from a file and from KEY=VALUE pairs."""

import os
from collections.abc import Sequence
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from transfer_queue.config import published, resolve
from transfer_queue.errors import ConfigError


def default_settings() -> dict[str, Any]:
    """Every setting with its default, in the form in which `Admin.config` gives a deployment's."""
    return published(resolve())


def read_settings(
    file: str | os.PathLike[str] | None = None, pairs: Sequence[str] = (), name: str | None = None
) -> dict[str, Any]:
    """Merges a YAML file, then pairs such as "metrics.enabled=true", then a name over the defaults, and checks them."""
    layers: list[Any] = [{}]
    try:
        if file is not None:
            layers.append(OmegaConf.load(os.fspath(file)))
            if OmegaConf.is_list(layers[-1]):
                raise ConfigError(f"{file} must hold a mapping of settings, not a list")
        layers.append(OmegaConf.from_dotlist(list(pairs)))
        if name:
            layers.append({"name": name})
        merged: Any = OmegaConf.merge(*layers)
    except (OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError, TypeError, OSError) as error:
        one_line = " ".join(str(error).split())
        raise ConfigError(f"the settings can't be read: {one_line}") from error
    return resolve(merged)
