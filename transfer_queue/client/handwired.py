"""Joins a controller and units that the program started itself, and not through `init` or `tqctl up`."""

import functools
from collections.abc import Mapping
from typing import Any

from transfer_queue.client.connection import Connection
from transfer_queue.client.deadline import Deadline
from transfer_queue.client.drivers.steps import Op
from transfer_queue.client.unit_client import UnitClient
from transfer_queue.config import packaged
from transfer_queue.config.settings import ClientSettings
from transfer_queue.errors import ConfigError, UnitUnavailable
from transfer_queue.net.pools import Disconnected
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint, ZMQServerInfo

_CLIENT_KEYS = set(ClientSettings.__struct_fields__)


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `client.*` settings that are not None, as plain values. Raises ConfigError if one is wrong."""
    unknown = settings.keys() - _CLIENT_KEYS
    if unknown:
        raise ConfigError(f"unknown client setting {min(unknown)!r}; there are {', '.join(sorted(_CLIENT_KEYS))}")
    given = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            given[key] = dict(value)
        elif value is not None:
            given[key] = value
    ClientSettings.of(packaged(), given)
    return given


def client_settings(manager_type: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the arguments of `initialize_storage_manager`, and returns the `client.*` settings in its config."""
    if manager_type not in ("SimpleStorage", "AsyncSimpleStorageManager"):
        raise ConfigError(f"manager_type is {manager_type!r}, but the only backend is SimpleStorage")
    if not isinstance(config, Mapping):
        raise ConfigError(f"config must be a DictConfig or a dict, not {type(config).__name__}")
    given = config.get("client")
    if not isinstance(given, Mapping):
        return {}
    return checked_settings({key: given[key] for key in given if key in _CLIENT_KEYS})


def introduce_units(connection: Connection, config: Mapping[str, Any]) -> Op[None]:
    """Tells each of the config's units where the controller is, and waits until they all serve."""
    units = _units_in(config)
    session, deadline = yield from connection.open(None)
    known = {unit.endpoint.name for unit in session.roster.values()}
    if not units and not known:
        raise ConfigError("the config has no storage_unit_infos, and the controller has no units yet")
    newcomers = [unit for unit in units if unit.name not in known]
    for unit in newcomers:
        _ask_to_join(unit, connection.controller, deadline)
    yield from session.call(m.AwaitUnits([unit.name for unit in newcomers]), None, deadline)


def _units_in(config: Mapping[str, Any]) -> list[Endpoint]:
    """The config may have one unit's info, a list of them, or a dict of them."""
    given = config.get("storage_unit_infos") or config.get("zmq_info") or ()
    if isinstance(given, ZMQServerInfo):
        infos = [given]
    elif isinstance(given, Mapping):
        infos = list(given.values())
    else:
        infos = list(given)
    if not all(isinstance(info, ZMQServerInfo) for info in infos):
        raise ConfigError("storage_unit_infos must come from process_zmq_server_info")
    return [info.endpoint for info in infos]


def _ask_to_join(unit: Endpoint, controller: Endpoint, deadline: Deadline) -> None:
    unit_client = UnitClient(unit, zmq_only=True)
    try:
        unit_client.ask(m.Join(controller), None, functools.partial(deadline.check, unit))
    except Disconnected as error:
        raise UnitUnavailable(f"{unit!r} can't be reached: {error}") from error
    finally:
        unit_client.close()
