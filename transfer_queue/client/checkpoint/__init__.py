"""Checkpoints. Their bytes are streamed through the calling process, so only it needs to reach the folder."""

from transfer_queue.client.checkpoint.folder import Folder, Progress, Summary, read_summary
from transfer_queue.client.checkpoint.loading import load
from transfer_queue.client.checkpoint.saving import save

__all__ = ["Folder", "Progress", "Summary", "load", "read_summary", "save"]
