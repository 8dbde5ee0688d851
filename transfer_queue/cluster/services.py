"""The servers as a config describes them. They need no Ray: an actor holds one, and so can any process."""

import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from transfer_queue.net.server import listen_tcp
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.runtime.state_folder import StateFolder, temporary_folder
from transfer_queue.unit.extents import UnitSettings
from transfer_queue.unit.server import UnitServer

if TYPE_CHECKING:
    from transfer_queue.config import Config

# Ray kills workers at 95% of a node's memory, and its object store may take 30%.
_UNITS_MEMORY_SHARE = 0.4


def die(error: BaseException | None = None) -> NoReturn:
    """Ends a server whose thread has failed. Whoever started this process starts it again."""
    os._exit(1)


def host_memory() -> int:
    """Bytes, within a container's limit."""
    limits = [psutil.virtual_memory().total]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                path = Path("/sys/fs/cgroup", controllers, *folder.parts[1:], name)
                if path.exists() and (text := path.read_text().strip()).isdigit():
                    limits.append(int(text))
    return min(limits)


def default_budget() -> int:
    return int(host_memory() * _UNITS_MEMORY_SHARE)


def unit_settings(config: "Config", name: str) -> UnitSettings:
    """What depends on the unit's own host is left for `start_unit`."""
    from transfer_queue.config import checked
    from transfer_queue.config.sizes import parse_bytes

    storage = checked(config).backend.storage
    offload, budget = (
        storage.ssd_offload,
        parse_bytes(storage.memory_per_host, "memory_per_host") if storage.memory_per_host else 0,
    )
    spill_path = (offload.path or "") if offload.enabled else None
    return UnitSettings(name, budget, storage.high_water, storage.keep_warm, None, spill_path, offload.threshold_bytes)


def start_unit(
    host: str, settings: UnitSettings, home: StateFolder, on_orphaned: Callable[[], None] | None = None
) -> UnitServer:
    settings.budget = settings.budget or default_budget()
    if settings.spill_path == "":
        settings.spill_path = str(temporary_folder())
    server = UnitServer(host, settings, home, on_orphaned)
    server.start(die)
    gc.freeze()
    return server


def check_journal(folder: Path) -> None:
    """Call it before a controller's restart. Without these files it would come back as a new, empty store."""
    for name in ("snapshot", "endpoint"):
        if not (folder / name).exists():
            raise FileNotFoundError(
                f"its journal is gone from {folder}; put that back, or end the deployment and load a checkpoint"
            )


def check_ports(home: StateFolder) -> None:
    """A restarted controller needs the ports at which its clients know it."""
    endpoint = home.load("endpoint", Endpoint)
    assert endpoint is not None
    for port in (endpoint.port, endpoint.stream):
        try:
            listen_tcp(endpoint.host, port).close()
        except OSError as error:
            raise OSError(f"its port {port} can't be used: {os.strerror(error.errno or 0)}") from None


class ControllerService:
    """The controller's server, with the mover and the metrics endpoint that run beside it."""

    def __init__(self, host: str, config: "Config", home: StateFolder) -> None:
        from transfer_queue.client.admin import Admin
        from transfer_queue.client.mover import Mover
        from transfer_queue.config import checked
        from transfer_queue.controller.server import ControllerServer
        from transfer_queue.controller.settings import ControllerSettings

        typed = checked(config)
        settings = ControllerSettings.of(config, host_memory())
        self.server = ControllerServer(host, settings, home)
        self.server.start(die)
        self.endpoint = self.server.endpoint
        self.admin = Admin(self.endpoint, "the controller's own client", placement="spread")
        self._parts: list[Any] = [Mover(self.admin.connection, home.log, die)]
        if typed.metrics.enabled:
            from transfer_queue.cluster.metrics import MetricsEndpoint

            metrics = MetricsEndpoint(self.admin, host, typed.metrics.port, home, die)
            self._parts.append(metrics)
            self.server.metrics_endpoint = metrics.address
        gc.freeze()  # keeps collections short

    def stop(self) -> None:
        for part in self._parts:
            part.stop()
        self.admin.close()
        self.server.stop()
