"""One Python object as a pickled cell.

The cell is a header (the type's name and each section's size), the pickle, then large buffers such as
arrays. Those are written without a copy and aligned, so that what is read back uses them where they lie.
"""

import io
import pickle
import sys
from typing import Any

import msgspec

from transfer_queue.protocol import pickles
from transfer_queue.protocol.framing import HEADER
from transfer_queue.protocol.values import Unopened, encode, type_name

ALIGNMENT = 64
_OUT_OF_BAND = 4096
_decode_header = msgspec.msgpack.Decoder(tuple[str, list[int]]).decode


def _reduce_if_tensor(value: Any) -> Any:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor_type is None or not isinstance(value, tensor_type):
        return NotImplemented
    from transfer_queue.codec.tensors import reduce_tensor

    return reduce_tensor(value)


# Every client imports this module, so this holds for the tensors in its tags too.
pickles.add_reducer(_reduce_if_tensor)


def dump(value: Any) -> list[memoryview]:
    file, large = io.BytesIO(), []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _OUT_OF_BAND and not raw.readonly:
            large.append(raw)
            return False
        return True

    pickles.Pickler(file, protocol=5, buffer_callback=keep_in_band).dump(value)
    sections = [file.getbuffer(), *large]
    header = encode((type_name(value), [len(section) for section in sections]))
    parts = [memoryview(HEADER.pack(len(header)) + header), sections[0]]
    size = len(parts[0]) + len(parts[1])
    for section in large:
        padding = -size % ALIGNMENT
        parts += [memoryview(bytes(padding)), section]
        size += padding + len(section)
    return parts


def load(cell: memoryview, allow_pickle: bool) -> Any:
    at = HEADER.size + HEADER.unpack_from(cell)[0]
    name, sizes = _decode_header(cell[HEADER.size : at])
    if not allow_pickle:
        return Unopened(name, len(cell))
    sections = []
    for size in sizes:
        sections.append(cell[at : at + size])
        at += size + -(at + size) % ALIGNMENT
    return pickles.loads(sections[0], buffers=sections[1:])
