"""Finding a row's id from its key."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from transfer_queue.controller.state import slices

MISSING = -1

_SHARDS = 512


class KeyIndex:
    """A dict from keys to ids, which divides itself into many once it is large.

    A dict that fills up rebuilds itself whole, and for a million keys that takes about 50 ms.
    """

    def __init__(self) -> None:
        self._shards: list[dict[str, int]] = [{}]
        self.count = 0
        self.characters = 0

    def find(self, keys: Sequence[str]) -> list[int]:
        """`MISSING` for a key that it lacks."""
        return list(map(dict.get, self._shards_of(keys), keys, itertools.repeat(MISSING)))

    def add(self, keys: Sequence[str | None], ids: Iterable[int]) -> None:
        if len(self._shards) == 1 and self.count + len(keys) > slices.ARRAY_ROWS // 4:
            self._divide()
        added = []
        for shard, key, row_id in zip(self._shards_of(keys), keys, ids):
            if key is None:
                continue
            if key not in shard:
                added.append(key)
            shard[key] = row_id
        self.count += len(added)
        self.characters += sum(map(len, added))

    def remove(self, keys: Sequence[str | None], ids: Iterable[int]) -> None:
        """A key that has since been given to another row stays."""
        removed = []
        for shard, key, row_id in zip(self._shards_of(keys), keys, ids):
            if key is not None and shard.get(key) == row_id:
                del shard[key]
                removed.append(key)
        self.count -= len(removed)
        self.characters -= sum(map(len, removed))

    def shrink(self) -> slices.Work[None]:
        """A dict gives its memory back only when it is copied."""
        for number in range(len(self._shards)):
            self._shards[number] = dict(self._shards[number])
            if self.count > slices.ROWS_AT_ONCE:
                yield 0

    def empty(self) -> slices.Work[None]:
        """Frees the keys a few at a time."""
        for shard in self._shards:
            if shard:
                shard.clear()
                yield 0

    def items(self) -> Iterator[tuple[str, int]]:
        return itertools.chain.from_iterable(shard.items() for shard in self._shards)

    def _shards_of(self, keys: Sequence[str | None]) -> list[dict[str, int]]:
        shards = self._shards
        if len(shards) == 1:
            return shards * len(keys)
        return [shards[hash(key) % _SHARDS] for key in keys]

    def _divide(self) -> None:
        (whole,) = self._shards
        self._shards = [{} for _ in range(_SHARDS)]
        for key, row_id in whole.items():
            self._shards[hash(key) % _SHARDS][key] = row_id
