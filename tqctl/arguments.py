"""The arguments and options that several commands have, as types for their parameters."""

from typing import Annotated, Literal

import typer

from tqctl.options import shared
from transfer_queue.admin import recorded_deployment
from transfer_queue.errors import TransferQueueError

_COMPLETION_SECONDS = 1.0
_MOST_UNITS = 4096


def _complete_partition(context: typer.Context, incomplete: str) -> list[str]:
    """Completion must be quick and silent, so it never searches Ray and it reports no error."""
    try:
        location = recorded_deployment(context.params.get("name") or shared.name)
        if location is None or not location.answers():
            return []
        with location.connect(timeout=_COMPLETION_SECONDS) as admin:
            names = [summary.partition for summary in admin.partitions()]
    except TransferQueueError:
        return []
    return [name for name in names if name.startswith(incomplete) and name.isprintable()]


Partition = Annotated[
    str, typer.Argument(metavar="PARTITION", help="The partition.", autocompletion=_complete_partition)
]
AnyPartition = Annotated[
    str | None,
    typer.Argument(metavar="PARTITION", help="By default, all of them.", autocompletion=_complete_partition),
]
Keys = Annotated[list[str] | None, typer.Option("--key", metavar="K", help="Only this row. Can be repeated.")]
Watch = Annotated[bool, typer.Option("--watch", "-w", help="Show it anew every second, until q or Ctrl-C.")]
AllowPickle = Annotated[
    bool, typer.Option("--allow-pickle", help="Load pickled values, which runs code that their writer chose.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")]


def parse_units(text: str) -> int | Literal["auto"]:
    if text == "auto":
        return "auto"
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_UNITS:
        raise typer.BadParameter(f"the number of units must be auto, or from 1 to {_MOST_UNITS}, not {text!r}")
    return int(text)
