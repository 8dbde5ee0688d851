"""The built-in samplers. Each describes a picker, which both the controller and `sample` use."""

import heapq
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from transfer_queue.checks import at_least
from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol.cells import Ints, Objects
from transfer_queue.sampler import pickers
from transfer_queue.sampler.base import BaseSampler
from transfer_queue.sampler.pickers import Oldest, Rows


class RankBatch(NamedTuple):
    """Names a batch that ranks share: asking again gives the same rows."""

    rank: int
    batch: int


def _turn(config: Mapping[str, Any]) -> RankBatch:
    return RankBatch(at_least(0, "dp_rank", config["dp_rank"]), at_least(0, "batch_index", config["batch_index"]))


class BuiltinSampler(BaseSampler):
    group_size = 1
    ranks = 1  # one pick is split among this many
    needs: tuple[str, ...] = ()  # fields that a row must have, besides those asked for
    may_be_short = False
    _positional: tuple[str, ...] = ()
    _whole_batches_only = False

    def picker(self, rows: Rows) -> Oldest:
        return Oldest(rows)

    def turn(self, config: Mapping[str, Any]) -> RankBatch | None:
        if config.get("dp_rank") is None or config.get("batch_index") is None:
            return None
        return _turn(config)

    def split(self, rows: Rows, slots: Ints) -> list[Ints]:
        return [slots]

    def check_batch_size(self, batch_size: int) -> None:
        if batch_size % self.group_size:
            raise InvalidRequest(
                f"batch_size ({batch_size}) must be a multiple of n_samples_per_prompt ({self.group_size})"
            )

    def sample(
        self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any
    ) -> tuple[list[int], list[int]]:
        config = dict(zip(self._positional, args), **kwargs)
        self.check_batch_size(batch_size)
        partition = config.get("partition")
        if self.ranks > 1 and not _is_live(partition):  # in a take, this default would replay one batch for ever
            config.setdefault("batch_index", 0)
        if (turn := self.turn(config)) is None:
            mine = self._shares(ready_indexes, batch_size, partition)[0]
            return mine, list(mine)
        # In the controller, the take says whose batch this is even if its `sampling_config` doesn't.
        names = [config.get(name) or getattr(partition, name, "") for name in ("partition_id", "task_name")]
        memory = self._states.get(names[0], {}).get(names[1], {})
        if turn.batch not in memory.get(turn.rank, {}):
            if self.ranks > 1 and _is_live(partition):  # rows kept for other ranks are still listed as ready
                kept = {row for its in memory.values() for entry in its.values() for row in self._rows_in(entry)}
                ready_indexes = [row for row in ready_indexes if row not in kept]
            if not any(shares := self._shares(ready_indexes, batch_size, partition)):
                return [], []
            memory = self._states.setdefault(names[0], {}).setdefault(names[1], memory)
            for rank, share in enumerate(shares, 0 if self.ranks > 1 else turn.rank):
                memory.setdefault(rank, {})[turn.batch] = self._entry(share)
        mine = self._rows_in(memory[turn.rank][turn.batch])
        return list(mine), list(mine)

    def _shares(self, ready: list[int], batch_size: int, partition: Any) -> list[list[int]]:
        rows = _ListedRows(sorted(ready) if self.group_size > 1 else list(ready), partition)
        picker = self.picker(rows)
        picker.update(np.arange(rows.size), np.ones(rows.size, bool))
        slots = picker.pick(batch_size * self.ranks, last=not self._whole_batches_only)
        return [rows.ids[share].tolist() for share in self.split(rows, slots)] if len(slots) else [[]]

    def _entry(self, rows: list[int]) -> Any:
        """A batch as `_states` holds it, which subclasses may rely on."""
        return rows

    @staticmethod
    def _rows_in(entry: Any) -> list[int]:
        return entry[0] if isinstance(entry, tuple) else entry  # type: ignore[no-any-return]


def _is_live(partition: Any) -> bool:
    """Whether this is the controller's view of a partition, and not a caller's stand-in."""
    return hasattr(type(partition), "get_ordinals")


class _ListedRows:
    """A list of ids as a picker's rows, with what the partition, if given, knows of them."""

    def __init__(self, ids: list[int], partition: Any) -> None:
        self.ids, self.size, self._partition = np.array(ids, np.int64), len(ids), partition
        self.ordinals: Ints = partition.get_ordinals(ids) if _is_live(partition) else self.ids
        tags = partition.get_custom_meta(ids) if partition is not None else {}
        self.tags: Objects = np.fromiter(map(tags.get, ids), object, len(ids))

    def lengths(self, field: str, slots: Ints) -> Ints:
        if self._partition is None:
            raise InvalidRequest(f"the lengths of {field!r} are known only to a partition: pass partition=")
        return np.asarray(self._partition.get_lengths(field, self.ids[slots].tolist()), np.int64)


class SequentialSampler(BuiltinSampler):
    """Oldest first. Every take gets new rows, whatever its `dp_rank` and `batch_index`."""

    def turn(self, config: Mapping[str, Any]) -> RankBatch | None:
        return None


class RankAwareSampler(BuiltinSampler):
    """Oldest first. The same `dp_rank` and `batch_index` get the same rows again."""

    _positional = ("dp_rank", "batch_index", "task_name", "partition_id")
    _whole_batches_only = True

    def turn(self, config: Mapping[str, Any]) -> RankBatch | None:
        if "dp_rank" not in config or "batch_index" not in config:
            raise InvalidRequest("RankAwareSampler needs dp_rank and batch_index in sampling_config")
        return _turn(config)


class GRPOGroupNSampler(BuiltinSampler):
    """Whole groups only: consecutive runs of n rows, or n rows with one value of the tag `group_by`."""

    _positional = ("task_name", "partition_id")
    _whole_batches_only = True

    def __init__(self, n_samples_per_prompt: int = 1, group_by: str | None = None) -> None:
        super().__init__()
        self.n_samples_per_prompt = self.group_size = at_least(1, "n_samples_per_prompt", n_samples_per_prompt)
        self.group_by = group_by

    def picker(self, rows: Rows) -> Oldest:
        if self.group_by is not None:
            return pickers.TaggedGroups(rows, self.group_size, self.group_by)
        return pickers.OrderedGroups(rows, self.group_size) if self.group_size > 1 else Oldest(rows)

    def _entry(self, rows: list[int]) -> Any:
        return rows, list(rows)


class SeqlenBalancedSampler(GRPOGroupNSampler):
    """Splits whole groups over `dp_size` ranks, with even sums of the tag `total_lengths`."""

    def __init__(self, n_samples_per_prompt: int = 1, dp_size: int = 1, group_by: str | None = None) -> None:
        super().__init__(n_samples_per_prompt, group_by)
        self.dp_size = self.ranks = at_least(1, "dp_size", dp_size)

    def turn(self, config: Mapping[str, Any]) -> RankBatch | None:
        if self.ranks > 1 and config.get("batch_index") is None:
            raise InvalidRequest("SeqlenBalancedSampler needs dp_rank and batch_index in sampling_config")
        turn = super().turn({"dp_rank": 0, **config})
        if turn and turn.rank >= self.ranks:
            raise InvalidRequest(f"dp_rank {turn.rank} is outside dp_size {self.ranks}")
        return turn

    def split(self, rows: Rows, slots: Ints) -> list[Ints]:
        groups = slots.reshape(-1, self.group_size)
        lengths = [pickers.as_number(value, 1) for value in pickers.tag_values(rows, slots, "total_lengths")]
        weights = np.array(lengths, float).reshape(groups.shape).sum(axis=1)
        return [groups[sorted(share)].ravel() for share in _balance(weights, self.ranks)]


def _balance(weights: Any, ranks: int) -> list[list[int]]:
    """Equal counts with even sums: heaviest first to the lightest rank, then swaps that narrow the gap."""
    most = -(-len(weights) // ranks)
    if (weights == weights[0]).all():
        return [share.tolist() for share in np.array_split(np.arange(len(weights)), ranks)]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    unfilled = [(0.0, rank) for rank in range(ranks)]
    for item in np.argsort(-weights, kind="stable").tolist():
        total, rank = heapq.heappop(unfilled)
        shares[rank].append(item)
        if len(shares[rank]) < most:
            heapq.heappush(unfilled, (total + weights[item], rank))
    totals = np.array([weights[share].sum() for share in shares])
    for _ in range(2 * ranks if most <= 1024 else 0):
        heavy, light = int(totals.argmax()), int(totals.argmin())
        gap, moved = totals[heavy] - totals[light], weights[shares[heavy]][:, None] - weights[shares[light]]
        if not moved.size or (left := np.abs(gap - 2 * moved)).min() >= gap:
            break
        i, j = divmod(int(left.argmin()), moved.shape[1])
        shares[heavy][i], shares[light][j] = shares[light][j], shares[heavy][i]
        totals[[heavy, light]] += (-moved[i, j], moved[i, j])
    return shares


class TokenBudgetSampler(BuiltinSampler):
    """Oldest first: at most `batch_size` rows, whose lengths in `field` add up to at most `max_tokens`."""

    may_be_short = True

    def __init__(self, field: str, max_tokens: int) -> None:
        super().__init__()
        self.field, self.max_tokens, self.needs = field, at_least(1, "max_tokens", max_tokens), (field,)

    def picker(self, rows: Rows) -> Oldest:
        return pickers.WithinBudget(rows, self.field, self.max_tokens)


class PrioritySampler(BuiltinSampler):
    """The highest value of a tag first."""

    def __init__(self, tag: str) -> None:
        super().__init__()
        self.tag = tag

    def picker(self, rows: Rows) -> Oldest:
        return pickers.Highest(rows, self.tag)
