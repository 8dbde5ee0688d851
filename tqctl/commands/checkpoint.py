import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tqctl import safety, target
from tqctl.options import Yes
from tqctl.output import printer

if TYPE_CHECKING:
    from transfer_queue.client.checkpoint import Summary

Folder = Annotated[Path, typer.Argument(metavar="FOLDER", file_okay=False, help="A folder on this machine.")]


@dataclass
class Checkpoint:
    folder: str
    created: str
    version: int
    rows: int
    bytes: int
    partitions: dict[str, int]
    metadata: dict[str, Any]

    @classmethod
    def of(cls, folder: Path, summary: "Summary") -> "Checkpoint":
        sizes = sum(summary.partitions.values()), summary.bytes
        return cls(str(folder), summary.created, summary.version, *sizes, summary.partitions, summary.user_metadata)

    @property
    def contents(self) -> str:
        return f"{printer.amount(self.rows, self.bytes)} in {printer.count(len(self.partitions), 'partition')}"


def save(
    folder: Folder,
    skip_lost: Annotated[
        bool, typer.Option("--skip-lost", help="Save without the rows that were lost with a unit, instead of failing.")
    ] = False,
) -> None:
    """Save one instant's state, while the store goes on serving.

    A checkpoint that is in the folder already is replaced once the new one is whole.
    """
    with target.admin(moves_rows=True) as admin, printer.progress("Saving", in_bytes=True) as update:
        summary = admin.save_checkpoint(folder, progress=_reporting(update), skip_lost=skip_lost)
    printer.show(Checkpoint.of(folder, summary), lambda saved: [f"Saved {saved.contents} to {saved.folder}."])


def load(folder: Folder, yes: Yes = False) -> None:
    """Replace the store's contents with a checkpoint's."""
    from transfer_queue.client.checkpoint import read_summary

    read_summary(folder)
    with target.admin(moves_rows=True) as admin:
        before = admin.status()
        held = printer.amount(before.rows, before.bytes)
        safety.confirm_change(admin, f"Replace the {held} that the store holds?", yes, before.rows)
        with printer.progress("Loading", in_bytes=True) as update:
            summary = admin.load_checkpoint(folder, _reporting(update))
    replaced = f", in place of {printer.count(before.rows, 'row')}" * bool(before.rows)
    printer.show(Checkpoint.of(folder, summary), lambda loaded: [f"Loaded {loaded.contents}{replaced}."])


def show(folder: Folder) -> None:
    """Say what a checkpoint holds. Needs no deployment."""
    from transfer_queue.client.checkpoint import read_summary

    printer.show(Checkpoint.of(folder, read_summary(folder)), _view)


def _reporting(update: Callable[..., None]) -> Callable[[int, int], None]:
    return lambda done, total: update(completed=done, total=total)


def _view(checkpoint: Checkpoint) -> printer.Parts:
    facts = [("folder", checkpoint.folder), ("created", checkpoint.created), ("holds", checkpoint.contents)]
    metadata = [("metadata", json.dumps(checkpoint.metadata, ensure_ascii=False))] * bool(checkpoint.metadata)
    yield printer.facts([*facts, ("format", f"version {checkpoint.version}"), *metadata])
    if checkpoint.partitions:
        yield printer.table(["partition", ">rows"], checkpoint.partitions.items())
