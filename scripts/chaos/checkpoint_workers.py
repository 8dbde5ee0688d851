"""One client saves checkpoints through the faults. Another loads each into an empty, spare store, and reads it."""

import json
import os
import shutil
import time
from pathlib import Path

import transfer_queue as tq
from scripts.chaos.history import FIELDS, PAYLOAD, TAG, TIMEOUT, TWIN, Call, Loaded, Seen, key_of
from scripts.chaos.rows import ALL_ROWS, LEASING_TASK, STREAM, TABLE, stream_stamps, table_stamps
from scripts.chaos.worker import Worker

_SAMPLED_ROWS = 150


def _waiting_copies(folder: Path) -> list[Path]:
    return list(folder.glob("*.copy"))


def _copy_checkpoint(folder: Path) -> None:
    """Leaves the checkpoint's folder, as it now stands, for the inspector. The copy's name is the time."""
    unfinished = folder / f"copying-{os.getpid()}"
    (folder / "checkpoint").mkdir(exist_ok=True)
    shutil.copytree(folder / "checkpoint", unfinished, copy_function=os.link)
    unfinished.rename(folder / f"{time.monotonic()}.copy")


def save_and_copy(worker: Worker, seconds_per_block: float = 0) -> None:
    with worker.history.call("save") as call:
        tq.save_checkpoint(
            worker.folder / "checkpoint",
            metadata={"stamp": call.stamp},
            timeout=TIMEOUT,
            progress=lambda done, total: time.sleep(seconds_per_block),
        )
    _copy_checkpoint(worker.folder)


class Saver(Worker):
    def run(self) -> None:
        _copy_checkpoint(self.folder)  # this worker may have been killed in a save
        while self.is_wanted():
            if len(_waiting_copies(self.folder)) < 2:
                # Slow saves are under way at most faults, and the rows change beneath them.
                save_and_copy(self, seconds_per_block=0.08)
            time.sleep(0.1)


class Inspector(Worker):
    def attach(self) -> None:
        tq.init({"name": "spare"})

    def run(self) -> None:
        while self.is_wanted() or _waiting_copies(self.folder):
            for copy in _waiting_copies(self.folder):
                with self.history.call("load", ALL_ROWS, [*FIELDS, TAG]) as call:
                    self._inspect(copy, call)
                shutil.rmtree(copy)
            time.sleep(0.05)

    def _inspect(self, copy: Path, call: Call) -> None:
        call.loaded = Loaded(copied_at=float(copy.stem))
        if not (copy / "metadata.json").exists():
            return
        for partition in self.client.get_partition_list():
            self.client.clear_partition(partition)
        tq.load_checkpoint(copy)
        call.loaded.saved_by = json.loads((copy / "metadata.json").read_bytes())["user_metadata"]["stamp"]
        call.seen = self._read_table()
        self._sample_stream(call.loaded)

    def _read_table(self) -> Seen:
        tags = tq.kv_list(TABLE).get(TABLE, {})
        seen: Seen = {field: [None] * len(ALL_ROWS) for field in [*FIELDS, TAG]}
        for row in ALL_ROWS:
            key = key_of(row)
            if key in tags:
                seen[TAG][row] = tags[key].get("stamp")
                for field, stamps in table_stamps(tq.kv_batch_get(key, TABLE), [row]).items():
                    seen[field][row] = stamps[0]
        return seen

    def _sample_stream(self, loaded: Loaded) -> None:
        """The stream grows through the run, so this reads only its newest rows and some of the others."""
        stream = self.client.get_meta([PAYLOAD, TWIN], 1, STREAM, "force_fetch")
        positions = range(stream.size)
        newest = positions[-_SAMPLED_ROWS:]
        others = self.random.choices(positions, k=_SAMPLED_ROWS)
        sample = stream.select_samples(sorted({*newest, *others}))

        ids, flags = self.client.get_consumption_status(LEASING_TASK, STREAM)
        assert ids is not None and flags is not None
        consumed = set(ids[flags == 1].tolist())

        loaded.stream_size = stream.size
        loaded.sampled_rows = sample.global_indexes
        loaded.seen = stream_stamps(self.client.get_data(sample))
        loaded.consumed = [row in consumed for row in sample.global_indexes]
