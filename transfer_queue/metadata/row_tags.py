"""The tags of a BatchMeta's rows, and which of their entries have changed since the store last saw them.

A put through a meta sends only the changed entries. So it doesn't undo what another stage has written to the other
entries of the same tags meanwhile.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from transfer_queue.protocol.equality import IMMUTABLE, same_value

Tag = dict[Any, Any]

_all_immutable = IMMUTABLE.issuperset


def detached(tag: Mapping[Any, Any] | None) -> Tag:
    """Returns a copy that shares nothing mutable with the original."""
    if not tag:
        return {}
    if _all_immutable(map(type, tag.values())):
        return dict(tag)
    if "torch" not in sys.modules:  # so the tag has no tensor
        return copy.deepcopy(dict(tag))
    from transfer_queue.codec.devices import CopyOwnValues

    with CopyOwnValues():
        return copy.deepcopy(dict(tag))


class RowTags:
    """One tag for each row, beside a baseline: the tags as the store last gave or took them.

    Nothing is made for a row until someone asks. The baseline's dicts are never changed, so batches share them.
    Users' stored pickles name this class and call it with its three arguments.
    """

    __slots__ = ("_baseline", "_current", "_lent", "_size")

    def __init__(self, size: int, current: list[Tag] | None = None, baseline: list[Tag] | None = None) -> None:
        self._size = size
        self._current = current  # None while the tags are equal to the baseline
        self._baseline = baseline  # None if all of its tags are empty
        self._lent = False  # whether a caller may have the current dicts, and so may edit them at any time

    def lend(self) -> list[Tag]:
        """Returns the tags themselves, for the caller to read or edit."""
        if self._current is None:
            self._current = self.copies()
        self._lent = True
        return self._current

    def replace(self, tags: list[Tag]) -> None:
        """Makes the caller's own list the current tags."""
        self._current = tags
        self._lent = True

    def copies(self) -> list[Tag]:
        tags = self._current
        if tags is None:
            tags = self._baseline_rows()
        return [detached(tag) for tag in tags]

    def update(self, updates: Sequence[Mapping[Any, Any]]) -> None:
        """Merges entries in. They leave the baseline, so they count as changed even if their values are as before."""
        updates = [dict(update) for update in updates]
        for tag, update in zip(self.lend(), updates):
            tag.update(update)
        if self._baseline is not None:
            self._baseline = list(map(_without, self._baseline, updates))

    def mark_stored(self) -> None:
        """Makes the current tags the baseline."""
        if self._lent:
            self._baseline = self.copies()
        elif self._current is not None:
            self._baseline = self._current
            self._current = None

    def changes(self) -> list[Tag] | None:
        """Returns each row's entries that differ from the baseline, or None if no row has any."""
        if self._current is None:
            return None
        changes = list(map(_changed_entries, self._current, self._baseline_rows()))
        if not any(changes):
            return None
        return changes

    def select(self, rows: Sequence[int]) -> RowTags:
        """Returns a copy of the tags at these positions."""
        selected = RowTags(len(rows))
        if self._current is not None:
            selected._current = [detached(self._current[row]) for row in rows]
        if self._baseline is not None:
            selected._baseline = [self._baseline[row] for row in rows]
        return selected

    def reorder(self, rows: Sequence[int]) -> None:
        if self._current is not None:
            self._current = [self._current[row] for row in rows]
        if self._baseline is not None:
            self._baseline = [self._baseline[row] for row in rows]

    def union(self, other: RowTags) -> RowTags:
        """Returns the entries of both. `other` wins, except that an edit beats a value that was only fetched."""
        baseline = [ours | theirs for ours, theirs in zip(self.copies(), other.copies())]
        merged = RowTags(self._size, baseline=baseline)
        for side in (self, other):
            changes = side.changes()
            if changes:
                merged.update([detached(change) for change in changes])
        return merged

    @staticmethod
    def concat(parts: Iterable[RowTags]) -> RowTags:
        parts = list(parts)
        joined = RowTags(sum(part._size for part in parts))
        if any(part._current is not None for part in parts):
            joined._current = list(chain.from_iterable(part.copies() for part in parts))
        if any(part._baseline is not None for part in parts):
            joined._baseline = list(chain.from_iterable(part._baseline_rows() for part in parts))
        return joined

    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps the pickle small: it leaves out tags that equal the baseline, and a baseline that is all empty."""
        current = None
        if self._current is not None and not same_value(self._current, self._baseline_rows()):
            current = self.copies()
        baseline = None
        if any(self._baseline or ()):
            baseline = self._baseline
        return RowTags, (self._size, current, baseline)

    def _baseline_rows(self) -> list[Tag]:
        return self._baseline or [{}] * self._size


def _without(tag: Tag, removed: Mapping[Any, Any]) -> Tag:
    """Returns the tag less the entries that `removed` names. It never changes the tag itself."""
    if not removed:
        return tag
    return {name: value for name, value in tag.items() if name not in removed}


def _changed_entries(tag: Tag, old: Tag) -> Tag:
    return {name: value for name, value in tag.items() if name not in old or not same_value(value, old[name])}
