"""The client's end of ZMQ, by which bulk goes to and from a unit on another host."""

import contextlib
import os

import zmq

from transfer_queue.net.stream import PROTOCOL, SLICE, Check
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.runtime.workers import CORES

Dealer = zmq.Socket[bytes]

_IO_THREADS = max(1, min(8, CORES // 2))
_MOST_SOCKETS = 1 << 15

# The file descriptors that must be free for ZMQ to open a socket, and to start its threads.
_DESCRIPTORS_FOR_A_SOCKET = 2
_DESCRIPTORS_TO_START = 12 + 2 * _IO_THREADS


class _Context(zmq.Context[Dealer]):
    """A subclass has its own `instance()`, apart from the program's. pyzmq makes a new one after a fork."""

    _instance = None
    has_started = False


def open_dealer(endpoint: Endpoint) -> Dealer:
    """Returns a socket that connects to the unit in the background. Raises OSError if this process can't open one."""
    try:
        _require_descriptors(_DESCRIPTORS_FOR_A_SOCKET)
        context = _Context.instance(io_threads=_IO_THREADS)
        if not context.has_started:
            # The first socket starts threads, and so does the first frame that is not copied. Both happen now, while
            # there are known to be enough descriptors.
            _require_descriptors(_DESCRIPTORS_TO_START)
            context.max_sockets = _MOST_SOCKETS
            zmq.Frame(b"start", copy=False, copy_threshold=0)
        dealer = context.socket(zmq.DEALER)
    except zmq.ZMQError as error:
        raise OSError(error.errno, error.strerror) from error
    context.has_started = True
    dealer.linger = 0
    dealer.rcvtimeo = int(SLICE * 1000)
    dealer.plain_username = PROTOCOL
    dealer.plain_password = endpoint.token.encode()
    dealer.ipv6 = ":" in endpoint.host
    dealer.connect(f"tcp://{endpoint.address}")
    return dealer


def _require_descriptors(count: int) -> None:
    """Raises OSError if fewer are free. ZMQ itself would retry in silence, or abort the process."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def receive_frame(dealer: Dealer, check: Check) -> bytes:
    """Waits for the next frame, until `check` raises."""
    while True:
        try:
            return dealer.recv()
        except zmq.Again:
            check()
