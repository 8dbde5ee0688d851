"""The small HTTP server behind `metrics`. It has one page.

Anyone may connect to it, so a connection costs no thread and is soon closed.
"""

import selectors
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

_MOST_CONNECTIONS = 128  # Each uses one of the controller's file descriptors.
_MOST_REQUEST_BYTES = 8192
_CONNECTION_SECONDS = 5.0
_POLL_SECONDS = 0.25
_PAUSE_AFTER_FAILED_ACCEPT = 0.01


@dataclass
class _Scrape:
    """One connection. It reads a request, then sends `unsent`, and is closed at its deadline if it takes longer."""

    deadline: float
    request: bytes = b""
    unsent: bytes = b""


def response(status: str, content_type: str, body: bytes) -> bytes:
    head = f"HTTP/1.0 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


class ScrapeServer:
    """Answers every GET, whatever its path, with what `respond` returns."""

    def __init__(self, listener: socket.socket, respond: Callable[[], bytes]) -> None:
        self._listener = listener
        self._respond = respond
        self._scrapes: dict[socket.socket, _Scrape] = {}  # oldest first
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def serve_until(self, should_stop: Callable[[], bool]) -> None:
        try:
            while not should_stop():
                self._serve_once()
        finally:
            for connection in list(self._scrapes):
                self._close(connection)
            self._selector.close()
            self._listener.close()

    def _serve_once(self) -> None:
        # The time is read first, so that no connection is closed because answering another took long.
        now = time.monotonic()
        for key, _ in self._selector.select(_POLL_SECONDS):
            if key.fileobj is self._listener:
                self._accept()
            elif isinstance(key.fileobj, socket.socket) and key.fileobj in self._scrapes:
                self._advance(key.fileobj)
        for connection, scrape in list(self._scrapes.items()):
            if scrape.deadline < now:
                self._close(connection)

    def _accept(self) -> None:
        if len(self._scrapes) >= _MOST_CONNECTIONS:
            oldest = next(iter(self._scrapes))
            self._close(oldest)
        try:
            connection, _ = self._listener.accept()
        except OSError:  # The caller has gone, or descriptors have run out.
            time.sleep(_PAUSE_AFTER_FAILED_ACCEPT)
            return
        connection.setblocking(False)
        self._scrapes[connection] = _Scrape(time.monotonic() + _CONNECTION_SECONDS)
        self._selector.register(connection, selectors.EVENT_READ)

    def _advance(self, connection: socket.socket) -> None:
        scrape = self._scrapes[connection]
        try:
            if scrape.unsent:
                self._write(connection, scrape)
            else:
                self._read(connection, scrape)
        except BlockingIOError:
            pass
        except OSError:
            self._close(connection)

    def _read(self, connection: socket.socket, scrape: _Scrape) -> None:
        received = connection.recv(_MOST_REQUEST_BYTES - len(scrape.request))
        scrape.request += received
        if b"\r\n\r\n" in scrape.request:
            if scrape.request.startswith(b"GET "):
                scrape.unsent = self._respond()
            else:
                scrape.unsent = response("405 Method Not Allowed", "text/plain", b"")
            scrape.deadline = time.monotonic() + _CONNECTION_SECONDS
            self._selector.modify(connection, selectors.EVENT_WRITE)
        elif not received or len(scrape.request) == _MOST_REQUEST_BYTES:
            self._close(connection)

    def _write(self, connection: socket.socket, scrape: _Scrape) -> None:
        sent = connection.send(scrape.unsent)
        scrape.unsent = scrape.unsent[sent:]
        if not scrape.unsent:
            self._close(connection)

    def _close(self, connection: socket.socket) -> None:
        del self._scrapes[connection]
        self._selector.unregister(connection)
        connection.close()
