"""`unit_transport: nixl`: the bytes of a copy between units travel by NIXL's UCX backend, over RDMA if there is any.

The sender writes from its arena into a *landing* of the receiver's, which then copies the bytes into its own arena.
Nothing is written straight into an arena, because a write that was given up can't be called back, and could land on
another extent. A landing that might still get such a write is never used again.

Registered pages are pinned. The sender registers only extents that it has pinned itself, and only while it sends them.
The copy stream carries the two units' messages: an `_Offer` from the receiver, then one byte each way.
"""

import contextlib
import os
import queue
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from transfer_queue.errors import ConfigError
from transfer_queue.net.copy_streams import STALL_SECONDS, Outgoing, read_message
from transfer_queue.net.server import decode
from transfer_queue.protocol.framing import framed
from transfer_queue.protocol.limits import EXTENT_BYTES
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.buffers import copy

_LANDINGS = 8
_POLL_SECONDS = 0.00005
_DONE = b"!"

_Region = tuple[int, int, int]  # as NIXL names memory: an address, a size, and a device, which is 0


class _Offer(msgspec.Struct):
    agent: str
    metadata: bytes
    address: int  # of a landing
    notification: bytes  # that the write is to end with


_offers = msgspec.msgpack.Decoder(_Offer)


class _Agent:
    """A NIXL agent and its landings. NIXL's own thread would spin for ever, so whoever waits makes the progress."""

    def __init__(self, nixl: Any) -> None:
        self.name = secrets.token_hex(16)
        self._lock = threading.Lock()
        self._nixl = nixl.nixl_agent(self.name, nixl.nixl_agent_config(enable_prog_thread=False, backends=["UCX"]))
        self._known_agents: set[str] = set()
        self._notifications: set[bytes] = set()
        self._registrations: dict[_Region, Any] = {}
        self._users: Counter[_Region] = Counter()
        self._unfinished: list[object] = []  # what a write that was given up may still use

        self._memory = memoryview(bytearray(_LANDINGS * EXTENT_BYTES))
        self._register(_region_of(self._memory))
        self.metadata: bytes = self._nixl.get_agent_metadata()
        self.landings: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        for start in range(0, len(self._memory), EXTENT_BYTES):
            self.landings.put(self._memory[start : start + EXTENT_BYTES])

    def __del__(self) -> None:
        """NIXL's agent must end before the memory that it may still write to."""
        self._nixl = None

    def write(self, views: list[memoryview], offer: _Offer) -> None:
        """Writes the views end to end into the landing."""
        sources = [_region_of(view) for view in views]
        targets = []
        address = offer.address
        for view in views:
            targets.append((address, len(view), 0))
            address += len(view)

        with self._lock:
            if offer.agent not in self._known_agents:
                self._nixl.add_remote_agent(offer.metadata)
                self._known_agents.add(offer.agent)
            for region in sources:
                self._register(region)
            local = self._nixl.get_xfer_descs(sources, "DRAM")
            remote = self._nixl.get_xfer_descs(targets, "DRAM")
            handle = self._nixl.initialize_xfer("WRITE", local, remote, offer.agent, offer.notification)
        try:
            with self._lock:
                self._nixl.transfer(handle)
            self.wait_until(lambda: self._is_done(handle))
        except BaseException:
            self._unfinished.append(views)
            raise
        finally:
            with self._lock:
                self._nixl.release_xfer_handle(handle)
                for region in sources:
                    self._deregister(region)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + STALL_SECONDS
        while True:
            with self._lock:
                for notifications in self._nixl.get_new_notifs().values():
                    self._notifications.update(notifications)
                if condition():
                    return
            if time.monotonic() > deadline:
                raise TimeoutError(f"a NIXL transfer did not end within {STALL_SECONDS} s")
            time.sleep(_POLL_SECONDS)

    def wait_for_notification(self, notification: bytes) -> None:
        self.wait_until(lambda: notification in self._notifications)
        self._notifications.remove(notification)

    def _is_done(self, handle: Any) -> bool:
        state: str = self._nixl.check_xfer_state(handle)
        if state == "ERR":
            raise OSError("a NIXL transfer failed")
        return state == "DONE"

    def _register(self, region: _Region) -> None:
        """Two copies may send the same extent at once. They share a registration, since NIXL finds it by address."""
        if not self._users[region]:
            self._registrations[region] = self._nixl.register_memory([(*region, "")], "DRAM")
        self._users[region] += 1

    def _deregister(self, region: _Region) -> None:
        self._users[region] -= 1
        if not self._users[region]:
            del self._users[region]
            self._nixl.deregister_memory(self._registrations.pop(region))


class NixlTransport:
    """After any failure it starts a new agent. The old one ends when the copies that are using it have."""

    def __init__(self, ports: range | None) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        if ports is not None:
            os.environ.setdefault("UCX_TCP_PORT_RANGE", f"{ports[0]}-{ports[-1]}")
        try:
            from nixl_cu12 import _api
        except ImportError as error:
            host = socket.gethostname()
            raise ConfigError(f"unit_transport is nixl, but {host} lacks it ({error}): install tqctl[rdma]") from None
        self._api = _api
        self._lock = threading.Lock()
        self._agent: _Agent | None = _Agent(_api)

    def send(self, connection: socket.socket, extents: list[Outgoing]) -> None:
        with self._using_agent() as agent:
            for some_views in _in_landings([extent.view for extent in extents]):
                agent.write(some_views, decode(_offers, read_message(connection)))
                connection.sendall(_DONE)
                agent.wait_until(lambda: _has_said_done(connection))

    def receive(self, connection: socket.socket, views: list[memoryview]) -> None:
        with self._using_agent() as agent:
            landing = agent.landings.get(timeout=STALL_SECONDS)
            for some_views in _in_landings(views):
                offer = _Offer(agent.name, agent.metadata, _address_of(landing), secrets.token_bytes(16))
                connection.sendall(framed(encode(offer)))
                agent.wait_until(lambda: _has_said_done(connection))
                agent.wait_for_notification(offer.notification)
                connection.sendall(_DONE)
                start = 0
                for view in some_views:
                    copy(view, landing[start : start + len(view)])
                    start += len(view)
            agent.landings.put(landing)

    @contextlib.contextmanager
    def _using_agent(self) -> Iterator[_Agent]:
        agent = None
        try:
            with self._lock:
                if self._agent is None:
                    self._agent = _Agent(self._api)
                agent = self._agent
            yield agent
        except Exception as error:  # noqa: BLE001 - NIXL's errors have no base class of their own
            with self._lock:
                if self._agent is agent:
                    self._agent = None
            raise ConnectionAbortedError(f"a copy by NIXL failed: {error!r}") from None


def _address_of(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


def _region_of(view: memoryview) -> _Region:
    return _address_of(view), len(view), 0


def _has_said_done(connection: socket.socket) -> bool:
    try:
        said = connection.recv(len(_DONE), socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    if said != _DONE:
        raise ConnectionResetError("the other unit has given the copy up")
    return True


def _in_landings(views: list[memoryview]) -> Iterator[list[memoryview]]:
    """Groups the views so that each group fits a landing. Both units arrive at the same groups."""
    group: list[memoryview] = []
    room = EXTENT_BYTES
    for view in views:
        if len(view) > room:
            yield group
            group = []
            room = EXTENT_BYTES
        group.append(view)
        room -= len(view)
    yield group
