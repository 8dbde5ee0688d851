"""Turns the snapshot in a version 1 checkpoint into today's."""

from typing import Any

import msgspec
import numpy as np

from transfer_queue.protocol.snapshot import PackedTable, SamplerSnapshot, TaskSnapshot
from transfer_queue.protocol.values import encode

_LEASED = 5  # version 1 gave a leased row the id of its lease, which was at least this


class _Task(msgspec.Struct):
    state: bytes  # int64 per row
    attempts: bytes  # int32 per row
    fields: list[str]
    replays: list[tuple[int, int, bytes]]
    forgotten: dict[int, int]


def upgrade(encoded: bytes) -> bytes:
    """Raises ValueError, TypeError or KeyError if the snapshot is malformed."""
    snapshot: dict[str, Any] = msgspec.msgpack.decode(encoded)
    snapshot["samplers"] = [SamplerSnapshot(task, state) for task, state in snapshot.pop("sampler_states")]
    for partition in snapshot["partitions"].values():
        partition["next_ordinal"] = partition["added"]
        tasks = msgspec.convert(partition["tasks"], dict[str, _Task])
        partition["tasks"] = {name: _upgrade_task(task) for name, task in tasks.items()}
    return encode(snapshot)


def _upgrade_task(task: _Task) -> TaskSnapshot:
    state = np.minimum(np.frombuffer(task.state, np.int64), _LEASED).astype(np.uint8)
    return TaskSnapshot(
        state=PackedTable(state.tobytes()),
        grant=PackedTable(b"", positions=b""),
        attempts=PackedTable(task.attempts),
        fields=task.fields,
        batches=task.replays,
        returned=[],
        forgotten=task.forgotten,
    )
