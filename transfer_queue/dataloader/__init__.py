"""Rows as a stream of batches for a training loop."""

from transfer_queue.dataloader.sharded_loader import ShardedLoader
from transfer_queue.dataloader.streaming_dataloader import StreamingDataLoader
from transfer_queue.dataloader.streaming_dataset import StreamingDataset

__all__ = ["ShardedLoader", "StreamingDataLoader", "StreamingDataset"]
