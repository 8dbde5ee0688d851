"""The deployment's samplers, and calls into those that users wrote."""

import contextlib
import operator
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from transfer_queue.controller import changes as ch
from transfer_queue.controller.partition import Partition
from transfer_queue.controller.ready import Want
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.store import Store
from transfer_queue.errors import SamplerError, some
from transfer_queue.sampler.base import BaseSampler
from transfer_queue.sampler.builtin import BuiltinSampler
from transfer_queue.wire.cells import Ints
from transfer_queue.wire.values import unwrap


def as_builtin(sampler: BaseSampler) -> BuiltinSampler | None:
    """A subclass with its own `sample` is a user's sampler."""
    return sampler if isinstance(sampler, BuiltinSampler) and type(sampler).sample is BuiltinSampler.sample else None


class PartitionView:
    """What a user's sampler gets as `partition=`."""

    def __init__(self, partition: Partition, task: str) -> None:
        self._partition, self.partition_id, self.task_name = partition, partition.name, task

    def get_custom_meta(self, global_indexes: Iterable[int]) -> dict[int, dict[Any, Any]]:
        slots = self._slots(global_indexes)
        tags = unwrap(self._partition.tags[slots].tolist())
        return {row: tag or {} for row, tag in zip(self._partition.ids[slots].tolist(), tags)}

    def get_ordinals(self, global_indexes: Iterable[int]) -> Ints:
        """For each row, how many were added to the partition before it."""
        return self._partition.ordinals[self._slots(global_indexes)]

    def get_lengths(self, field: str, global_indexes: Iterable[int]) -> Ints:
        return self._partition.lengths(field, self._slots(global_indexes))

    def _slots(self, ids: Iterable[int]) -> Ints:
        slots, found = self._partition.find(np.fromiter(ids, np.int64))
        return slots[found]


class Samplers:
    def __init__(self, store: Store, settings: ControllerSettings) -> None:
        self._store = store
        self._by_task: dict[str | None, BaseSampler] = {None: settings.sampler, **settings.samplers}  # type: ignore[dict-item]
        self._custom = {task: sampler for task, sampler in self._by_task.items() if not as_builtin(sampler)}
        self._initial = {task: self._state_of(sampler) for task, sampler in self._custom.items()}

    def for_task(self, task: str) -> BaseSampler:
        return self._by_task.get(task, self._by_task[None])

    def has_cached_result(self, want: Want) -> bool:
        with _user_code(want.sampler):
            return bool(want.sampler.has_cached_result(want.partition, want.task, want.config or None))

    def sample(self, want: Want, partition: Partition, ready: Ints, count: int) -> tuple[Ints, Ints]:
        """The slots to hand out, and those to mark consumed."""
        with _user_code(want.sampler):
            keywords = {"partition": PartitionView(partition, want.task), **want.config}
            given, consumed = want.sampler.sample(partition.ids[ready].tolist(), count, **keywords)
            ids = np.array([*map(operator.index, given), *map(operator.index, consumed)], np.int64)
        slots, found = partition.find(ids)
        if not found.all():
            missing = some(ids[~found].tolist())
            raise SamplerError(f"{type(want.sampler).__name__} chose rows that {partition.name!r} lacks: {missing}")
        self._record_states()
        return slots[: len(given)], slots[len(given) :]

    def forget(self, partition: str) -> None:
        for sampler in self._custom.values():
            with _user_code(sampler):
                sampler.clear_cache(partition)
        self._record_states()

    def adopt(self, states: dict[str | None, bytes]) -> None:
        """Sets the users' samplers to saved states. They alone make the controller load a pickle."""
        for task, sampler in self._custom.items():
            with _user_code(sampler):
                if (state := pickle.loads(states.get(task, self._initial[task]))) is not None:
                    sampler.load_checkpoint(state)

    def _record_states(self) -> None:
        for task, sampler in self._custom.items():
            if (state := self._state_of(sampler)) != self._store.sampler_states.get(task, self._initial[task]):
                self._store.record(ch.SamplerState(task, state))

    @staticmethod
    def _state_of(sampler: BaseSampler) -> bytes:
        import cloudpickle

        sampler.__dict__.setdefault("_states", {})  # a subclass may skip `super().__init__()`
        with _user_code(sampler):
            return cloudpickle.dumps(sampler.save_checkpoint())  # type: ignore[no-any-return]


@contextlib.contextmanager
def _user_code(sampler: BaseSampler) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise SamplerError(f"{type(sampler).__name__} raised {type(error).__name__}: {error}") from error
