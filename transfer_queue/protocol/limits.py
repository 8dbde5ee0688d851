"""The protocol's version and its limits."""

PROTOCOL_VERSION = 3

EXTENT_BITS = 22
EXTENT_BYTES = 1 << EXTENT_BITS
FRAME_BITS = 20
FRAME_BYTES = 1 << FRAME_BITS
# Up to this many bytes travel inside a message: that costs less than pinning them, or than frames of their own.
INLINE_BYTES = 32 << 10
# An extent's key is its writer's client id, then the writer's own count of extents.
EXTENT_NUMBER_BITS = 36

MAX_NAME_LENGTH = 4096  # characters in a key, or in the name of a field, partition or task
MAX_TAG_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_FIELDS = 4096
MAX_RANK = 64
MAX_PUT_ROWS = 1 << 24
MAX_BATCH_SIZE = 1 << 31
MAX_COUNT = 1 << 62  # a limit or a size above this means the same as this
MAX_CONTROLLER_MESSAGE = 1 << 30
# Until it has seen a peer's token, ZMQ buffers a frame of this size for it too.
MAX_UNIT_MESSAGE = FRAME_BYTES
