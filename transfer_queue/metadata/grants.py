"""The grants that a BatchMeta's rows were handed out under. They follow the rows through every split and join."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple


class Grants(NamedTuple):
    leases: frozenset[int] = frozenset()  # a put through the meta is refused once one of these has been lost
    receipts: frozenset[int] = frozenset()  # a get through the meta tells the controller what it has read of these


def joined_grants(parts: Iterable[Grants | None]) -> Grants | None:
    """Returns all the grants of several metas, or None if none of them has any."""
    present = [grants for grants in parts if grants is not None]
    if not present:
        return None
    leases = frozenset(chain.from_iterable(grants.leases for grants in present))
    receipts = frozenset(chain.from_iterable(grants.receipts for grants in present))
    return Grants(leases, receipts)
