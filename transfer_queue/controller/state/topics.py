"""What a parked call can wait for. Applying a change announces topics, and the calls that wait for them are tried."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

Topic = Hashable

ROOM = "room"  # memory may have been freed
UNITS = "units"  # a unit has come, gone or reported, or has something to free
LOADED = "loaded"  # a checkpoint has replaced the contents
SWEPT = "swept"  # nothing is left of any row that has been cleared


class KeyWritten(NamedTuple):
    partition: str
    key: str


def anything(partition: str) -> Topic:
    """A change that can matter to any take, such as a seal, a clear or a loss. A wait for keys needs `KeyWritten`."""
    return partition, "anything"


def rows_written(partition: str) -> Topic:
    """Rows have been added, or tags changed."""
    return partition, "rows"


def field_written(partition: str, field: str) -> Topic:
    return partition, "field", field


def task_changed(partition: str, task: str) -> Topic:
    """The task has been given rows, or has given some back."""
    return partition, "task", task


def of_writes(partition: str, fields: Iterable[str]) -> list[Topic]:
    """Everything that can make a row ready for a reader of these fields."""
    return [anything(partition), rows_written(partition), *(field_written(partition, field) for field in fields)]
