"""Asking before a command takes rows away from other programs, or destroys them."""

from collections.abc import Sequence

from tqctl.failures import Code, Failure
from tqctl.output import printer
from transfer_queue.admin import ClientStatus

_MOST_NAMED = 10


def confirm_change(clients: Sequence[ClientStatus], question: str, yes: bool, rows: int) -> None:
    """Call it before a command destroys this many rows. It returns only if the command may go ahead.

    With no other client attached, only a person at a terminal is asked, and only if there are rows to lose.
    """
    if clients:
        confirm_despite(f"the deployment is in use by {_named(clients)}", question, yes)
    elif rows and printer.can_ask(yes):
        printer.confirm(question)


def confirm_consuming(clients: Sequence[ClientStatus], partition: str, task: str, yes: bool) -> None:
    """Call it before a command consumes rows for a task. It returns only if the command may go ahead."""
    users = [client for client in clients if (partition, task) in client.tasks]
    if users:
        danger = f"the task {task!r} of {partition!r} is in use by {_named(users)}"
        confirm_despite(danger, "Consume rows that they will then never get?", yes)


def confirm_despite(danger: str, question: str, yes: bool) -> None:
    """States the danger, and returns only with --yes or a person's consent. A script is never assumed to agree."""
    if not yes and not printer.can_ask(yes):
        raise Failure(danger, "Nothing was changed. Add --yes to go ahead all the same.", Code.USAGE)
    printer.say(f"Warning: {danger}.", "yellow")
    if not yes:
        printer.confirm(question)


def _named(clients: Sequence[ClientStatus]) -> str:
    names = [f"{client.name} (pid {client.pid} on {client.host})" for client in clients[:_MOST_NAMED]]
    text = ", ".join(names)
    if len(clients) > _MOST_NAMED:
        text += f" and {len(clients) - _MOST_NAMED:,} more"
    return text
