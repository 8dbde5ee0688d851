"""The few words of shared memory by which a unit's clients learn whether their pins still stand.

A pin is a note in the unit's process, and dies with it. The arena lives on, and the unit's next process may reuse any
range that it finds no lock on (`range_locks.py`). So each process raises the arena's *generation* before it looks at
the locks, and a client reads the generation before it asks for a pin. If the generation is still the same later, then
the pin has stood until that moment, and every later process will see the locks that the client has taken by then.
"""

import contextlib
import mmap
import os

from transfer_queue.runtime import libc, range_locks

_GENERATION = 0
_USUAL_SIZE = 1
_HONOURS_LOCKS = 2
_SIZE = 3 * 8
_ENDED = -1


class ArenaHeader:
    """Maps the header's file. It does not keep the descriptor that it is given."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _SIZE)
        self._words = memoryview(mmap.mmap(descriptor, _SIZE)).cast("q")

    @property
    def generation(self) -> int:
        return self._words[_GENERATION]

    @property
    def usual_size(self) -> int:
        """How much of the arena a client maps at first. The unit goes beyond it only while readers keep much."""
        return self._words[_USUAL_SIZE]

    @property
    def honours_locks(self) -> bool:
        return bool(self._words[_HONOURS_LOCKS])

    def begin_generation(self, usual_size: int, honours_locks: bool) -> None:
        self._words[_USUAL_SIZE] = usual_size
        self._words[_HONOURS_LOCKS] = honours_locks
        self._words[_GENERATION] += 1

    def empty_dead_arena(self, descriptor: int) -> None:
        """Gives back the memory of an arena that no unit will serve again, except for what results still show.

        Otherwise all of it would stay for as long as any process mapped any of it.
        """
        self._words[_GENERATION] = _ENDED
        size = os.fstat(descriptor).st_size
        with contextlib.suppress(OSError):  # If the locks can't be seen, nothing is known to be unused.
            position = 0
            for start, end in [*range_locks.locked_parts(descriptor, 0, size), (size, size)]:
                if position < start:
                    libc.punch_hole(descriptor, position, start - position)
                position = end
