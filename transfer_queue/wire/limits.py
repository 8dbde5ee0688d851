"""The protocol's version and its limits."""

PROTOCOL_VERSION = 1

EXTENT_BITS = 22
EXTENT_BYTES = 1 << EXTENT_BITS
FRAME_BITS = 20
FRAME_BYTES = 1 << FRAME_BITS
# Up to this many bytes travel inside a message: that costs less than pinning them, or than frames of their own.
INLINE_BYTES = 32 << 10
# An extent's key is its writer's client id, then the writer's own count of extents.
SERIAL_BITS = 36

MAX_NAME_LENGTH = 4096  # characters in a key, or in the name of a field, partition or task
MAX_TAG_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_FIELDS = 4096
MAX_RANK = 64
MAX_RESERVED_ROWS = 1 << 24
MAX_CONTROLLER_MESSAGE = 1 << 30
MAX_UNIT_MESSAGE = 4 * EXTENT_BYTES


def usable_bytes(capacity: int, high_water: float, reserve: float) -> int:
    """How full a unit may be after a write that may use this share of the memory above the high-water mark."""
    return int(capacity * (high_water + (1 - high_water) * reserve))
