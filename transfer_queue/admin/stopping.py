"""Ending a deployment, with its local Ray cluster and its record, in whatever state they are."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from transfer_queue.admin.finding import ANSWER_SECONDS, deployment_name
from transfer_queue.admin.ray_clusters import RayChoice, join_ray, skip_if_out_of_reach
from transfer_queue.admin.records import chosen_record, records_locked, refuse_if_out_of_reach
from transfer_queue.client.admin import Admin
from transfer_queue.cluster import discovery, local
from transfer_queue.cluster.discovery import Record
from transfer_queue.errors import TransferQueueError
from transfer_queue.protocol.endpoint import Endpoint
from transfer_queue.protocol.reports import ClientStatus


@dataclass
class Usage:
    """What is at stake when a deployment ends. With an `error`, its controller could not say, and may only be busy."""

    rows: int = 0
    clients: list[ClientStatus] = field(default_factory=list)
    error: TransferQueueError | None = None


@dataclass
class Stopped:
    """What `stop_deployment` ended."""

    name: str
    ended: bool = False  # False if there was no such deployment
    ray_ended: bool = False
    rows: int | None = None  # None if the controller could not say
    bytes: int | None = None
    leftover_units: int = 0  # of any deployment whose controller had gone


def stop_deployment(
    name: str | None = None, ray: RayChoice | None = None, confirm: Callable[[Usage], None] | None = None
) -> Stopped:
    """Ends the deployment, and with it its rows. Its local Ray ends too, unless another deployment uses that.

    `confirm` is called before a deployment that may be serving is ended. It can raise to leave everything as it is.
    """
    name = deployment_name(name)
    ray = ray or RayChoice()
    stopper = _Stopper(name, ray, confirm)
    with records_locked():
        record = chosen_record(name, ray)
        if record is None:
            stopper.stop_unrecorded()
        else:
            stopper.stop_recorded(record)
    return stopper.result


class _Stopper:
    """The steps of one `stop_deployment`. Each notes in `result` what it has found or ended."""

    def __init__(self, name: str, ray: RayChoice, confirm: Callable[[Usage], None] | None) -> None:
        self.result = Stopped(name)
        self._name = name
        self._ray = ray
        self._confirm = confirm

    def stop_unrecorded(self) -> None:
        for address in self._ray.candidates():
            with skip_if_out_of_reach(self._ray):
                self._stop_on(local.cluster_at(address), is_confirmed=False)
            if self.result.ended:
                return

    def stop_recorded(self, record: Record) -> None:
        refuse_if_out_of_reach(record)
        cluster = local.Cluster(record.ray_address)
        if not local.is_from_another_host(record):
            cluster.ours = record.local_ray
            local.wake_controller(record.controller.pid)
        own_ray_died = cluster.ours is not None and not local.wake(cluster.ours)

        # The store serves without Ray, so its clients count even if Ray has died.
        is_serving = discovery.answers(record.controller)
        if is_serving:
            self._ask(self._usage_of(record.controller))

        if own_ray_died:
            local.end(cluster)
            self.result.ended = True
            self.result.ray_ended = True
        elif is_serving or cluster.ours or discovery.is_listening(cluster.address):
            self._stop_on(cluster, is_confirmed=is_serving)
        # The record goes last, once the deployment is known to have ended.
        record.remove()

    def _stop_on(self, cluster: local.Cluster, is_confirmed: bool) -> None:
        with join_ray(cluster.address, self._ray.quiet):
            # This imports Ray, which must come after joining has set the variables that Ray reads on import.
            from transfer_queue.cluster import deployment

            if not is_confirmed:
                self._ask(self._usage_on_ray())
            self.result.leftover_units += deployment.end_orphans()
            self.result.ended = deployment.stop(self._name)
            others = set(discovery.names_on_ray()) - {self._name}
        if cluster.ours and not others:
            local.end(cluster)
            self.result.ray_ended = True

    def _ask(self, usage: Usage | None) -> None:
        if usage is not None and self._confirm is not None:
            self._confirm(usage)

    def _usage_on_ray(self) -> Usage | None:
        """None if the joined cluster has no such deployment."""
        try:
            controller = discovery.find_on_ray(self._name, ANSWER_SECONDS)
        except TransferQueueError as error:
            return Usage(error=error)
        if controller is None:
            return None
        return self._usage_of(controller)

    def _usage_of(self, controller: Endpoint) -> Usage:
        try:
            with contextlib.closing(Admin(controller, timeout=ANSWER_SECONDS)) as admin:
                status = admin.status()
                clients = admin.clients()
        except TransferQueueError as error:
            return Usage(error=error)
        self.result.rows = status.rows
        self.result.bytes = status.bytes
        return Usage(status.rows, clients)
