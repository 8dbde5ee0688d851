"""`tqctl checkpoint save`, `load` and `show`."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from tqctl import safety, target
from tqctl.arguments import Yes
from tqctl.output import printer
from transfer_queue import admin as library  # as a module, so that completing an option doesn't load numpy

Folder = Annotated[Path, typer.Argument(metavar="FOLDER", file_okay=False, help="A folder on this machine.")]


@dataclass
class CheckpointReport:
    folder: str
    created: str
    version: int
    rows: int
    bytes: int
    partitions: dict[str, int]  # the rows in each
    metadata: dict[str, Any]

    @classmethod
    def of(cls, folder: Path, summary: "library.Summary") -> "CheckpointReport":
        return cls(
            folder=str(folder),
            created=summary.created,
            version=summary.version,
            rows=sum(summary.partitions.values()),
            bytes=summary.bytes,
            partitions=summary.partitions,
            metadata=summary.user_metadata,
        )

    @property
    def contents(self) -> str:
        return f"{printer.amount(self.rows, self.bytes)} in {printer.count(len(self.partitions), 'partition')}"


def save(
    folder: Folder,
    skip_lost: Annotated[
        bool, typer.Option("--skip-lost", help="Save without the rows that were lost, instead of failing.")
    ] = False,
) -> None:
    """Save one instant's state, while the store goes on serving.

    A checkpoint that is in the folder already is replaced once the new one is whole.
    """
    with target.connect(moves_rows=True) as admin, _progress_bar("Saving") as progress:
        summary = admin.save_checkpoint(folder, progress=progress, skip_lost=skip_lost)
    report = CheckpointReport.of(folder, summary)
    printer.show(report, lambda _: [f"Saved {report.contents} to {report.folder}."])


def load(folder: Folder, yes: Yes = False) -> None:
    """Replace the store's contents with a checkpoint's."""
    library.read_summary(folder)  # A folder that holds no checkpoint fails before anyone is asked.
    with target.connect(moves_rows=True) as admin:
        before = admin.status()
        question = f"Replace the {printer.amount(before.rows, before.bytes)} that the store holds?"
        safety.confirm_change(admin.clients(), question, yes, before.rows)
        with _progress_bar("Loading") as progress:
            summary = admin.load_checkpoint(folder, progress)
    report = CheckpointReport.of(folder, summary)
    sentence = f"Loaded {report.contents}"
    if before.rows:
        sentence += f", in place of {printer.count(before.rows, 'row')}"
    printer.show(report, lambda _: [f"{sentence}."])


def show(folder: Folder) -> None:
    """Say what a checkpoint holds. Needs no deployment."""
    printer.show(CheckpointReport.of(folder, library.read_summary(folder)), _view)


@contextlib.contextmanager
def _progress_bar(doing: str) -> Iterator[Callable[[int, int], None]]:
    with printer.progress(doing, in_bytes=True) as update:
        yield lambda done, total: update(completed=done, total=total)


def _view(report: CheckpointReport) -> printer.Parts:
    facts = {
        "folder": report.folder,
        "created": report.created,
        "holds": report.contents,
        "format": f"version {report.version}",
    }
    if report.metadata:
        facts["metadata"] = json.dumps(report.metadata, ensure_ascii=False)
    yield printer.facts(facts.items())
    if report.partitions:
        yield printer.table(["partition", ">rows"], report.partitions.items())
