"""Maps files at addresses of our own choosing, which Python's `mmap` can't do."""

import mmap

import numpy as np

from transfer_queue.runtime import libc
from transfer_queue.runtime.buffers import view_at

HUGE_PAGE = 2 << 20
_NO_ACCESS = 0


class AddressRange:
    """A run of addresses, into which pieces are mapped. They stay mapped as long as any `view` is in use.

    It starts at a multiple of `HUGE_PAGE`, because the kernel maps a huge page as one only at such an address.
    """

    def __init__(self, size: int) -> None:
        # When this object goes, Python unmaps its addresses, and with them whatever has been mapped over them.
        self._reserved = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE, prot=_NO_ACCESS)
        first, _ = np.frombuffer(self._reserved, np.uint8).__array_interface__["data"]
        self.address: int = first + -first % HUGE_PAGE

    def map_shared(self, descriptor: int, size: int) -> None:
        """Maps the start of the file at the start of the range. Writes go to the file."""
        libc.map_at(self.address, size, mmap.MAP_SHARED, descriptor, 0)

    def map_blank(self, size: int) -> None:
        """Makes the start of the range ordinary memory, which takes up nothing until it is written."""
        libc.map_at(self.address, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

    def map_private(self, offset: int, size: int, descriptor: int, start: int) -> None:
        """Maps the file from `start` on, at this offset. A page is copied when it is first written."""
        libc.map_at(self.address + offset, size, mmap.MAP_PRIVATE, descriptor, start)

    def view(self, offset: int, size: int) -> memoryview:
        """Every page of these bytes must have been mapped."""
        return view_at(self.address + offset, size, owner=self)
