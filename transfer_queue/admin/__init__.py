"""The interface for an operator's tools. `tqctl` is built on it, and docs/admin.md describes it.

The names in `__all__` are the interface, and the modules of this package are private. Each name is imported when it is
first used, so a tool that only looks at a deployment loads neither Ray, torch, numpy nor OmegaConf.
"""

# mypy: implicit-reexport
# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transfer_queue.admin.columns import DTYPE_SIZES, CellType, RawCell, cell_types, raw_cells, tensor_column
    from transfer_queue.admin.errors import DeploymentGone, NameInUse, NoDeployment, OnAnotherHost, RayAddressIsURL
    from transfer_queue.admin.finding import (
        ANSWER_SECONDS,
        Location,
        deployment_name,
        find_deployment,
        list_deployments,
        recorded_deployment,
    )
    from transfer_queue.admin.ray_clusters import RayChoice, join_ray, throwaway_ray
    from transfer_queue.admin.resizing import Resized, drain_unit, scale_deployment
    from transfer_queue.admin.settings import default_settings, read_settings
    from transfer_queue.admin.starting import Startup, start_deployment
    from transfer_queue.admin.stopping import Stopped, Usage, stop_deployment
    from transfer_queue.admin.temporary import TemporaryDeployment, start_temporary
    from transfer_queue.client.admin import Admin, Reach, Reading
    from transfer_queue.client.checkpoint import Summary, read_summary
    from transfer_queue.codec.arrays import numpy_dtype
    from transfer_queue.codec.batch import Batch
    from transfer_queue.codec.column import Column
    from transfer_queue.protocol.endpoint import Endpoint, join_address
    from transfer_queue.protocol.limits import INLINE_BYTES, MAX_DEPTH, MAX_FIELDS, MAX_RANK
    from transfer_queue.protocol.messages import Amount
    from transfer_queue.protocol.reports import (
        LATENCY_BUCKETS,
        MOST_STALLS,
        Cause,
        ClientStatus,
        ControllerStatus,
        FieldStatus,
        Latency,
        PartitionStatus,
        PartitionSummary,
        SampleStatus,
        Stall,
        Status,
        TaskStatus,
        UnitStatus,
    )
    from transfer_queue.protocol.values import Unopened, is_plain, is_text, type_name
    from transfer_queue.runtime.host_memory import host_memory

_NAMES_BY_MODULE = {
    # Finding and running deployments
    "admin.finding": "ANSWER_SECONDS Location deployment_name find_deployment list_deployments recorded_deployment",
    "admin.starting": "Startup start_deployment",
    "admin.stopping": "Stopped Usage stop_deployment",
    "admin.resizing": "Resized drain_unit scale_deployment",
    "admin.temporary": "TemporaryDeployment start_temporary",
    "admin.settings": "default_settings read_settings",
    "admin.ray_clusters": "RayChoice join_ray throwaway_ray",
    "admin.errors": "DeploymentGone NameInUse NoDeployment OnAnotherHost RayAddressIsURL",
    "runtime.host_memory": "host_memory",
    # The client, and what it reports
    "client.admin": "Admin Reach Reading",
    "client.checkpoint": "Summary read_summary",
    "protocol.endpoint": "Endpoint join_address",
    "protocol.messages": "Amount",
    "protocol.reports": "LATENCY_BUCKETS MOST_STALLS Cause ClientStatus ControllerStatus FieldStatus Latency "
    "PartitionStatus PartitionSummary SampleStatus Stall Status TaskStatus UnitStatus",
    # Rows, without torch
    "admin.columns": "DTYPE_SIZES CellType RawCell cell_types raw_cells tensor_column",
    "codec.batch": "Batch",
    "codec.column": "Column numpy_dtype",
    "protocol.limits": "INLINE_BYTES MAX_DEPTH MAX_FIELDS MAX_RANK",
    "protocol.values": "Unopened is_plain is_text type_name",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)

if not TYPE_CHECKING:  # A type checker that saw this function would accept any name at all.

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"transfer_queue.{_MODULE_OF[name]}")
        globals()[name] = getattr(module, name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
