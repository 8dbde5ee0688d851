"""A torch DataLoader over a StreamingDataset.

Without workers, the dataset does everything. With workers, each has its own copy of the dataset in another process. The
loader then keeps what they have delivered, so that `reset` can replay it.
"""

import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from transfer_queue.dataloader.streaming_dataset import Pair, StreamingDataset


def _unchanged(pair: Any) -> Any:
    return pair


class _TensorCloner(pickle.Pickler):
    """Pickles everything but tensors, which it clones and keeps aside."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.clones: dict[int, torch.Tensor] = {}  # By the id of the original.
        self._originals: list[torch.Tensor] = []  # These are kept alive, so that no id is used twice.

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not torch.Tensor:
            return None
        if id(value) not in self.clones:
            self.clones[id(value)] = value.clone()
            self._originals.append(value)
        return id(value)


class _CloneLoader(pickle.Unpickler):
    """Unpickles what a `_TensorCloner` wrote, with its clones in the tensors' places."""

    def __init__(self, file: io.BytesIO, cloner: _TensorCloner) -> None:
        super().__init__(file)
        self._clones = cloner.clones

    def persistent_load(self, tensor_id: int) -> torch.Tensor:
        return self._clones[tensor_id]


def _private_copy(item: Any) -> Any:
    """A copy of the item in this process's own memory.

    Each tensor from a worker is in shared memory and keeps a file descriptor open, so a buffer of them would run out of
    descriptors. `deepcopy` won't do: it keeps a jagged tensor's offsets, and copies the whole storage behind a view.
    """
    file = io.BytesIO()
    cloner = _TensorCloner(file)
    cloner.dump(item)
    file.seek(0)
    return _CloneLoader(file, cloner).load()


class StreamingDataLoader(DataLoader[Pair]):
    """The dataset makes the batches, so this takes no `batch_size`, `shuffle` or `sampler`."""

    dataset: StreamingDataset

    def __init__(
        self,
        dataset: StreamingDataset,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        # Workers must outlive an `iter()`, since they have the position and rows that they have already taken.
        options["persistent_workers"] = num_workers > 0
        super().__init__(
            dataset, batch_size=None, num_workers=num_workers, collate_fn=collate_fn or _unchanged, **options
        )
        self._follow_dataset()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.num_workers:
            return self._from_workers()
        return super().__iter__()

    def reset(self) -> None:
        """Starts again from the first batch fetched since the last `step`."""
        self.dataset.reset()

    def step(self, partition_id: str) -> None:
        """Drops what has been fetched, and moves on to this partition."""
        self.dataset.step(partition_id)
        self._follow_dataset()

    def get_buffer(self) -> list[Pair]:
        """The batches fetched since the last `step`; with workers, the micro-batches that they have delivered."""
        if self.num_workers:
            return self._delivered
        return self.dataset.buffer

    def _follow_dataset(self) -> None:
        """Starts afresh after a step. It ends the workers, since their copies of the dataset know nothing of it."""
        self._iterator = None  # This is where DataLoader keeps its persistent workers.
        self._worker_output: Iterator[Any] | None = None
        self._delivered: list[Any] = []
        self._position = 0
        # The user may call `reset` or `step` on the dataset itself. A reset changes this count, and a step the buffer.
        self._known_resets = self.dataset.resets
        self._known_buffer = self.dataset.buffer

    def _from_workers(self) -> Iterator[Any]:
        while True:
            if self.dataset.buffer is not self._known_buffer:
                self._follow_dataset()
            if self.dataset.resets != self._known_resets:
                self._known_resets = self.dataset.resets
                self._position = 0

            if self._position < len(self._delivered):
                item = _private_copy(self._delivered[self._position])
            else:
                if self._worker_output is None:
                    self._worker_output = super().__iter__()
                try:
                    item = next(self._worker_output)
                except StopIteration:
                    self._worker_output = None
                    return
                self._delivered.append(_private_copy(item))
            self._position += 1
            yield item
