"""A message on a stream, or an entry in the journal, comes after its length."""

import struct

HEADER = struct.Struct("<I")


def framed(payload: bytes) -> bytes:
    return HEADER.pack(len(payload)) + payload
