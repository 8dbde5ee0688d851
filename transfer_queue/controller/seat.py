"""A controller's right to serve, which it holds for one term after another until a successor takes it."""

from collections.abc import Callable
from typing import NoReturn

from msgspec.structs import replace

from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.standby import Term, Witness


class Seat:
    """`on_deposed` ends the process. It is called when another controller turns out to have a later term.

    `pickled_config` is what a successor must be started with. It has users' samplers whole, and not only their names.
    """

    def __init__(
        self, witness: Witness, name: str, host: str, pickled_config: bytes, on_deposed: Callable[[], NoReturn]
    ) -> None:
        self.pickled_config = pickled_config
        self._witness = witness
        self._on_deposed = on_deposed
        self.name = name
        self.term = witness.latest() or Term(0, name, host)

    @property
    def is_taken(self) -> bool:
        """Whether another controller had the latest term when this object was made."""
        return self.term.seat != self.name

    def announce(self, endpoint: Endpoint) -> Endpoint:
        """Starts a term in which the controller listens here. Returns the endpoint, marked with that term."""
        endpoint = replace(endpoint, term=self.term.number + 1)
        self._claim(replace(self.term, endpoint=endpoint))
        return endpoint

    def name_copy(self, copy: str | None) -> None:
        """Starts a term in which only the standby that has this copy may take over."""
        self._claim(replace(self.term, copy=copy))

    def _claim(self, changed: Term) -> None:
        term = replace(changed, number=self.term.number + 1)
        if self.is_taken or not self._witness.claim(term):
            self._on_deposed()
        self.term = term
