"""`kv_wait`: waiting until some keys exist, have certain fields, and have tags that match."""

import itertools

from transfer_queue.controller.handlers.lookup import describe_rows
from transfer_queue.controller.parked import Wait
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.state import State
from transfer_queue.errors import some
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.reports import MOST_EXAMPLES, Cause, Stall
from transfer_queue.protocol.where import compile_where


def await_rows(state: State, request: m.AwaitRows) -> m.Rows | Wait:
    wait = _AwaitedKeys(state, request).wait()
    if wait:
        return wait
    partition = state.partition_or_empty(request.partition)
    slots, _ = partition.select(m.Selection(request.partition, request.keys))
    rows = describe_rows(state, partition, slots, fields=None)
    rows.keys = request.keys  # type: ignore[assignment]
    rows.tags = partition.labels.tags_to_send(slots)
    return rows


class _AwaitedKeys:
    """A wait for many keys watches one at a time, so that a put wakes only those who wait for its keys."""

    def __init__(self, state: State, request: m.AwaitRows) -> None:
        self._state = state
        self._request = request
        self._matches = compile_where(request.where or {})
        self._remaining = self._not_ready(request.keys)

    def wait(self) -> Wait | None:
        """None once each key has been seen ready. The request is then tried whole, since some may have changed."""
        # It looks at the last key, then the last two, then four, so the work follows the keys that have become ready.
        count = 1
        while self._remaining:
            not_ready = self._not_ready(self._remaining[-count:])
            self._remaining[-count:] = not_ready
            if not_ready:
                name = self._request.partition
                awaited: list[topics.Topic] = [topics.KeyWritten(name, not_ready[-1]), topics.LOADED]
                return Wait(awaited, self._why, role="reader", partitions=[name], recheck=self.wait)
            count *= 2
        return None

    def _not_ready(self, keys: list[str]) -> list[str]:
        request = self._request
        partition = self._state.partition_or_empty(request.partition)
        slots, exists = partition.select(m.Selection(request.partition, keys))
        slots = slots[exists]
        is_ready = exists.copy()
        is_ready[exists] = partition.having(request.fields, slots)
        if request.where:
            is_ready[exists] &= partition.matching(slots, self._matches)
        return list(itertools.compress(keys, ~is_ready))

    def _why(self) -> Stall:
        request = self._request
        keys = self._not_ready(request.keys)
        sentence = f"a reader waits for {len(keys):,} of {len(request.keys):,} keys in {request.partition!r}"
        if request.fields:
            sentence += f" with {some(request.fields)}"
        if request.where:
            sentence += f" where {request.where}"
        sentence += f": {some(keys)}"
        cause = Cause("missing_keys", sentence, len(keys), keys[:MOST_EXAMPLES])
        return Stall.of_call(request.partition, "reader", sentence, [cause])
