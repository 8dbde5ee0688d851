"""Stores one Python object as a pickled cell, and loads it again. `protocol.pickles` does the pickling itself.

A cell holds these, in order:

1. The size of the header.
2. The header, in msgpack: the name of the object's type, and the size of each section.
3. The first section, which is the pickle.
4. A section for each large buffer in the object, such as an array. These are written without a copy. Each is aligned,
   so that the loaded object can use it where it lies.
5. If there are such sections, padding. The next cell is then aligned too, so that a get can map them all.
"""

import io
import pickle
import sys
from typing import Any

import msgspec

from transfer_queue.protocol.framing import HEADER
from transfer_queue.protocol.pickles import Pickler, add_reducer, loads
from transfer_queue.protocol.values import Unopened, encode, type_name

ALIGNMENT = 64
_LARGE_BUFFER_BYTES = 4096
_decode_header = msgspec.msgpack.Decoder(tuple[str, list[int]]).decode


def _reduce_if_tensor(value: Any) -> Any:
    # A process that has not imported torch can hold no tensor.
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor_type is None or not isinstance(value, tensor_type):
        return NotImplemented
    from transfer_queue.codec.tensors import reduce_tensor

    return reduce_tensor(value)


# Every client imports this module, so the tensors in its tags are pickled in this way too.
add_reducer(_reduce_if_tensor)


def dump(value: Any) -> list[memoryview]:
    """The cell's bytes, in several parts."""
    file = io.BytesIO()
    large_buffers: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < _LARGE_BUFFER_BYTES or raw.readonly:
            return True
        large_buffers.append(raw)
        return False

    Pickler(file, protocol=5, buffer_callback=stays_in_pickle).dump(value)
    pickled = file.getbuffer()
    section_sizes = [len(section) for section in (pickled, *large_buffers)]
    header = encode((type_name(value), section_sizes))
    prefix = memoryview(HEADER.pack(len(header)) + header)

    parts = [prefix, pickled]
    size = len(prefix) + len(pickled)
    for buffer in large_buffers:
        padding = -size % ALIGNMENT
        parts += [memoryview(bytes(padding)), buffer]
        size += padding + len(buffer)
    if large_buffers:
        parts.append(memoryview(bytes(-size % ALIGNMENT)))
    return parts


def load(cell: memoryview, allow_pickle: bool) -> Any:
    """The object in a cell. Loading a pickle can run any code, so without `allow_pickle` it is left `Unopened`."""
    (header_size,) = HEADER.unpack_from(cell)
    position = HEADER.size + header_size
    name, section_sizes = _decode_header(cell[HEADER.size : position])
    if not allow_pickle:
        return Unopened(name, len(cell))
    sections = []
    for size in section_sizes:
        sections.append(cell[position : position + size])
        position += size
        position += -position % ALIGNMENT
    return loads(sections[0], buffers=sections[1:])
