import json
from typing import Annotated, Any

import typer

from tqctl import target
from tqctl.options import Watch
from tqctl.output import printer


def config(
    defaults: Annotated[bool, typer.Option("--defaults", help="Show the defaults; needs no deployment.")] = False,
    watch: Watch = False,
) -> None:
    """Show the settings that the deployment started with."""
    if defaults:
        from transfer_queue.config import published, resolve

        printer.show(published(resolve()), _view)
        return
    with target.admin() as admin:
        printer.present(admin.config, _view, watch)


def flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By the dotted names that `up` takes."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flattened(value, f"{prefix}{key}.") if value and isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _view(settings: dict[str, Any]) -> printer.Parts:
    rows = flattened(settings).items()
    yield printer.table(
        ["setting", "value"], ([k, v if isinstance(v, str) else json.dumps(v, default=str)] for k, v in rows)
    )
