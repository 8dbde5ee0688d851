"""`tqctl scale` and `tqctl drain`, which change a deployment's units while it serves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from tqctl import target
from tqctl.arguments import parse_units
from tqctl.output import printer
from transfer_queue.admin import Resized, drain_unit, scale_deployment


def scale(count: Annotated[str, typer.Argument(metavar="N", help="The number of units, or auto.")]) -> None:
    """Set the number of units, while serving.

    New units go to the hosts that have fewest. Others are removed once their rows have moved.
    With auto, there are at least two, and one on each node that has a client.
    """
    wanted = parse_units(count)
    location = target.find()
    with _progress_bar() as progress:
        result = scale_deployment(location, wanted, progress)
    printer.show(result, _view)


def drain(
    unit: Annotated[str, typer.Argument(metavar="UNIT|HOST", help="As `tqctl status` names it.")],
) -> None:
    """Move the rows off a unit or a host, then end its units.

    A node that is left with no unit gets none until the next `tqctl scale`.
    """
    location = target.find()
    with _progress_bar() as progress:
        result = drain_unit(location, unit, progress)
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
