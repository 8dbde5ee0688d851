import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tqctl import safety, target
from tqctl.options import Yes, shared
from tqctl.output import printer
from transfer_queue.errors import TransferQueueError

if TYPE_CHECKING:
    from transfer_queue.cluster.discovery import Record
    from transfer_queue.cluster.local import Cluster
    from transfer_queue.protocol.endpoint import Endpoint


@dataclass
class Down:
    name: str
    ended: bool = False
    ray_ended: bool = False
    rows: int | None = None  # None if the controller could not say
    bytes: int | None = None
    leftover_units: int = 0  # of deployments whose controller had gone


def down(yes: Yes = False) -> None:
    """End the deployment, and Ray if `up` started it.

    Its rows go with it. A Ray that another deployment uses is left running.
    """
    result = Down(shared.deployment)
    with target.exclusively():
        record = target.record()
        if record is None:
            _end_unrecorded(result, yes)
        else:
            _end_recorded(record, result, yes)
    printer.show(result, _view)


def _end_unrecorded(result: Down, yes: bool) -> None:
    from transfer_queue.cluster import local

    for address in target.ray_addresses():
        with target.unless_named():
            _end_on(local.cluster_at(address), result, yes, may_ask=True)
        if result.ended:
            return


def _end_recorded(record: "Record", result: Down, yes: bool) -> None:
    """The record goes last, and only once the deployment is known to have ended."""
    from transfer_queue.cluster import discovery, local

    target.refuse_if_out_of_reach(record)
    cluster = local.Cluster(record.ray_address)
    if not local.is_from_another_host(record):
        cluster.ours = record.local_ray
        local.wake_controller(record.controller.pid)
    own_ray_died = cluster.ours is not None and not local.wake(cluster.ours)

    # The store serves without Ray, so its clients count even if Ray has died.
    is_serving = discovery.answers(record.controller)
    if is_serving:
        _confirm(record.controller, result, yes)

    if own_ray_died:
        local.end(cluster)
        result.ended = True
        result.ray_ended = True
    elif is_serving or cluster.ours or discovery.is_listening(cluster.address):
        _end_on(cluster, result, yes, may_ask=not is_serving)
    record.remove()


def _end_on(cluster: "Cluster", result: Down, yes: bool, may_ask: bool) -> None:
    from transfer_queue.cluster import discovery, local

    with target.joined(cluster.address):
        from transfer_queue.cluster import deployment

        if may_ask:
            _confirm_on_ray(result, yes)
        result.leftover_units += deployment.end_orphans()
        result.ended = deployment.stop(result.name)
        others = set(discovery.names_on_ray()) - {result.name}
    if cluster.ours and not others:
        local.end(cluster)
        result.ray_ended = True


def _confirm_on_ray(result: Down, yes: bool) -> None:
    from transfer_queue.cluster import discovery

    try:
        controller = discovery.find_on_ray(result.name, target.ANSWER_SECONDS)
    except TransferQueueError as error:
        _confirm_unseen(error, result, yes)
        return
    if controller is not None:
        _confirm(controller, result, yes)


def _confirm(controller: "Endpoint", result: Down, yes: bool) -> None:
    """Also notes in `result` what the store holds."""
    from transfer_queue.client.admin import Admin

    try:
        with contextlib.closing(Admin(controller, timeout=target.ANSWER_SECONDS)) as admin:
            status = admin.status()
            question = f"End {result.name!r}, and lose its {printer.count(status.rows, 'row')}?"
            safety.confirm_change(admin, question, yes, status.rows)
    except TransferQueueError as error:
        _confirm_unseen(error, result, yes)
        return
    result.rows = status.rows
    result.bytes = status.bytes


def _confirm_unseen(error: TransferQueueError, result: Down, yes: bool) -> None:
    """A controller that is silent may only be busy, or about to come back."""
    safety.confirm_despite(f"a job may be using {result.name!r}: {error}", f"End {result.name!r}?", yes)


def _view(result: Down) -> printer.Parts:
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
