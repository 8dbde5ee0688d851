"""A message on a stream, or an entry in the journal, comes after its length."""

import struct

HEADER = struct.Struct("<I")
LARGEST_PAYLOAD = (1 << 32) - 1

Payload = bytes | list[bytes]  # a long message may be in pieces


def framed(payload: bytes) -> bytes:
    return HEADER.pack(len(payload)) + payload
