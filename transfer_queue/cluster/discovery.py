"""Finding a deployment: by the record that `tqctl up` left, or by name on a Ray cluster.

Loading Ray is slow and a record needs none, so Ray is imported inside the functions that use it.
"""

import enum
import os
import socket
import sys
import time
import urllib.parse
from pathlib import Path
from typing import Any

import msgspec

from transfer_queue.client.guides import ask_guides
from transfer_queue.config.settings import DEFAULTS
from transfer_queue.errors import ConfigError, Refused, Unreachable
from transfer_queue.net.stream import Stream, within
from transfer_queue.protocol.endpoint import Endpoint, ZMQServerInfo
from transfer_queue.runtime.state_folder import replace_file

NAMESPACE = "transfer_queue"
DEFAULT_NAME = DEFAULTS.name
RECORD_VERSION = 3  # Version 1 lacks `host`, and version 2 the controller's `term` and `guides`.
_CONTROLLER = "TransferQueueController"
_SUCCESSOR = "TransferQueueSuccessor"
_ANSWER_SECONDS = 2.0  # the least time that a server gets to answer
_RECORD_RETRY_SECONDS = 0.1
_RAY_RETRY_SECONDS = 0.5


# Records


class LocalRay(msgspec.Struct):
    """A Ray that `tqctl up` started. The start time tells the process from a later one with its id."""

    pid: int
    started: float


class Record(msgspec.Struct):
    """The file that `tqctl up` leaves, by which other processes of this user find the deployment without Ray."""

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

    def note_move(self, controller: Endpoint) -> None:
        """Saves where the controller is now, so that the next program need not look for it."""
        self.controller = controller
        self.version = RECORD_VERSION
        self.save()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def home() -> Path:
    """Returns the folder in which `tqctl` keeps its files, the records among them."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(os.environ.get("TQCTL_HOME") or Path(state, "tqctl"))


def _record_path(name: str) -> Path:
    file_name = urllib.parse.quote(name, safe="") + ".json"
    return home() / "deployments" / file_name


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
    if not path.exists():
        return None
    return _read(path)


def all_records() -> list[Record]:
    folder = home() / "deployments"
    return [_read(path) for path in sorted(folder.glob("*.json"))]


# Whether a controller is still at its address


class Presence(enum.Enum):
    """What an attempt to greet a controller shows."""

    THERE = enum.auto()  # It has its port, even if it is stopped or too busy to answer.
    GONE = enum.auto()  # Nothing listens at its port, or something else does.
    CUT_OFF = enum.auto()  # Not even a refusal comes back from its host, so it may be alive.


def presence(controller: Endpoint, timeout: float = _ANSWER_SECONDS) -> Presence:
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
        return Presence.GONE  # Another deployment has the port now.
    except TimeoutError:
        return Presence.THERE
    except OSError:
        return Presence.GONE
    finally:
        stream.close()
    return Presence.THERE


def answers(controller: Endpoint) -> bool:
    return presence(controller) is Presence.THERE


def follow(controller: Endpoint) -> Endpoint | None:
    """Returns the controller's endpoint, here or where it has moved to, or None if it can't be found."""
    if answers(controller):
        return controller
    return ask_guides(controller)


def find_recorded(name: str, patience: float = 10.0) -> Endpoint | None:
    """Returns the controller in the deployment's record, or None if there is no record or the controller is gone.

    One that does not answer gets `patience` seconds, to restart while its Ray is up or for the network to mend.
    """
    record = read_record(name)
    if record is None:
        return None
    deadline = time.monotonic() + patience
    while True:
        found = presence(record.controller)
        if found is Presence.THERE:
            return record.controller
        moved = ask_guides(record.controller)
        if moved is not None:
            record.note_move(moved)
            continue

        is_late = time.monotonic() > deadline
        if found is Presence.GONE:
            may_restart = not is_late and is_listening(record.ray_address)
            if not may_restart:
                return None
        elif is_late:
            if record.local_ray is None and is_listening(record.ray_address):
                return None  # Ray knows whether the controller has moved.
            raise Unreachable(
                f"the host of the deployment {name!r}, {record.controller.host}, can't be reached;"
                f" if it is gone for good, remove {record.path}"
            )
        time.sleep(_RECORD_RETRY_SECONDS)


def is_listening(address: str) -> bool:
    """Tells whether anything accepts connections at this HOST:PORT."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=_ANSWER_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True


# Names on a Ray cluster


def is_on_ray() -> bool:
    """Tells whether this process is connected to Ray, without loading Ray. The functions below need it to be."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def controller_name(name: str) -> str:
    """Returns the name of the deployment's controller actor."""
    if name == DEFAULT_NAME:
        return _CONTROLLER
    return f"{_CONTROLLER}:{name}"


def successor_prefix(controller: Any) -> str:
    """Returns how the names of the actors that have taken over from this controller begin."""
    return f"{_SUCCESSOR}/{controller._actor_id.hex()}/"


def actor_names() -> list[str]:
    """Returns the names of the controllers and units of every deployment."""
    import ray

    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in actors if actor["namespace"] == NAMESPACE]


def names_on_ray() -> list[str]:
    """Returns the names of the deployments."""
    names = []
    for actor_name in actor_names():
        kind, _, name = actor_name.partition(":")
        if kind == _CONTROLLER:
            names.append(name or DEFAULT_NAME)
    return sorted(names)


def find_actor(actor_name: str) -> Any:
    """Returns the actor's handle, or None if there is no such actor."""
    import ray

    try:
        return ray.get_actor(actor_name, namespace=NAMESPACE)
    except (ValueError, AssertionError):  # Ray raises the second if the actor has only just died.
        return None


def find_controller(name: str) -> Any:
    """Returns the handle of the deployment's controller actor, or None if there is no such deployment."""
    return find_actor(controller_name(name))


def ask_endpoint(controller: Any, timeout: float | None) -> Endpoint | None:
    """Returns where a controller actor listens, or None if it is gone for good.

    Raises `Unreachable` if it does not serve at present.
    """
    import ray

    try:
        info: ZMQServerInfo = ray.get(controller.get_zmq_server_info.remote(), timeout=timeout)
    except (ray.exceptions.ActorDiedError, ray.exceptions.ActorUnschedulableError):  # It or its node has died.
        return None
    except ray.exceptions.RayTaskError as error:  # It has restarted, and says what it waits for.
        raise Unreachable(str(error.cause)) from None
    except (ray.exceptions.GetTimeoutError, ray.exceptions.ActorUnavailableError):
        raise Unreachable("the controller does not answer") from None
    return info.endpoint


def _successors_endpoint(controller: Any) -> Endpoint | None:
    """Returns None unless the controller has moved. Its first actor may then be on a host that answers no calls."""
    from transfer_queue.cluster.failover.witness import RayWitness

    first_actor = controller._actor_id.hex()
    term = RayWitness(first_actor).latest()
    if term is None or term.seat == first_actor:
        return None
    if term.endpoint is None:
        raise Unreachable(f"the controller is moving to {term.host}")
    return term.endpoint


def find_on_ray(name: str, timeout: float = 120.0) -> Endpoint | None:
    """Returns the deployment's controller, or None if there is none. One that is restarting gets `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        controller = find_controller(name)
        if controller is None:
            return None
        try:
            return _successors_endpoint(controller) or ask_endpoint(controller, _ANSWER_SECONDS)
        except Unreachable as error:
            if time.monotonic() > deadline:
                raise Unreachable(f"the deployment {name!r} did not serve within {timeout:.0f} s: {error}") from None
        time.sleep(_RAY_RETRY_SECONDS)
