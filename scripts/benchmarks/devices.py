"""2 GiB between the store and the CPU's memory, and a GPU's if there is one. It needs no Ray."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from harness import main
from tensordict import TensorDict

import transfer_queue as tq
from transfer_queue.cluster.standalone import Standalone


def round_trips(device: str) -> Iterator[tuple[Any, ...]]:
    def now() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    data, puts, gets = torch.rand(1024, 1 << 19, device=device), [], []
    with Standalone({"backend": {"SimpleStorage": {"num_data_storage_units": 8}}}) as store:
        client = tq.TransferQueueClient("bench", store.info)
        for _ in range(5):
            started = now()
            meta = client.put(TensorDict({"x": data}, [1024]), partition_id="p")
            stored = now()
            got = client.get_data(meta, device=device)["x"]
            puts.append(stored - started)
            gets.append(now() - stored)
            assert got.device.type == device and torch.equal(got, data)
            del got
            client.clear_partition("p")
            data.add_(1)
    yield f"2 GiB from {device}: put", data.nbytes / 1e9 / statistics.median(puts[1:]), "GB/s"
    yield f"2 GiB to {device}: get", data.nbytes / 1e9 / statistics.median(gets[1:]), "GB/s"


def cpu() -> Iterator[tuple[Any, ...]]:
    return round_trips("cpu")


def cuda() -> Iterator[tuple[Any, ...]]:
    return round_trips("cuda")


if __name__ == "__main__":
    main([], [cpu, cuda] if torch.cuda.is_available() else [cpu])
