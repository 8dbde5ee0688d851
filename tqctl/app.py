"""The program's entry point: it builds the command line from `commands.COMMANDS`, and turns errors into exit codes."""

import importlib
import io
import signal
import sys
import traceback
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tqctl.commands import COMMANDS, GROUPS
from tqctl.failures import Code, explain
from tqctl.options import shared, with_shared
from tqctl.output import printer
from transfer_queue import __version__


class LazyGroup(TyperGroup):
    """A group that imports a command only once the command line has named it.

    Until then, each command is a placeholder with a name and a summary. That is enough to list the commands, to
    complete their names, and to suggest one for a typing mistake.
    """

    # The types of the context and the command are click's before typer 0.26, and typer's own since.
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, remaining = super().resolve_command(ctx, args)
        full_name = name
        if self.name in GROUPS:
            full_name = f"{self.name} {name}"
        if full_name in COMMANDS:
            command = _load(full_name)
        return name, command, remaining


def _load(full_name: str) -> Any:
    name = full_name.split()[-1]
    module = importlib.import_module(f"tqctl.commands.{COMMANDS[full_name].module}")
    single = typer.Typer(rich_markup_mode=None, add_completion=False)
    single.command(name)(with_shared(getattr(module, name), refuses_markdown=full_name != "bench"))
    return typer.main.get_command(single)


def _placeholder() -> None:
    raise AssertionError("LazyGroup replaces a placeholder before it can run")


@with_shared
def _before_any_command(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Run, fill, inspect and measure a transfer_queue store."""
    if version:
        typer.echo(f"tqctl {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
        raise typer.Exit


@with_shared
def _before_a_groups_command(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
        raise typer.Exit(Code.USAGE)


def _build_app() -> typer.Typer:
    common: dict[str, Any] = {"cls": LazyGroup, "rich_markup_mode": None, "invoke_without_command": True}
    app = typer.Typer(callback=_before_any_command, context_settings={"help_option_names": ["-h", "--help"]}, **common)
    groups = {"": app}
    for name, summary in GROUPS.items():
        groups[name] = typer.Typer(callback=_before_a_groups_command, help=summary, **common)
        app.add_typer(groups[name], name=name)
    for full_name, command in COMMANDS.items():
        group, _, name = full_name.rpartition(" ")
        groups[group].command(name, help=command.summary)(_placeholder)
    return app


def main() -> None:
    # These signals now clean up as Ctrl-C does. One that is ignored, as under nohup, stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    warnings.showwarning = _show_warning
    sys.exit(_run())


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    printer.say(f"Warning: {message}", "yellow")


def _run() -> int:
    """Runs the command, and gives its exit code."""
    app = _build_app()
    try:
        return app(prog_name="tqctl", standalone_mode=False) or 0
    except typer.Abort:
        printer.say("Nothing was changed.")
        return Code.INTERRUPTED
    except Exception as error:  # noqa: BLE001
        if shared.debug:
            traceback.print_exc()
        failure = explain(error)
        cause = " ".join(str(failure).splitlines())
        printer.say(f"Error: {cause}", "red")
        printer.say(failure.hint)
        return failure.code
