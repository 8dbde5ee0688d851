"""`tq.init` and the functions around it: starting or attaching to a deployment, and the process's one client.

The modules that load torch or Ray are imported inside the functions that need them. A process that attaches to a
deployment by its record never loads Ray.
"""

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
    """The deployment that this process uses."""

    client: "TransferQueueClient"
    config: Config  # the deployment's settings, with this process's own `client.*`
    found_on_ray: bool  # as opposed to by its record, or by an address that came through a fork


@dataclass
class _Started:
    """A deployment that `init` started. Keeping its actors' handles here stops Ray from ending them."""

    deployment: "Deployment"
    owner_pid: int

    @property
    def is_ours(self) -> bool:
        """It is false in a forked child, which inherits its parent's list."""
        return self.owner_pid == os.getpid()


_attached: _Attachment | None = None
_started: list[_Started] = []
_inherited: dict[str, Endpoint] = {}  # the controllers that this process's parents used, by deployment name
_lock = threading.RLock()


def _after_fork() -> None:
    """The parent's connection to Ray would hang in the child, so the child finds the deployment by its address."""
    global _lock
    _lock = threading.RLock()
    if _attached is not None:
        _attached.found_on_ray = False
        _inherited[_attached.config["name"]] = _attached.client.connection.controller


os.register_at_fork(after_in_child=_after_fork)


def init(conf: Source = None) -> DictConfig:
    """Attaches to the deployment, or else starts it. Returns the effective config.

    When it attaches, `client.*` applies to this process, and the other settings are compared with the deployment's.
    """
    global _attached
    with _lock:
        if _attached is not None and not _can_keep(_attached, conf):
            _attached.client.close()
            _attached = None
        if _attached is None:
            _attached = _attach(conf)
        else:
            _apply_settings(conf, _attached)
        connection = _attached.client.connection
        return with_server_infos(_attached.config, connection.controller, connection.session.roster)


def _can_keep(attached: _Attachment, conf: Source) -> bool:
    """Tells whether an earlier `init` attached to the deployment that `conf` names, and whether that still serves."""
    connection = attached.client.connection
    name = attached.config["name"]
    if connection.closed or connection.session.ended:
        return False
    if name_of(conf, current=name) != name:
        return False
    if attached.found_on_ray and discovery.is_on_ray():
        # Ray is asked, because a controller may answer for a moment after `ray.kill` has returned.
        current = discovery.find_on_ray(name)
        return current is not None and current.token == connection.controller.token
    token = connection.controller.token
    if any(started.is_ours and started.deployment.endpoint.token == token for started in _started):
        # This process started it and has since called `ray.shutdown`, so it is ending with that job.
        return False
    return discovery.follow(connection.controller) is not None


def _apply_settings(conf: Source, attached: _Attachment) -> None:
    """Checks `conf` against the running deployment, and gives its `client.*` settings to this process's client."""
    chosen = attaching.reconcile(conf, attached.config)
    if chosen:
        attached.client.connection.override(chosen)
        client_settings = attached.config["client"] | chosen
        attached.config = attached.config | {"client": client_settings}


def _attach(conf: Source) -> _Attachment:
    """Finds or starts the deployment, and connects a new client to it."""
    name = name_of(conf)
    started_with = None
    controller = _find_without_ray(name)
    found_on_ray = controller is None
    if controller is None:
        controller, started_with = _find_or_start_on_ray(name, conf)

    from transfer_queue.client.api import TransferQueueClient

    client = TransferQueueClient(f"client-{os.getpid()}", ZMQServerInfo(controller))
    # A client that is built by hand has a layout of its own. This one follows the deployment's setting.
    del client.connection.overrides["layout"]
    try:
        Admin.of(client.connection).await_start()
        if started_with is not None:
            return _Attachment(client, started_with, found_on_ray)
        attached = _Attachment(client, client.connection.session.config, found_on_ray)
        _apply_settings(conf, attached)
        return attached
    except BaseException:
        client.close()
        raise


def _find_without_ray(name: str) -> Endpoint | None:
    """Looks for the controller that a parent process used, and then for one that `tqctl up` recorded."""
    inherited = _inherited.get(name)
    if inherited is not None:
        current = discovery.follow(inherited)
        if current is not None:
            return current
    if discovery.is_on_ray():
        return None  # The program has chosen a Ray cluster, and the record may be of another.
    return discovery.find_recorded(name)


def _find_or_start_on_ray(name: str, conf: Source) -> tuple[Endpoint, Config | None]:
    """Returns the controller and, if this call started the deployment, the settings that it started with."""
    from transfer_queue.cluster import local

    local.connect_or_start(discovery.read_record(name))
    # This loads Ray, which reads the environment variables that `connect_or_start` has just set.
    from transfer_queue.cluster import deployment

    while True:
        controller = discovery.find_on_ray(name)
        if controller is not None:
            return controller, None
        config = resolve(conf)
        started = deployment.start(config, detached=False)
        if started is None:
            continue  # Another process took the name first, so look for its deployment.
        _started.append(_Started(started, owner_pid=os.getpid()))
        if not started.outlives_process:
            # The handler that was registered last runs first, and `close` must run before Ray's own shutdown.
            atexit.unregister(close)
            atexit.register(close)
        return started.endpoint, config


def close() -> None:
    """Ends the deployment if this process started it; otherwise only detaches."""
    global _attached
    with _lock:
        attached = _attached
        _attached = None
        if attached is not None:
            attached.client.close()
        # A forked child keeps what it inherited: dropping an actor's handle would write to the parent's Ray sockets.
        while _started and _started[-1].is_ours:
            _started.pop().deployment.stop()


def get_client() -> "TransferQueueClient":
    """Returns the client that `init` made for this process."""
    if _attached is None:
        raise NotInitialized("Please initialize the TransferQueue first by calling `tq.init()`!")
    return _attached.client


def get_metrics_endpoint() -> str | None:
    """Returns where Prometheus can scrape, as "host:port". It is None if metrics are off, or before `init`."""
    if _attached is None:
        return None
    status = Admin.of(_attached.client.connection).status()
    return status.controller.metrics_endpoint


def save_checkpoint(
    checkpoint_dir: str | os.PathLike[str],
    *,
    include_storage: bool = True,
    metadata: Mapping[str, Any] | None = None,
    timeout: float = math.inf,
    progress: checkpoint.Progress | None = None,
    skip_lost: bool = False,
) -> None:
    """Saves the rows, tags, consumption and sampler state as they are at one instant.

    The rows are always saved: `include_storage` has no effect. If rows have been lost, this raises
    `RowsLost`, unless `skip_lost` says to save the others.
    """
    checkpoint.save(get_client().connection, checkpoint_dir, metadata, timeout, progress, skip_lost=skip_lost)


def load_checkpoint(
    checkpoint_dir: str | os.PathLike[str], *, timeout: float = math.inf, progress: checkpoint.Progress | None = None
) -> None:
    """Replaces the store's contents, once the whole checkpoint has been checked."""
    checkpoint.load(get_client().connection, checkpoint_dir, timeout, progress)
