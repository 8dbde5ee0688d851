"""`tqctl down`, which ends a deployment."""

import functools

from tqctl import safety
from tqctl.arguments import Yes
from tqctl.options import shared
from tqctl.output import printer
from transfer_queue.admin import Stopped, Usage, stop_deployment


def down(yes: Yes = False) -> None:
    """End the deployment, and Ray if `up` started it.

    Its rows go with it. A Ray that another deployment uses is left running.
    """
    result = stop_deployment(shared.name, shared.ray, confirm=functools.partial(_confirm, yes=yes))
    printer.show(result, _view)


def _confirm(usage: Usage, yes: bool) -> None:
    name = shared.deployment
    if usage.error is not None:
        # A controller that is silent may only be busy, or about to come back.
        safety.confirm_despite(f"a job may be using {name!r}: {usage.error}", f"End {name!r}?", yes)
        return
    question = f"End {name!r}, and lose its {printer.count(usage.rows, 'row')}?"
    safety.confirm_change(usage.clients, question, yes, usage.rows)


def _view(result: Stopped) -> printer.Parts:
    if not result.ended:
        sentence = f"No deployment named {result.name!r} is up."
    elif result.rows:
        sentence = f"Ended {result.name!r}, with its {printer.amount(result.rows, result.bytes or 0)}."
    else:
        sentence = f"Ended {result.name!r}."
    if result.leftover_units:
        sentence += f" Ended {printer.count(result.leftover_units, 'unit')} whose controller had gone."
    if result.ray_ended:
        sentence += " The local Ray has ended."
    yield sentence
