"""Connecting a command to the deployment that `--name` and `--address` choose."""

from contextlib import AbstractContextManager
from typing import Any

from tqctl.failures import Code, Failure
from tqctl.options import shared
from transfer_queue.admin import ANSWER_SECONDS, Admin, Location, PartitionSummary, find_deployment


def find() -> Location:
    return find_deployment(shared.name, shared.ray)


def connect(*, moves_rows: bool = False, **settings: Any) -> AbstractContextManager[Admin]:
    """A command that only looks gives up soon. One that `moves_rows` gets the deployment's own timeout."""
    if not moves_rows:
        settings["timeout"] = ANSWER_SECONDS
    return find().connect(**settings)


def existing_partition(admin: Admin, partition: str) -> PartitionSummary:
    """Fails if there is no such partition."""
    for summary in admin.partitions():
        if summary.partition == partition:
            return summary
    raise Failure(f"partition {partition!r} not found", "`tqctl inspect partition` lists them.", Code.NOT_FOUND)
