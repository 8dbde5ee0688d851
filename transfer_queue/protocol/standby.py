"""What a controller and its standby tell each other, and the terms that say who they are.

`cluster/failover/__init__.py` explains how these let the controller move to another host.
"""

from typing import Protocol

from msgspec import Struct

from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.messages import Count, Message, Name

# A controller answers only for this many seconds after it sent something that its standby has confirmed. A standby
# waits longer than this before it takes over, so two controllers never answer at the same time.
MANDATE_SECONDS = 2.0

# The files that a copy has besides the journal's own.
ENDPOINT_FILE = "endpoint"
CONFIG_FILE = "config"


class Term(Struct, frozen=True):
    """Says which controller serves, and which copy of its journal may replace it. Each change makes a new term."""

    number: int
    seat: str  # names one controller, through all the restarts of its process
    host: str
    endpoint: Endpoint | None = None  # None until that controller listens
    copy: str | None = None  # the copy that has every change that was answered; None if there is no standby


class Witness(Protocol):
    """Keeps a deployment's terms, apart from its servers. Both methods wait for as long as it can't be reached."""

    def latest(self) -> Term | None: ...

    def claim(self, term: Term) -> bool:
        """Makes this the latest term. Returns False if somebody else has claimed its number."""


# From a unit to the controller


class Volunteer(Message):
    """The first message on a unit's standby stream: it would keep a copy of the journal."""

    unit: Name
    host: Name


class Confirm(Message):
    """The standby has carried out every order up to this one."""

    number: Count


# From the controller to a unit


class StandbyOrder(Message):
    """An order that has a number is confirmed."""

    number: int


class KeepCopies(StandbyOrder):
    """Removes every copy but these. The controller also sends this when it has nothing to say, to renew its mandate."""

    copies: list[str]


class BeginCopy(StandbyOrder):
    """Starts a new, empty copy, which the orders that follow are about."""

    copy: str


class WriteFile(StandbyOrder):
    file: str
    offset: int
    data: bytes


class AdoptSnapshot(StandbyOrder):
    """Renames a snapshot that is now whole, and removes the files that it makes needless."""

    written_as: str
    file: str
    needless: list[str]


AnyStandbyOrder = KeepCopies | BeginCopy | WriteFile | AdoptSnapshot


# From a client to a unit


class WhereIsController(Message):
    """Replies with the controller's endpoint, as far as the unit knows it."""
