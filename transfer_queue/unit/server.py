"""A unit's server: it answers the clients' requests to write and read extents, on one thread.

A request comes in by one of three sockets:

    a TCP stream     small extents, which travel inside the request or the reply
    a unix stream    the same, and the requests of a client on this host that copies in and out of the arena itself
    the ZMQ socket   extents of any size (`frames.py`), and the operator's requests

A second thread keeps in touch with the controller (`heartbeat.py`), and others copy extents between units
(`copier.py`). One lock guards the extents from them all.
The sockets and the token come from the keeper (`keeper.py`), so after a restart clients find the unit where it was.
"""

import contextlib
import os
import secrets
import socket
import sys
import threading
import time
from collections import defaultdict

import msgspec

from transfer_queue.errors import InvalidRequest, TransferQueueError
from transfer_queue.net.listening import BACKLOG, Interface
from transfer_queue.net.router import Router
from transfer_queue.net.server import Malformed, Peer, Server, decode
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.framing import framed
from transfer_queue.protocol.limits import MAX_UNIT_MESSAGE
from transfer_queue.protocol.standby import WhereIsController
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.recycling import keep_heap_warm
from transfer_queue.runtime.state_folder import StateFolder
from transfer_queue.unit.arena import Allocation
from transfer_queue.unit.copier import Copier, open_transport
from transfer_queue.unit.extents import ExtentStore, UnitSettings
from transfer_queue.unit.frames import FrameTransfers, answer
from transfer_queue.unit.heartbeat import HeartbeatSender
from transfer_queue.unit.keeper import Keeper

_SECONDS_BETWEEN_TIDYING = 2.0
_ALLOCATING_SECONDS = 0.001
_SENT_POLL_SECONDS = 0.05  # ZMQ doesn't wake the server when it has sent a frame, so the server looks this often
_CONTROLLER_FILE = "controller"  # in the state folder, so that a unit that restarts joins again by itself

_zmq_requests = msgspec.msgpack.Decoder(
    m.WriteInline | m.ReadInline | m.WriteFrames | m.ReadFrames | m.Join | m.ReadLog | m.Ping
)
_stream_requests = msgspec.msgpack.Decoder(
    m.WriteInline | m.ReadInline | m.Allocate | m.Pin | m.Unpin | m.MapArena | m.OpenCopyStream | WhereIsController
)


class UnitServer(Server):
    """One storage unit.

    Whoever may have to wait before it can start the server claims the `keeper` first, and passes it in.
    """

    def __init__(
        self,
        interface: Interface,
        settings: UnitSettings,
        state_folder: StateFolder,
        keeper: Keeper | None = None,
    ) -> None:
        keep_heap_warm()
        self._state_folder = state_folder
        self.keeper = keeper or Keeper(state_folder.path)
        self._extents = ExtentStore(settings, self.keeper)
        self._life_sign = self.keeper.life_sign()
        self._lock = threading.Lock()
        self._pins: defaultdict[Peer, list[Allocation]] = defaultdict(list)  # of the clients on this host, by stream
        self._being_written: dict[Peer, list[Allocation]] = {}
        self._next_tidying = 0.0

        tcp_listener = self.keeper.listener("stream", interface.listen)
        listeners = [tcp_listener]
        unix_name = ""
        if sys.platform == "linux":
            unix_listener = self.keeper.listener("local", _listen_unix)
            listeners.append(unix_listener)
            unix_name = unix_listener.getsockname().decode().removeprefix("\0")
        token = self.keeper.token()
        super().__init__(token, listeners, MAX_UNIT_MESSAGE, state_folder.log)
        self._router = Router(self.keeper.listener("zmq", interface.listen), self, self._on_zmq_request)
        self._frames = FrameTransfers(self._router, self._extents, self._lock)
        self._copier = Copier(self, self._extents, self._lock, open_transport(settings.transport, interface))
        self.keeper.start()

        host, tcp_port, *_ = tcp_listener.getsockname()
        self.endpoint = Endpoint(settings.name, host, self._router.port, tcp_port, token, os.getpid(), unix_name)
        info = m.UnitInfo(
            endpoint=self.endpoint,
            budget=settings.budget,
            high_water=settings.high_water,
            row_limit=settings.row_limit,
            spills=self._extents.spiller is not None,
        )
        self._heartbeat = HeartbeatSender(self, info, self._extents, self._copier, self._lock)
        self.log.info("%r started, pid %d, with %d extents", self.endpoint, os.getpid(), len(self._extents))

        controller = state_folder.load(_CONTROLLER_FILE, Endpoint)
        if controller is not None:
            self.join(controller)

    def join(self, controller: Endpoint) -> None:
        """Starts the heartbeat to this controller. A unit serves one controller all its life, wherever that moves."""
        with self._lock:
            joined = self._heartbeat.controller
            if joined is not None and joined.token != controller.token:
                raise InvalidRequest(f"{self.endpoint!r} already serves another controller, {joined!r}")
            if joined is not None and joined.stream_address == controller.stream_address:
                return
            self._heartbeat.start(controller)
        with contextlib.suppress(OSError):  # A full disk must not keep the unit from its controller.
            self._state_folder.save(_CONTROLLER_FILE, controller)

    def stop(self) -> None:
        """Ends the unit for good, and its memory with it."""
        self._heartbeat.stop()
        super().stop()
        self._router.close()
        with self._lock:
            self.keeper.retire()
            self.keeper.close()

    # Where requests come in

    def _on_zmq_request(self, route: bytes, header: bytes) -> None:
        request = decode(_zmq_requests, header)
        if isinstance(request, m.ReadFrames):
            try:
                self._frames.read(route, request)
            except OSError as error:
                self._router.reply(route, self._failure(error))
        else:
            self._router.reply(route, self._respond(request))

    def on_message(self, peer: Peer, payload: bytes) -> None:
        request = decode(_stream_requests, payload)
        if isinstance(request, (m.WriteInline, m.ReadInline)):
            self.send(peer, self._respond(request))
        elif isinstance(request, WhereIsController):
            self.send(peer, answer(self._heartbeat.controller))
        elif isinstance(request, m.OpenCopyStream):
            with contextlib.suppress(OSError):  # With no descriptor to spare, the stream just ends.
                self._copier.take_over(peer.socket.dup())
            self.drop(peer)
        elif peer.socket.family == socket.AF_UNIX:
            self._on_arena_request(peer, request)
        else:
            raise Malformed("only this host can use the arena")

    def on_close(self, peer: Peer) -> None:
        self._being_written.pop(peer, None)
        self._unpin_all_of(peer)

    def _respond(self, request: m.WriteInline | m.ReadInline | m.WriteFrames | m.Join | m.ReadLog | m.Ping) -> bytes:
        """Carries out a request whose reply is one `Answer`, and returns that, encoded."""
        try:
            match request:
                case m.WriteInline():
                    with self._lock:
                        return answer(self._extents.write_inline(request.extent_key, request.data, request.limit))
                case m.ReadInline():
                    with self._lock:
                        return answer(self._extents.read_inline(request.ranges))
                case m.WriteFrames():
                    return answer(self._frames.write(request))
                case m.Join():
                    self.join(request.controller)
                    return answer(None)
                case m.ReadLog():
                    return answer(self._state_folder.read_log())
                case m.Ping():
                    return answer(None)
        except (InvalidRequest, OSError) as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> bytes:
        """Encodes an error for the client. The unit goes on: a bad disk must not cost the extents in memory."""
        if not isinstance(error, TransferQueueError):
            self.log.error("a request failed: %s", error)
            error = TransferQueueError(f"{self.endpoint!r} failed: {error}")
        return encode(m.Answer(failure=m.Error.of(error)))

    # Clients on this host, which copy in and out of the arena themselves

    def _on_arena_request(self, peer: Peer, request: m.Allocate | m.Pin | m.Unpin | m.MapArena) -> None:
        match request:
            case m.Unpin():
                self._unpin_all_of(peer)
            case m.Allocate():
                self.send(peer, encode(self._pin_for_writer(peer, request)))
            case m.Pin():
                self.send(peer, encode(self._pin_for_reader(peer, request)))
            case m.MapArena():
                self._send_arena(peer)

    def _pin_for_writer(self, peer: Peer, request: m.Allocate) -> list[int] | None:
        """Returns the addresses of the first few extents, or None if the unit is full."""
        self._frames.unpin_sent()  # which may make room
        allocations = []
        # Cold pages and spilling take long, and other clients are waiting. The writer asks again for the rest.
        stop_at = time.monotonic() + _ALLOCATING_SECONDS
        with self._lock:
            for extent_key, size in request.sizes.items():
                allocation = self._extents.allocate(extent_key, size, request.limit)
                if allocation is None:
                    break
                self._extents.lend(allocation)
                allocations.append(allocation)
                if time.monotonic() > stop_at:
                    break
        self._being_written[peer] = allocations
        self._pins[peer] += allocations
        return [allocation.start for allocation in allocations] or None

    def _pin_for_reader(self, peer: Peer, request: m.Pin) -> list[int] | None:
        """Returns each extent's address, or None if one is gone or spilled. The client then asks for frames."""
        with self._lock:
            allocations = self._extents.pin(request.extent_keys)
        if allocations is None:
            return None
        self._pins[peer].extend(allocations)
        if any(allocation.spilled for allocation in allocations):
            return None
        return [allocation.start for allocation in allocations]

    def _unpin_all_of(self, peer: Peer) -> None:
        with self._lock:
            for allocation in self._being_written.pop(peer, ()):
                self._extents.finish(allocation)
            self._extents.unpin(self._pins.pop(peer, ()))

    def _send_arena(self, peer: Peer) -> None:
        descriptors = [self._extents.arena.descriptor, self._extents.header_descriptor, self._life_sign]
        try:
            socket.send_fds(peer.socket, [framed(b"")], descriptors)
        except OSError as error:
            raise Malformed(f"the arena could not be handed over: {error}") from error

    # Between requests

    def on_tick(self) -> float:
        if self._heartbeat.crash is not None:  # a unit with no heartbeat is of no use, so the server fails with it
            raise self._heartbeat.crash
        longest_wait = self._router.on_tick()

        if self._frames.is_sending:
            self._frames.unpin_sent()
            longest_wait = min(longest_wait, _SENT_POLL_SECONDS)

        if time.monotonic() > self._next_tidying:
            self._next_tidying = time.monotonic() + _SECONDS_BETWEEN_TIDYING
            self._state_folder.touch()
            with self._lock:
                self._extents.tidy()

        if self._extents.repacker.is_busy:
            with self._lock:
                self._extents.repacker.repack_some()
            return 0.0
        # Tidying must wake the server itself. If it waited for a request, it would follow a `Pin`, and repack nothing.
        until_tidying = max(0.0, self._next_tidying - time.monotonic())
        return min(longest_wait, until_tidying)


def _listen_unix() -> socket.socket:
    """Listens at a name in Linux's abstract namespace, which leaves no file behind."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0transfer-queue-{secrets.token_hex(16)}")
    listener.listen(BACKLOG)
    return listener
