"""Connecting this process to a Ray cluster: for good, as `tq.init` does, or for a while, as `tqctl` does.

Given a cluster that is not there, `ray.init` waits for minutes or ends the process. So these functions check first.
They import Ray only once they have set the environment variables that it reads as it loads.
"""

import contextlib
import logging
import os
import signal
import time
import warnings
from collections.abc import Iterator

from transfer_queue.cluster.discovery import Record, is_listening, is_on_ray
from transfer_queue.cluster.local import loopback
from transfer_queue.cluster.local.finding import cluster_at, current_address, require_node_here, responds, running
from transfer_queue.errors import ConfigError, Refused, Unreachable

_NEW_CLUSTER = "local"  # Given this address, `ray.init` starts a cluster that ends with the process.
_HEAD_SECONDS = 30.0  # how long to wait for a head that is being started alongside the program
_RETRY_SECONDS = 0.5
_STDERR = 2


def client_environment(address: str) -> dict[str, str]:
    """Returns the variables that a program needs in order to join this cluster, if it is one that `start` began."""
    host = address.rpartition(":")[0]
    if host == loopback.WITH_TOKEN or cluster_at(address).ours:
        return dict(loopback.VARIABLES[host])
    return {}


def _adopt_environment(address: str) -> None:
    """Sets the variables for joining this cluster."""
    variables = client_environment(address)
    os.environ.update(variables)
    if "RAY_AUTH_MODE" in variables:
        # The program may have imported Ray already, so Ray is told to read its settings again.
        from ray._raylet import Config  # type: ignore[attr-defined]

        Config.initialize("")


def connect_or_start(record: Record | None = None) -> None:
    """Connects for good: to the cluster that `ray.init()` would join, else to a new one that ends with this process.

    The cluster of a `record` comes first while it is up, as its controller may only be slow to restart.
    """
    if is_on_ray():
        return
    address = _address_to_join(record)
    _adopt_environment(address)
    import ray

    with contextlib.ExitStack() as stack:
        if address == _NEW_CLUSTER:
            stack.enter_context(_without_uv_upload())
        ray.init(address, include_dashboard=False, ignore_reinit_error=True)


def _address_to_join(record: Record | None) -> str:
    """Chooses for Ray, which would spend many minutes on a cluster that has died."""
    named = os.environ.get("RAY_ADDRESS")
    if named:
        _check_named_address(named)
        return named
    if record is not None and is_listening(record.ray_address) and responds(record.ray_address):
        require_node_here(record.ray_address)
        return record.ray_address
    return current_address() or _NEW_CLUSTER


def _check_named_address(address: str) -> None:
    """Raises if Ray could not join the cluster that RAY_ADDRESS names."""
    if address == _NEW_CLUSTER or address.startswith("ray://"):
        return
    if "://" in address:
        raise ConfigError(
            f"RAY_ADDRESS is the URL {address}, by which a Ray cluster can't be joined; set it to the head's HOST:PORT"
        )
    if address == "auto":
        if not (current_address() or running()):
            raise Unreachable("RAY_ADDRESS is auto, but no Ray cluster runs on this machine")
        return
    deadline = time.monotonic() + _HEAD_SECONDS
    while not responds(address):
        if time.monotonic() > deadline:
            raise Unreachable(f"no Ray cluster answers at {address}, which RAY_ADDRESS names")
        time.sleep(_RETRY_SECONDS)


@contextlib.contextmanager
def connected(address: str, quiet: bool = True) -> Iterator[None]:
    """Joins the cluster as a driver for the length of the block. If `quiet`, `sys.stdout` leads nowhere in it."""
    if not responds(address):
        raise Unreachable(f"no Ray cluster answers at {address}")
    node_ip = require_node_here(address)
    _adopt_environment(address)
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        if quiet:
            stack.enter_context(_without_rays_messages())
        try:
            with _without_uv_upload():
                # Left to choose, Ray may join us to any node whose processes it can see, such as a container's.
                ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, _node_ip_address=node_ip)
        except (ray.exceptions.RayError, ConnectionError, RuntimeError) as error:
            one_line = " ".join(str(error).split())
            cause = f"could not join the Ray cluster at {address}: {one_line}"
            if "Authentication" in type(error).__name__:  # Older releases of Ray lack the class.
                raise Refused(cause) from error
            raise Unreachable(cause) from error
        stack.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, on_sigterm)  # `ray.init` has replaced the program's handler with its own.
        yield


@contextlib.contextmanager
def _without_uv_upload() -> Iterator[None]:
    """Under `uv run`, `ray.init` uploads the current folder and builds an environment from it. Our actors need neither.

    Ray reads the variable that turns this off as it is imported, which may have happened already.
    """
    from ray._private import ray_constants

    switch = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    before = getattr(ray_constants, switch, False)
    if switch not in os.environ:
        setattr(ray_constants, switch, False)
    try:
        yield
    finally:
        setattr(ray_constants, switch, before)


@contextlib.contextmanager
def _without_rays_messages() -> Iterator[None]:
    """Silences Ray, whose C++ writes to descriptor 2 and whose Python prints errors whatever the log level.

    Inside the block, `sys.stderr` writes to a copy of the real descriptor, so our own messages still get out.
    """
    with (
        open(os.devnull, "w") as nowhere,
        open(os.dup(_STDERR), "w", buffering=1, errors="backslashreplace") as real_stderr,
    ):
        os.dup2(nowhere.fileno(), _STDERR)
        try:
            with (
                contextlib.redirect_stdout(nowhere),
                contextlib.redirect_stderr(real_stderr),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", module="ray")
                yield
        finally:
            os.dup2(real_stderr.fileno(), _STDERR)
