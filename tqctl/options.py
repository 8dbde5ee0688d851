"""The options that every command takes, before or after its name. A command finds their values in `shared`."""

import enum
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from transfer_queue import admin  # as a module, so that `tqctl --help` loads none of its names


class OutputFormat(str, enum.Enum):
    table = "table"
    json = "json"
    markdown = "markdown"


@dataclass
class SharedOptions:
    output: OutputFormat = OutputFormat.table
    name: str | None = None
    address: str | None = None
    debug: bool = False

    @property
    def wants_json(self) -> bool:
        return self.output is OutputFormat.json

    @property
    def deployment(self) -> str:
        """The name of the deployment that the command is about."""
        return admin.deployment_name(self.name)

    @property
    def ray(self) -> "admin.RayChoice":
        return admin.RayChoice(self.address, quiet=not self.debug)

    @property
    def ray_address(self) -> str | None:
        """The Ray cluster that the user has named, if any."""
        return self.ray.address


shared = SharedOptions()


def _read_shared(
    output: Annotated[
        OutputFormat | None, typer.Option("--output", "-o", help="A table (the default), JSON, or for bench Markdown.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The deployment. Else TQCTL_NAME, else 'default'.")
    ] = None,
    address: Annotated[
        str | None, typer.Option("--address", metavar="HOST:PORT", help="Its Ray cluster. Else RAY_ADDRESS.")
    ] = None,
    debug: Annotated[bool, typer.Option("--debug", help="Show an error's traceback.")] = False,
) -> None:
    """Runs once for each word of a command's name, so an option that is absent keeps its earlier value."""
    # An unset variable in a script must not come to mean the default deployment.
    for option, value in (("--name", name), ("--address", address)):
        if value == "":
            raise typer.BadParameter("it is empty", param_hint=f"'{option}'")
    shared.output = output or shared.output
    shared.name = name or shared.name
    shared.address = address or shared.address
    shared.debug = debug or shared.debug


def with_shared(command: Callable[..., None], refuses_markdown: bool = False) -> Callable[..., None]:
    """Gives the command the shared options, after its own."""
    own = inspect.signature(command)
    added = inspect.signature(_read_shared).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        _read_shared(**{name: arguments.pop(name) for name in added})
        if refuses_markdown and shared.output is OutputFormat.markdown:
            raise typer.BadParameter("only `tqctl bench` writes markdown", param_hint="'--output'")
        command(**arguments)

    # Typer learns a command's options from these two attributes.
    run.__signature__ = own.replace(parameters=[*own.parameters.values(), *added.values()])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | _read_shared.__annotations__
    return run
