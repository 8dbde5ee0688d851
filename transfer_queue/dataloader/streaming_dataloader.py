"""A torch DataLoader over a StreamingDataset."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from transfer_queue.dataloader.streaming_dataset import Pair, StreamingDataset


def _unchanged(pair: Any) -> Any:
    return pair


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
        super().__init__(
            dataset, batch_size=None, num_workers=num_workers, collate_fn=collate_fn or _unchanged, **options
        )

    def reset(self) -> None:
        self.dataset.reset()

    def step(self, partition_id: str) -> None:
        self.dataset.step(partition_id)
        self._iterator = None  # persistent workers have their own copies of the dataset

    def get_buffer(self) -> list[Pair]:
        """The batches fetched in this process; workers keep their own."""
        return self.dataset.buffer
