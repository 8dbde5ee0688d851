"""The long work that no call asks for: sweeping after a large clear, and compacting."""

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import slices
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.apply.rows import compact_and_forget, next_to_sweep
from transfer_queue.controller.state.slices import Work
from transfer_queue.controller.state.state import State


def is_untidy(state: State) -> bool:
    return bool(state.unswept or slices.leftovers or state.wasteful)


def tidy(state: State) -> Work[None]:
    """Sweeping comes first, because it gives the units' memory back."""
    yield from _sweep(state)
    for _ in _free_and_compact(state):
        yield 0
        yield from _sweep(state)


def _free_and_compact(state: State) -> Work[None]:
    while slices.leftovers:
        yield from slices.leftovers.popleft()
    for name in sorted(state.wasteful):
        partition = state.partitions.get(name)
        if partition is not None and partition.is_wasteful:
            yield from compact_and_forget(state, partition)
        if name not in state.partitions or not state.partitions[name].is_wasteful:
            state.wasteful.discard(name)


def _sweep(state: State) -> Work[None]:
    """Each step is in the journal, since later entries depend on which extents it has freed."""
    while state.unswept:
        record(state, ch.Sweep(next_to_sweep(state).rows_in_a_slice()))
        yield 0
