"""Connects the controller's state machine to its sockets, its journal and the clock.

Every connection is a TCP stream to one port, and its first message says what it is for. After a `Hello` it is a
client's lifeline, after a `Heartbeat` a unit's, and after a `Volunteer` a unit's way to be the standby. A stream that
starts with a `Call` carries only calls.
"""

import errno
import logging
import math
import os
import secrets
import socket
import time
from typing import Any

import msgspec

from transfer_queue.controller.journal import Journal
from transfer_queue.controller.machine import ControllerMachine
from transfer_queue.controller.mirror import Mirror
from transfer_queue.controller.seat import Seat
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.errors import InvalidRequest, Paused, TransferQueueError
from transfer_queue.net.listening import Interface
from transfer_queue.net.server import Malformed, Peer, Server, decode
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.framing import Payload
from transfer_queue.protocol.limits import MAX_CONTROLLER_MESSAGE
from transfer_queue.protocol.reports import ControllerStatus
from transfer_queue.protocol.standby import ENDPOINT_FILE, Confirm, Volunteer
from transfer_queue.protocol.values import encode
from transfer_queue.runtime.recycling import keep_heap_warm
from transfer_queue.runtime.state_folder import StateFolder
from transfer_queue.version import __version__

_messages = msgspec.msgpack.Decoder(m.Hello | m.Call | m.Goodbye | m.Ping | m.Heartbeat | Volunteer | Confirm)
_REBIND_SECONDS = 30.0
_FULL_DISK_POLL_SECONDS = 0.1
_FOLDER_CHECK_SECONDS = 5.0


class ControllerServer(Server):
    """After a restart it takes the same port and token, so that everyone finds it by trying again.

    While its journal can't be written it is paused: it sends nothing that the journal lacks, and refuses calls with
    the reason. Clients ask again until their deadlines.

    With a `seat` it can move to another host, and then it also sends nothing that its standby lacks.
    """

    def __init__(
        self, interface: Interface, settings: ControllerSettings, folder: StateFolder, seat: Seat | None = None
    ) -> None:
        # It listens before it reads its journal, which may take long. Its standby then knows that it is back.
        last_endpoint = folder.load(ENDPOINT_FILE, Endpoint)
        listener, self.endpoint = _listen(interface, folder, seat, last_endpoint)
        super().__init__(self.endpoint.token, [listener], MAX_CONTROLLER_MESSAGE, folder.log)

        keep_heap_warm()
        self._folder = folder
        self._seat = seat
        self._journal = Journal(folder, settings.replicas)
        self._pause: Paused | None = None
        self._unsent: list[tuple[Peer, bytes]] = []  # direct answers that wait for the journal
        # Wall time, for ages that outlive a restart, but never stepping.
        self._clock_offset = time.time() - time.monotonic()
        self._started = self._now()
        self._next_folder_check = self._started
        self.metrics_endpoint: str | None = None
        self._lifelines: dict[int, Peer] = {}
        self._unit_streams: dict[str, Peer] = {}
        self._owner: dict[Peer, int | str] = {}  # a client's id, or a unit's token
        self._machine = ControllerMachine(self._journal.state, settings, folder.log, self._now())
        self._machine.reporter.describe_process = self._describe
        self._machine.reporter.read_log = folder.read_log
        if last_endpoint is not None and last_endpoint.host != self.endpoint.host:
            self._machine.on_move(last_endpoint.host, self._now())

        self._mirror: Mirror | None = None
        self._tell = self.send  # for whatever tells of the state
        if seat is not None:
            self._mirror = Mirror(self, self._journal, seat, self.endpoint, settings.standby)
            self._tell = self._mirror.send

        if self._journal.recovered:
            rows = sum(partition.rows for partition in self._journal.state.partitions.values())
            self.log.info("%r restarted with %s rows, pid %d", self.endpoint, f"{rows:,}", os.getpid())
        else:
            self.log.info("%r started, pid %d", self.endpoint, os.getpid())

    def stop(self) -> None:
        super().stop()
        self._journal.close()

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    def on_message(self, peer: Peer, payload: bytes) -> None:
        owner = self._owner.get(peer)
        try:
            message = decode(_messages, payload)
        except Malformed as error:
            if owner is not None:
                raise
            self.count_refusal(error)
            return self._refuse(peer, InvalidRequest(f"an argument is wrong or past a limit: {error}"))
        match message:
            case m.Call() if owner in (None, message.client):
                self._on_call(peer, message)
            case m.Hello() if owner is None:
                self._on_hello(peer, message)
            case m.Heartbeat() if owner in (None, message.info.endpoint.token):
                self._on_heartbeat(peer, message)
            case m.Goodbye() if isinstance(owner, int):
                del self._owner[peer]
                del self._lifelines[owner]
                self._machine.on_client_gone(owner, True, self._now())
            case m.Ping() if isinstance(owner, int):
                self._unsent.append((peer, payload))
            case _:
                self._on_standby_message(peer, message)
        self._send_outputs()

    def _on_standby_message(self, peer: Peer, message: m.Message) -> None:
        if self._mirror is not None and isinstance(message, Confirm):
            self._mirror.on_confirm(peer, message)
        elif self._mirror is not None and isinstance(message, Volunteer):
            self._mirror.on_volunteer(peer, message)
        else:
            raise Malformed(f"{type(message).__name__} is out of turn")

    def _on_call(self, peer: Peer, call: m.Call) -> None:
        if self._pause is None:
            answer = self._machine.on_call(call, self._now())
            if self._write_journal():
                return self._tell(peer, answer)
        assert self._pause is not None
        self._refuse(peer, self._pause)  # if the call did change something, asking again gets its outcome

    def _on_hello(self, peer: Peer, hello: m.Hello) -> None:
        if self._pause is not None:
            return self._refuse(peer, self._pause)
        welcome = self._machine.on_hello(hello, self._now())
        self._adopt(peer, welcome.client, self._lifelines)
        self._unsent.append((peer, encode(welcome)))

    def _on_heartbeat(self, peer: Peer, heartbeat: m.Heartbeat) -> None:
        self._adopt(peer, heartbeat.info.endpoint.token, self._unit_streams)
        try:
            reply = self._machine.on_heartbeat(heartbeat, self._now())
        except InvalidRequest:
            return self.drop(peer)
        if reply:
            self._unsent.append((peer, encode(reply)))

    def _refuse(self, peer: Peer, error: TransferQueueError) -> None:
        """The answer has no `seq`, which tells the client that the call's notices were not heeded."""
        self.send(peer, encode(m.Answer(failure=m.Error.of(error))))

    def _adopt(self, peer: Peer, owner: int | str, streams: dict[Any, Peer]) -> None:
        """Makes this the owner's stream, in place of any that it had."""
        old = streams.get(owner)
        if old is not None and old is not peer:
            del self._owner[old]  # so that its end does not count as its owner's
            self.drop(old)
        streams[owner] = peer
        self._owner[peer] = owner

    def on_close(self, peer: Peer) -> None:
        if self._mirror is not None:
            self._mirror.on_close(peer)
        owner = self._owner.pop(peer, None)
        if isinstance(owner, int):
            del self._lifelines[owner]
            self._machine.on_client_gone(owner, False, self._now())
        elif owner is not None:
            del self._unit_streams[owner]
            self._machine.on_unit_gone(owner, self._now())
        self._send_outputs()

    def on_tick(self) -> float:
        if self._mirror is None:
            return self._pass_time()
        patience = math.inf
        # While no reply can go out, nobody can answer one. So that time is not counted against units or clients.
        if not self._mirror.is_stalled:
            patience = self._pass_time()
        return min(patience, self._mirror.on_tick())

    def _pass_time(self) -> float:
        if self._pause is not None:
            self._send_outputs()
            return _FULL_DISK_POLL_SECONDS
        now = self._now()
        if now >= self._machine.wake_at:
            self._machine.on_time(now)
            self._send_outputs()
            if self._pause is None:
                if self._mirror is None or not self._mirror.is_uploading:
                    self._journal.compact_if_due()
                self._keep_folder(now)
        return max(0.0, self._machine.wake_at - now)

    def _keep_folder(self, now: float) -> None:
        """A cleaner of the temporary folder may remove the files that a restart would need."""
        if now < self._next_folder_check:
            return
        self._next_folder_check = now + _FOLDER_CHECK_SECONDS
        self._folder.touch()
        if self._journal.is_on_disk and (self._folder.path / ENDPOINT_FILE).exists():
            return
        if self._journal.state.unswept:  # a snapshot must wait for that
            return
        try:
            self._folder.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.path.mkdir(mode=0o700, exist_ok=True)
            self._folder.save(ENDPOINT_FILE, self.endpoint)
            self._journal.take_snapshot()
        except OSError as error:
            self._complain(f"the controller's journal has been removed, and can't be written again: {error}")

    def _write_journal(self) -> bool:
        """False while the disk is full."""
        outputs = self._machine.outputs
        if not outputs.entries and self._pause is None:
            return True
        entries = outputs.entries
        outputs.entries = []
        try:
            self._journal.append(entries)
        except OSError as error:
            if self._pause is None:
                self._pause = Paused(
                    f"it waits until it can write its journal in {self._folder.path}: {error.strerror}"
                )
                self._complain(f"the controller has paused; {self._pause}")
            return False
        if self._pause is not None:
            self._pause = None
            self._complain("the controller can write its journal again")
        return True

    def _complain(self, text: str) -> None:
        """Also on standard error, since the log is on the disk that is in trouble."""
        logging.getLogger("transfer_queue").warning(text)
        self.log.warning(text)

    def _send_outputs(self) -> None:
        """Nothing goes out before the journal has the changes that it tells of."""
        if not self._write_journal():
            return
        outputs = self._machine.outputs
        if self._unsent:
            for peer, answer in self._unsent:
                self._tell(peer, answer)
            self._unsent.clear()
        if outputs.pushes:
            for client, payload in outputs.pushes:
                self._push(client, payload)
            outputs.pushes.clear()
        if outputs.heartbeat_replies:
            for token, reply in outputs.heartbeat_replies:
                if token in self._unit_streams:
                    self._tell(self._unit_streams[token], encode(reply))
            outputs.heartbeat_replies.clear()

    def _push(self, client: int | None, payload: Payload) -> None:
        """On one client's lifeline, or with None, on all."""
        if client is None:
            for peer in self._lifelines.values():
                self._tell(peer, payload)
        elif client in self._lifelines:
            self._tell(self._lifelines[client], payload)

    def _describe(self) -> ControllerStatus:
        status = ControllerStatus(
            host=self.endpoint.host,
            port=self.endpoint.port,
            pid=os.getpid(),
            version=__version__,
            uptime=self._now() - self._started,
            clients=len(self._lifelines),
            parked=0,
            journal_bytes=self._journal.nbytes,
            refused=self.refused,
            metrics_endpoint=self.metrics_endpoint,
        )
        if self._seat is not None and self._mirror is not None:
            status.term = self._seat.term.number
            status.standby = self._mirror.standby
        return status


def _listen(
    interface: Interface, folder: StateFolder, seat: Seat | None, known: Endpoint | None
) -> tuple[socket.socket, Endpoint]:
    """Keeps the token that the folder has, and also the port unless the folder has come from another host."""
    token = secrets.token_hex(32)
    port = 0
    if known is not None:
        token = known.token
        if known.host == interface.host:
            port = known.stream

    listener = _listen_again(interface, port)
    port = listener.getsockname()[1]
    endpoint = Endpoint("controller", interface.host, port, port, token, os.getpid())
    folder.save(ENDPOINT_FILE, endpoint)
    if seat is not None:
        endpoint = seat.announce(endpoint)
    return listener, endpoint


def _listen_again(interface: Interface, port: int) -> socket.socket:
    deadline = time.monotonic() + _REBIND_SECONDS
    while True:
        try:
            return interface.listen(port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
            time.sleep(0.1)  # the last process, or a passing connection, still has the port
