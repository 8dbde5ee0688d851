"""The commands' names, and what happens around every one of them."""

import io
import os
import signal
import sys
import traceback
import warnings
from typing import Annotated

import typer

from tqctl import printer
from tqctl.failures import Code, explain
from tqctl.options import shared, with_shared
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


if os.path.exists(os.path.join(os.path.dirname(__file__), "commands", "bench.py")):
    from tqctl.commands.bench import bench

    app.command()(with_shared(bench))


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
        printer.say(f"Error: {' '.join(failure.cause.splitlines())}", "red")
        printer.say(failure.hint)
        return failure.code
