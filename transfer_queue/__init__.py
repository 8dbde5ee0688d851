"""A store for the samples that RL post-training stages pass to each other.

Names are imported on first use, so that a process pays only for the parts that it needs.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from transfer_queue.runtime.collector import collection_paused

__version__ = "0.2.0"

if TYPE_CHECKING:
    from transfer_queue.client.admin import Admin
    from transfer_queue.client.api import AsyncTransferQueueClient, TransferQueueClient
    from transfer_queue.cluster.actors import SimpleStorageUnit, TransferQueueController, process_zmq_server_info
    from transfer_queue.codec.batch import Batch
    from transfer_queue.codec.columns import Column
    from transfer_queue.dataloader import ShardedLoader, StreamingDataLoader, StreamingDataset
    from transfer_queue.errors import (
        CapacityError,
        CheckpointError,
        ConfigError,
        EndOfStream,
        FieldError,
        InvalidRequest,
        LeaseLost,
        NotInitialized,
        OutcomeUnknown,
        OutOfResources,
        Refused,
        RowsLost,
        SamplerError,
        StorageKeyNotFoundError,
        TimedOut,
        TransferQueueError,
        UnitUnavailable,
        Unreachable,
    )
    from transfer_queue.interface import close, get_client, get_metrics_endpoint, init, load_checkpoint, save_checkpoint
    from transfer_queue.kv import (
        async_kv_batch_get,
        async_kv_batch_get_by_meta,
        async_kv_batch_put,
        async_kv_clear,
        async_kv_list,
        async_kv_put,
        async_kv_wait,
        kv_batch_get,
        kv_batch_get_by_meta,
        kv_batch_put,
        kv_clear,
        kv_list,
        kv_put,
        kv_wait,
    )
    from transfer_queue.metadata import BatchMeta, KVBatchMeta
    from transfer_queue.protocol.endpoint import ZMQServerInfo
    from transfer_queue.sampler import (
        BaseSampler,
        GRPOGroupNSampler,
        PrioritySampler,
        RankAwareSampler,
        SeqlenBalancedSampler,
        SequentialSampler,
        TokenBudgetSampler,
    )
    from transfer_queue.utils.utils import get_placement_group

_NAMES = {
    "client.admin": "Admin",
    "client.api": "AsyncTransferQueueClient TransferQueueClient",
    "cluster.actors": "SimpleStorageUnit TransferQueueController process_zmq_server_info",
    "codec.batch": "Batch",
    "codec.columns": "Column",
    "dataloader": "ShardedLoader StreamingDataLoader StreamingDataset",
    "errors": "CapacityError CheckpointError ConfigError EndOfStream FieldError InvalidRequest LeaseLost "
    "NotInitialized OutcomeUnknown OutOfResources Refused RowsLost SamplerError StorageKeyNotFoundError "
    "TimedOut TransferQueueError UnitUnavailable Unreachable",
    "interface": "close get_client get_metrics_endpoint init load_checkpoint save_checkpoint",
    "kv": "async_kv_batch_get async_kv_batch_get_by_meta async_kv_batch_put async_kv_clear "
    "async_kv_list async_kv_put async_kv_wait kv_batch_get kv_batch_get_by_meta kv_batch_put "
    "kv_clear kv_list kv_put kv_wait",
    "metadata": "BatchMeta KVBatchMeta",
    "sampler": "BaseSampler GRPOGroupNSampler PrioritySampler RankAwareSampler SeqlenBalancedSampler "
    "SequentialSampler TokenBudgetSampler",
    "utils.utils": "get_placement_group",
    "protocol.endpoint": "ZMQServerInfo",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        if not name.startswith("_") and name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collection_paused():
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
