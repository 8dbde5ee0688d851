"""Finds a controller that has moved to another host, with no help from Ray.

The units follow each move. So a controller's endpoint carries a few of them as its *guides*, and a client whose
controller is silent asks those where it is now.
"""

import contextlib

import msgspec

from transfer_queue.client.answers import read_unit_answer
from transfer_queue.net.stream import dial, within
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.standby import WhereIsController
from transfer_queue.protocol.values import encode

_MOST_GUIDES = 16
_ANSWER_SECONDS = 0.4


def with_guides(controller: Endpoint, roster: m.Roster) -> Endpoint:
    """Gives the endpoint one unit of each other host. A controller can move only to a host that has a unit."""
    by_host: dict[str, Endpoint] = {}
    for unit in sorted(roster.units, key=lambda unit: not unit.alive):
        if unit.endpoint.host != controller.host:
            by_host.setdefault(unit.endpoint.host, unit.endpoint)
    return msgspec.structs.replace(controller, guides=tuple(by_host.values())[:_MOST_GUIDES])


def ask_guide(controller: Endpoint, guide: Endpoint) -> Endpoint | None:
    """Returns the controller's new endpoint, or None if this guide knows of no move or does not answer."""
    check = within(_ANSWER_SECONDS)
    try:
        with contextlib.closing(dial(guide, check)) as stream:
            answer = stream.ask(encode(WhereIsController()), check)
    except OSError:
        return None
    found: Endpoint | None = read_unit_answer(answer, Endpoint | None)
    if found is None or found.term <= controller.term or found.stream_address == controller.stream_address:
        return None
    return msgspec.structs.replace(found, guides=controller.guides)


def ask_guides(controller: Endpoint) -> Endpoint | None:
    """As `ask_guide`, with each guide in turn."""
    for guide in controller.guides:
        found = ask_guide(controller, guide)
        if found is not None:
            return found
    return None
