"""Checks each copy of the checkpoint's folder: it holds the last good save, as the store was at one instant of it."""

from collections.abc import Iterator, Sequence

import msgspec

from scripts.chaos.check_stream import Stream
from scripts.chaos.check_table import Table
from scripts.chaos.history import Call, Loaded, Violation


def check_saves(calls: Sequence[Call], table: Table, stream: Stream) -> Iterator[Violation]:
    saves = {call.stamp: call for call in calls if call.kind == "save"}
    for load in calls:
        loaded = load.loaded
        if loaded is None or not load.succeeded:
            continue  # a load that raises is a violation already
        expected = _possible_saves(list(saves.values()), loaded.copied_at)
        if loaded.saved_by not in expected:
            yield Violation("checkpoint", f"at {loaded.copied_at} it was of save {loaded.saved_by}, not of {expected}")
        elif loaded.saved_by is not None:
            save = saves[loaded.saved_by]
            for violation in _check_contents(save, load, loaded, table, stream):
                yield Violation("checkpoint", f"{violation.kind}, in {save}: {violation.detail}")


def _possible_saves(saves: Sequence[Call], copied_at: float) -> list[int | None]:
    """The last save that succeeded, or a later one that was killed. One that raised must have changed nothing."""
    stamps: list[int | None] = [None]
    for save in saves:
        if save.start > copied_at:
            break
        if save.succeeded:
            stamps = [save.stamp]
        elif save.killed:
            stamps.append(save.stamp)
    return stamps


def _check_contents(save: Call, load: Call, loaded: Loaded, table: Table, stream: Stream) -> Iterator[Violation]:
    # The rows must be what a read could have given while the save ran.
    read = msgspec.structs.replace(load, start=save.start, end=min(save.end, loaded.copied_at), loaded=None)
    yield from table.check(read)
    yield from stream.check_values(loaded.sampled_rows, loaded.seen, save)

    least = sum(len(append.rows) for append in stream.appends if append.succeeded and append.end < read.start)
    most = sum(len(append.rows) for append in stream.appends if append.start < read.end)
    if not least <= loaded.stream_size <= most:
        yield Violation("wrong", f"the stream has {loaded.stream_size} rows, not {least} to {most}")

    for row, consumed in zip(loaded.sampled_rows, loaded.consumed, strict=True):
        acknowledgements = stream.acknowledgements.get(row, [])
        if consumed and not any(call.start < read.end for call in acknowledgements):
            yield Violation("lost", f"row {row} is consumed, but had not been acknowledged")
        if not consumed and any(call.succeeded and call.end < read.start for call in acknowledgements):
            yield Violation("twice", f"row {row} had been acknowledged, but is not consumed")
