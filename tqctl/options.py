"""The options that every command takes, before or after its name."""

import enum
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer


class Output(str, enum.Enum):
    table = "table"
    json = "json"


@dataclass
class Shared:
    output: Output = Output.table
    name: str | None = None
    address: str | None = None
    debug: bool = False

    @property
    def deployment(self) -> str:
        from transfer_queue.cluster.discovery import DEFAULT_NAME

        return self.name or os.environ.get("TQCTL_NAME") or DEFAULT_NAME

    @property
    def ray_address(self) -> str | None:
        """None if the choice is left to us."""
        address = self.address or os.environ.get("RAY_ADDRESS")
        if address in (None, "", "auto", "local") or self.ray_url:
            return None
        return address

    @property
    def ray_url(self) -> str | None:
        """RAY_ADDRESS if it is a URL, as for Ray Jobs. That does not say where the cluster can be joined."""
        address = os.environ.get("RAY_ADDRESS", "")
        if self.address is None and "://" in address:
            return address
        return None

    @property
    def wants_own_ray(self) -> bool:
        return (self.address or os.environ.get("RAY_ADDRESS")) == "local"


shared = Shared()  # this run's values


def read_shared(
    output: Annotated[Output | None, typer.Option("--output", "-o", help="A table (the default), or JSON.")] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The deployment. Else TQCTL_NAME, else 'default'.")
    ] = None,
    address: Annotated[
        str | None, typer.Option("--address", metavar="HOST:PORT", help="Its Ray cluster. Else RAY_ADDRESS.")
    ] = None,
    debug: Annotated[bool, typer.Option("--debug", help="Show an error's traceback.")] = False,
) -> None:
    if "" in (name, address):  # an unset variable in a script must not mean the default deployment
        raise typer.BadParameter("it is empty", param_hint="'--name'" if name == "" else "'--address'")
    shared.output, shared.debug = output or shared.output, debug or shared.debug
    shared.name, shared.address = name or shared.name, address or shared.address


def with_shared(command: Callable[..., None]) -> Callable[..., None]:
    """The command with the shared options after its own. It finds their values in `shared`."""
    own, added = inspect.signature(command), inspect.signature(read_shared).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        read_shared(**{name: arguments.pop(name) for name in added})
        command(**arguments)

    run.__signature__ = own.replace(parameters=[*own.parameters.values(), *added.values()])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | read_shared.__annotations__
    return run


def _partitions(context: typer.Context, incomplete: str) -> list[str]:
    from tqctl import target

    names = target.recorded_partitions(context.params.get("name") or shared.deployment)
    return [name for name in names if name.startswith(incomplete) and name.isprintable()]


Partition = Annotated[str, typer.Argument(metavar="PARTITION", help="The partition.", autocompletion=_partitions)]
AnyPartition = Annotated[
    str | None, typer.Argument(metavar="PARTITION", help="By default, all of them.", autocompletion=_partitions)
]
Watch = Annotated[bool, typer.Option("--watch", "-w", help="Show it anew every second, until q or Ctrl-C.")]
AllowPickle = Annotated[
    bool, typer.Option("--allow-pickle", help="Load pickled values, which runs code that their writer chose.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")]
