"""The store's settings: what they are, and how a user's are merged over the defaults.

- `settings` declares every setting, once. The other modules here follow from it.
- `catalog` lists the declared settings, for code that treats them all alike.
- `sources` reads a user's settings from a YAML file, a DictConfig or a dict.
- `merging` lays them over the defaults, and catches misspelt names.
- `sizes` and `samplers` turn what was written, such as "64GiB" or "SequentialSampler", into values.
- `attaching` compares them with those of a deployment that is running already.
- `defaults_file` writes `transfer_queue/config.yaml`.

Every client imports this package, so the functions below import omegaconf and numpy only when they are called.
"""

import importlib.util
from typing import TYPE_CHECKING

from transfer_queue.config.catalog import declared
from transfer_queue.config.settings import BackendGroup, Config, Kind, checked, packaged
from transfer_queue.config.sizes import parse_bytes
from transfer_queue.errors import ConfigError

if TYPE_CHECKING:
    from transfer_queue.config.sources import Source

__all__ = ["Config", "checked", "packaged", "published", "resolve"]


def resolve(conf: "Source" = None) -> Config:
    """Returns the defaults with these settings merged over them, once it is sure that a store can start with them."""
    from transfer_queue.config.merging import merged
    from transfer_queue.config.samplers import make_sampler

    config = merged(conf)
    settings = checked(config)

    _check_backend(settings.backend)
    storage = settings.backend.storage
    settings.port_range()
    if storage.least_copies > storage.starting_units:
        raise ConfigError(f"{storage.replicas} replicas need that many units, not {storage.num_data_storage_units}")

    # The servers work out the sizes and the samplers again. Doing it here reports a mistake before any server starts.
    for setting in declared().values():
        value = setting.value_in(config)
        if setting.kind is Kind.SIZE and value is not None:
            parse_bytes(value, setting.path)
    for spec in (settings.controller.sampler, *settings.controller.samplers.values()):
        make_sampler(spec)
    return config


def _check_backend(backend: BackendGroup) -> None:
    if backend.storage_backend != "SimpleStorage":
        complaint = f"backend.storage_backend is {backend.storage_backend!r}, but the only backend is SimpleStorage"
        if "mooncake" in backend.storage_backend.lower():
            complaint += ". For RDMA, install tqctl[rdma] and set backend.SimpleStorage.unit_transport to nixl"
        raise ConfigError(complaint)
    if backend.storage.unit_transport == "nixl" and importlib.util.find_spec("nixl_cu12") is None:
        raise ConfigError("unit_transport is nixl, but NIXL is not installed: install tqctl[rdma] on every host")


def published(config: Config) -> Config:
    """Returns the settings as any client is told them: samplers go by name, and the servers' addresses are left out."""
    from transfer_queue.config.samplers import written

    public: Config = {}
    for key, value in config.items():
        if key == "zmq_info":
            continue
        if isinstance(value, dict):
            public[key] = published(value)
        else:
            public[key] = written(value)
    return public
