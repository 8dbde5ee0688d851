"""A unit's server: ZMQ and plain streams for its clients, and a lifeline to the controller."""

import contextlib
import itertools
import os
import secrets
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable

import msgspec
import numpy as np
import zmq

from transfer_queue.errors import InvalidRequest, TransferQueueError
from transfer_queue.net.router import SNDMORE, Router
from transfer_queue.net.server import BACKLOG, Malformed, Peer, Server, decode, listen_tcp
from transfer_queue.net.stream import Stream, dial, within
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.framing import framed
from transfer_queue.protocol.limits import EXTENT_BYTES, FRAME_BYTES, MAX_UNIT_MESSAGE
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.buffers import LARGE, allocate, copy_ranges
from transfer_queue.runtime.recycling import keep_heap_warm
from transfer_queue.runtime.state_folder import StateFolder
from transfer_queue.runtime.threads import supervised
from transfer_queue.unit.extents import Allocation, ExtentStore, UnitSettings

_TRIM_SECONDS = 2.0
_SENT_POLL_SECONDS = 0.05
_QUESTION_SECONDS = 0.4  # between lists of unconfirmed extents: a little less than a heartbeat
_DIAL_SECONDS = 5.0
_CONTROLLER_SECONDS = 30.0
_MOST_UNCONFIRMED = 100_000

_remote_requests = msgspec.msgpack.Decoder(
    m.WriteInline | m.ReadInline | m.WriteFrames | m.ReadFrames | m.Join | m.ReadLog | m.Ping
)
_local_requests = msgspec.msgpack.Decoder(m.WriteInline | m.ReadInline | m.Allocate | m.Pin | m.Unpin | m.MapArena)
_decode_orders = msgspec.msgpack.Decoder(m.HeartbeatReply).decode


def _answer(body: object) -> bytes:
    return encode(m.Answer(body=msgspec.Raw(encode(body))))


class UnitServer(Server):
    def __init__(
        self, host: str, settings: UnitSettings, home: StateFolder, on_orphaned: Callable[[], None] | None = None
    ):
        """`on_orphaned` is called each time that the controller can't be reached."""
        keep_heap_warm()
        self._home, self._on_orphaned = home, on_orphaned
        self._shelf = shelf = ExtentStore(settings)
        self._lock = threading.Lock()  # the lifeline's thread frees extents
        self._pins: defaultdict[Peer, list[Allocation]] = defaultdict(list)
        self._sending: list[tuple[zmq.MessageTracker, list[Allocation]]] = []
        self._next_trim = 0.0
        self._controller: Endpoint | None = None
        self._stopped = threading.Event()
        self._heartbeat_error: BaseException | None = None

        local, listeners = f"transfer-queue-{secrets.token_hex(16)}", [listen_tcp(host)]
        if sys.platform == "linux":
            listeners.append(socket.socket(socket.AF_UNIX))
            listeners[1].bind("\0" + local)
            listeners[1].listen(BACKLOG)
        # A new token for each start, so that nothing meant for an earlier one is accepted.
        super().__init__(secrets.token_hex(32), listeners, MAX_UNIT_MESSAGE, home.log)
        self._router = Router(host, self, self._on_request)
        self.endpoint = Endpoint(
            settings.name, host, self._router.port, listeners[0].getsockname()[1], self.token, os.getpid(), local
        )
        self._info = m.UnitInfo(
            self.endpoint, settings.budget, settings.high_water, settings.row_limit, bool(shelf.disk)
        )
        self.log.info("%r started, pid %d", self.endpoint, os.getpid())
        if controller := home.load("controller", Endpoint):
            self.join(controller)

    def join(self, controller: Endpoint) -> None:
        with self._lock:
            if self._controller is None:
                self._controller = controller
                self._home.save("controller", controller)
                supervised("tq-heartbeat", lambda: self._stay_joined(controller), self._on_heartbeat_crash)
            elif self._controller.token != controller.token:
                raise InvalidRequest(f"{self.endpoint!r} already serves another controller, {self._controller!r}")

    def stop(self) -> None:
        self._stopped.set()
        super().stop()
        self._router.close()
        with self._lock:
            self._shelf.close()

    # ZMQ

    def _on_request(self, route: bytes, header: bytes) -> None:
        request = decode(_remote_requests, header)
        if not isinstance(request, m.ReadFrames):
            return self._router.reply(route, self._respond(request))
        try:
            self._read(route, request)
        except OSError as error:
            self._router.reply(route, self._failure(error))

    def _respond(self, request: m.WriteInline | m.ReadInline | m.WriteFrames | m.Join | m.ReadLog | m.Ping) -> bytes:
        try:
            match request:
                case m.WriteInline():
                    with self._lock:
                        return _answer(self._shelf.stash(request.extent_key, request.data, request.limit))
                case m.ReadInline():
                    with self._lock:
                        return _answer(self._shelf.fetch(request.ranges))
                case m.WriteFrames():
                    return _answer(self._write(request))
                case m.Join():
                    self.join(request.controller)
            return _answer(self._home.read_log() if isinstance(request, m.ReadLog) else None)
        except (InvalidRequest, OSError) as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> bytes:
        """A bad disk must not cost the extents that are in memory."""
        if not isinstance(error, TransferQueueError):
            self.log.error("a request failed: %s", error)
            error = TransferQueueError(f"{self.endpoint!r} failed: {error}")
        return encode(m.Answer(failure=m.Error.of(error)))

    def _write(self, request: m.WriteFrames) -> bool:
        with self._lock:
            if request.extent_key in self._shelf:  # its writer heard nothing, and has sent it again
                return True
            self._release_sent()
            slot = self._shelf.allocate(request.extent_key, request.size, request.limit)
        if slot is None:
            return False
        at, end = slot.start, slot.start + slot.size
        while at < end and self._router.has_more():
            at += self._router.socket.recv_into(self._shelf.memory[at:end])  # the frame's size, even if it didn't fit
        with self._lock:
            self._shelf.release([slot])
            if at != end or self._router.has_more():
                self._shelf.free([request.extent_key])
                raise Malformed("an extent's frames don't add up to its size")
        return True

    def _read(self, route: bytes, request: m.ReadFrames) -> None:
        with self._lock:
            slots = self._shelf.pin(request.keys)
        if slots is None:
            return self._router.reply(route, _answer(False))
        sent = None
        try:
            data, in_arena = self._gather(slots, request)
            self._router.reply(route, _answer(True), more=True)
            if len(data) < LARGE:
                self._router.socket.send(data)
            else:
                frames = [
                    zmq.Frame(data[at : at + FRAME_BYTES], track=in_arena) for at in range(0, len(data), FRAME_BYTES)
                ]
                sent = zmq.MessageTracker(*frames) if in_arena else None
                for frame in frames:
                    self._router.socket.send(frame, 0 if frame is frames[-1] else SNDMORE, copy=False)
        finally:
            with self._lock:
                if sent is None:
                    self._shelf.release(slots)
                else:  # ZMQ reads the arena after `send` returns
                    self._sending.append((sent, slots))

    def _gather(self, slots: list[Allocation], request: m.ReadFrames) -> tuple[memoryview, bool]:
        """The ranges end to end, and whether that is a view of the arena."""
        which, offsets, sizes = _checked_ranges(slots, request)
        memory = self._shelf.memory
        if len(sizes) == 1 and not (slot := slots[which[0]]).spilled:
            start = slot.start + int(offsets[0])
            return memory[start : start + int(sizes[0])], True
        data, to = allocate(int(sizes.sum())), c.starts(sizes)
        in_memory = np.ones(len(sizes), bool)
        for index, slot in enumerate(slots):
            if slot.spilled and (its := which == index).any():
                first, last = int(offsets[its].min()), int((offsets + sizes)[its].max())
                copy_ranges(
                    data, to[its], self._shelf.read_spilled(slot, first, last), offsets[its] - first, sizes[its]
                )
                in_memory &= ~its
        starts = np.array([slot.start for slot in slots])[which] + offsets
        copy_ranges(data, to[in_memory], memory, starts[in_memory], sizes[in_memory])
        return data, False

    def _release_sent(self) -> None:
        sending, self._sending = self._sending, []
        for tracker, slots in sending:
            if tracker.done:
                self._shelf.release(slots)
            else:
                self._sending.append((tracker, slots))

    # Streams: small transfers, and this host's use of the arena

    def on_message(self, peer: Peer, payload: bytes) -> None:
        request = decode(_local_requests, payload)
        if isinstance(request, (m.WriteInline, m.ReadInline)):
            return self.send(peer, self._respond(request))
        if peer.socket.family != socket.AF_UNIX:
            raise Malformed("only this host can use the arena")
        with self._lock:
            match request:
                case m.Unpin():
                    return self._shelf.release(self._pins.pop(peer, ()))
                case m.MapArena():
                    return self._send_arena(peer)
                case m.Allocate():
                    self._release_sent()
                    slot = self._shelf.allocate(request.extent_key, request.size, request.limit)
                    slots = None if slot is None else [slot]
                case m.Pin():
                    slots = self._shelf.pin(request.keys)
            self._pins[peer] += slots or ()
        usable = slots is not None and not any(slot.spilled for slot in slots)
        self.send(peer, encode([slot.start for slot in slots or ()] if usable else None))

    def _send_arena(self, peer: Peer) -> None:
        try:
            socket.send_fds(peer.socket, [framed(b"")], [self._shelf.arena.descriptor])
        except OSError as error:
            raise Malformed(f"the arena could not be handed over: {error}") from error

    def on_close(self, peer: Peer) -> None:
        with self._lock:
            self._shelf.release(self._pins.pop(peer, ()))

    def on_tick(self) -> float:
        if self._heartbeat_error is not None:
            raise self._heartbeat_error
        patience = self._router.on_tick()
        if self._sending:
            with self._lock:
                self._release_sent()
            patience = min(patience, _SENT_POLL_SECONDS)
        if time.monotonic() > self._next_trim:
            self._next_trim = time.monotonic() + _TRIM_SECONDS
            self._home.touch()
            with self._lock:
                self._shelf.trim()
        if self._shelf.is_repacking:
            with self._lock:
                self._shelf.repack_some()
            return 0.0
        return min(patience, _TRIM_SECONDS)

    # The controller

    def _on_heartbeat_crash(self, error: BaseException) -> None:
        """A unit with no heartbeat is of no use, so the server fails with it."""
        self._heartbeat_error = error

    def _stay_joined(self, controller: Endpoint) -> None:
        while not self._stopped.is_set():
            try:
                self._join_once(controller)
            except Exception:  # such as a MemoryError. Ending would lose the extents, so it tries again.
                self.log.exception("the heartbeat failed")
                self._stopped.wait(1.0)

    def _join_once(self, controller: Endpoint) -> None:
        try:
            with contextlib.closing(dial(controller, within(_DIAL_SECONDS))) as stream:
                self.log.info("joined %r", controller)
                self._follow_orders(stream)
        except OSError:
            if self._on_orphaned and not self._stopped.is_set():
                self._on_orphaned()
            self._stopped.wait(0.1)

    def _follow_orders(self, stream: Stream) -> None:
        shelf = self._shelf
        next_question = 0.0
        while not self._stopped.is_set():
            with self._lock:
                spilled = shelf.disk.used if shelf.disk else 0
                report = m.Heartbeat(self._info, shelf.arena.used, shelf.arena.resident, spilled, self.refused)
                report.spill_room = shelf.spill_room()
                if time.monotonic() > next_question:
                    next_question = time.monotonic() + _QUESTION_SECONDS
                    report.unconfirmed = list(itertools.islice(shelf.unconfirmed, _MOST_UNCONFIRMED))
            orders = _decode_orders(stream.ask(encode(report), within(_CONTROLLER_SECONDS)))
            with self._lock:
                if self._stopped.is_set():
                    return
                if orders.limits:
                    shelf.set_limits(orders.limits)
                shelf.free(orders.free)
                shelf.unconfirmed.difference_update(orders.confirmed)
                if orders.start_over:
                    self.log.warning("the controller had given this unit up; it starts again empty")
                    shelf.free_all()
            if orders.start_over:
                self._stopped.wait(0.2)  # copies in progress keep their pins


def _checked_ranges(slots: list[Allocation], request: m.ReadFrames) -> tuple[c.Ints, c.Ints, c.Ints]:
    if not len(request.extents) == len(request.offsets) == len(request.sizes) > 0 or len(request.sizes) % 8:
        raise Malformed("a read's lists don't match")
    which, offsets, sizes = c.ints(request.extents), c.ints(request.offsets), c.ints(request.sizes)
    try:
        limits = np.array([slot.size for slot in slots], np.int64)[which]
    except IndexError as error:
        raise Malformed("a read names no extent") from error
    if ((offsets < 0) | (sizes <= 0) | (sizes > limits - offsets)).any() or sizes.sum() > 2 * EXTENT_BYTES:
        raise Malformed("a read's ranges are out of bounds")
    return which, offsets, sizes
