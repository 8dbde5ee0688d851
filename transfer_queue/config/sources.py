"""Between the forms in which users hold settings (a YAML file, a DictConfig, a dict) and our nested dicts."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from transfer_queue.config.settings import Config, packaged
from transfer_queue.errors import ConfigError
from transfer_queue.protocol.endpoint import Endpoint, ZMQServerInfo
from transfer_queue.protocol.messages import UnitEntry

Source = DictConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def plain(conf: Source) -> Config:
    """Returns just the settings that were given, as new nested dicts."""
    if conf is None:
        return {}
    try:
        if isinstance(conf, str | os.PathLike):
            conf = _load(Path(conf))
        if isinstance(conf, DictConfig):
            return _interpolated(conf, packaged())
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        one_line = " ".join(str(error).split())
        raise ConfigError(f"the settings can't be read: {one_line}") from error
    if not isinstance(conf, Mapping):
        raise ConfigError(f"settings are a DictConfig, a dict or the path of a YAML file, not {type(conf).__name__}")

    given: dict[Any, Any] = dict(conf.items())
    for key, value in given.items():
        if isinstance(value, Mapping):
            given[key] = plain(value)
    return given


def _load(path: Path) -> DictConfig:
    with path.open("rb") as file:
        document = yaml.compose(file, yaml.SafeLoader)  # It is None for an empty file.
        if not isinstance(document, yaml.MappingNode | None):
            raise ConfigError(f"{path} must hold a mapping of settings")
        file.seek(0)
        return OmegaConf.load(file)  # type: ignore[return-value]


def _interpolated(conf: DictConfig, defaults: Any) -> Config:
    """Copies `conf` into dicts, filling in each `${…}`. `defaults` is the same part of the default settings."""
    if not isinstance(defaults, dict):
        defaults = {}
    values: dict[Any, Any] = {}
    for key in conf:
        try:
            value = conf[key]
            if OmegaConf.is_list(value):
                value = OmegaConf.to_container(value, resolve=True)
        except OmegaConfBaseException:
            if key in defaults:
                raise
            # A setting that has no effect here, as in another backend's group, need not have a value.
            value = None
        if isinstance(value, DictConfig):
            value = _interpolated(value, defaults.get(key))
        values[key] = value
    return values


def with_server_infos(config: Config, controller: Endpoint, roster: Mapping[int, UnitEntry]) -> DictConfig:
    """Returns the settings with the servers' addresses added, so that a client or a dataset can be built from them."""
    config = plain(config)
    config["controller"]["zmq_info"] = ZMQServerInfo(controller)
    units = {unit.endpoint.name: ZMQServerInfo(unit.endpoint) for unit in roster.values()}
    config["backend"]["SimpleStorage"]["zmq_info"] = dict(sorted(units.items()))
    return OmegaConf.create(config, flags={"allow_objects": True})
