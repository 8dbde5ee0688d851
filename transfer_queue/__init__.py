"""A store for the samples that RL post-training stages pass to each other.

Names are imported on first use, so that a process pays only for the parts that it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from transfer_queue.codec.batch import Batch as Batch
    from transfer_queue.codec.columns import Column as Column

_NAMES = {
    "codec.batch": "Batch",
    "codec.columns": "Column",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
