"""Finding a deployment: by the record that `tqctl up` left, or by name on a Ray cluster."""

import enum
import os
import socket
import sys
import time
import urllib.parse
from pathlib import Path
from typing import Any

import msgspec

from transfer_queue.errors import ConfigError, Refused, Unreachable
from transfer_queue.net.stream import Stream, within
from transfer_queue.protocol.endpoint import Endpoint, ZMQServerInfo
from transfer_queue.runtime.state_folder import replace_file

NAMESPACE = "transfer_queue"
DEFAULT_NAME = "default"
RECORD_VERSION = 2  # version 1 lacks `host`
_CONTROLLER = "TransferQueueController"
_LEAST_ANSWER_SECONDS = 2.0


class LocalRay(msgspec.Struct):
    """A Ray that `tqctl up` started. The start time tells the process from a later one with its id."""

    pid: int
    started: float


class Record(msgspec.Struct):
    name: str
    controller: Endpoint
    ray_address: str
    local_ray: LocalRay | None = None
    version: int = RECORD_VERSION
    host: str = msgspec.field(default_factory=socket.gethostname)  # where it was written

    @property
    def path(self) -> Path:
        return _record_path(self.name)

    def save(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(self.path, msgspec.json.encode(self))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def home() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(os.environ.get("TQCTL_HOME") or Path(state, "tqctl"))


def _record_path(name: str) -> Path:
    return home() / "deployments" / f"{urllib.parse.quote(name, safe='')}.json"


def _read(path: Path) -> Record:
    try:
        record = msgspec.json.decode(path.read_bytes(), type=Record)
    except msgspec.DecodeError as error:
        raise ConfigError(f"the record {path} is damaged ({error}); remove it") from error
    if not 1 <= record.version <= RECORD_VERSION:
        raise ConfigError(
            f"the record {path} has version {record.version}, and this release reads up to {RECORD_VERSION}"
        )
    return record


def read_record(name: str) -> Record | None:
    path = _record_path(name)
    return _read(path) if path.exists() else None


def all_records() -> list[Record]:
    return [_read(path) for path in sorted((home() / "deployments").glob("*.json"))]


class Presence(enum.Enum):
    THERE = enum.auto()  # also if it is stopped or busy
    GONE = enum.auto()  # nothing listens at its port, or something else does
    CUT_OFF = enum.auto()  # not even a refusal comes back from its host, so it may be alive


def presence(controller: Endpoint, timeout: float = 2.0) -> Presence:
    try:
        stream = Stream(controller.stream_address, within(timeout))
    except ConnectionRefusedError:
        return Presence.GONE
    except OSError:
        return Presence.CUT_OFF
    try:
        stream.greet(controller, within(timeout))
    except Refused as error:
        if "token" not in str(error):
            raise
        return Presence.GONE
    except TimeoutError:
        return Presence.THERE
    except OSError:
        return Presence.GONE
    finally:
        stream.close()
    return Presence.THERE


def answers(controller: Endpoint) -> bool:
    return presence(controller) is Presence.THERE


def find_recorded(name: str, patience: float = 10.0) -> Endpoint | None:
    """A controller that does not answer is given time: to restart while its Ray is up, or for the network to mend."""
    if (record := read_record(name)) is None:
        return None
    deadline = time.monotonic() + patience
    while (found := presence(record.controller)) is not Presence.THERE:
        is_late = time.monotonic() > deadline
        if found is Presence.GONE and (is_late or not is_listening(record.ray_address)):
            return None
        if is_late:
            raise Unreachable(
                f"the host of the deployment {name!r}, {record.controller.host}, can't be reached;"
                f" if it is gone for good, remove {record.path}"
            )
        time.sleep(0.1)
    return record.controller


def is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=2.0).close()
    except (OSError, ValueError):
        return False
    return True


def is_on_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def controller_name(name: str) -> str:
    return _CONTROLLER if name == DEFAULT_NAME else f"{_CONTROLLER}:{name}"


def actor_names() -> list[str]:
    import ray

    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in actors if actor["namespace"] == NAMESPACE]


def names_on_ray() -> list[str]:
    parts = (name.partition(":") for name in actor_names())
    return sorted(name or DEFAULT_NAME for kind, _, name in parts if kind == _CONTROLLER)


def find_actor(actor_name: str) -> Any:
    import ray

    try:
        return ray.get_actor(actor_name, namespace=NAMESPACE)
    except (ValueError, AssertionError):  # the second if it has just died, and Ray has dropped its class
        return None


def ask_endpoint(controller: Any, timeout: float | None) -> Endpoint | None:
    """None if the controller's actor is gone for good. Raises `Unreachable` if it does not serve at present."""
    import ray

    try:
        info: ZMQServerInfo = ray.get(controller.get_zmq_server_info.remote(), timeout=timeout)
    except (ray.exceptions.ActorDiedError, ray.exceptions.ActorUnschedulableError):  # the second if its node died
        return None
    except ray.exceptions.RayTaskError as error:  # it has restarted, and says what it waits for
        raise Unreachable(str(error.cause)) from None
    except (ray.exceptions.GetTimeoutError, ray.exceptions.ActorUnavailableError):
        raise Unreachable("the controller does not answer") from None
    return info.endpoint


def find_on_ray(name: str, timeout: float = 120.0) -> Endpoint | None:
    """This process must be connected to Ray. A controller that does not serve is given time to come back."""
    deadline = time.monotonic() + timeout
    while controller := find_actor(controller_name(name)):
        try:
            return ask_endpoint(controller, max(deadline - time.monotonic(), _LEAST_ANSWER_SECONDS))
        except Unreachable as error:
            if time.monotonic() > deadline:
                raise Unreachable(f"the deployment {name!r} did not serve within {timeout:.0f} s: {error}") from None
        time.sleep(0.5)
    return None
