"""Keeping Python's garbage collector out of work that makes only lasting objects."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Collecting among them frees nothing, and soon sets off a full collection: 130 ms once torch is loaded."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
