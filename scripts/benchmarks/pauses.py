"""How long small calls wait while the controller does something long, in a store of many keyed, tagged rows.

    scripts/testnet .venv/bin/python scripts/benchmarks/pauses.py --rows 1000000

Another process makes one-row puts, gets and clears in the same partition, without a break, and times each. An operation
that leaves the rows in place is repeated for `--seconds`. The table gives how long it took each time.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from harness import timed
from tensordict import TensorDict

import transfer_queue as tq
from transfer_queue.cluster.discovery import Record
from transfer_queue.cluster.standalone import Standalone

PARTITION = "train"
TIMEOUT = 3600.0
STATUSES = ("running", "finished", "failed", "scored")
ONE_ROW = TensorDict({"x": torch.zeros(1, 4)}, [1])


class Operation(NamedTuple):
    name: str
    action: Callable[[], object]
    removes_rows: bool = False


def key_of(row: int) -> str:
    return f"prompt-{row // 8:08}_{row % 8}"


def tag_of(row: int) -> dict[str, Any]:
    return {"uid": f"prompt-{row // 8:08}", "status": STATUSES[row % 4], "version": row % 100, "reward": row / 7}


def probe(pipe: Any) -> None:
    """Between each two messages on the pipe, times small calls. It sends back the times."""
    torch.set_num_threads(1)
    tq.init()
    numbers = itertools.count()
    while pipe.recv():
        seconds = []
        while not seconds or not pipe.poll():
            key = f"probe-{next(numbers)}"
            seconds.append(timed(lambda key=key: tq.kv_batch_put([key], PARTITION, ONE_ROW, [{"status": "probe"}])))
            seconds.append(timed(lambda key=key: get_unless_cleared(key)))
            seconds.append(timed(lambda key=key: tq.kv_clear(key, PARTITION)))
        pipe.recv()
        pipe.send(seconds)


def get_unless_cleared(key: str) -> None:
    try:
        tq.kv_batch_get(key, PARTITION)
    except tq.StorageKeyNotFoundError:  # The operation has cleared the partition.
        return


class Bench:
    def __init__(self, store: Standalone, rows: int, rows_in_a_put: int, folder: str) -> None:
        self.store = store
        self.client = tq.get_client()
        self.rows = rows
        self._rows_in_a_put = rows_in_a_put
        self._folder = folder
        self._numbers = itertools.count()

    def fill(self) -> None:
        for first in range(0, self.rows, self._rows_in_a_put):
            rows = range(first, min(first + self._rows_in_a_put, self.rows))
            fields = TensorDict({"x": torch.zeros(len(rows), 4), "reward": torch.zeros(len(rows))}, [len(rows)])
            tq.kv_batch_put(list(map(key_of, rows)), PARTITION, fields, list(map(tag_of, rows)))

    def operations(self) -> Iterator[Operation]:
        admin = self.store.admin
        client = self.client
        yield Operation("nothing", lambda: time.sleep(1))
        yield Operation("a snapshot", self._await_snapshot)
        yield Operation("kv_list", lambda: tq.kv_list(PARTITION))
        yield Operation("kv_list, the same where", lambda: tq.kv_list(PARTITION, where={"version": 7}))
        yield Operation("kv_list, a new where", lambda: tq.kv_list(PARTITION, where=self._new_where()))
        yield Operation("kv_list, a new where with in", lambda: tq.kv_list(PARTITION, where=self._new_where_with_in()))
        yield Operation("force_fetch, a new where", lambda: self._take("", mode="force_fetch", where=self._new_where()))
        yield Operation("a new task's first take", lambda: self._take(f"task-{next(self._numbers) % 8}"))
        yield Operation("a take with a new where", self._take_the_last)
        yield Operation("reset_consumption", lambda: client.reset_consumption(PARTITION))
        yield Operation("get_consumption_status", lambda: client.get_consumption_status("task-0", PARTITION))
        yield Operation("status and metrics", lambda: (admin.status(), admin.partitions(), time.sleep(0.05)))
        yield Operation("inspect partition", lambda: admin.partition(PARTITION))
        yield Operation("why", admin.why)
        yield Operation("a checkpoint's save", lambda: admin.save_checkpoint(self._folder))
        yield Operation("kv_clear of 3/4, by where", self._clear_by_where, removes_rows=True)
        yield Operation("kv_clear of all, by keys", self._clear_by_keys, removes_rows=True)
        yield Operation("clear_partition", lambda: client.clear_partition(PARTITION), removes_rows=True)
        yield Operation("a TTL for all", self._expire, removes_rows=True)

    def _new_where(self) -> dict[str, Any]:
        return {"version": 7, "reward": {">": -next(self._numbers)}}

    def _new_where_with_in(self) -> dict[str, Any]:
        first = next(self._numbers)
        return {"uid": {"in": [tag_of(8 * number)["uid"] for number in range(first, first + 1000)]}}

    def _take(self, task: str, **options: Any) -> None:
        self.client.get_meta(["reward"], 1, PARTITION, task_name=task, **options)

    def _take_the_last(self) -> None:
        """The take must read every tag to find its row."""
        self._take("picky", where={"reward": {">=": (self.rows - 100) / 7 - next(self._numbers)}})

    def _await_snapshot(self) -> None:
        """The small calls themselves fill the journal."""
        snapshot = self.store.folder("controller") / "snapshot"
        written = snapshot.stat().st_mtime_ns
        while snapshot.stat().st_mtime_ns == written:
            time.sleep(0.05)

    def _clear_by_where(self) -> None:
        tq.kv_clear(partition_id=PARTITION, where={"status": {"in": STATUSES[1:]}})

    def _clear_by_keys(self) -> None:
        tq.kv_clear(list(map(key_of, range(self.rows))), PARTITION)

    def _expire(self) -> None:
        self.client.configure_partition(PARTITION, ttl=1)
        while self.store.admin.status().bytes > 1000:
            time.sleep(0.1)


class Timer:
    """Runs operations beside the process that makes small calls, and prints a line for each."""

    def __init__(self) -> None:
        self._pipe, probes_end = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=probe, args=[probes_end], daemon=True).start()
        self.all_seconds: list[float] = []
        self._beside(lambda: None, 0)  # It has started once it answers.
        print(f"{'beside':<34}{'took, ms':>12}{'small calls':>13}{'99.9%, ms':>11}{'longest, ms':>13}")

    def measure(self, name: str, action: Callable[[], object], seconds: float, afterwards: float = 0) -> None:
        took, waits = self._beside(action, seconds, afterwards)
        self.all_seconds += waits
        print_line(name, f"{statistics.median(took) * 1e3:,.1f}", waits)

    def close(self) -> None:
        self._pipe.send(False)

    def _beside(self, action: Callable[[], object], seconds: float, afterwards: float = 0) -> tuple[Any, Any]:
        self._pipe.send(True)
        end = time.monotonic() + seconds
        took = [timed(action)]
        while time.monotonic() < end:
            took.append(timed(action))
        time.sleep(afterwards)
        self._pipe.send(None)
        return took, self._pipe.recv()


def print_line(name: str, took: str, waits: list[float]) -> None:
    figures = f"{len(waits):>13,}{np.quantile(waits, 0.999) * 1e3:>11.1f}{max(waits) * 1e3:>13.1f}"
    print(f"{name:<34}{took:>12}{figures}", flush=True)


class MemoryWatch(threading.Thread):
    """Notes the most memory that the controller and its children have together. A shared page counts once."""

    def __init__(self, store: Standalone) -> None:
        super().__init__(daemon=True)
        self._store = store
        self.most = 0

    def now(self) -> int:
        return int(psutil.Process(self._store.processes["controller"].pid).memory_info().rss)

    def run(self) -> None:
        while True:
            time.sleep(0.25)
            try:
                children = psutil.Process(self._store.processes["controller"].pid).children()
                self.most = max(self.most, self.now() + sum(child.memory_full_info().uss for child in children))
            except (psutil.Error, KeyError):  # A child has ended, or the controller is being restarted.
                continue


def restart(store: Standalone) -> None:
    store.kill("controller")
    store.start("controller")
    store.admin.status()


def run(bench: Bench, only: list[str], seconds: float) -> None:
    memory = MemoryWatch(bench.store)
    memory.start()
    timer = Timer()
    timer.measure("filling the store", bench.fill, 0)
    when_full = memory.now()
    restart_seconds = None
    for operation in bench.operations():
        if only and not any(word in operation.name for word in only):
            continue
        if not operation.removes_rows:
            timer.measure(operation.name, operation.action, seconds)
            continue
        if restart_seconds is None:
            restart_seconds = timed(lambda: restart(bench.store))
        else:
            bench.client.clear_partition(PARTITION)
            bench.fill()
        timer.measure(operation.name, operation.action, 0, afterwards=seconds)  # The slots are compacted afterwards.
    timer.close()
    print_line("all", "", timer.all_seconds)
    print(f"the controller's memory: {when_full >> 20:,} MiB; with its children, at most {memory.most >> 20:,} MiB")
    if restart_seconds is not None:
        print(f"from its kill to its first answer: {restart_seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help="run only the operations whose names have one of these words")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rows-in-a-put", type=int, default=1000, help="with 1, each row has an extent of its own")
    parser.add_argument("--seconds", type=float, default=5.0, help="for each operation")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    settings = {"controller": {"max_memory": "1 TiB"}, "client": {"timeout": TIMEOUT}}
    with Standalone(settings) as store, tempfile.TemporaryDirectory() as folder:
        os.environ["TQCTL_HOME"] = folder  # The record that `init` finds the store by is then this program's own.
        Record(store.config["name"], store.endpoint, ray_address="").save()
        tq.init()
        bench = Bench(store, arguments.rows, arguments.rows_in_a_put, f"{folder}/checkpoint")
        run(bench, arguments.only, arguments.seconds)


if __name__ == "__main__":
    main()
