"""`tqctl scale` and `tqctl drain`, which change a deployment's units while it serves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from tqctl import target
from tqctl.options import shared
from tqctl.output import printer
from transfer_queue.admin import Resized, drain_unit, scale_deployment


def scale(count: Annotated[int, typer.Argument(metavar="N", min=1, max=4096, help="The number of units.")]) -> None:
    """Add or remove units, while serving.

    New units go to the hosts that have fewest. The newest are removed, once their rows have moved to the others.
    """
    location = target.find()
    with _progress_bar() as progress:
        result = scale_deployment(location, count, progress, shared.ray.quiet)
    printer.show(result, _view)


def drain(unit: Annotated[str, typer.Argument(metavar="UNIT", help="As `tqctl status` names it.")]) -> None:
    """Move a unit's rows to the others, then end it."""
    location = target.find()
    with _progress_bar() as progress:
        result = drain_unit(location, unit, progress, shared.ray.quiet)
    printer.show(result, _view)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    with printer.progress("Resizing") as update:

        def show_draining(unit: str, moved: int, total: int) -> None:
            update(description=f"Draining {unit}", completed=moved, total=total)

        yield show_draining


def _view(result: Resized) -> printer.Parts:
    sentences = []
    if result.added:
        sentences.append(f"Added {', '.join(result.added)}.")
    if result.removed:
        sentences.append(f"Removed {', '.join(result.removed)}.")
    if not sentences:
        sentences.append("No change.")
    sentences.append(f"The deployment has {printer.count(len(result.units), 'unit')}.")
    yield " ".join(sentences)
