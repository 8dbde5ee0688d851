"""Why a call can't be served, in words: the text of timeouts and of `tqctl why`."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import ReadySet, TakeSpec
from transfer_queue.controller.state.state import State
from transfer_queue.controller.state.task import LEASED, SET_ASIDE, TAKEN
from transfer_queue.errors import EndOfStream, some
from transfer_queue.protocol.cells import Bools
from transfer_queue.protocol.reports import Cause, Stall

_SINGULAR = {"lack": "lacks", "are": "is", "were": "was"}


class Stalls:
    def __init__(self, store: State, describe_client: Callable[[int], str]) -> None:
        self._store, self._describe_client = store, describe_client

    def of_take(self, want: TakeSpec) -> Stall:
        partition, available = self._store.partitions.get(want.partition), 0
        if partition is None:
            causes = [Cause("too_few_rows", f"nothing has been put there; 0 rows have {some(want.fields)}")]
        else:
            ready = ReadySet.of(partition, want)
            available, causes = ready.picker.available, list(self._causes(partition, ready, want))
            if available >= want.count and not want.builtin:
                causes.append(Cause("sampler", f"{type(want.sampler).__name__} chose none of them"))
            elif available + sum(cause.rows for cause in causes) < want.count:
                taken = int(partition.task(want.task).consumed(partition.live_slots()).sum())
                causes.append(Cause("too_few_rows", f"it has consumed {taken:,} of the partition's {partition.rows:,}"))
        verb = "is" if available == 1 else "are"
        sentence = f"{want.task!r} wants {want.count:,} rows of {want.partition!r}; {available:,} {verb} ready"
        sentence += "".join(f", {cause.sentence}" for cause in causes)
        return Stall(want.partition, "reader", want.task, None, 1, 0.0, sentence, causes)

    def of_put(self, partition: str, sentence: str, store_wide: bool) -> Stall:
        causes = [Cause("full", sentence)]
        for other in self._store.partitions.values():
            if store_wide or other.name == partition:
                causes += self.unread(other)
        sentence = "; ".join(cause.sentence for cause in causes[:4])
        return Stall(partition, "writer", None, None, 1, 0.0, sentence, causes)

    def unread(self, partition: Partition) -> list[Cause]:
        """Rows that would have been cleared by now, had their taker read them."""
        causes = []
        for name in self._store.policy(partition.name).clear_when_consumed_by:
            if name in partition.tasks:
                words = f"were taken from {partition.name!r} by {name!r} and not yet read"
                causes += self._granted(partition, name, TAKEN, "unread", words)
        return causes

    def _granted(self, partition: Partition, task_name: str, state: int, kind: str, words: str) -> list[Cause]:
        task = partition.task(task_name)
        used = slice(partition.size)
        held = (task.state[used] == state) & partition.alive[used]
        if not held.any():
            return []
        oldest = self._store.books.grants[int(task.grant[held.nonzero()[0]].min())]
        holder = f"the oldest for {self._store.now - oldest.since:,.0f} s by {self._describe_client(oldest.client)}"
        return _cause(partition, kind, held, f"{words}, {holder}")

    def end_of_stream(self, want: TakeSpec) -> EndOfStream:
        message = f"{want.partition!r} has no more rows for {want.task!r}"
        if partition := self._store.partitions.get(want.partition):
            ready = ReadySet.of(partition, want)
            causes = list(self._causes(partition, ready, want))
            if not want.builtin:
                causes += _cause(partition, "sampler", ready.mask, f"were not chosen by {type(want.sampler).__name__}")
            left = [f"{c.sentence} ({some(c.examples)})" for c in causes if c.kind not in ("filtered", "leased")]
            message += f"{EndOfStream.LEFT_OUT}{'; '.join(left)}" if left else ""
        return EndOfStream(message)

    def _causes(self, partition: Partition, ready: ReadySet, want: TakeSpec) -> Iterator[Cause]:
        cause = functools.partial(_cause, partition)
        used, task = slice(partition.size), partition.task(want.task)
        untaken = ready.untaken(used)
        complete = untaken.copy()
        for field in want.fields:
            present = partition.columns[field].present(used) if field in partition.columns else np.zeros_like(untaken)
            yield from cause("missing_field", untaken & ~present, f"lack {field!r}")
            complete &= present
        if want.where:
            yield from cause("filtered", complete & ~ready.mask, f"are stale, or otherwise outside where={want.where}")
        stranded = np.zeros_like(untaken)
        stranded[ready.picker.stranded()] = True
        yield from cause("incomplete_group", stranded, "are in incomplete groups")
        yield from self._granted(partition, want.task, LEASED, "leased", "are under a lease")
        set_aside = (task.state[used] == SET_ASIDE) & partition.alive[used]
        yield from cause("set_aside", set_aside, "were set aside after repeated failures")
        yield from self.losses(partition, partition.lost[used] & ~task.consumed(used))

    @staticmethod
    def losses(partition: Partition, lost: Bools) -> list[Cause]:
        return _cause(partition, "lost", lost, f"were lost with {some(sorted(partition.lost_on))}")


def _cause(partition: Partition, kind: str, mask: Bools, words: str) -> list[Cause]:
    slots = mask.nonzero()[0]
    if len(slots) == 1:
        verb, _, rest = words.partition(" ")
        words = f"{_SINGULAR[verb]} {rest}"
    return [Cause(kind, f"{len(slots):,} {words}", len(slots), partition.labels(slots[:5]))] if len(slots) else []
