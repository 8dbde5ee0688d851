"""Carries the caller's device and stream to the threads that do the work of an async call.

Torch keeps both for each thread. Without this, a worker thread could copy a tensor before the caller's stream has
finished computing it.
"""

import contextlib
import sys
from typing import Any

from transfer_queue.codec.streams import StreamScope, has_streams

_BUILT_IN_ACCELERATORS = ("torch.cuda", "torch.xpu", "torch.mtia", "torch.hpu")
_NO_SCOPE = contextlib.nullcontext()


def capture() -> contextlib.AbstractContextManager[Any]:
    """This thread's device and stream, as a scope that any thread may enter, any number of times.

    It neither imports torch nor initialises an accelerator.
    """
    for name in _accelerator_modules():
        accelerator = sys.modules.get(name)
        is_initialized = getattr(accelerator, "is_initialized", None)
        if is_initialized is not None and is_initialized() and has_streams(accelerator):
            return StreamScope(accelerator, sys.modules[name].current_stream())
    return _NO_SCOPE


def _accelerator_modules() -> tuple[str, ...]:
    """The names of the modules that may drive an accelerator, whether or not they have been imported."""
    # A plug-in such as torch_npu gives torch's one spare device type a name. Torch has no public call that tells it.
    plug_in_name = getattr(sys.modules.get("torch._C"), "_get_privateuse1_backend_name", None)
    if plug_in_name is None:  # torch has not been imported
        return ()
    return (f"torch.{plug_in_name()}", *_BUILT_IN_ACCELERATORS)
