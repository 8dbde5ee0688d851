"""Building and starting the servers from the settings. This needs no Ray: an actor does it, and so can any process."""

import gc
import os
from pathlib import Path
from typing import Any, NoReturn

from transfer_queue.config import Config, checked
from transfer_queue.config.sizes import parse_bytes
from transfer_queue.controller.seat import Seat
from transfer_queue.net.listening import Interface, address_on, numeric
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.runtime.host_memory import host_memory
from transfer_queue.runtime.state_folder import StateFolder, temporary_folder
from transfer_queue.unit.extents import UnitSettings
from transfer_queue.unit.keeper import Keeper
from transfer_queue.unit.server import UnitServer

# Ray kills workers at 95% of a node's memory. Its object store may take 30%, and the controller 20%.
_UNITS_MEMORY_SHARE = 0.4

# `unit_settings` runs on the host that starts the deployment, and leaves these marks where a default depends on the
# unit's own host. `start_unit` runs on that host, and replaces them.
_HOSTS_BUDGET = 0
_HOSTS_TEMPORARY_FOLDER = ""


def die(error: BaseException | None = None) -> NoReturn:
    """Ends a server whose thread has failed. Whoever started this process starts it again."""
    os._exit(1)


def interface_for(config: Config, usual_host: str) -> Interface:
    """Works out where a server on this host listens. `usual_host` is its address unless `listen_on` is set."""
    settings = checked(config)
    host = numeric(usual_host)
    if settings.listen_on is not None:
        host = address_on(settings.listen_on)
    reserved_port = 0
    if settings.metrics.enabled:
        reserved_port = settings.metrics.port
    return Interface(host, settings.port_range(), reserved_port)


def unit_settings(config: Config, name: str, row_limit: int | None = None) -> UnitSettings:
    """Works out what the named unit is started with. Only a unit that a program starts by hand has a `row_limit`."""
    storage = checked(config).backend.storage
    budget = _HOSTS_BUDGET
    if storage.memory_per_host is not None:
        budget = parse_bytes(storage.memory_per_host, "memory_per_host")
    spill_path = None
    if storage.ssd_offload.enabled:
        spill_path = storage.ssd_offload.path or _HOSTS_TEMPORARY_FOLDER
    return UnitSettings(
        name=name,
        budget=budget,
        high_water=storage.high_water,
        keep_warm=storage.keep_warm,
        row_limit=row_limit,
        spill_path=spill_path,
        spill_threshold=storage.ssd_offload.threshold_bytes,
        transport=storage.unit_transport,
    )


def start_unit(
    interface: Interface,
    settings: UnitSettings,
    state_folder: StateFolder,
    keeper: Keeper | None = None,
) -> UnitServer:
    """Starts a unit's server in this process. It takes up whatever the unit's last process left."""
    if settings.budget == _HOSTS_BUDGET:
        settings.budget = int(host_memory() * _UNITS_MEMORY_SHARE)
    if settings.spill_path == _HOSTS_TEMPORARY_FOLDER:
        settings.spill_path = str(temporary_folder())
    server = UnitServer(interface, settings, state_folder, keeper)
    server.start(die)
    gc.freeze()  # Collections are short if they skip the objects that starting has made.
    return server


def check_journal(folder: Path) -> None:
    """Raises if a controller can't restart from this folder. Without the files, it would come back empty."""
    for name in ("snapshot", "endpoint"):
        if not (folder / name).exists():
            raise FileNotFoundError(
                f"its journal is gone from {folder}; put that back, or end the deployment and load a checkpoint"
            )


def check_port(state_folder: StateFolder, interface: Interface) -> None:
    """Raises if a restarted controller can't have the port at which its clients know it."""
    endpoint = state_folder.load("endpoint", Endpoint)
    assert endpoint is not None
    if endpoint.host != interface.host:  # A successor has its predecessor's folder, and will choose a new port.
        return
    try:
        interface.listen(endpoint.stream).close()
    except OSError as error:
        raise OSError(f"its port {endpoint.stream} can't be used: {os.strerror(error.errno or 0)}") from None


class ControllerService:
    """The controller's server, with the metrics endpoint that runs beside it."""

    def __init__(
        self, interface: Interface, config: Config, state_folder: StateFolder, seat: Seat | None = None
    ) -> None:
        # A unit's process imports this module too, and has no use for these.
        from transfer_queue.client.admin import Admin
        from transfer_queue.controller.server import ControllerServer
        from transfer_queue.controller.settings import ControllerSettings

        has_served = seat is not None and seat.term.number > 0  # here, or on another host
        self.server = ControllerServer(interface, ControllerSettings.of(config, host_memory()), state_folder, seat)
        self.server.start(die)
        self.endpoint = self.server.endpoint
        self.admin = Admin(self.endpoint, "the controller's own client")
        self.companions: list[Any] = []

        metrics = checked(config).metrics
        if metrics.enabled:
            from transfer_queue.cluster.metrics import MetricsEndpoint

            metrics_endpoint = MetricsEndpoint(self.admin, interface, metrics.port, state_folder, die, has_served)
            self.companions.append(metrics_endpoint)
            self.server.metrics_endpoint = metrics_endpoint.address
        gc.freeze()  # Collections are short if they skip the objects that starting has made.

    def stop(self) -> None:
        for companion in self.companions:
            companion.stop()
        self.admin.close()
        self.server.stop()
