"""The commands' names, and what happens around every one of them."""

import io
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

from tqctl.commands import checkpoint
from tqctl.commands.bench import bench
from tqctl.commands.clear import clear
from tqctl.commands.doctor import doctor
from tqctl.commands.down import down
from tqctl.commands.drain import drain
from tqctl.commands.get import get
from tqctl.commands.inspect_config import config
from tqctl.commands.inspect_controller import controller
from tqctl.commands.inspect_partition import partition
from tqctl.commands.inspect_sample import sample
from tqctl.commands.inspect_units import units
from tqctl.commands.logs import logs
from tqctl.commands.ls import ls
from tqctl.commands.put import put
from tqctl.commands.scale import scale
from tqctl.commands.status import status
from tqctl.commands.top import top
from tqctl.commands.up import up
from tqctl.commands.why import why
from tqctl.failures import Code, explain
from tqctl.options import shared, with_shared
from tqctl.output import printer
from transfer_queue import __version__

app = typer.Typer(rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})


@app.callback(invoke_without_command=True)
@with_shared
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Run, fill, inspect and measure a transfer_queue store."""
    if version or context.invoked_subcommand is None:
        typer.echo(f"tqctl {__version__}" if version else context.get_help())
        raise typer.Exit


def _group(name: str, about: str, *commands: Callable[..., None]) -> None:
    group = typer.Typer(help=about, rich_markup_mode=None, invoke_without_command=True, callback=_group_callback)
    for command in commands:
        group.command()(with_shared(command))
    app.add_typer(group, name=name)


@with_shared
def _group_callback(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
        raise typer.Exit(Code.USAGE)


for _command in (up, down, status, ls, put, get, clear, why, top, doctor, logs, scale, drain, bench):
    app.command()(with_shared(_command))
_group(
    "inspect", "Look at a partition, a row, the actors or the settings.", partition, sample, units, controller, config
)
_group(
    "checkpoint", "Save the store to a folder, or load it from one.", checkpoint.save, checkpoint.load, checkpoint.show
)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
            signal.signal(number, signal.default_int_handler)  # so that they clean up, as Ctrl-C does
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    warnings.showwarning = lambda message, *_, **__: printer.say(f"Warning: {message}", "yellow")
    sys.exit(_run())


def _run() -> int:
    try:
        return app(prog_name="tqctl", standalone_mode=False) or 0
    except typer.Abort:
        printer.say("Nothing was changed.")
        return Code.INTERRUPTED
    except Exception as error:  # noqa: BLE001
        if shared.debug:
            traceback.print_exc()
        failure = explain(error)
        printer.say(f"Error: {' '.join(str(failure).splitlines())}", "red")
        printer.say(failure.hint)
        return failure.code
