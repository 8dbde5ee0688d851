"""The clients that make one blocking call at a time."""

import contextlib
import time

import transfer_queue as tq
from scripts.chaos.checkpoint_workers import save_and_copy
from scripts.chaos.history import EXTRA, FIELDS, PAYLOAD, TAG, TWIN, Call
from scripts.chaos.rows import (
    ALL_ROWS,
    LARGE_LENGTH,
    LEASING_TASK,
    SHARED_ROWS,
    STREAM,
    TABLE,
    TAKING_TASK,
    keys_of,
    stream_batch,
    stream_stamps,
    table_batch,
    table_stamps,
)
from scripts.chaos.worker import Worker

_AUDIT_BATCH = 256


class WorkFailed(Exception):
    """A consumer's own work failed while it held a lease."""


class BlockingWorker(Worker):
    def run(self) -> None:
        while self.is_wanted():
            self.step()
            time.sleep(self.rest_seconds())

    def step(self) -> None:
        raise NotImplementedError

    def overwrite(self, rows: list[int], length: int) -> None:
        with self.history.call("put", rows, [PAYLOAD, TWIN, TAG]) as call:
            batch = table_batch(call.stamp, rows, [PAYLOAD, TWIN], length)
            tq.kv_batch_put(keys_of(rows), TABLE, batch, [{"stamp": call.stamp}] * len(rows))

    def add_field(self, rows: list[int]) -> None:
        with self.history.call("put", rows, [EXTRA]) as call:
            tq.kv_batch_put(keys_of(rows), TABLE, table_batch(call.stamp, rows, [EXTRA]))

    def get(self, rows: list[int]) -> None:
        with self.history.call("get", rows, FIELDS) as call:
            call.seen = table_stamps(tq.kv_batch_get(keys_of(rows), TABLE), rows)

    def list_tags(self, decade: int) -> None:
        rows = range(10 * decade, 10 * decade + 10)
        with self.history.call("list", rows, [TAG]) as call:
            tags = tq.kv_list(TABLE, prefix=f"k{decade:02}").get(TABLE, {})
            call.seen = {TAG: [tags.get(key, {}).get("stamp") for key in keys_of(rows)]}

    def append(self, count: int) -> None:
        """The rows have no key, so a put that took effect twice would show."""
        with self.history.call("append", [-1] * count) as call:
            call.rows = self.client.put(stream_batch(call.stamp, count), partition_id=STREAM).global_indexes

    def consume(self, count: int, work_seconds: float = 0, fail: bool = False) -> Call:
        with contextlib.suppress(WorkFailed), contextlib.ExitStack() as block:
            with self.history.call("lease") as lease:
                consuming = self.client.consume([PAYLOAD, TWIN], count, STREAM, LEASING_TASK, max_attempts=1000)
                batch, meta = block.enter_context(consuming)
                lease.rows = meta.global_indexes
                lease.seen = stream_stamps(batch)
            if lease.succeeded:
                time.sleep(work_seconds)
                if fail:
                    raise WorkFailed
                with self.history.call("acknowledge", lease.rows):
                    block.close()
        return lease


class Filler(BlockingWorker):
    """Before the first fault, writes more than the units' memory holds, so that they spill from the start."""

    def run(self) -> None:
        for row in SHARED_ROWS:
            length = 100
            if row % 12 == 0:
                length = LARGE_LENGTH
            self.overwrite([row], length)
        self.append(1)


class Writer(BlockingWorker):
    def step(self) -> None:
        if self.chance(0.5):
            self.overwrite(self.some_rows(), self.some_length())
        elif self.chance(0.4):
            self.add_field(self.some_rows())
        else:
            self.append(self.random.randint(1, 6))


class Reader(BlockingWorker):
    def step(self) -> None:
        rows = self.some_rows()
        if self.chance(0.85):
            self.get(rows)
        else:
            self.list_tags(rows[0] // 10)


class Consumer(BlockingWorker):
    def step(self) -> None:
        self.consume(self.random.randint(1, 12), self.random.uniform(0, 0.1), fail=self.chance(0.1))


class Clearer(BlockingWorker):
    def step(self) -> None:
        rows = self.some_rows()[:2]
        with self.history.call("clear", rows, [*FIELDS, TAG]):
            tq.kv_clear(keys_of(rows), TABLE)
        time.sleep(0.15)


class Auditor(BlockingWorker):
    """Once the others have finished: saves, drains the stream for both tasks, and reads every row there is."""

    def run(self) -> None:
        save_and_copy(self)
        self.client.seal(STREAM)
        while self.consume(_AUDIT_BATCH).succeeded:
            pass
        while self._take().succeeded:
            pass
        for row in ALL_ROWS:
            self.get([row])
        for decade in range(len(ALL_ROWS) // 10):
            self.list_tags(decade)
        stream = self.client.get_meta([PAYLOAD, TWIN], 1, STREAM, "force_fetch")
        for meta in stream.chunk(stream.size // _AUDIT_BATCH + 1):
            if not self._read_stream(meta).succeeded:
                for position in range(meta.size):
                    self._read_stream(meta.select_samples([position]))

    def _take(self) -> Call:
        with self.history.call("take") as call:
            call.rows = self.client.get_meta([PAYLOAD], _AUDIT_BATCH, STREAM, task_name=TAKING_TASK).global_indexes
        return call

    def _read_stream(self, meta: tq.BatchMeta) -> Call:
        with self.history.call("audit", meta.global_indexes) as call:
            call.seen = stream_stamps(self.client.get_data(meta))
        return call
