import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tqctl import printer, target
from tqctl.options import Yes, shared
from transfer_queue.errors import TransferQueueError

if TYPE_CHECKING:
    from transfer_queue.cluster.discovery import Record
    from transfer_queue.cluster.local import Cluster
    from transfer_queue.wire.info import Endpoint


@dataclass
class Down:
    name: str
    ended: bool = False
    ray_ended: bool = False
    rows: int | None = None  # None if the controller could not say
    bytes: int | None = None


def down(yes: Yes = False) -> None:
    """End the deployment, and Ray if `up` started it.

    Its rows go with it. A Ray that another deployment uses is left running.
    """
    from transfer_queue.cluster import discovery, local

    result, given = Down(shared.deployment), shared.ray_address
    with target.exclusively():
        record = discovery.read_record(result.name)
        if record and (given is None or target.same_address(given, record.ray_address)):
            _end_recorded(record, result, yes)
        elif given and discovery.is_listening(given):
            _end_on(local.cluster_at(given), result, yes)
        elif given:
            printer.say(f"No Ray cluster answers at {given}.", "yellow")
        else:
            for cluster in local.running():
                with target.unless_named():
                    _end_on(cluster, result, yes)
                if result.ended:
                    break
    printer.show(result, _view)


def _end_recorded(record: "Record", result: Down, yes: bool) -> None:
    from transfer_queue.cluster import discovery, local

    cluster = local.Cluster(record.ray_address, record.local_ray)
    local.wake_controller(record.controller.pid)
    if cluster.ours and not local.wake(cluster.ours):
        local.end(cluster)
        result.ended = result.ray_ended = True
    elif discovery.is_listening(cluster.address) or discovery.answers(record.controller):
        _end_on(cluster, result, yes)
    record.remove()


def _end_on(cluster: "Cluster", result: Down, yes: bool) -> None:
    from transfer_queue.cluster import discovery, local

    with local.connected(cluster.address):
        from transfer_queue.cluster import deployment

        with contextlib.suppress(TransferQueueError):  # one that does not answer is ended all the same
            if controller := discovery.find_on_ray(result.name, timeout=3.0):
                _count(controller, result)
        if result.rows:
            printer.confirm(f"End {result.name!r}, and lose its {printer.count(result.rows, 'row')}?", yes)
        result.ended = deployment.stop(result.name)
        is_idle = not set(discovery.names_on_ray()) - {result.name}
    if cluster.ours and is_idle:
        local.end(cluster)
        result.ray_ended = True


def _count(controller: "Endpoint", result: Down) -> None:
    from transfer_queue.client.admin import Admin

    with contextlib.closing(Admin(controller, timeout=3.0)) as admin:
        status = admin.status()
    result.rows, result.bytes = status.rows, status.bytes


def _view(result: Down) -> printer.Parts:
    rows = f", with its {printer.amount(result.rows, result.bytes or 0)}" if result.rows else ""
    sentence = f"Ended {result.name!r}{rows}." if result.ended else f"No deployment named {result.name!r} is up."
    yield sentence + " The local Ray has ended." * result.ray_ended
