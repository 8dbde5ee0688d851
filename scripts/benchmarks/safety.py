"""What the second copy and the journal's copy cost, on a Ray cluster of two hosts. The caller is beside the controller.

scripts/testnet .venv/bin/python scripts/benchmarks/safety.py
"""

import asyncio
import itertools
import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from harness import main, median, timed
from tensordict import TensorDict

import transfer_queue as tq

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.hosts import RayCluster

Results = Iterator[tuple[Any, ...]]
ROW = TensorDict({"x": torch.arange(128)[None]}, [1])
ONE_COPY = {"backend": {"SimpleStorage": {"replicas": 1}}}
NO_STANDBY = {"controller": {"standby": False}}
SETTINGS = {
    "neither": ONE_COPY | NO_STANDBY,
    "the journal's copy": ONE_COPY,
    "the second copy": NO_STANDBY,
    "both": {},
}


def small_calls() -> Results:
    client = tq.get_client()
    keys = map(str, itertools.count())

    async def put_many() -> None:
        await asyncio.gather(*(tq.async_kv_batch_put([next(keys)], "small", ROW) for _ in range(128)))

    yield "a put of one 1 KiB row", median(lambda: tq.kv_batch_put([next(keys)], "small", ROW), 1000)
    yield "a get of it", median(lambda: tq.kv_batch_get("0", "small"), 1000)
    yield "a take of one row", median(lambda: client.get_meta(["x"], 1, "small", task_name="t"), 1000)
    yield "128 such async puts at once", median(lambda: asyncio.run(put_many()), 20)


def large_puts() -> Results:
    client = tq.get_client()
    for mebibytes in (1, 160):
        batch = TensorDict({"x": torch.rand(1024, mebibytes * 256)}, [1024])
        seconds = []
        for _ in range(12):
            seconds.append(timed(lambda batch=batch: client.put(batch, partition_id="large")))
            client.clear_partition("large")
            time.sleep(0.05)
        yield f"a put of {mebibytes} MiB", statistics.median(seconds[3:])


def costs() -> Results:
    with RayCluster() as cluster:
        cluster.start()
        os.environ.update(RAY_AUTH_MODE="disabled", RAY_TMPDIR=str(cluster.folder), TQCTL_HOME=str(cluster.folder))
        import ray  # It reads those variables as it loads.

        ray.init(cluster.address, _node_ip_address=cluster.a.address, log_to_driver=False)
        for label, settings in SETTINGS.items():
            tq.init(settings)
            admin = tq.Admin.of(tq.get_client().connection)
            while "controller" not in settings and admin.status().controller.standby is None:
                time.sleep(0.1)
            time.sleep(2)  # Ray starts idle workers after the actors.
            for name, seconds in itertools.chain(small_calls(), large_puts()):
                yield f"with {label}: {name}", seconds
            tq.close()
        ray.shutdown()


if __name__ == "__main__":
    main([], [costs])
