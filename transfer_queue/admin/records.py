"""The rules for trusting and changing a deployment's record, which finding, starting and stopping share."""

import contextlib
import fcntl
from collections.abc import Iterator

from transfer_queue.admin.errors import OnAnotherHost
from transfer_queue.admin.ray_clusters import RayChoice
from transfer_queue.cluster import discovery
from transfer_queue.cluster.discovery import Presence, Record


def chosen_record(name: str, ray: RayChoice) -> Record | None:
    """The deployment's record, unless another Ray cluster than the record's is asked for."""
    record = discovery.read_record(name)
    if record is None or not ray.allows(record.ray_address):
        return None
    return record


def refuse_if_out_of_reach(record: Record) -> None:
    """Raises `OnAnotherHost` if this host can't tell whether the recorded deployment still runs.

    Hosts may share a home folder, and silence from another host's deployment doesn't show that it has ended.
    """
    from transfer_queue.cluster import local  # It is slow to import, and a deployment that answers doesn't need it.

    presence = discovery.presence(record.controller)
    if presence is Presence.THERE:
        return
    its_ray_can_tell = record.local_ray is None and discovery.is_listening(record.ray_address)
    if its_ray_can_tell:
        return
    has_ended_here = presence is Presence.GONE and not local.is_from_another_host(record)
    if has_ended_here:
        return
    error = OnAnotherHost(
        f"the deployment {record.name!r} was started on another host, {record.host}, and can't be reached here"
    )
    error.record_path = record.path
    raise error


@contextlib.contextmanager
def records_locked() -> Iterator[None]:
    """Lets one process at a time start or stop a deployment.

    Otherwise two of them could each start a Ray cluster, or one could end a cluster that is gaining a deployment.
    """
    folder = discovery.home()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
