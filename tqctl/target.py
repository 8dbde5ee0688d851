"""Finding the deployment that a command is about."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tqctl.failures import Code, Failure
from tqctl.options import shared
from transfer_queue.errors import TransferQueueError

if TYPE_CHECKING:
    from transfer_queue.client.admin import Admin
    from transfer_queue.wire.info import Endpoint

ANSWER_SECONDS = 10.0  # for a controller to answer a question, or to restart


@dataclass
class Target:
    name: str
    controller: "Endpoint"
    ray_address: str


def find(name: str | None = None) -> Target:
    """By its record, else on the given Ray cluster, else on those that run here."""
    from transfer_queue.cluster import discovery

    name, given = name or shared.deployment, shared.ray_address
    record = discovery.read_record(name)
    if record and given in (None, record.ray_address) and discovery.find_recorded(name, ANSWER_SECONDS):
        return Target(name, record.controller, record.ray_address)
    from transfer_queue.cluster import local

    for address in ray_addresses():
        # A cluster that nobody named may be out of our reach, and says nothing about this deployment.
        with contextlib.suppress(*[] if given else [TransferQueueError]), local.connected(address):
            if controller := discovery.find_on_ray(name, ANSWER_SECONDS):
                return Target(name, controller, address)
    if record and not given:
        hint = "`tqctl up` starts it anew; `tqctl down` forgets it."
        raise Failure(f"the deployment {name!r} no longer answers", hint, Code.UNREACHABLE)
    cause = f"no deployment named {name!r} is running" + (f" on the Ray cluster at {given}" if given else "")
    raise Failure(cause, "Start one with `tqctl up`, or choose one from `tqctl ls`.", Code.UNREACHABLE)


def ray_addresses() -> list[str]:
    from transfer_queue.cluster import local

    return [shared.ray_address] if shared.ray_address else [cluster.address for cluster in local.running()]


@contextlib.contextmanager
def admin(target: Target | None = None, *, moves_rows: bool = False, **settings: Any) -> Iterator["Admin"]:
    """A controller that is silent fails soon. With `moves_rows`, later calls get the deployment's own timeout."""
    from transfer_queue.client.admin import Admin

    timeout = {} if moves_rows else {"timeout": ANSWER_SECONDS}
    with contextlib.closing(Admin((target or find()).controller, **timeout, **settings)) as opened:
        opened.connection.session.connect(ANSWER_SECONDS)
        yield opened


def recorded_partitions(name: str) -> list[str]:
    """For shell completion, which must be quick and silent."""
    from transfer_queue.client.admin import Admin
    from transfer_queue.cluster import discovery

    with contextlib.suppress(TransferQueueError):
        if controller := discovery.find_recorded(name, patience=0):
            with contextlib.closing(Admin(controller, timeout=1.0)) as opened:
                return [summary.partition for summary in opened.partitions()]
    return []
