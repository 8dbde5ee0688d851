"""`tqctl inspect config`, which shows settings."""

import json
from typing import Annotated, Any

import typer

from tqctl import target
from tqctl.arguments import Watch
from tqctl.output import printer
from tqctl.output.settings import flattened
from tqctl.output.watching import show_or_watch


def config(
    defaults: Annotated[bool, typer.Option("--defaults", help="Show the defaults; needs no deployment.")] = False,
    watch: Watch = False,
) -> None:
    """Show the settings that the deployment started with."""
    if defaults:
        from transfer_queue.admin import default_settings  # Only this branch needs OmegaConf.

        printer.show(default_settings(), _view)
        return
    with target.connect() as admin:
        show_or_watch(admin.config, _view, watch)


def _view(settings: dict[str, Any]) -> printer.Parts:
    rows = []
    for name, value in flattened(settings).items():
        if not isinstance(value, str):
            value = json.dumps(value, default=str)
        rows.append([name, value])
    yield printer.table(["setting", "value"], rows)
