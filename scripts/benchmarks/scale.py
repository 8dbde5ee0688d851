"""Many clients, the controller's limit, and a link between two hosts (`scripts/testnet --rate` shapes it)."""

import multiprocessing
import os
import shlex
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import torch
from harness import main, timed
from tensordict import TensorDict

import transfer_queue as tq
from transfer_queue.cluster.standalone import Standalone

Results = Iterator[tuple[Any, ...]]
fork = multiprocessing.get_context("fork")
torch.set_num_threads(1)  # OpenMP does not survive a fork
SMALL, BULK = TensorDict({"x": torch.rand(1, 256)}, [1]), TensorDict({"x": torch.rand(1024, 40_960)}, [1024])


def in_background(work: Callable[[], object], processes: int = 1) -> list[Any]:
    started = [fork.Process(target=work, daemon=True) for _ in range(processes)]
    for process in started:
        process.start()
    return started


def cycle(client: Any, batch: TensorDict, seconds: float) -> list[float]:
    """Puts, gets and clears for a while. Returns how long each call took."""
    times, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        metas: list[Any] = []
        times.append(timed(lambda m=metas: m.append(client.put(batch, partition_id="p"))))
        times.append(timed(lambda m=metas: client.get_data(m[0])))
        times.append(timed(lambda m=metas: client.clear_samples(m[0])))
    return times


def crowd() -> Results:
    with Standalone() as store:
        client = tq.TransferQueueClient("small", store.info)

        def connect_many() -> None:
            clients = [tq.TransferQueueClient(f"idle-{n}", store.info) for n in range(250)]
            for idle in clients:
                idle.get_data(idle.put(SMALL, partition_id="idle"))
            threading.Event().wait(300)

        for label in ("alone", "with 2,000 clients connected"):
            cycle(client, BULK, 1)
            yield f"small calls {label}: median", statistics.median(cycle(client, SMALL, 2))
            (bulk,) = in_background(lambda: cycle(client, BULK, 7))
            time.sleep(1)
            yield f"small calls {label}, beside bulk: p99", float(np.quantile(cycle(client, SMALL, 5), 0.99))
            bulk.join()
            if label == "alone":
                in_background(connect_many, 8)
                while "idle" not in client.get_partition_list() or store.admin.partition("idle").rows < 2000:
                    time.sleep(0.2)


def controller_limit() -> Results:
    """The clients share its cores here, so the figure is requests for each second of the controller's CPU."""
    with Standalone() as store:
        client, controller = tq.TransferQueueClient("busy", store.info), psutil.Process(store.endpoint.pid)
        cpu, requests = sum(controller.cpu_times()[:2]), store.admin.status().counters["requests"]
        for process in in_background(lambda: cycle(client, SMALL, 5), 8):
            process.join()
        requests = store.admin.status().counters["requests"] - requests
        yield "one-row puts, gets and clears by 8 clients", requests / 5, "calls/s"
        yield "the same, for a whole core", requests / (sum(controller.cpu_times()[:2]) - cpu), "calls/s"


SINK = """
import socket, sys
server = socket.create_server((sys.argv[1], 0)); print(server.getsockname()[1], flush=True)
connection, buffer = server.accept()[0], bytearray(int(sys.argv[2]))
while connection.recv_into(buffer, 0, socket.MSG_WAITALL): connection.send(b".")
"""


def link() -> Results:
    import socket

    here, there, on_b = os.environ["TESTNET_A"], os.environ["TESTNET_B"], shlex.split(os.environ["TESTNET_ON_B"])
    data = BULK["x"].numpy()
    gigabits = data.nbytes * 8 / 1e9
    with Standalone({"backend": {"SimpleStorage": {"num_data_storage_units": 8}}}, here, [(there, on_b)]) as store:
        times = cycle(tq.TransferQueueClient("far", store.info), BULK, 8)[3:]
        yield "160 MiB to another host: put", gigabits / statistics.median(times[0::3]), "Gb/s"
        yield "160 MiB to another host: get", gigabits / statistics.median(times[1::3]), "Gb/s"
    with (
        subprocess.Popen([*on_b, sys.executable, "-c", SINK, there, str(data.nbytes)], stdout=subprocess.PIPE) as sink,
        socket.create_connection((there, int(sink.stdout.readline()))) as connection,
    ):
        seconds = [timed(lambda: (connection.sendall(data), connection.recv(1))) for _ in range(5)]
        yield "160 MiB to another host: one raw TCP stream", gigabits / statistics.median(seconds), "Gb/s"


if __name__ == "__main__":
    main([], [crowd, controller_limit, link])
