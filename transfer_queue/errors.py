"""Every error that the store raises.

Most also derive from the built-in error that a caller would expect, such as ValueError or TimeoutError. A server sends
an error as its class's name and its message, and the client raises it again from `BY_NAME`.
"""

from collections.abc import Sequence


class TransferQueueError(RuntimeError):
    """The base of all the store's errors."""

    def __str__(self) -> str:
        # Without this, the errors that derive from KeyError would put their message in quotes.
        if not self.args:
            return ""
        return str(self.args[0])


class InvalidRequest(TransferQueueError, ValueError):
    """The arguments of a call are wrong, or pass a limit. Nothing was changed."""


class WrongType(InvalidRequest, TypeError):
    """An argument has the wrong type."""


class FieldError(InvalidRequest):
    """A field is absent, or its rows can't be returned as one column."""


class ConfigError(InvalidRequest):
    """A setting is wrong."""


class StorageKeyNotFoundError(TransferQueueError, KeyError, ValueError):
    """A key, row or partition does not exist, or no longer does."""


class NotInitialized(TransferQueueError, AssertionError):
    """`init` has not been called, or the client is closed."""


class TimedOut(TransferQueueError, TimeoutError):
    """A call made no progress within its timeout."""


class Unreachable(TimedOut, ConnectionError):
    """No controller answers."""


class Refused(TransferQueueError, PermissionError):
    """A server rejected the token or the protocol version."""


class UnitUnavailable(TransferQueueError, ConnectionError):
    """A storage unit that the call needs does not answer."""


class RowsLost(TransferQueueError):
    """Every copy of these rows is gone, usually because their hosts died."""


class CapacityError(TransferQueueError):
    """The store, or a partition, has no room for a put."""


class OutOfResources(TransferQueueError):
    """This process has run out of file descriptors, memory, address space or threads."""


class OutcomeUnknown(TimedOut):
    """A change was sent but not confirmed. Either all of it took effect, or none of it did."""


class LeaseLost(TransferQueueError):
    """The rows were handed out again before they were acknowledged."""


class EndOfStream(TransferQueueError):
    """The partition is sealed and has no more rows for this task."""

    LEFT_OUT = "; never handed out: "  # in the message, this comes before `left_out`

    @property
    def left_out(self) -> str:
        """Describes the rows that were lost, set aside or never completed. It is empty if there are none."""
        return str(self).partition(self.LEFT_OUT)[2]


class SamplerError(TransferQueueError):
    """A user's sampler raised, or chose rows that don't exist."""


class CheckpointError(TransferQueueError, ValueError):
    """A checkpoint is damaged, or was written by a newer release."""


class ExtentsDropped(TransferQueueError):
    """A commit came after its extents were given up. The client writes them again."""


class Aborted(TransferQueueError):
    """A call arrived after its client had given it up, and so did nothing."""


class Paused(TransferQueueError):
    """The controller can't write its journal, and so did nothing. The client asks again."""


BY_NAME = {
    name: kind
    for name, kind in list(globals().items())
    if isinstance(kind, type) and issubclass(kind, TransferQueueError)
}

_LONGEST_NAME = 80  # characters


def some(items: Sequence[object], most: int = 5) -> str:
    """Names the first few of many things, for a message: `some(range(9), 2)` is "0, 1 and 7 more"."""
    named = ", ".join(repr(item)[:_LONGEST_NAME] for item in items[:most])
    if len(items) <= most:
        return named
    return f"{named} and {len(items) - most:,} more"
