"""The tags of a batch's rows, and which of their keys changed since the store last saw them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Tag = dict[Any, Any]

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})
_all_immutable = _IMMUTABLE.issuperset


def detached(tag: Mapping[Any, Any] | None) -> Tag:
    """A copy that shares nothing mutable with the original."""
    if not tag:
        return {}
    return dict(tag) if _all_immutable(map(type, tag.values())) else copy.deepcopy(dict(tag))


def same_value(a: Any, b: Any) -> bool:
    """Equality that tells 1 from True, takes NaN for NaN, and looks into arrays, tensors and plain objects."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) in _IMMUTABLE:
        return bool(a == b or (a != a and b != b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same_value(item, b[key]) for key, item in a.items())
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    if hasattr(a, "dtype") and hasattr(a, "tolist"):
        return bool(a.dtype == b.dtype and a.shape == b.shape) and same_value(a.tolist(), b.tolist())
    return _same_object(a, b)


def _same_object(a: Any, b: Any) -> bool:
    import cloudpickle

    # `==` is identity for most classes, and raises for a dataclass that holds an array.
    if cloudpickle.dumps(a) == cloudpickle.dumps(b):
        return True
    try:
        return (a == b) is True
    except (ValueError, RuntimeError):
        return False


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
