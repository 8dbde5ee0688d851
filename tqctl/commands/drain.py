import functools
from typing import Annotated

import typer

from tqctl.commands.scale import resizing


def drain(unit: Annotated[str, typer.Argument(metavar="UNIT", help="As `tqctl status` names it.")]) -> None:
    """Move a unit's rows to the others, then end it."""
    with resizing() as (name, admin, moving):
        from transfer_queue.cluster import deployment

        deployment.drain(name, admin, unit, functools.partial(moving, unit))
