"""The rules for `chunk` and `concat` that BatchMeta and KVBatchMeta share."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from numbers import Number
from typing import Any

from transfer_queue.protocol.equality import same_value


def even_slices(size: int, count: int) -> list[slice]:
    """Cuts `size` rows into `count` runs, the longer ones first. For example, 7 rows in 3 runs are 3, 2 and 2."""
    if count < 1:
        raise ValueError(f"chunks must be at least 1, got {count}")
    shortest, longer_runs = divmod(size, count)
    edges = [run * shortest + min(run, longer_runs) for run in range(count + 1)]
    return [slice(start, end) for start, end in pairwise(edges)]


def joined_extra_info(infos: Iterable[Mapping[str, Any] | None]) -> dict[str, Any]:
    """Returns the entries of all. Where several have the same name, their values must agree."""
    joined: dict[str, Any] = {}
    for info in infos:
        for name, value in (info or {}).items():
            first_value = joined.setdefault(name, value)
            if not _agree(first_value, value):
                raise ValueError(f"concat: extra_info key {name!r} has conflicting values across chunks")
    return joined


def _agree(first: Any, second: Any) -> bool:
    if same_value(first, second):
        return True
    # Numbers agree whatever their types, as 1 and 1.0 do.
    return isinstance(first, Number) and isinstance(second, Number) and first == second
