"""Keeps Python's garbage collector out of work that makes only lasting objects, such as an import."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Turns the collector off for the block.

    Among lasting objects it would free nothing, and would soon start a full collection: 130 ms once torch is loaded.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
