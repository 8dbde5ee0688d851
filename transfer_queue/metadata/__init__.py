"""Handles to rows in the store: a BatchMeta names them by row id, and a KVBatchMeta by key.

Neither holds a field's data, so they are cheap to send between processes. Importing them loads neither torch nor Ray.
"""

from transfer_queue.metadata.batch_meta import BatchMeta
from transfer_queue.metadata.grants import Grants
from transfer_queue.metadata.kv_batch_meta import KVBatchMeta
from transfer_queue.metadata.samples import Sample, Samples

__all__ = ["BatchMeta", "Grants", "KVBatchMeta", "Sample", "Samples"]

# Users store pickles of these classes. Those name this package, whichever file defines the class.
for _exported in (BatchMeta, Grants, KVBatchMeta, Sample, Samples):
    _exported.__module__ = __name__

# NeMo-RL looks for this name. It says that a field of one scalar a row needs no patch of NeMo-RL's own.
_nrl_scalar_schema_patched = True
