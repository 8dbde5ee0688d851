"""Lets any thread run on a given stream of an accelerator. This module loads without torch.

Torch keeps a current device and a current stream for each thread. Every accelerator that has streams offers the same
calls for them, in a module such as `torch.cuda`, `torch.xpu` or `torch.npu`.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class StreamScope:
    """Makes a stream and its device current. It may be entered again and again, by several threads at once."""

    def __init__(self, accelerator: Any, stream: Any) -> None:
        self._accelerator = accelerator
        self._stream = stream
        self._entries: dict[int, list[contextlib.AbstractContextManager[None]]] = {}  # by thread id

    def __enter__(self) -> None:
        entry = self._switched()
        entry.__enter__()
        self._entries.setdefault(threading.get_ident(), []).append(entry)

    def __exit__(self, *error: object) -> None:
        entry = self._entries[threading.get_ident()].pop()
        entry.__exit__(None, None, None)

    @contextlib.contextmanager
    def _switched(self) -> Iterator[None]:
        # `accelerator.stream(...)` won't do. On leaving, it selects the stream of the thread's former device, which is
        # device 0 on a new thread, and so makes a context there.
        with self._on_device():
            former = self._accelerator.current_stream()
            self._accelerator.set_stream(self._stream)
            try:
                yield
            finally:
                self._accelerator.set_stream(former)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Entering `accelerator.device` may make a context on that device. Leaving it makes none on the former one."""
        index = self._stream.device.index
        # A thread that never chose a device is on device 0, which its process may not be using at all.
        if index == 0 and self._accelerator.current_device() == 0:
            return contextlib.nullcontext()
        return self._accelerator.device(index)  # type: ignore[no-any-return]


def has_streams(accelerator: Any) -> bool:
    """Whether this module, such as `torch.cuda`, has streams that a thread can switch to."""
    return hasattr(accelerator, "set_stream")
