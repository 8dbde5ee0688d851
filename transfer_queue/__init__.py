"""A store for the samples that RL post-training stages pass to each other.

The imports under `if TYPE_CHECKING` are the public names. Python does not run them here: `__getattr__` imports each
name when it is first used, so that a process loads torch or Ray only if it needs them.
To make a name public, add its import to that block.
"""

import ast
import importlib.util
from typing import TYPE_CHECKING, Any

from transfer_queue.runtime.collector import collection_paused
from transfer_queue.version import __version__

if TYPE_CHECKING:
    from transfer_queue.client.admin import Admin
    from transfer_queue.client.api import AsyncTransferQueueClient, TransferQueueClient
    from transfer_queue.cluster.actors import SimpleStorageUnit, TransferQueueController, process_zmq_server_info
    from transfer_queue.codec.batch import Batch
    from transfer_queue.codec.column import Column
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


def _modules_by_public_name() -> dict[str, str]:
    """Reads the imports above from this file's source, so that they are the only list of the public names."""
    with open(__file__, "rb") as source:
        statements = ast.parse(source.read()).body
    type_checking_block = next(statement for statement in statements if isinstance(statement, ast.If))
    modules = {}
    for statement in type_checking_block.body:
        assert isinstance(statement, ast.ImportFrom) and statement.module
        for imported in statement.names:
            modules[imported.name] = statement.module
    return modules


_MODULES = _modules_by_public_name()
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    """Imports a public name, or a submodule such as `tq.sampler`, when it is first used."""
    if name in _MODULES:
        with collection_paused():
            value = getattr(importlib.import_module(_MODULES[name]), name)
        globals()[name] = value  # Python finds it there next time, without calling this function.
        return value
    submodule = f"{__name__}.{name}"
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(submodule):
        return importlib.import_module(submodule)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
