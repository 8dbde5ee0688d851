"""Reads and writes the tensors of a safetensors file as raw bytes, so that no dtype needs torch.

Such a file has the length of its header, then the header as JSON, and then the bytes of the tensors.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from tqctl.formats.arrays import Bytes
from tqctl.formats.chunks import RESERVED
from tqctl.formats.file_error import FileError
from transfer_queue.admin import DTYPE_SIZES

# If some rows lack a field, an export marks those that have it in a tensor named with this prefix and the field's name.
PRESENT_PREFIX = RESERVED + "present:"

_LENGTH_BYTES = 8
_ALIGNMENT = 8
_METADATA = "__metadata__"
_DTYPE_OF_CODE = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
# Safetensors 0.7 refuses a file that names these, so an export writes them as uint8.
_NEWER_CODES = ("F8_E4M3FNUZ", "F8_E5M2FNUZ")
WRITABLE_DTYPES = {dtype: code for code, dtype in _DTYPE_OF_CODE.items() if code not in _NEWER_CODES}


class FileTensor(NamedTuple):
    dtype: str
    shape: list[int]
    data: Bytes


def map_tensors(path: Path) -> tuple[dict[str, FileTensor], dict[str, str]]:
    """Returns the file's tensors, mapped into memory, and its metadata."""
    # The library checks the file. We don't take the tensors from it, as it gives bfloat16 and the like only by torch.
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    whole = np.asarray(np.memmap(path, np.uint8, "r"))
    header_end = _LENGTH_BYTES + int.from_bytes(whole[:_LENGTH_BYTES].tobytes(), "little")
    header = json.loads(whole[_LENGTH_BYTES:header_end].tobytes())
    header.pop(_METADATA, None)
    body = whole[header_end:]

    tensors = {}
    for name, entry in header.items():
        code = entry["dtype"]
        if code not in _DTYPE_OF_CODE:
            raise FileError(f"{name!r} has dtype {code}, which can't be stored", "Save it as uint8.")
        start, stop = entry["data_offsets"]
        tensors[name] = FileTensor(_DTYPE_OF_CODE[code], entry["shape"], body[start:stop])
    return tensors, metadata


def save_tensors(tensors: dict[str, FileTensor], metadata: dict[str, str], path: Path) -> None:
    """Writes the file without the library, whose writer of raw bytes differs between its releases."""
    # With the widest dtypes first, every tensor is aligned.
    names = sorted(tensors, key=lambda name: DTYPE_SIZES[tensors[name].dtype], reverse=True)
    header: dict[str, Any] = {_METADATA: metadata}
    start = 0
    for name in names:
        tensor = tensors[name]
        stop = start + tensor.data.nbytes
        header[name] = {"dtype": WRITABLE_DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, stop]}
        start = stop
    encoded = json.dumps(header).encode()
    padding = -len(encoded) % _ALIGNMENT
    encoded += b" " * padding

    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(_LENGTH_BYTES, "little"))
        file.write(encoded)
        for name in names:
            file.write(tensors[name].data.data)
