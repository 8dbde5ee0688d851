"""Where a server listens, and the token that it wants."""

from typing import Any

import msgspec


class Endpoint(msgspec.Struct, frozen=True):
    name: str
    host: str
    port: int  # a unit's ZMQ socket; the controller has none, and repeats `stream` here
    stream: int  # plain TCP
    token: str
    pid: int
    local: str = ""  # a unit's abstract unix socket
    # A controller may move to another host. It keeps its token, which is what identifies a deployment.
    term: int = 0  # the term in which it began to listen here
    guides: "tuple[Endpoint, ...]" = ()  # units that can say where it has gone

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def stream_address(self) -> tuple[str, int]:
        return self.host, self.stream

    def __repr__(self) -> str:
        return f"{self.name} at {self.address}"

    def __rich_repr__(self) -> Any:
        yield repr(self)


def join_address(host: str, port: int) -> str:
    is_ipv6 = ":" in host
    if is_ipv6:
        return f"[{host}]:{port}"
    return f"{host}:{port}"


class ZMQServerInfo:
    """An endpoint as an opaque object, which OmegaConf neither takes apart nor prints."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    @property
    def id(self) -> str:
        return self.endpoint.name

    @property
    def ip(self) -> str:
        return self.endpoint.host

    @property
    def ports(self) -> dict[str, int]:
        return {"requests": self.endpoint.port}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ZMQServerInfo) and self.endpoint.token == other.endpoint.token

    def __hash__(self) -> int:
        return hash(self.endpoint.token)

    def __repr__(self) -> str:
        return f"ZMQServerInfo({self.endpoint!r})"
