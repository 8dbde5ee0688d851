"""Where a server listens: on which of its host's addresses, and on which ports. Every TCP listener is opened here."""

import errno
import functools
import ipaddress
import random
import socket
from dataclasses import dataclass

from transfer_queue.errors import ConfigError

BACKLOG = 4096


@dataclass(frozen=True)
class Interface:
    """One of this host's addresses, and the ports that may be used on it."""

    host: str
    ports: range | None = None  # With None, the system chooses them.
    reserved_port: int = 0  # Only a caller that names it gets it.

    def listen(self, port: int = 0) -> socket.socket:
        """Listens on this port or, with 0, on any that is free and allowed."""
        if port or self.ports is None:
            return self._listen_at(port)
        # The order is random, so that servers that start together seldom try the same port.
        for candidate in random.sample(self.ports, len(self.ports)):
            if candidate == self.reserved_port:
                continue
            try:
                return self._listen_at(candidate)
            except PermissionError:
                raise ConfigError(f"this user may not listen on port {candidate}; choose higher `ports`") from None
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        raise ConfigError(f"all the ports {self.ports[0]}-{self.ports[-1]} are in use on {self.host}; widen `ports`")

    def _listen_at(self, port: int) -> socket.socket:
        family = socket.AF_INET
        if ":" in self.host:
            family = socket.AF_INET6
        return socket.create_server((self.host, port), family=family, backlog=BACKLOG)


@functools.cache
def numeric(host: str) -> str:
    """Returns a host's IP address. Ray may know a node by its name, and clients compare addresses."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return socket.gethostbyname(host)


def own_addresses() -> dict[str, str]:
    """Returns this host's IP addresses, each with the name of its network interface."""
    import psutil  # It is slow to load, and `tqctl status` often does without.

    addresses = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            is_ip = entry.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and not ipaddress.ip_address(entry.address).is_link_local:
                addresses[entry.address] = name
    return addresses


def address_on(wanted: str) -> str:
    """Returns this host's address on the interface with this name, or in this network, such as 10.1.0.0/16."""
    addresses = own_addresses()
    try:
        network = ipaddress.ip_network(wanted, strict=False)
        found = [address for address in addresses if ipaddress.ip_address(address) in network]
    except ValueError:
        found = [address for address, name in addresses.items() if name == wanted]
    if not found:
        listed = ", ".join(f"{address} on {name}" for address, name in addresses.items())
        raise ConfigError(f"listen_on is {wanted!r}, but {socket.gethostname()} has only {listed}")
    # A network as wide as 0.0.0.0/0 also holds the loopback address, which no other host can reach.
    return min(found, key=lambda address: ipaddress.ip_address(address).is_loopback)
