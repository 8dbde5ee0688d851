"""A torch DataLoader over a StreamingDataset."""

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
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # the original keeps its id from being reused

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not torch.Tensor:
            return None
        if id(value) not in self.tensors:
            self.tensors[id(value)] = value, value.clone()
        return id(value)


class _CloneLoader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, cloner: _TensorCloner) -> None:
        super().__init__(file)
        self._tensors = cloner.tensors

    def persistent_load(self, key: int) -> torch.Tensor:
        return self._tensors[key][1]


def _private_copy(item: Any) -> Any:
    """A worker's tensors each hold a descriptor. `deepcopy` would keep jagged offsets, and copy all behind a view."""
    cloner = _TensorCloner(file := io.BytesIO())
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
        options["persistent_workers"] = num_workers > 0  # they hold the position, and rows that they have prefetched
        super().__init__(
            dataset, batch_size=None, num_workers=num_workers, collate_fn=collate_fn or _unchanged, **options
        )
        self._follow_dataset()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._from_workers() if self.num_workers else super().__iter__()

    def reset(self) -> None:
        self.dataset.reset()

    def step(self, partition_id: str) -> None:
        self.dataset.step(partition_id)
        self._follow_dataset()

    def get_buffer(self) -> list[Pair]:
        """The batches fetched since the last `step`; with workers, the micro-batches that they have delivered."""
        return self._delivered if self.num_workers else self.dataset.buffer

    def _follow_dataset(self) -> None:
        """Workers have their own copies of the dataset, so a step ends them."""
        self._iterator = None
        self._stream: Iterator[Any] | None = None
        self._delivered: list[Any] = []
        self._position, self._resets, self._buffer = 0, self.dataset.resets, self.dataset.buffer

    def _from_workers(self) -> Iterator[Any]:
        while True:
            if self.dataset.buffer is not self._buffer:
                self._follow_dataset()
            if self.dataset.resets != self._resets:
                self._position, self._resets = 0, self.dataset.resets
            if self._position < len(self._delivered):
                item = _private_copy(self._delivered[self._position])
            else:
                self._stream = super().__iter__() if self._stream is None else self._stream
                try:
                    item = next(self._stream)
                except StopIteration:
                    self._stream = None
                    return
                self._delivered.append(_private_copy(item))
            self._position += 1
            yield item
