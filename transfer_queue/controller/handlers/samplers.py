"""The deployment's samplers, and calls into those that users wrote.

A built-in sampler only describes a picker, which a ready set keeps up to date. A user's sampler is called with the
list of all ready rows, and its state is saved after every call.
"""

import contextlib
import copy
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import cloudpickle
import numpy as np

from transfer_queue.controller.handlers import sampler_state
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.partition import Partition
from transfer_queue.controller.state.ready import TakeSpec
from transfer_queue.controller.state.state import State
from transfer_queue.errors import SamplerError, some
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.snapshot import SamplerSnapshot
from transfer_queue.protocol.tags import unwrap, wrap_tags
from transfer_queue.sampler.base import BaseSampler
from transfer_queue.sampler.builtin import BuiltinSampler, GRPOGroupNSampler


def as_builtin(sampler: BaseSampler) -> BuiltinSampler | None:
    """A subclass with its own `sample` is a user's sampler."""
    if isinstance(sampler, BuiltinSampler) and type(sampler).sample is BuiltinSampler.sample:
        return sampler
    return None


class PartitionView:
    """What a user's sampler gets as `partition=`."""

    def __init__(self, partition: Partition, task: str) -> None:
        self._partition = partition
        self.partition_id = partition.name
        self.task_name = task
        self.new_tags: dict[int, m.Tag] = {}  # by row id; they are stored once the sampler has returned

    @property
    def global_indexes(self) -> set[int]:
        """The id of every live row."""
        return set(self._partition.ids[self._partition.live_slots()].tolist())

    def get_custom_meta(self, global_indexes: Iterable[int]) -> dict[int, dict[Any, Any]]:
        slots = self._slots(global_indexes)
        rows = self._partition.ids[slots].tolist()
        tags = self._partition.tags(slots)
        if self.new_tags:
            tags = [self.new_tags.get(row, tag) for row, tag in zip(rows, tags)]
        return {row: tag or {} for row, tag in zip(rows, unwrap(tags))}

    def set_custom_meta(self, custom_meta: Mapping[int, Mapping[Any, Any]]) -> None:
        """Replaces each row's tag. Rows that don't exist are passed over."""
        rows = self._partition.ids[self._slots(custom_meta)].tolist()
        for row, tag in zip(rows, wrap_tags([custom_meta[row] for row in rows])):
            self.new_tags[row] = copy.deepcopy(tag)

    def get_ordinals(self, global_indexes: Iterable[int]) -> Ints:
        """Each row's number in the partition. Rows k·n to k·n+n-1 are a group of n."""
        return self._partition.ordinals[self._slots(global_indexes)]

    def get_lengths(self, field: str, global_indexes: Iterable[int]) -> Ints:
        return self._partition.lengths(field, self._slots(global_indexes))

    def _slots(self, ids: Iterable[int]) -> Ints:
        slots, found = self._partition.find(np.fromiter(ids, np.int64))
        return slots[found]


class Samplers:
    def __init__(self, state: State, settings: ControllerSettings) -> None:
        self._state = state
        self._by_task: dict[str | None, BaseSampler] = {None: settings.sampler}  # None stands for any other task
        self._by_task.update(settings.samplers.items())
        self._users_own = {task: sampler for task, sampler in self._by_task.items() if not as_builtin(sampler)}
        self._initial: dict[str | None, SamplerSnapshot] = {}
        for task, sampler in self._users_own.items():
            sampler.__dict__.setdefault("_states", {})  # a subclass may skip `super().__init__()`
            with _user_code(sampler):
                self._initial[task] = SamplerSnapshot(task, cloudpickle.dumps(sampler.save_checkpoint()))
        self._group_sizes = {
            sampler.group_size
            for sampler in self._by_task.values()
            if isinstance(sampler, GRPOGroupNSampler) and sampler.group_by is None
        }
        self._unannounced: set[Hashable] = set()
        self.adopt(state.samplers)

    def for_task(self, task: str) -> BaseSampler:
        return self._by_task.get(task, self._by_task[None])

    def whole_group_size(self, rows: int) -> int:
        """The least number that is a multiple of each size of group into which these rows divide."""
        return math.lcm(*(size for size in self._group_sizes if rows % size == 0))

    def has_cached_result(self, spec: TakeSpec) -> bool:
        with _user_code(spec.sampler):
            return bool(spec.sampler.has_cached_result(spec.partition, spec.task, spec.config or None))

    def sample(self, spec: TakeSpec, partition: Partition, ready: Ints, count: int) -> tuple[Ints, Ints]:
        """The slots to hand out, and those to mark consumed."""
        view = PartitionView(partition, spec.task)
        with _user_code(spec.sampler):
            keywords = {"partition": view, **spec.config}
            given, consumed = spec.sampler.sample(partition.ids[ready].tolist(), count, **keywords)
            ids = np.array([*map(operator.index, given), *map(operator.index, consumed)], np.int64)
        slots, found = partition.find(ids)
        if not found.all():
            missing = some(ids[~found].tolist())
            raise SamplerError(f"{type(spec.sampler).__name__} chose rows that {partition.name!r} lacks: {missing}")
        self._record_states(spec.config.get("batch_index"))
        if view.new_tags:
            self._store_tags(partition.name, view.new_tags)
        return slots[: len(given)], slots[len(given) :]

    def _store_tags(self, partition: str, tags: dict[int, m.Tag]) -> None:
        """Waiters hear of these tags only at the next housekeeping, or a sampler could wake itself for ever."""
        ids = np.array(list(tags), np.int64).tobytes()
        announced_so_far = self._state.announced
        self._state.announced = self._unannounced
        record(self._state, ch.SetTags(partition, ids, list(tags.values())))
        self._state.announced = announced_so_far

    def announce_tags(self) -> None:
        self._state.announced |= self._unannounced
        self._unannounced = set()

    def forget(self, partition: str) -> None:
        for sampler in self._users_own.values():
            with _user_code(sampler):
                sampler.clear_cache(partition)
        self._record_states(None)

    def adopt(self, saved: Mapping[str | None, SamplerSnapshot]) -> None:
        """Sets the users' samplers to saved states, or to those that they started with."""
        for task, sampler in self._users_own.items():
            with _user_code(sampler):
                restored = sampler_state.restored(saved.get(task, self._initial[task]))
                if restored is not None:
                    sampler.load_checkpoint(restored)

    def _record_states(self, batch_index: Any) -> None:
        for task, sampler in self._users_own.items():
            saved = self._state.samplers.get(task) or SamplerSnapshot(task, b"")
            with _user_code(sampler):
                change = sampler_state.changes_since(saved, sampler.save_checkpoint(), batch_index)
            if change:
                record(self._state, change)


@contextlib.contextmanager
def _user_code(sampler: BaseSampler) -> Iterator[None]:
    """Whatever it raises fails only the call that it was run for."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise SamplerError(f"{type(sampler).__name__} raised {type(error).__name__}: {error}") from error
