"""Joining a controller and units that the program started itself."""

import functools
from collections.abc import Mapping
from typing import Any

from transfer_queue.client.connection import Connection
from transfer_queue.client.settings import ClientSettings
from transfer_queue.client.steps import Op
from transfer_queue.client.units import UnitClient
from transfer_queue.config import packaged
from transfer_queue.errors import ConfigError, UnitUnavailable
from transfer_queue.net.pools import Disconnected
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import ZMQServerInfo

_KEYS = set(ClientSettings.__struct_fields__) - {"replicas"}


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := settings.keys() - _KEYS:
        raise ConfigError(f"unknown client setting {min(unknown)!r}; there are {', '.join(sorted(_KEYS))}")
    given = {
        key: dict(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if value is not None
    }
    ClientSettings.of(packaged(), given)
    return given


def client_settings(manager_type: str, config: Mapping[str, Any]) -> dict[str, Any]:
    if manager_type not in ("SimpleStorage", "AsyncSimpleStorageManager"):
        raise ConfigError(f"manager_type is {manager_type!r}, but the only backend is SimpleStorage")
    if not isinstance(config, Mapping):
        raise ConfigError(f"config must be a DictConfig or a dict, not {type(config).__name__}")
    given = config.get("client")
    return checked_settings({key: given[key] for key in given if key in _KEYS}) if isinstance(given, Mapping) else {}


def introduce_units(connection: Connection, config: Mapping[str, Any]) -> Op[None]:
    infos = config.get("storage_unit_infos") or config.get("zmq_info") or ()
    infos = (
        [infos] if isinstance(infos, ZMQServerInfo) else list(infos.values() if isinstance(infos, Mapping) else infos)
    )
    if not all(isinstance(info, ZMQServerInfo) for info in infos):
        raise ConfigError("storage_unit_infos must come from process_zmq_server_info")
    access, deadline = yield from connection.open(None)
    known = {member.endpoint.name for member in access.session.roster.values()}
    if not infos and not known:
        raise ConfigError("the config has no storage_unit_infos, and the controller has no units yet")
    strangers = [info.endpoint for info in infos if info.endpoint.name not in known]
    for endpoint in strangers:
        link = UnitClient(endpoint, zmq_only=True)
        try:
            link.ask(m.Join(connection.controller), None, functools.partial(deadline.check, endpoint))
        except Disconnected as error:
            raise UnitUnavailable(f"{endpoint!r} can't be reached: {error}") from error
        finally:
            link.close()
    yield from access.call(m.AwaitUnits([endpoint.name for endpoint in strangers]), None, deadline)
