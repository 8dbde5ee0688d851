"""Why a call can't be served, in words. Timeouts, the end of a stream and `tqctl why` all use these sentences."""

from collections.abc import Callable

import numpy as np

from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import ReadySet, TakeSpec
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import LEASED, SET_ASIDE, TAKEN
from transfer_queue.errors import EndOfStream, some
from transfer_queue.protocol.cells import Bools, first_marked
from transfer_queue.protocol.reports import MOST_EXAMPLES, Cause, Stall

_SINGULAR = {"lack": "lacks", "are": "is", "were": "was"}
_CAUSES_IN_A_PUTS_SENTENCE = 4


class Stalls:
    def __init__(self, state: State, describe_client: Callable[[int], str]) -> None:
        self._state = state
        self._describe_client = describe_client

    def of_take(self, spec: TakeSpec) -> Stall:
        """Such as: 'train' wants 8 rows of 'p'; 3 are ready, 7 lack 'reward'."""
        partition = self._state.partitions.get(spec.partition)
        if partition is None:
            available = 0
            causes = [Cause("too_few_rows", f"nothing has been put there; 0 rows have {some(spec.fields)}")]
        else:
            ready = ReadySet.of(partition, spec)
            available = ready.picker.available
            causes = self._rows_held_back(partition, ready, spec)
            causes += _other_reason(partition, spec, available, causes)
        parts = [f"{spec.task!r} wants {spec.count:,} rows of {spec.partition!r}; {_counted(available, 'are ready')}"]
        parts += [cause.sentence for cause in causes]
        return Stall.of_call(spec.partition, "reader", ", ".join(parts), causes, task=spec.task)

    def of_put(self, partition: str, sentence: str, store_wide: bool) -> Stall:
        """`sentence` names the limit. This adds the rows that would have made room, had they been read."""
        causes = [Cause("full", sentence)]
        for other in self._state.partitions.values():
            if store_wide or other.name == partition:
                causes += self.unread(other)
        sentence = "; ".join(cause.sentence for cause in causes[:_CAUSES_IN_A_PUTS_SENTENCE])
        return Stall.of_call(partition, "writer", sentence, causes)

    def end_of_stream(self, spec: TakeSpec) -> EndOfStream:
        """It names the rows that the task never got, apart from those that it filtered out itself."""
        message = f"{spec.partition!r} has no more rows for {spec.task!r}"
        partition = self._state.partitions.get(spec.partition)
        if partition is None:
            return EndOfStream(message)
        ready = ReadySet.of(partition, spec)
        causes = self._rows_held_back(partition, ready, spec)
        if not spec.builtin:
            causes += _cause(partition, "sampler", ready.mask, f"were not chosen by {type(spec.sampler).__name__}")
        left_out = [
            f"{cause.sentence} ({some(cause.examples)})" for cause in causes if cause.kind not in ("filtered", "leased")
        ]
        if left_out:
            message += EndOfStream.LEFT_OUT + "; ".join(left_out)
        return EndOfStream(message)

    def unread(self, partition: Partition) -> list[Cause]:
        """Rows that would have been cleared by now, had their taker read them."""
        causes = []
        for task in self._state.policy(partition.name).clear_when_consumed_by:
            if task in partition.tasks:
                words = f"were taken from {partition.name!r} by {task!r} and not yet read"
                causes += self._held(partition, task, TAKEN, "unread", words)
        return causes

    def _rows_held_back(self, partition: Partition, ready: ReadySet, spec: TakeSpec) -> list[Cause]:
        """Each reason why some rows are not ready for the take."""
        slots = slice(0, partition.size)  # an array of slots would make each look-up a copy
        task = partition.task(spec.task)
        untaken = ready.untaken(slots)
        causes = []
        has_every_field = untaken.copy()
        for field in spec.fields:
            present = partition.with_field(field)
            causes += _cause(partition, "missing_field", untaken & ~present, f"lack {field!r}")
            has_every_field &= present
        if spec.where:
            words = f"are stale, or otherwise outside where={spec.where}"
            causes += _cause(partition, "filtered", has_every_field & ~ready.mask, words)

        stranded = np.zeros(partition.size, bool)
        stranded[ready.picker.stranded()] = True
        causes += _cause(partition, "incomplete_group", stranded, "are in incomplete groups")
        causes += self._held(partition, spec.task, LEASED, "leased", "are under a lease")
        set_aside = (task.state[slots] == SET_ASIDE) & partition.alive[slots]
        causes += _cause(partition, "set_aside", set_aside, "were set aside after repeated failures")
        causes += losses(partition, partition.lost[slots] & ~task.consumed(slots))
        return causes

    def _held(self, partition: Partition, task_name: str, row_state: int, kind: str, words: str) -> list[Cause]:
        """The rows that grants hold in this state, with the holder of the oldest."""
        task = partition.task(task_name)
        slots = slice(partition.size)
        is_held = (task.state[slots] == row_state) & partition.alive[slots]
        if not is_held.any():
            return []
        oldest = self._state.deployment.grants[int(task.grant[is_held.nonzero()[0]].min())]
        holder = f"the oldest for {self._state.now - oldest.since:,.0f} s by {self._describe_client(oldest.client)}"
        return _cause(partition, kind, is_held, f"{words}, {holder}")


def losses(partition: Partition, lost: Bools) -> list[Cause]:
    return _cause(partition, "lost", lost, f"were lost with {some(sorted(partition.lost_on))}")


def _other_reason(partition: Partition, spec: TakeSpec, available: int, causes: list[Cause]) -> list[Cause]:
    """For when the rows that are held back don't explain the wait."""
    if available >= spec.count and not spec.builtin:
        return [Cause("sampler", f"{type(spec.sampler).__name__} chose none of them")]
    if available + sum(cause.rows for cause in causes) < spec.count:
        slots = slice(0, partition.size)
        consumed = np.count_nonzero(partition.task(spec.task).consumed(slots) & partition.alive[slots])
        return [Cause("too_few_rows", f"it has consumed {consumed:,} of the partition's {partition.rows:,}")]
    return []


def _cause(partition: Partition, kind: str, mask: Bools, words: str) -> list[Cause]:
    """One cause if the mask marks any row, and otherwise none."""
    rows = int(np.count_nonzero(mask))
    if not rows:
        return []
    return [Cause(kind, _counted(rows, words), rows, partition.names(first_marked(mask, min(rows, MOST_EXAMPLES))))]


def _counted(rows: int, words: str) -> str:
    """`words` start with a verb in the plural."""
    if rows == 1:
        verb, _, rest = words.partition(" ")
        words = f"{_SINGULAR[verb]} {rest}"
    return f"{rows:,} {words}"
