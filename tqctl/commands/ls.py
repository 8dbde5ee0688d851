"""`tqctl ls`, which lists the deployments."""

from dataclasses import dataclass

from tqctl.options import shared
from tqctl.output import printer
from transfer_queue.admin import Location, Status, list_deployments
from transfer_queue.errors import TransferQueueError

_ANSWER_SECONDS = 3.0  # for each deployment, so that a silent one doesn't hold up the list for long
_STATE_STYLES = {"healthy": "green", "degraded": "red", "unreachable": "red"}


@dataclass
class ListedDeployment:
    name: str
    ray_address: str
    state: str  # one of _STATE_STYLES
    units: int | None = None
    partitions: int | None = None
    rows: int | None = None
    bytes: int | None = None


@dataclass
class DeploymentList:
    deployments: list[ListedDeployment]


def ls() -> None:
    """List the deployments.

    These are the ones that `up` started, and any others on the given Ray cluster or on those that run here.
    """
    locations = list_deployments(shared.ray)
    if shared.ray.url:
        printer.say("RAY_ADDRESS is a URL, so no Ray cluster was searched.", "yellow")
    printer.show(DeploymentList([_describe(location) for location in locations]), _view)


def _describe(location: Location) -> ListedDeployment:
    status = _status_of(location)
    if status is None:
        return ListedDeployment(location.name, location.ray_address, "unreachable")
    state = "degraded"
    if status.healthy:
        state = "healthy"
    return ListedDeployment(
        location.name,
        location.ray_address,
        state,
        units=len(status.units),
        partitions=status.partitions,
        rows=status.rows,
        bytes=status.bytes,
    )


def _status_of(location: Location) -> Status | None:
    try:
        if not location.answers():
            return None
        with location.connect(timeout=_ANSWER_SECONDS) as admin:
            return admin.status()
    except TransferQueueError:
        return None


def _view(result: DeploymentList) -> printer.Parts:
    if not result.deployments:
        yield "No deployment is running. Start one with `tqctl up`."
        return
    rows = []
    for listed in result.deployments:
        state = printer.text(listed.state, _STATE_STYLES[listed.state])
        size = None
        if listed.bytes is not None:
            size = printer.size(listed.bytes)
        rows.append([listed.name, state, listed.ray_address, listed.units, listed.partitions, listed.rows, size])
    yield printer.table(["name", "state", "Ray", ">units", ">partitions", ">rows", ">bytes"], rows)
