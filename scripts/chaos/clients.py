"""The clients. One process on each host imports torch, and forks a client for each line of its input."""

import contextlib
import os
import random
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from tensordict import TensorDict

import transfer_queue as tq
from scripts.chaos.history import EXTRA, FIELDS, GARBAGE, PAYLOAD, TAG, TIMEOUT, TWIN, Call, Recorder

TABLE, STREAM, TASK = "table", "stream", "train"
KEYS = 200
SPANNING_LENGTH = 300_000  # two such cells fill more than an extent


def cell(stamp: int, row: int, field: str, length: int) -> npt.NDArray[np.int64]:
    """Every value depends on who wrote it and where, so a cell can be checked by itself."""
    values = np.arange(length) * (2 * length + 1) + hash((stamp, row, FIELDS.index(field)))
    values[0] = stamp
    return values


def as_batch(stamps: Sequence[int], rows: Sequence[int], fields: Sequence[str], length: int) -> TensorDict:
    columns = {
        field: np.stack(
            [cell(stamp, row, field, length if field == PAYLOAD else 8) for stamp, row in zip(stamps, rows)]
        )
        for field in fields
    }
    return TensorDict({field: torch.from_numpy(column) for field, column in columns.items()}, [len(rows)])


def stamps_in(batch: TensorDict, rows: Sequence[int]) -> dict[str, list[int | None]]:
    def stamp_of(values: npt.NDArray[np.int64], row: int, field: str) -> int:
        intact = len(values) > 1 and np.array_equal(values, cell(int(values[0]), row, field, len(values)))
        return int(values[0]) if intact else GARBAGE

    seen: dict[str, list[int | None]] = {}
    for field, column in batch.items():
        cells = np.split(column.values().numpy(), column.offsets().numpy()[1:-1])
        seen[field] = [stamp_of(values, row, field) for values, row in zip(cells, rows, strict=True)]
    return seen


def keys_of(rows: Sequence[int]) -> list[str]:
    return [f"k{row:03}" for row in rows]


class Client:
    def __init__(self, history: Recorder, seed: str) -> None:
        self.history, self.random = history, random.Random(seed)
        tq.init()
        self.client = tq.get_client()

    # Roles: one step of each

    def writer(self) -> None:
        self.random.choices([self.overwrite, self.add_field, self.append], [5, 2, 3])[0]()

    def reader(self) -> None:
        if self.random.random() < 0.85:
            self.get(self.some_rows())
        else:
            self.list_tags(self.some_rows()[0] // 10)

    def consumer(self) -> None:
        self.consume(self.random.randint(1, 12), hold=self.random.uniform(0, 0.1), fail=self.random.random() < 0.1)

    def clearer(self) -> None:
        with self.history.call("clear", self.some_rows()[:2], [*FIELDS, TAG]) as call:
            tq.kv_clear(keys_of(call.rows), TABLE)
        time.sleep(0.15)

    def audit(self) -> None:
        """Once the others have finished: drains the stream, and reads every row there is."""
        self.client.seal(STREAM)
        while self.consume(256).succeeded:
            pass
        for row in range(KEYS):
            self.get([row])
        for decade in range(KEYS // 10):
            self.list_tags(decade)
        for meta in (listed := self.client.get_meta([PAYLOAD, TWIN], 1, STREAM, "force_fetch")).chunk(
            listed.size // 256 + 1
        ):
            if not self.read_stream(meta).succeeded:
                for position in range(meta.size):
                    self.read_stream(meta.select_samples([position]))

    # Calls

    def some_rows(self) -> list[int]:
        """A few keys are fought over, and most keep a value through several faults."""
        return list({int(KEYS * self.random.random() ** 4) for _ in range(self.random.randint(1, 4))})

    def overwrite(self) -> None:
        length = SPANNING_LENGTH if self.random.random() < 0.06 else self.random.randint(2, 4000)
        with self.history.call("put", rows := self.some_rows(), [PAYLOAD, TWIN, TAG]) as call:
            batch = as_batch([call.stamp] * len(rows), rows, [PAYLOAD, TWIN], length)
            tq.kv_batch_put(keys_of(rows), TABLE, batch, [{"stamp": call.stamp}] * len(rows))

    def add_field(self) -> None:
        with self.history.call("put", rows := self.some_rows(), [EXTRA]) as call:
            tq.kv_batch_put(keys_of(rows), TABLE, as_batch([call.stamp] * len(rows), rows, [EXTRA], 0))

    def get(self, rows: list[int]) -> None:
        with self.history.call("get", rows, FIELDS) as call:
            call.seen = stamps_in(tq.kv_batch_get(keys_of(rows), TABLE), rows)

    def list_tags(self, decade: int) -> None:
        with self.history.call("list", range(10 * decade, 10 * decade + 10), [TAG]) as call:
            tags = tq.kv_list(TABLE, prefix=f"k{decade:02}").get(TABLE, {})
            call.seen = {TAG: [tags.get(key, {}).get("stamp") for key in keys_of(call.rows)]}

    def append(self) -> None:
        """The rows have no key, so a put that took effect twice would show."""
        count = self.random.randint(1, 6)
        with self.history.call("append", [-1] * count) as call:
            batch = as_batch(range(call.stamp, call.stamp + count), [0] * count, [PAYLOAD, TWIN], 64)
            call.rows = self.client.put(batch, partition_id=STREAM).global_indexes

    def consume(self, count: int, hold: float = 0, fail: bool = False) -> Call:
        with contextlib.suppress(ArithmeticError), contextlib.ExitStack() as lease:
            with self.history.call("take") as take:
                batch, meta = lease.enter_context(
                    self.client.consume([PAYLOAD, TWIN], count, STREAM, TASK, max_attempts=1000)
                )
                take.rows, take.seen = meta.global_indexes, stamps_in(batch, [0] * meta.size)
            if take.succeeded:
                time.sleep(hold)
                if fail:
                    raise ArithmeticError("the consumer's own work failed")
                with self.history.call("acknowledge", take.rows):
                    lease.close()
        return take

    def read_stream(self, meta: tq.BatchMeta) -> Call:
        with self.history.call("audit", meta.global_indexes) as call:
            call.seen = stamps_in(self.client.get_data(meta), [0] * meta.size)
        return call


def live(folder: Path, worker: str, life: int, seed: str, pause: float) -> None:
    client, role = Client(Recorder(folder, worker, life), f"{seed} {life}"), worker.partition("-")[0]
    assert client.client.connection.open(None)[1] == TIMEOUT
    if role == "auditor":
        client.audit()
    while not (folder / "finish").exists():
        getattr(client, role)()
        time.sleep(client.random.uniform(0, 2 * pause))
    tq.close()
    (folder / f"{worker}.finished").touch()


def serve(folder: Path, seed: str, pause: float) -> None:
    warnings.filterwarnings("ignore", ".*left out of the result")
    torch.set_num_threads(1)
    children = []  # never reaped, so that their ids stay theirs
    try:
        for worker, life in map(str.split, sys.stdin):
            if (pid := os.fork()) == 0:
                try:
                    live(folder, worker, int(life), seed, pause)
                except BaseException:  # noqa: BLE001 - it must not return into its parent's loop
                    (folder / f"{worker}.crash").write_text(traceback.format_exc())
                os._exit(0)
            children.append(pid)
            print(pid, flush=True)
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
