"""Settings: merging a user's over the defaults, and checking the result."""

import copy
import difflib
import functools
import importlib
import inspect
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import yaml
from msgspec import Meta, Struct
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from transfer_queue import sampler as samplers
from transfer_queue.client.settings import ClientSettings
from transfer_queue.errors import ConfigError, InvalidRequest
from transfer_queue.protocol.endpoint import Endpoint, ZMQServerInfo
from transfer_queue.protocol.limits import EXTENT_BYTES
from transfer_queue.protocol.messages import UnitEntry
from transfer_queue.sampler.builtin import BuiltinSampler

Config = dict[str, Any]
Source = DictConfig | Mapping[str, Any] | str | os.PathLike[str] | None

_FREE_FORM = {"controller.sampler", "controller.samplers", "client.ragged_axis"}
# Keys that TransferQueue has, or that verl passes, and that mean nothing here.
_IGNORED = {
    "enable", "metrics.endpoint", "controller.zmq_info", "backend.SimpleStorage.zmq_info",
    "backend.SimpleStorage.ssd_offload.glibc_mmap_threshold_bytes",
}  # fmt: skip
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_Positive = Annotated[int, Meta(ge=1)]
_Typed = TypeVar("_Typed", bound=Struct)


class Offload(Struct):
    enabled: bool
    path: str | None
    threshold_bytes: Annotated[int, Meta(ge=0)]


class Storage(Struct):
    num_data_storage_units: Annotated[int, Meta(ge=1, le=4096)]
    total_storage_size: _Positive | None
    required_node_resource: str | None
    memory_per_host: _Positive | str | None
    high_water: Annotated[float, Meta(gt=0, le=1)]
    keep_warm: Annotated[float, Meta(ge=0)]
    replicas: _Positive
    ssd_offload: Offload


class _Metrics(Struct):
    enabled: bool
    port: Annotated[int, Meta(ge=0, le=65535)]


class _Controller(Struct):
    samplers: dict[str, Any]
    polling_mode: bool
    unit_lost_after: Annotated[float, Meta(gt=0)]
    max_memory: _Positive | str | None
    state_dir: str | None


class _Backend(Struct):
    storage: Storage = msgspec.field(name="SimpleStorage")


class Checked(Struct):
    """The settings with their types."""

    name: Annotated[str, Meta(min_length=1, max_length=64)]
    metrics: _Metrics
    controller: _Controller
    backend: _Backend


@functools.cache
def packaged() -> Config:
    return yaml.safe_load(Path(__file__).with_name("config.yaml").read_bytes())  # type: ignore[no-any-return]


def resolve(conf: Source = None) -> Config:
    """The defaults with these settings merged over them, checked."""
    config = merged(conf)
    if (backend := config["backend"]["storage_backend"]) != "SimpleStorage":
        raise ConfigError(f"backend.storage_backend is {backend!r}, but the only backend is SimpleStorage")
    storage = checked(config).backend.storage
    if storage.replicas > storage.num_data_storage_units:
        raise ConfigError(f"{storage.replicas} replicas need that many units, not {storage.num_data_storage_units}")
    if storage.memory_per_host is not None:
        parse_bytes(storage.memory_per_host)
    if config["controller"]["max_memory"] is not None:
        parse_bytes(config["controller"]["max_memory"], "controller.max_memory")
    for spec in (config["controller"]["sampler"], *config["controller"]["samplers"].values()):
        make_sampler(spec)
    return config


def merged(conf: Source) -> Config:
    """Like `resolve`, but it checks only each setting's name and type, and not that a store can start with them."""
    given = plain(conf)
    config = _merge(copy.deepcopy(packaged()), given | {"name": name_of(given)}, "")
    _adopt_types(config, checked(config))
    _adopt_types(config["client"], _convert(config["client"] | {"replicas": 1}, ClientSettings, "client."))
    return config


def name_of(conf: Source = None, current: str | None = None) -> str:
    given = conf.get("name") if isinstance(conf, Mapping) else plain(conf).get("name")
    return str(given or current or os.environ.get("TQCTL_NAME") or packaged()["name"])


def checked(config: Config) -> Checked:
    return _convert(config, Checked, "")


def _convert(settings: Config, kind: type[_Typed], prefix: str) -> _Typed:
    try:
        return msgspec.convert(settings, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"a setting is wrong: {str(error).replace('$.', prefix)}") from None


def _adopt_types(settings: Config, typed: Struct) -> None:
    """A value from `${oc.env:…}` is a string, and YAML's `1e5` a float."""
    for field in msgspec.structs.fields(typed):
        if isinstance(value := getattr(typed, field.name), Struct):
            _adopt_types(settings[field.encode_name], value)
        elif field.encode_name in settings:
            settings[field.encode_name] = value


def with_server_infos(config: Config, controller: Endpoint, roster: Mapping[int, UnitEntry]) -> DictConfig:
    """The effective config, from which a StreamingDataset or a client can be built."""
    config = plain(config)
    config["controller"]["zmq_info"] = ZMQServerInfo(controller)
    units = {member.endpoint.name: ZMQServerInfo(member.endpoint) for member in roster.values()}
    config["backend"]["SimpleStorage"]["zmq_info"] = dict(sorted(units.items()))
    return OmegaConf.create(config, flags={"allow_objects": True})


def plain(conf: Source) -> Config:
    """Just the settings that were given, as nested dicts."""
    try:
        if isinstance(conf, str | os.PathLike):
            conf = _load(Path(conf))
        if isinstance(conf, DictConfig):
            return _interpolated(conf, packaged())
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise ConfigError(f"the settings can't be read: {' '.join(str(error).split())}") from error
    if conf is not None and not isinstance(conf, Mapping):
        raise ConfigError(f"settings are a DictConfig, a dict or the path of a YAML file, not {type(conf).__name__}")
    given: Mapping[Any, Any] = conf or {}
    return {key: plain(value) if isinstance(value, Mapping) else value for key, value in given.items()}


def _load(path: Path) -> DictConfig:
    with path.open("rb") as file:
        if not isinstance(yaml.compose(file, yaml.SafeLoader), yaml.MappingNode | None):
            raise ConfigError(f"{path} must hold a mapping of settings")
        file.seek(0)
        return OmegaConf.load(file)  # type: ignore[return-value]


def _interpolated(conf: DictConfig, defaults: Any) -> Config:
    """A key that has no effect here, as in another backend's block, need not have a value."""
    known = defaults if isinstance(defaults, dict) else {}
    values: dict[Any, Any] = {}
    for key in conf:
        try:
            value = conf[key]
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_list(value) else value
        except OmegaConfBaseException:
            if key in known:
                raise
            value = None
        values[key] = _interpolated(value, known.get(key)) if isinstance(value, DictConfig) else value
    return values


def _merge(defaults: Config, given: Mapping[str, Any], prefix: str) -> Config:
    known = list(defaults)
    for key, value in given.items():
        path = f"{prefix}{key}"
        if key not in known:
            _check_unknown(path, str(key), known, value)
            defaults[key] = value
        elif not isinstance(defaults[key], dict):
            defaults[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
        elif isinstance(value, Mapping):
            defaults[key] = (
                defaults[key] | dict(value) if path in _FREE_FORM else _merge(defaults[key], value, f"{path}.")
            )
        elif value is not None:
            raise ConfigError(f"{path} is a group of settings, not {value!r}")
    return defaults


def _check_unknown(path: str, key: str, known: list[str], value: Any) -> None:
    if path in _IGNORED:
        return
    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(key.lower(), by_lower, n=1, cutoff=0.8):
        raise ConfigError(f"unknown setting {path}; did you mean {path.removesuffix(key)}{by_lower[close[0]]}?")
    if homes := [
        full
        for full in _paths(packaged(), "")
        if full.endswith(f".{path}") or (f".{full}".endswith(f".{key}") and "_" in key)
    ]:
        raise ConfigError(f"unknown setting {path}; did you mean {homes[0]}?")
    is_other_backend = path == f"backend.{key}" and (value is None or isinstance(value, Mapping))
    if not is_other_backend:
        warnings.warn(f"unknown setting {path} is kept, but has no effect", stacklevel=2)


def _paths(config: Config, prefix: str) -> list[str]:
    nested = [_paths(value, f"{prefix}{key}.") for key, value in config.items() if isinstance(value, dict)]
    return [f"{prefix}{key}" for key in config] + [path for paths in nested for path in paths]


def parse_bytes(size: int | str, setting: str = "memory_per_host") -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?|)b?\s*", str(size).lower())
    if match is None:
        raise ConfigError(f"{setting} must be a size such as 512MiB or 64GiB, not {size!r}")
    if (nbytes := int(float(match[1]) * _UNITS[match[2]])) < 2 * EXTENT_BYTES:
        raise ConfigError(f"{setting} must be at least {2 * EXTENT_BYTES >> 20}MiB, not {size!r}")
    return nbytes


def make_sampler(spec: Any) -> samplers.BaseSampler:
    arguments = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    made = arguments.pop("name", None)
    if isinstance(made, str):
        module, _, name = made.rpartition(".")
        try:
            made = getattr(importlib.import_module(module) if module else samplers, name)
        except (ImportError, AttributeError) as error:
            built_in = ", ".join(name for name in samplers.__all__ if name != "BaseSampler")
            raise ConfigError(f"Could not find sampler {made}: {error}. Built in are {built_in}") from error
    if isinstance(made, type) and issubclass(made, samplers.BaseSampler):
        try:
            made = made(**arguments)
        except (TypeError, InvalidRequest) as error:
            raise ConfigError(f"sampler {made.__name__}: {error}") from error
    if not isinstance(made, samplers.BaseSampler):
        raise ConfigError(f"a sampler must be a BaseSampler, its class or its name, not {spec!r}")
    return made


def published(config: Config) -> Config:
    """The settings as any client is told them: samplers by name, and no server infos."""

    def scrub(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: scrub(item) for key, item in value.items() if key != "zmq_info"}
        kind = value if isinstance(value, type) else type(value)
        if not issubclass(kind, samplers.BaseSampler):
            return value
        if getattr(samplers, kind.__name__, None) is not kind:
            return f"{kind.__module__}.{kind.__qualname__}"
        names = inspect.signature(kind).parameters if isinstance(value, BuiltinSampler) else ()
        return {"name": kind.__name__, **{name: getattr(value, name) for name in names}} if names else kind.__name__

    return scrub(config)  # type: ignore[no-any-return]
