"""The tags of a batch's rows, and which of their keys changed since the store last saw them."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transfer_queue.protocol.equality import IMMUTABLE
from transfer_queue.protocol.equality import same_value as same_value

Tag = dict[Any, Any]

_all_immutable = IMMUTABLE.issuperset


def detached(tag: Mapping[Any, Any] | None) -> Tag:
    """A copy that shares nothing mutable with the original."""
    if not tag:
        return {}
    if _all_immutable(map(type, tag.values())):
        return dict(tag)
    if "torch" not in sys.modules:
        return copy.deepcopy(dict(tag))
    from transfer_queue.codec.devices import CopyOwnValues

    with CopyOwnValues():
        return copy.deepcopy(dict(tag))


class RowTags:
    """One tag per row, beside a baseline: the tags as the store last gave or took them.

    Nothing is made per row until someone asks. The baseline's dicts are never changed, so batches share them.
    """

    __slots__ = ("_baseline", "_current", "_lent", "_size")

    def __init__(self, size: int, current: list[Tag] | None = None, baseline: list[Tag] | None = None) -> None:
        self._size = size
        self._current = current  # None: equal to the baseline
        self._baseline = baseline  # None: all empty
        self._lent = False  # whether a caller may hold the current dicts

    def lend(self) -> list[Tag]:
        """The tags themselves, for the caller to read or edit."""
        if self._current is None:
            self._current = self.copies()
        self._lent = True
        return self._current

    def replace(self, tags: list[Tag]) -> None:
        self._current, self._lent = tags, True

    def copies(self) -> list[Tag]:
        return [detached(tag) for tag in (self._baseline_rows() if self._current is None else self._current)]

    def update(self, updates: Sequence[Mapping[Any, Any]]) -> None:
        """Merges keys in. They count as changed even if their values are as before."""
        updates = [dict(update) for update in updates]
        for tag, update in zip(self.lend(), updates):
            tag.update(update)
        if self._baseline is not None:
            self._baseline = [
                {key: value for key, value in old.items() if key not in update} if update else old
                for old, update in zip(self._baseline, updates)
            ]

    def mark_stored(self) -> None:
        if self._lent:
            self._baseline = self.copies()
        elif self._current is not None:
            self._baseline, self._current = self._current, None

    def changes(self) -> list[Tag] | None:
        if self._current is None:
            return None
        changes = [
            {key: value for key, value in tag.items() if key not in old or not same_value(value, old[key])}
            for tag, old in zip(self._current, self._baseline_rows())
        ]
        return changes if any(changes) else None

    def select(self, rows: Sequence[int]) -> RowTags:
        return RowTags(
            len(rows),
            None if self._current is None else [detached(self._current[row]) for row in rows],
            None if self._baseline is None else [self._baseline[row] for row in rows],
        )

    def reorder(self, rows: Sequence[int]) -> None:
        if self._current is not None:
            self._current = [self._current[row] for row in rows]
        if self._baseline is not None:
            self._baseline = [self._baseline[row] for row in rows]

    def union(self, other: RowTags) -> RowTags:
        """The keys of both. `other` wins, except that an edit beats a value that was only fetched."""
        merged = RowTags(self._size, baseline=[ours | theirs for ours, theirs in zip(self.copies(), other.copies())])
        for side in (self, other):
            if changes := side.changes():
                merged.update([detached(change) for change in changes])
        return merged

    @staticmethod
    def concat(parts: Iterable[RowTags]) -> RowTags:
        parts = list(parts)
        joined = RowTags(sum(part._size for part in parts))
        if any(part._current is not None for part in parts):
            joined._current = [tag for part in parts for tag in part.copies()]
        if any(part._baseline is not None for part in parts):
            joined._baseline = [tag for part in parts for tag in part._baseline_rows()]
        return joined

    def __reduce__(self) -> tuple[Any, ...]:
        baseline = self._baseline if any(self._baseline or ()) else None
        unchanged = self._current is None or same_value(self._current, self._baseline_rows())
        return RowTags, (self._size, None if unchanged else self.copies(), baseline)

    def _baseline_rows(self) -> list[Tag]:
        return self._baseline or [{}] * self._size
