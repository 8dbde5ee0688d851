import contextlib
from dataclasses import dataclass

from tqctl import target
from tqctl.options import shared
from tqctl.output import printer
from transfer_queue.errors import TransferQueueError


@dataclass
class Listed:
    name: str
    ray_address: str
    state: str  # healthy, degraded or unreachable
    units: int | None = None
    partitions: int | None = None
    rows: int | None = None
    bytes: int | None = None


@dataclass
class Listing:
    deployments: list[Listed]


def ls() -> None:
    """List the deployments.

    These are the ones that `up` started, and any others on the given Ray cluster or on those that run here.
    """
    from transfer_queue.cluster import discovery

    given = shared.ray_address
    found = [
        target.Target(record.name, record.controller, record.ray_address)
        for record in discovery.all_records()
        if given is None or target.same_address(given, record.ray_address)
    ]
    if found and shared.ray_url:
        printer.say("RAY_ADDRESS is a URL, so no Ray cluster was searched.", "yellow")
        addresses = []
    else:
        addresses = target.ray_addresses()
    for address in addresses:
        with target.unless_named(), target.joined(address):
            for name in discovery.names_on_ray():
                with contextlib.suppress(TransferQueueError):
                    controller = discovery.find_on_ray(name, timeout=3.0)
                    if controller and controller.token not in [known.controller.token for known in found]:
                        found.append(target.Target(name, controller, address))
    printer.show(Listing(list(map(_describe, found))), _view)


def _describe(found: target.Target) -> Listed:
    from transfer_queue.client.admin import Admin
    from transfer_queue.cluster import discovery

    with contextlib.suppress(TransferQueueError), contextlib.closing(Admin(found.controller, timeout=3.0)) as admin:
        if discovery.answers(found.controller):
            status = admin.status()
            sizes = len(status.units), status.partitions, status.rows, status.bytes
            return Listed(found.name, found.ray_address, "healthy" if status.healthy else "degraded", *sizes)
    return Listed(found.name, found.ray_address, "unreachable")


def _view(listing: Listing) -> printer.Parts:
    if not listing.deployments:
        yield "No deployment is running. Start one with `tqctl up`."
        return
    rows = []
    for one in listing.deployments:
        state = printer.text(one.state, "green" if one.state == "healthy" else "red")
        size = None if one.bytes is None else printer.size(one.bytes)
        rows.append([one.name, state, one.ray_address, one.units, one.partitions, one.rows, size])
    yield printer.table(["name", "state", "Ray", ">units", ">partitions", ">rows", ">bytes"], rows)
