"""Ray on this machine: finding the clusters that run here, connecting to one, and starting and ending one of our own.

Whoever reaches Ray gets a deployment's token, so a Ray of our own demands Ray's token. Its address is a loopback one,
and the store listens only there. It is not 127.0.0.1, because Ray's clients swap that for the machine's outer address.
"""

import contextlib
import importlib.metadata
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from transfer_queue.cluster.discovery import LocalRay, Record, home, is_listening, is_on_ray
from transfer_queue.errors import ConfigError, InvalidRequest, Refused, TimedOut, TransferQueueError, Unreachable

WORKER_RESOURCE = "tq_worker"  # only a throwaway cluster's second node has it

_OWNER = "TQCTL_RAY_OWNER"  # in the environment of every Ray that we start: the home that it belongs to
_THROWAWAY = "throwaway"
_WITH_TOKEN, _WITHOUT_TOKEN = "127.0.0.2", "127.0.0.1"
_HOST_SETTINGS = {
    _WITH_TOKEN: {"RAY_AUTH_MODE": "token"},
    _WITHOUT_TOKEN: {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},  # makes Ray keep to 127.0.0.1 on any system
}
_RAY = [sys.executable, "-m", "ray.scripts.scripts"]
# Ray has one switch for keeping to 127.0.0.1 and for refusing to add a node. This program keeps only the first effect.
_RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts import scripts

ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_, **__: "127.0.0.1"
scripts.main()
"""
_START_SECONDS, _ANSWER_SECONDS, _END_SECONDS = 120.0, 5.0, 10.0
_HEAD_SECONDS = 30.0  # for a head that is being started alongside the program
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


@dataclass
class Cluster:
    address: str
    ours: LocalRay | None = None  # if `start` began it, under this TQCTL_HOME


# Finding


def running() -> list[Cluster]:
    """The clusters that this user has a node of here, newest first. With RAY_TMPDIR, only those under it."""
    clusters: dict[str, Cluster] = {}
    for raylet in _raylets():
        with contextlib.suppress(psutil.Error, OSError):  # it has just ended, or is another user's
            if cluster := _cluster_of(raylet):
                clusters.setdefault(cluster.address, cluster)
    return list(clusters.values())


def _raylets() -> list[psutil.Process]:
    """Each node of a Ray cluster has one such process. These are this host's, newest first."""
    processes = psutil.process_iter(["name", "create_time"])
    raylets = [process for process in processes if process.info["name"] == "raylet"]
    raylets.sort(key=lambda raylet: -raylet.info["create_time"])
    return [raylet for raylet in raylets if not _has_another_network(raylet.pid)]


def _cluster_of(raylet: psutil.Process) -> Cluster | None:
    flags = _flags(raylet)
    owner, folder = raylet.environ().get(_OWNER), Path(flags.get("--temp_dir", "/"))
    if raylet.uids().real != os.getuid() or owner == _THROWAWAY:
        return None
    if "--gcs-address" not in flags or not folder.is_relative_to(os.environ.get("RAY_TMPDIR", "/")):
        return None
    leader = os.getsid(raylet.pid)
    ours = LocalRay(leader, psutil.Process(leader).create_time()) if owner == str(home().resolve()) else None
    return Cluster(flags["--gcs-address"], ours)


def _flags(process: psutil.Process) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in process.cmdline())


def _has_another_network(pid: int) -> bool:
    """True for a process that we can see, but that has addresses of its own, as in a container."""
    try:
        return os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
    except OSError:
        return False


def _node_here(address: str) -> str:
    """The IP address of this host's node of that cluster. Without one, `ray.init` may end the process unexplained."""
    port = address.rpartition(":")[2]  # a head has many names, but one port
    for raylet in _raylets():
        with contextlib.suppress(psutil.Error):
            flags = _flags(raylet)
            if flags.get("--gcs-address", "").endswith(f":{port}"):
                return flags["--node_ip_address"]
    raise Unreachable(
        f"this host is not a node of the Ray cluster at {address}: run this on one that is,"
        f" or first run `ray start --address {address} --num-cpus 0` here"
    )


def is_from_another_host(record: Record) -> bool:
    """If so, its process ids and loopback addresses mean nothing here."""
    if record.host != socket.gethostname():
        return True
    if record.local_ray is None:
        return False
    return any(_has_another_network(process.pid) for process in _members(record.local_ray))


def cluster_at(address: str) -> Cluster:
    return next((cluster for cluster in running() if cluster.address == address), Cluster(address))


def current_address() -> str | None:
    """The cluster that a plain `ray.init()` would join, if it is up."""
    address = _read(_pointer(os.environ))
    if is_listening(address) and responds(address):  # after a reboot, another program may have the port
        return address
    return None


def _pointer(environment: Mapping[str, str]) -> Path:
    temporary = environment.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    return Path(environment.get("RAY_TMPDIR", temporary), "ray", "ray_current_cluster")


def _read(pointer: Path) -> str:
    return pointer.read_text().strip() if pointer.exists() else ""


# Connecting


def responds(address: str) -> bool:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdigit() and int(port) < 1 << 16) or "/" in host:
        raise InvalidRequest(f"a Ray address is HOST:PORT, of the head node, not {address!r}")
    if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
        return is_listening(address)  # it would not answer a greeting in the clear
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            return connection.recv(4)[3:] == b"\x04"  # a gRPC server's first frame is its settings
    except OSError:
        return False


def client_environment(address: str) -> dict[str, str]:
    """The variables that a program needs in order to join this cluster, if it is one that `start` began."""
    host = address.rpartition(":")[0]
    if host == _WITH_TOKEN or cluster_at(address).ours:
        return dict(_HOST_SETTINGS[host])
    return {}


def _adopt_environment(address: str) -> None:
    """Sets the variables for joining this cluster. Ray reads its settings as it is imported, so it reads them again."""
    variables = client_environment(address)
    os.environ.update(variables)
    if "RAY_AUTH_MODE" in variables:
        from ray._raylet import Config  # type: ignore[attr-defined]

        Config.initialize("")


def connect_or_start(record: Record | None = None) -> None:
    """Connects for good: to the cluster that `ray.init()` would join, else to one that ends with this process.

    The cluster of a `record` comes first while it is up, as its controller may only be slow to restart.
    """
    if is_on_ray():
        return
    is_named = bool(os.environ.get("RAY_ADDRESS"))
    if record and not is_named and is_listening(record.ray_address) and responds(record.ray_address):
        address = record.ray_address
        _node_here(address)  # raises if there is none
    else:
        address = _address_to_join()
    _adopt_environment(address)
    import ray

    with contextlib.ExitStack() as stack:
        if address == "local":
            stack.enter_context(_without_uv_upload())
        ray.init(address, include_dashboard=False, ignore_reinit_error=True)


def _address_to_join() -> str:
    """Left to choose, Ray tries a cluster that has died for many minutes."""
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        return current_address() or "local"
    if address == "local" or address.startswith("ray://"):
        return address
    if "://" in address:
        raise ConfigError(
            f"RAY_ADDRESS is the URL {address}, by which a Ray cluster can't be joined; set it to the head's HOST:PORT"
        )
    if address == "auto":
        if not (current_address() or running()):
            raise Unreachable("RAY_ADDRESS is auto, but no Ray cluster runs on this machine")
        return address
    deadline = time.monotonic() + _HEAD_SECONDS
    while not responds(address):
        if time.monotonic() > deadline:
            raise Unreachable(f"no Ray cluster answers at {address}, which RAY_ADDRESS names")
        time.sleep(0.5)
    return address


@contextlib.contextmanager
def connected(address: str, quiet: bool = True) -> Iterator[None]:
    """Joins the cluster as a driver for the length of the block. If `quiet`, `sys.stdout` leads nowhere in it."""
    if not responds(address):
        raise Unreachable(f"no Ray cluster answers at {address}")
    node = _node_here(address)
    _adopt_environment(address)
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        if quiet:
            stack.enter_context(_without_rays_messages())
        try:
            with _without_uv_upload():
                # Left to choose, Ray may join us to any node whose processes it can see, such as a container's.
                ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, _node_ip_address=node)
        except (ray.exceptions.RayError, ConnectionError, RuntimeError) as error:
            cause = f"could not join the Ray cluster at {address}: {' '.join(str(error).split())}"
            if "Authentication" in type(error).__name__:
                raise Refused(cause) from error
            raise Unreachable(cause) from error
        stack.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts its own in place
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
    """Ray's C++ writes to descriptor 2, and its Python prints the cluster's errors, whatever the log level."""
    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w", buffering=1, errors="backslashreplace") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(stderr), warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="ray")
                yield
        finally:
            os.dup2(stderr.fileno(), 2)


# Starting and ending


def start() -> Cluster:
    """Starts a one-node cluster that outlives this process. `end` ends it."""
    current = current_address()
    try:
        return _start_head({**os.environ, _OWNER: str(home().resolve())}, [])
    finally:
        if current:  # other programs go on finding the cluster that they found before
            _pointer(os.environ).write_text(current)


@contextlib.contextmanager
def throwaway(
    second_node: bool = False, options: Sequence[str] = (), environment: Mapping[str, str] | None = None
) -> Iterator[str]:
    """A cluster that no other program finds, with this process connected to its head. Gives its address.

    `options` go to each node's `ray start`, and `environment` to its processes.
    """
    with contextlib.ExitStack() as stack:
        # Ray's sockets lie in here, and their paths may have only about 100 characters.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tq-", dir="/tmp", ignore_cleanup_errors=True))
        settings = {**os.environ, **(environment or {}), _OWNER: _THROWAWAY, "RAY_TMPDIR": folder}
        head = _start_head(settings, options)
        stack.callback(end, head)
        stack.enter_context(connected(head.address))
        if second_node:
            joining = [f"--address={head.address}", f"--resources={json.dumps({WORKER_RESOURCE: 1})}"]
            stack.callback(end, _start_node(head.address.rpartition(":")[0], settings, [*joining, *options]))
        yield head.address


def _start_head(environment: dict[str, str], options: Sequence[str]) -> Cluster:
    version = tuple(map(int, importlib.metadata.version("ray").split(".")[:2]))
    has_token = sys.platform == "linux" and version >= (2, 52) and environment.get("RAY_AUTH_MODE") != "disabled"
    given = environment.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}
    if has_token and not given and not Path.home().joinpath(".ray", "auth_token").exists():
        command, settings = [*_RAY, "get-auth-token", "--generate"], environment | _HOST_SETTINGS[_WITH_TOKEN]
        subprocess.run(command, env=settings, capture_output=True)  # if it fails, `ray start` says why
    head = ["--head", "--port=0", "--include-dashboard=false", "--no-monitor", *options]
    return _start_node(_WITH_TOKEN if has_token else _WITHOUT_TOKEN, environment, head)


def _start_node(host: str, environment: dict[str, str], options: Sequence[str]) -> Cluster:
    environment = {key: value for key, value in environment.items() if key not in ("RAY_ADDRESS", "TQCTL_NAME")}
    environment |= {**_HOST_SETTINGS[host], "PYTHONUNBUFFERED": "1"}
    program = _RAY
    if host == _WITHOUT_TOKEN and "--head" not in options:
        program = [sys.executable, "-c", _RAY_ON_LOOPBACK]
    command = [*program, "start", "--block", "--disable-usage-stats", f"--node-ip-address={host}", *options]
    with tempfile.TemporaryFile() as log:
        # In a session of its own, and in a folder that nobody will remove, to outlive this process and its terminal.
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, env=environment, cwd="/", start_new_session=True, **streams)
        ours = LocalRay(process.pid, psutil.Process(process.pid).create_time())
        try:
            _await_start(process, log.fileno())
            return Cluster(_address_of(ours), ours)
        except BaseException:
            end(Cluster(_address_of(ours), ours))
            raise
        finally:
            process.returncode = 0  # `end` waits for it, or whoever inherits it does


def _await_start(process: "subprocess.Popen[bytes]", log: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        has_ended, said = process.poll() is not None, os.pread(log, 1 << 20, 0).decode(errors="replace").strip()
        if has_ended:
            raise TransferQueueError(f"Ray did not start: {(said.splitlines() or ['it gave no reason'])[-1]}")
        if "--block" in said:  # the heading of the last thing that `ray start` prints
            return
        if time.monotonic() > deadline:
            raise TimedOut(f"Ray did not start within {_START_SECONDS:.0f} s")
        time.sleep(0.05)


def _address_of(ours: LocalRay) -> str:
    for process in _members(ours):
        with contextlib.suppress(psutil.Error):
            if process.name() == "raylet":
                return _flags(process).get("--gcs-address", "")
    return ""


def wake(ours: LocalRay) -> bool:
    """Lets any of its processes that are stopped go on. False if the Ray has died, even in part."""
    names = set()
    for process in _members(ours):
        with contextlib.suppress(psutil.Error):
            process.resume()
            names.add(process.name())
    return {"raylet", "gcs_server"} <= names


def wake_controller(pid: int) -> None:
    """Ray can't end an actor that is stopped. Does nothing if the controller is on another machine."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).name().startswith("ray::Controller"):
            process.resume()


def end(cluster: Cluster) -> None:
    """Kills the processes of a Ray that we started, whatever state they are in, and no others."""
    assert cluster.ours
    pointers, deadline = {_pointer(os.environ)}, time.monotonic() + _END_SECONDS
    while members := _members(cluster.ours):
        for process in members:
            with contextlib.suppress(psutil.Error):
                pointers.add(_pointer(process.environ()))
                process.kill()
        if time.monotonic() > deadline:
            raise TimedOut(f"Ray's process {members[0].pid} did not end within {_END_SECONDS:.0f} s")
        time.sleep(0.02)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(cluster.ours.pid, os.WNOHANG)
    for pointer in pointers:
        if cluster.address and _read(pointer) == cluster.address:
            pointer.unlink(missing_ok=True)


def _members(ours: LocalRay) -> list[psutil.Process]:
    """The live processes of its session. After a reboot, the id may be that of a session which is not ours."""
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) != ours.pid or process.status() == psutil.STATUS_ZOMBIE:
                continue
            if process.pid == ours.pid and abs(process.create_time() - ours.started) > 2:
                return []
            # Ray's workers write their titles over their environments.
            if process.name().startswith("ray::") or _OWNER in process.environ():
                members.append(process)
    return members
