"""Connects the controller's state machine to its sockets, its journal and the clock."""

import errno
import os
import secrets
import time
from typing import Any

import msgspec
import zmq

import transfer_queue
from transfer_queue.controller.journal import Journal
from transfer_queue.controller.machine import Controller, Output
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.errors import InvalidRequest
from transfer_queue.wire import messages as m
from transfer_queue.wire.home import Home
from transfer_queue.wire.info import Endpoint
from transfer_queue.wire.limits import MAX_CONTROLLER_MESSAGE
from transfer_queue.wire.reports import ControllerStatus
from transfer_queue.wire.server import Malformed, Peer, Server, decode, listen_tcp
from transfer_queue.wire.values import encode

_calls = msgspec.msgpack.Decoder(m.Call)
_lifeline_messages = msgspec.msgpack.Decoder(m.Hello | m.Call | m.Goodbye | m.Report)
_REBIND_SECONDS = 30.0


class ControllerServer(Server):
    """After a restart it takes the same ports and token, so that everyone finds it by trying again."""

    def __init__(self, host: str, settings: ControllerSettings, home: Home) -> None:
        self._home, self._journal = home, Journal(home, settings.replicas)
        # Wall time, for ages that outlive a restart, but never stepping.
        self._clock_offset = time.time() - time.monotonic()
        self._started = self._next_touch = self._now()
        self.metrics_endpoint: str | None = None
        self._lifelines: dict[int, Peer] = {}
        self._unit_streams: dict[str, Peer] = {}
        self._owner: dict[Peer, int | str] = {}
        self._machine = Controller(self._journal.store, settings, home.log, self._now())
        self._machine.reporter.describe_process, self._machine.reporter.read_log = self._describe, home.read_log

        known = home.load("endpoint", Endpoint) or Endpoint("controller", host, 0, 0, secrets.token_hex(32), 0)
        stream_port = self._bind(known)
        self.endpoint = msgspec.structs.replace(known, port=self.port, stream=stream_port, pid=os.getpid())
        home.save("endpoint", self.endpoint)
        rows = sum(partition.rows for partition in self._journal.store.partitions.values())
        how = f"restarted with {rows:,} rows" if self._journal.recovered else "started"
        self.log.info("%r %s, pid %d", self.endpoint, how, os.getpid())

    def _bind(self, at: Endpoint) -> int:
        deadline = time.monotonic() + _REBIND_SECONDS
        while True:
            try:
                listener = listen_tcp(at.host, at.stream)
                super().__init__(at.host, at.port, at.token, [listener], MAX_CONTROLLER_MESSAGE, self._home.log)
                return int(listener.getsockname()[1])
            except (OSError, zmq.ZMQError) as error:
                listener = None
                if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)  # the last process, or a passing connection, still has the port

    def stop(self) -> None:
        super().stop()
        self._journal.close()

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    def on_request(self, route: bytes, header: bytes) -> None:
        try:
            call = decode(_calls, header)
        except Malformed as error:
            self.reply(route, encode(m.Answer(failure=m.Failure.of(InvalidRequest(f"malformed request: {error}")))))
            raise
        answer = self._machine.on_call(call, self._now())
        output = self._write_journal()
        self.reply(route, answer)
        self._dispatch(output)

    def on_message(self, peer: Peer, payload: bytes) -> None:
        message, owner, answer = decode(_lifeline_messages, payload), self._owner.get(peer), None
        match message:
            case m.Hello() if owner is None:
                welcome = self._machine.on_hello(message, self._now())
                self._adopt(peer, welcome.client, self._lifelines)
                answer = encode(welcome)
            case m.Call() if owner in (None, message.client):
                answer = self._machine.on_call(message, self._now())
            case m.Goodbye() if isinstance(owner, int):
                del self._owner[peer], self._lifelines[owner]
                self._machine.on_client_gone(owner, True, self._now())
            case m.Report() if owner in (None, message.info.endpoint.token):
                self._adopt(peer, message.info.endpoint.token, self._unit_streams)
                try:
                    orders = self._machine.on_report(message, self._now())
                except InvalidRequest:
                    return self.drop(peer)
                answer = encode(orders) if orders else None
            case _:
                raise Malformed(f"{type(message).__name__} is out of turn")
        output = self._write_journal()
        if answer:
            self.send(peer, answer)
        self._dispatch(output)

    def _adopt(self, peer: Peer, owner: int | str, streams: dict[Any, Peer]) -> None:
        old = streams.get(owner)
        if old is not None and old is not peer:
            del self._owner[old]
            self.drop(old)
        streams[owner], self._owner[peer] = peer, owner

    def on_close(self, peer: Peer) -> None:
        owner = self._owner.pop(peer, None)
        if isinstance(owner, int):
            del self._lifelines[owner]
            self._machine.on_client_gone(owner, False, self._now())
        elif owner is not None:
            del self._unit_streams[owner]
            self._machine.on_unit_gone(owner, self._now())
        self._dispatch(self._write_journal())

    def on_tick(self) -> float:
        now = self._now()
        if now < (wake_at := self._machine.wake_at):
            return wake_at - now
        self._machine.on_time(now)
        self._dispatch(self._write_journal())
        self._journal.compact_if_due()
        if now > self._next_touch:
            self._next_touch = now + 60
            self._home.touch()
        return self._machine.wake_at - now

    def _write_journal(self) -> Output | None:
        output = self._machine.output
        if output.entries:
            self._journal.append(output.entries)
            output.entries = []
        if not (output.pushes or output.orders):
            return None
        self._machine.output = Output()
        return output

    def _dispatch(self, output: Output | None) -> None:
        if output is None:
            return
        for client, payload in output.pushes:
            for peer in self._lifelines.values() if client is None else filter(None, [self._lifelines.get(client)]):
                self.send(peer, payload)
        for token, orders in output.orders:
            if token in self._unit_streams:
                self.send(self._unit_streams[token], encode(orders))

    def _describe(self) -> ControllerStatus:
        return ControllerStatus(
            host=self.endpoint.host,
            port=self.port,
            pid=os.getpid(),
            version=transfer_queue.__version__,
            uptime=self._now() - self._started,
            clients=len(self._lifelines),
            parked=0,
            journal_bytes=self._journal.nbytes,
            refused=self.refused,
            metrics_endpoint=self.metrics_endpoint,
        )
