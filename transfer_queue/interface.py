"""Starting or attaching to a deployment, and the process's one client."""

import atexit
import math
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from transfer_queue.client import checkpoint
from transfer_queue.client.admin import Admin
from transfer_queue.cluster import discovery
from transfer_queue.config import Config, attaching, resolve
from transfer_queue.config.merging import name_of
from transfer_queue.config.sources import Source, with_server_infos
from transfer_queue.errors import NotInitialized
from transfer_queue.protocol.endpoint import Endpoint, ZMQServerInfo

if TYPE_CHECKING:
    from transfer_queue.client.api import TransferQueueClient
    from transfer_queue.cluster.deployment import Deployment


@dataclass
class _Attachment:
    client: "TransferQueueClient"
    config: Config
    on_ray: bool


_attached: _Attachment | None = None
_started: "list[tuple[int, Deployment]]" = []  # with the process that owns each; strong, or Ray would end the actors
_inherited: dict[str, Endpoint] = {}
_lock = threading.RLock()


def _after_fork() -> None:
    """The parent's connection to Ray would hang here, so a child finds the deployment by its address."""
    global _lock
    _lock = threading.RLock()
    if _attached is not None:
        _attached.on_ray = False
        _inherited[_attached.config["name"]] = _attached.client.controller_info.endpoint


os.register_at_fork(after_in_child=_after_fork)


def init(conf: Source = None) -> DictConfig:
    """Attaches to the deployment, or else starts it. Returns the effective config.

    When it attaches, `client.*` applies to this process, and the other settings are compared with the deployment's.
    """
    global _attached
    with _lock:
        if _attached is not None and not _still_serves(_attached, conf):
            _attached.client.close()
            _attached = None
        if _attached is None:
            _attached = _attach(conf)
        else:
            _apply(conf, _attached)
        connection = _attached.client.connection
        return with_server_infos(_attached.config, connection.controller, connection.session.roster)


def _apply(conf: Source, attached: _Attachment) -> None:
    connection = attached.client.connection
    if chosen := attaching.reconcile(conf, attached.config):
        connection.override(chosen)
        attached.config = attached.config | {"client": attached.config["client"] | chosen}


def _still_serves(attached: _Attachment, conf: Source) -> bool:
    connection = attached.client.connection
    if (
        connection.closed
        or connection.session.ended
        or name_of(conf, attached.config["name"]) != attached.config["name"]
    ):
        return False
    if attached.on_ray and discovery.is_on_ray():  # `ray.kill` returns before the process has gone
        current = discovery.find_on_ray(attached.config["name"])
        return current is not None and current.token == connection.controller.token
    if any(owner == os.getpid() and started.endpoint == connection.controller for owner, started in _started):
        return False  # it ends with the job that `ray.shutdown` ended
    return discovery.answers(connection.controller)


def _attach(conf: Source) -> _Attachment:
    name = name_of(conf)
    config = None  # unless this call starts the deployment
    controller = _inherited.get(name)
    if controller is None or not discovery.answers(controller):
        controller = None if discovery.is_on_ray() else discovery.find_recorded(name)
    on_ray = controller is None
    while controller is None:
        from transfer_queue.cluster import local

        local.connect_or_start(discovery.read_record(name))
        from transfer_queue.cluster import deployment

        if (controller := discovery.find_on_ray(name)) is None:
            wanted = resolve(conf)
            if started := deployment.start(wanted, detached=False):  # else another process won the race
                _started.append((os.getpid(), started))
                if not started.outlives_process:
                    atexit.unregister(close)
                    atexit.register(close)  # last, so that it runs before Ray's own shutdown
                controller, config = started.endpoint, wanted

    from transfer_queue.client.api import TransferQueueClient

    client = TransferQueueClient(f"client-{os.getpid()}", ZMQServerInfo(controller))
    del client.connection.overrides["layout"]
    try:
        Admin.of(client.connection).await_units([])
        attached = _Attachment(client, config or client.connection.session.config, on_ray)
        if config is None:
            _apply(conf, attached)
    except BaseException:
        client.close()
        raise
    return attached


def close() -> None:
    """Ends the deployment if this process started it; otherwise only detaches."""
    global _attached
    with _lock:
        attached, _attached = _attached, None
        if attached is not None:
            attached.client.close()
        # A forked child keeps what it inherited: dropping an actor's handle would write to the parent's Ray sockets.
        while _started and _started[-1][0] == os.getpid():
            _started.pop()[1].stop()


def get_client() -> "TransferQueueClient":
    if _attached is None:
        raise NotInitialized("Please initialize the TransferQueue first by calling `tq.init()`!")
    return _attached.client


def get_metrics_endpoint() -> str | None:
    """Where Prometheus can scrape, as "host:port"; None if metrics are off or `init` has not been called."""
    return None if _attached is None else Admin.of(_attached.client.connection).status().controller.metrics_endpoint


def save_checkpoint(
    checkpoint_dir: str | os.PathLike[str],
    *,
    include_storage: bool = True,
    metadata: Mapping[str, Any] | None = None,
    timeout: float = math.inf,
    progress: checkpoint.Progress | None = None,
    skip_lost: bool = False,
) -> None:
    """Saves one instant's rows, tags, consumption and sampler state. The rows are saved whatever `include_storage`.

    If rows have been lost with a unit, it raises `RowsLost`, unless `skip_lost` says to save the others.
    """
    checkpoint.save(get_client().connection, checkpoint_dir, metadata, timeout, progress, skip_lost=skip_lost)


def load_checkpoint(
    checkpoint_dir: str | os.PathLike[str], *, timeout: float = math.inf, progress: checkpoint.Progress | None = None
) -> None:
    """Replaces the store's contents, once the whole checkpoint has been checked."""
    checkpoint.load(get_client().connection, checkpoint_dir, timeout, progress)
