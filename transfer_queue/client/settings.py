"""The `client.*` settings. A client takes its deployment's, then its own overrides."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from transfer_queue.errors import ConfigError

CONNECT_TIMEOUT = 60.0  # until the deployment's own `client.timeout` is known


class ClientSettings(msgspec.Struct):
    layout: Literal["jagged", "auto", "padded"]
    padding_value: int | float | dict[str, int | float]
    ragged_axis: dict[str, int]
    timeout: Annotated[float, msgspec.Meta(gt=0)]
    max_attempts: Annotated[int, msgspec.Meta(ge=1)]
    transport: Literal["auto", "zmq"]
    placement: Literal["local_first", "spread"]
    replicas: int  # not a client's choice

    @classmethod
    def of(cls, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> "ClientSettings":
        replicas = config["backend"]["SimpleStorage"]["replicas"]
        try:
            return msgspec.convert({**config["client"], **overrides, "replicas": replicas}, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(str(error).replace("$.", "client.")) from None
