"""Makes a forked child let go of what it inherited. Whatever is added to `close_after_fork` is closed in the child.

A child that kept its parent's streams would hide the parent's death. One that kept its mappings would keep a dead
unit's memory, and one that kept a lock would never release it.
"""

import os
import weakref
from typing import Protocol


class Closable(Protocol):
    def close(self) -> None: ...


close_after_fork: "weakref.WeakSet[Closable]" = weakref.WeakSet()


def _close_inherited() -> None:
    for inherited in list(close_after_fork):
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)
