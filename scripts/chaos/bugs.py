"""Bugs to patch into the store at run time, to show that the checker finds them."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from transfer_queue.client import session
from transfer_queue.client.access import Access
from transfer_queue.client.units import UnitLink
from transfer_queue.controller import changes
from transfer_queue.controller.journal import Journal
from transfer_queue.controller.rows import RowRequests
from transfer_queue.controller.store import Store
from transfer_queue.wire import messages


def wrap(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method with a function that gets the original as its first argument."""
    original = getattr(owner, name)
    return lambda bug: setattr(owner, name, lambda *args, **kwargs: bug(original, *args, **kwargs))


def put_field_by_field() -> None:
    @wrap(Access, "put")
    def put(original: Any, self: Access, target: Any, batch: Any, timeout: float) -> Any:
        if batch.keys is None:
            return (yield from original(self, target, batch, timeout))
        for field, column in batch.columns.items():
            written = yield from original(self, target, dataclasses.replace(batch, columns={field: column}), timeout)
        return written


def read_from_the_wrong_place() -> None:
    reads = itertools.count(1)

    @wrap(UnitLink, "read")
    def read(original: Any, self: UnitLink, keys: Any, ranges: Any, *rest: Any) -> Any:
        return original(self, keys, ranges if next(reads) % 3 else ranges._replace(offset=ranges.offset ^ 64), *rest)


def cache_listings() -> None:
    listings: dict[tuple[str, int], Any] = {}

    @wrap(RowRequests, "list_keys")
    def list_keys(original: Any, self: RowRequests, request: Any) -> Any:
        return listings.setdefault((request.prefix, self._store.next_row // 200), original(self, request))


def forget_acknowledgements() -> None:
    def forgotten(change: Any) -> Any:
        return messages.Settle(change.lease, "untried") if isinstance(change, messages.Settle) else change

    @wrap(Journal, "append")
    def append(original: Any, self: Journal, entries: Any) -> None:
        original(self, [msgspec.structs.replace(e, changes=list(map(forgotten, e.changes))) for e in entries])


def drop_lost_rows_silently() -> None:
    @wrap(Store, "_lose")
    def lose(original: Any, self: Store, *args: Any) -> None:
        original(self, *args)
        for partition in self.partitions.values():
            self._apply(changes.Drop(partition.name, partition.ids[partition.lost].tobytes()), None)


def ignore_timeouts() -> None:
    session.GRACE = 60.0


BUGS = {
    bug.__name__: bug
    for bug in (
        put_field_by_field,
        read_from_the_wrong_place,
        cache_listings,
        forget_acknowledgements,
        drop_lost_rows_silently,
        ignore_timeouts,
    )
}


def plant(names: Sequence[str], folder: Path) -> None:
    """In every Python process that this one starts from now on."""
    (folder / "sitecustomize.py").write_text(f"import {__name__} as bugs\n" + "".join(f"bugs.{n}()\n" for n in names))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])
