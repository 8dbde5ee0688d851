"""The samplers that come with the store.

Each is served in two ways. In a take, the controller keeps the sampler's `picker` up to date and picks from it, so it
never lists all the ready rows. `sample` is for a user who calls it directly or subclasses the sampler: it builds the
same picker over the rows that it is given.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from transfer_queue.checks import at_least
from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol.cells import Ints
from transfer_queue.sampler import pickers
from transfer_queue.sampler.balance import balanced_shares
from transfer_queue.sampler.base import BaseSampler
from transfer_queue.sampler.pickers import Oldest, PickableRows


class RankBatch(NamedTuple):
    """Names one rank's part of a numbered batch. A rank that asks for it again gets the same rows."""

    rank: int
    batch: int


def _rank_batch_in(config: Mapping[str, Any]) -> RankBatch:
    rank = at_least(0, "dp_rank", config["dp_rank"])
    batch = at_least(0, "batch_index", config["batch_index"])
    return RankBatch(rank, batch)


class BuiltinSampler(BaseSampler):
    """The base of the built-in samplers. Its public attributes and methods tell the controller how to serve one."""

    group_size = 1  # rows are handed out in whole groups of this many
    ranks = 1  # one pick is split among this many
    needs: tuple[str, ...] = ()  # fields that a row must have, besides those asked for
    may_be_short = False  # whether a batch may have fewer rows than were asked for, even before the stream ends

    _positional: tuple[str, ...] = ()  # the names of the arguments that `sample` also takes by position
    _whole_batches_only = False  # whether `sample` returns nothing rather than a short batch

    def picker(self, rows: PickableRows) -> Oldest:
        """Returns a new, empty index that picks from these rows as this sampler would."""
        return Oldest(rows)

    def rank_batch(self, config: Mapping[str, Any]) -> RankBatch | None:
        """Returns the batch that a take's `sampling_config` names, or None if the take simply wants new rows."""
        if config.get("dp_rank") is None or config.get("batch_index") is None:
            return None
        return _rank_batch_in(config)

    def split(self, rows: PickableRows, slots: Ints) -> list[Ints]:
        """Divides one pick into a share for each of the `ranks`."""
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
        asked_for = self.rank_batch(config)
        if asked_for is None:
            rows = self._shares(ready_indexes, batch_size, partition)[0]
        else:
            rows = self._rows_for(asked_for, ready_indexes, batch_size, config)
        return list(rows), list(rows)

    def _rows_for(
        self, asked_for: RankBatch, ready: list[int], batch_size: int, config: Mapping[str, Any]
    ) -> list[int]:
        """Returns a rank's rows of a numbered batch. The first to ask has them chosen, and `_states` remembers them."""
        partition = config.get("partition")
        # In the controller, the partition says whose batch this is even if the take's `sampling_config` doesn't.
        partition_id = config.get("partition_id") or getattr(partition, "partition_id", "")
        task_name = config.get("task_name") or getattr(partition, "task_name", "")
        batches_by_rank = self._states.get(partition_id, {}).get(task_name, {})

        if asked_for.batch not in batches_by_rank.get(asked_for.rank, {}):
            if self.ranks > 1 and _is_live(partition):  # rows that are kept for other ranks are still listed as ready
                ready = _without_remembered(ready, batches_by_rank)
            shares = self._shares(ready, batch_size, partition)
            if not any(shares):
                return []
            batches_by_rank = self._states.setdefault(partition_id, {}).setdefault(task_name, {})
            first_rank = 0
            if self.ranks == 1:  # nothing was split, so the only share is for the rank that asked
                first_rank = asked_for.rank
            for rank, share in enumerate(shares, first_rank):
                batches_by_rank.setdefault(rank, {})[asked_for.batch] = self._entry(share)
        return _rows_in(batches_by_rank[asked_for.rank][asked_for.batch])

    def _shares(self, ready: list[int], batch_size: int, partition: Any) -> list[list[int]]:
        """Picks from these row ids, and returns each rank's share. With nothing to pick, there is one empty share."""
        ids = list(ready)
        if self.group_size > 1:
            ids.sort()
        rows = _ListedRows(ids, partition)
        picker = self.picker(rows)
        picker.update(np.arange(rows.size), np.ones(rows.size, bool))
        slots = picker.pick(batch_size * self.ranks, last=not self._whole_batches_only)
        if not len(slots):
            return [[]]
        return [rows.ids[share].tolist() for share in self.split(rows, slots)]

    def _entry(self, rows: list[int]) -> Any:
        """Returns a batch in the form that `_states` keeps. Users' subclasses may rely on that form."""
        return rows


def _rows_in(entry: Any) -> list[int]:
    """Undoes `_entry`, which gives either the rows, or the rows and those to mark consumed."""
    if isinstance(entry, tuple):
        entry = entry[0]
    rows: list[int] = entry
    return rows


def _without_remembered(ready: list[int], batches_by_rank: Mapping[int, Mapping[int, Any]]) -> list[int]:
    remembered: set[int] = set()
    for batches in batches_by_rank.values():
        for entry in batches.values():
            remembered.update(_rows_in(entry))
    return [row for row in ready if row not in remembered]


def _is_live(partition: Any) -> bool:
    """Whether this is the controller's view of a partition, and not a caller's stand-in."""
    return hasattr(type(partition), "get_ordinals")


class _ListedRows:
    """Makes a list of row ids pickable. Their tags, lengths and order come from the partition, if there is one."""

    def __init__(self, ids: list[int], partition: Any) -> None:
        self.ids = np.array(ids, np.int64)
        self.size = len(ids)
        self._partition = partition
        self.ordinals: Ints = self.ids
        if _is_live(partition):
            self.ordinals = partition.get_ordinals(ids)
        tags_by_id = {}
        if partition is not None:
            tags_by_id = partition.get_custom_meta(ids)
        self._tags = list(map(tags_by_id.get, ids))

    def tags(self, slots: Ints) -> list[Any]:
        return [self._tags[slot] for slot in slots.tolist()]

    def lengths(self, field: str, slots: Ints) -> Ints:
        if self._partition is None:
            raise InvalidRequest(f"the lengths of {field!r} are known only to a partition: pass partition=")
        return np.asarray(self._partition.get_lengths(field, self.ids[slots].tolist()), np.int64)


class SequentialSampler(BuiltinSampler):
    """Hands out the oldest rows first. Every take gets new rows, whatever its `dp_rank` and `batch_index`."""

    def rank_batch(self, config: Mapping[str, Any]) -> RankBatch | None:
        return None


class RankAwareSampler(BuiltinSampler):
    """Hands out the oldest rows first. The same `dp_rank` and `batch_index` get the same rows again."""

    _positional = ("dp_rank", "batch_index", "task_name", "partition_id")
    _whole_batches_only = True

    def rank_batch(self, config: Mapping[str, Any]) -> RankBatch | None:
        if "dp_rank" not in config or "batch_index" not in config:
            raise InvalidRequest("RankAwareSampler needs dp_rank and batch_index in sampling_config")
        return _rank_batch_in(config)


class GRPOGroupNSampler(BuiltinSampler):
    """Hands out only whole groups: consecutive runs of n rows, or n rows with one value of the tag `group_by`."""

    _positional = ("task_name", "partition_id")
    _whole_batches_only = True

    def __init__(self, n_samples_per_prompt: int = 1, group_by: str | None = None) -> None:
        super().__init__()
        self.n_samples_per_prompt = at_least(1, "n_samples_per_prompt", n_samples_per_prompt)
        self.group_size = self.n_samples_per_prompt
        self.group_by = group_by

    def picker(self, rows: PickableRows) -> Oldest:
        if self.group_by is not None:
            return pickers.TaggedGroups(rows, self.group_size, self.group_by)
        if self.group_size > 1:
            return pickers.OrderedGroups(rows, self.group_size)
        return Oldest(rows)

    def _entry(self, rows: list[int]) -> Any:
        return rows, list(rows)


class SeqlenBalancedSampler(GRPOGroupNSampler):
    """Splits whole groups over `dp_size` ranks, with even sums of the tag `total_lengths`."""

    def __init__(self, n_samples_per_prompt: int = 1, dp_size: int = 1, group_by: str | None = None) -> None:
        super().__init__(n_samples_per_prompt, group_by)
        self.dp_size = at_least(1, "dp_size", dp_size)
        self.ranks = self.dp_size

    def rank_batch(self, config: Mapping[str, Any]) -> RankBatch | None:
        if self.ranks > 1 and config.get("batch_index") is None:
            raise InvalidRequest("SeqlenBalancedSampler needs dp_rank and batch_index in sampling_config")
        asked_for = super().rank_batch({"dp_rank": 0, **config})
        if asked_for and asked_for.rank >= self.ranks:
            raise InvalidRequest(f"dp_rank {asked_for.rank} is outside dp_size {self.ranks}")
        return asked_for

    def split(self, rows: PickableRows, slots: Ints) -> list[Ints]:
        groups = slots.reshape(-1, self.group_size)
        tagged_lengths = pickers.tag_values(rows, slots, "total_lengths")
        lengths = [pickers.as_number(value, default=1) for value in tagged_lengths]
        group_lengths = np.array(lengths, float).reshape(groups.shape).sum(axis=1)
        return [groups[sorted(share)].ravel() for share in balanced_shares(group_lengths, self.ranks)]


class TokenBudgetSampler(BuiltinSampler):
    """Hands out the oldest rows: at most `batch_size`, whose lengths in `field` add up to at most `max_tokens`."""

    may_be_short = True

    def __init__(self, field: str, max_tokens: int) -> None:
        super().__init__()
        self.field = field
        self.max_tokens = at_least(1, "max_tokens", max_tokens)
        self.needs = (field,)

    def picker(self, rows: PickableRows) -> Oldest:
        return pickers.WithinBudget(rows, self.field, self.max_tokens)


class PrioritySampler(BuiltinSampler):
    """Hands out first the rows with the highest value of a tag."""

    def __init__(self, tag: str) -> None:
        super().__init__()
        self.tag = tag

    def picker(self, rows: PickableRows) -> Oldest:
        return pickers.Highest(rows, self.tag)
