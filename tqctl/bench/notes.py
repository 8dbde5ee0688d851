"""The sentences in which a report says what the run did, so that nobody takes its figures for more than they are."""

from collections.abc import Iterator

from tqctl.bench.choices import Mode, Placement, Trip
from tqctl.bench.cluster import BenchCluster, address_of
from tqctl.bench.plan import Attached, BenchPlan
from tqctl.bench.results import BenchResult


def notes_on(plan: BenchPlan, cluster: BenchCluster, results: list[BenchResult]) -> list[str]:
    notes = [*_on_ray(plan, results), *_on_nodes(cluster, results)]
    if plan.trip is Trip.STEP:
        notes.append("Put is the writing of the rollouts. Get is the scoring and the training.")
    if plan.attached is not None:
        notes.extend(_on_attaching(plan.attached, results))
    return [*dict.fromkeys(notes), *cluster.notes]


def _on_ray(plan: BenchPlan, results: list[BenchResult]) -> Iterator[str]:
    if not plan.uses_object_store:
        return
    if plan.trip is Trip.STEP:
        yield "Ray moved flat NumPy arrays with offsets, which it reads without a copy."
    elif all(result.zero_copy for result in results if result.mode.is_ray):
        yield "Ray ran with RAY_ENABLE_ZERO_COPY_TORCH_TENSORS=1, so its results are read-only."
    elif plan.ray_defaults:
        yield "Ray ran with its defaults, which copy tensors; it is faster without --ray-defaults."
    else:
        yield "This Ray ignores RAY_ENABLE_ZERO_COPY_TORCH_TENSORS, so it copied tensors; a newer one is faster."


def _on_nodes(cluster: BenchCluster, results: list[BenchResult]) -> Iterator[str]:
    if cluster.worker_node is None:
        return
    crossing = [result for result in results if result.placement is Placement.CROSS_NODE]
    if cluster.one_machine:
        yield "One machine: cross-node is a second Ray node here, over TCP but no network."
        yield from map(_on_one_machine, [result for result in crossing if not result.mode.is_ray])
    else:
        yield f"Cross-node is from {address_of(cluster.client_node)} to {address_of(cluster.worker_node)}."
    if len({result.mode for result in crossing}) > 1:
        yield "ray-obj-store and tq-normal go one way; the remote modes go there and back."


def _on_one_machine(result: BenchResult) -> str:
    if result.mode is Mode.TQ_REMOTE:
        return "tq-remote's clients were kept from shared memory (client.transport: zmq)."
    if "zmq" in result.transport:
        return "tq-normal by zmq: readers were kept from shared memory (client.transport: zmq)."
    return f"tq-normal by {result.transport}: a put went from unit to unit, and a get read the first copy."


def _on_attaching(attached: Attached, results: list[BenchResult]) -> Iterator[str]:
    units = f"{attached.local_units} on this host, {attached.remote_units} on others"
    yield f"Attached to {attached.name!r}. Its units: {units}."
    if attached.local_units and any(result.mode is Mode.TQ_REMOTE for result in results):
        yield "One machine: tq-remote reached these units over TCP, with no shared memory."
