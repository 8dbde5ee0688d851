"""Runs a plan and makes its report. Every mode goes through the same rounds, each of one put and one get."""

import contextlib
import itertools
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import ray

from tqctl.bench import modes
from tqctl.bench.choices import Mode, Placement
from tqctl.bench.cluster import BenchCluster, address_of, open_cluster
from tqctl.bench.plan import BenchPlan, SweepPoint
from tqctl.bench.results import BenchReport, BenchResult, gbps, set_speedups
from transfer_queue.errors import TransferQueueError


@dataclass
class _Round:
    """What one put and one get of the batch showed."""

    bytes: int
    put_s: float
    get_s: float
    verified: bool  # The readers got the bytes that the writers wrote.
    placement: Placement
    transport: str


def measure(plan: BenchPlan, begin_round: Callable[[str], None]) -> BenchReport:
    """Measures every case at every point. Before each round, it calls `begin_round` with the name of the case."""
    results: list[BenchResult] = []
    round_numbers = itertools.count()  # They seed the batches, so that no two rounds of a run write the same bytes.
    with _explaining_failures(), open_cluster(plan) as cluster:
        for case in plan.cases:
            with contextlib.closing(modes.transfers(case, cluster, plan)) as transfers:
                for transfer, point in zip(transfers, plan.points):
                    results.append(_measure_point(transfer, point, plan, round_numbers, begin_round))
    set_speedups(results)

    has_remote_units = plan.attached is not None and plan.attached.remote_units > 0
    return BenchReport(
        title=plan.title,
        results=results,
        repeats=plan.repeats,
        warm_ups=plan.warm_ups,
        ray_defaults=plan.ray_defaults,
        attached=plan.attached is not None,
        one_machine=cluster.one_machine and not has_remote_units,
        environment=_environment(),
        notes=[*_notes_on_ray(plan, results), *_notes_on_placement(plan, cluster, results), *cluster.notes],
    )


def _measure_point(
    transfer: modes.BatchTransfer,
    point: SweepPoint,
    plan: BenchPlan,
    round_numbers: Iterator[int],
    begin_round: Callable[[str], None],
) -> BenchResult:
    mode = transfer.case.mode
    # This also waits until every process has started, so that none is importing torch while another is timed.
    zero_copy = all(ray.get([actor.shares_tensors.remote() for actor in transfer.actors]))
    rounds = []
    for _ in range(plan.warm_ups + plan.repeats):
        begin_round(f"{mode.value}, {transfer.case.placement.value}")
        rounds.append(_run_round(transfer, next(round_numbers)))

    result = _result_of(mode, point, warm_ups=rounds[: plan.warm_ups], repeats=rounds[plan.warm_ups :])
    if mode.is_ray:
        result.zero_copy = zero_copy
    else:
        result.units = plan.units
    return result


def _result_of(mode: Mode, point: SweepPoint, warm_ups: list[_Round], repeats: list[_Round]) -> BenchResult:
    last = repeats[-1]
    put_s = statistics.median(repeat.put_s for repeat in repeats)
    get_s = statistics.median(repeat.get_s for repeat in repeats)
    return BenchResult(
        mode=mode,
        placement=last.placement,
        transport=last.transport,
        bytes=last.bytes,
        put_s=put_s,
        get_s=get_s,
        put_gbps=gbps(last.bytes, put_s),
        get_gbps=gbps(last.bytes, get_s),
        verified=all(each.verified for each in warm_ups + repeats),
        put_runs_s=[repeat.put_s for repeat in repeats],
        get_runs_s=[repeat.get_s for repeat in repeats],
        warm_up_put_s=[warm_up.put_s for warm_up in warm_ups],
        warm_up_get_s=[warm_up.get_s for warm_up in warm_ups],
        workload=point.workload,
        sweep=point.sweep,
    )


def _run_round(transfer: modes.BatchTransfer, round_number: int) -> _Round:
    making = []
    for client, writer in enumerate(transfer.writers):
        making.append(writer.make_batch.remote(transfer.workload, client, round_number))
    written_checksums, sizes = zip(*ray.get(making))

    put_s = _seconds(transfer.put())
    get_s = _seconds(transfer.get())

    read_checksums = ray.get([reader.checksum_read.remote() for reader in transfer.readers])
    placement, transport = transfer.route()
    transfer.release()
    return _Round(
        bytes=sum(sizes),
        put_s=put_s,
        get_s=get_s,
        verified=read_checksums == list(written_checksums),
        placement=placement,
        transport=transport,
    )


def _seconds(references: list[Any]) -> float:
    """Returns the time from the first client's start to the last one's end. They share a host, and so a clock."""
    calls = ray.get(references)
    start = min(call.start for call in calls)
    end = max(call.end for call in calls)
    return float(end - start)


def _environment() -> dict[str, str]:
    environment = {"cores": str(os.cpu_count())}
    for package in ("tqctl", "ray", "torch"):
        environment[package] = version(package)
    return environment


def _notes_on_ray(plan: BenchPlan, results: list[BenchResult]) -> Iterator[str]:
    if not plan.uses_object_store:
        return
    if all(result.zero_copy for result in results if result.mode.is_ray):
        yield "Ray ran with RAY_ENABLE_ZERO_COPY_TORCH_TENSORS=1, so its results are read-only."
    elif plan.ray_defaults:
        yield "Ray ran with its defaults, which copy tensors; it is faster without --ray-defaults."
    else:
        yield "This Ray ignores RAY_ENABLE_ZERO_COPY_TORCH_TENSORS, so it copied tensors; a newer one is faster."


def _notes_on_placement(plan: BenchPlan, cluster: BenchCluster, results: list[BenchResult]) -> Iterator[str]:
    if cluster.worker_node is not None:
        if cluster.one_machine:
            yield "One machine: cross-node is a second Ray node here, with no shared memory."
        else:
            yield f"Cross-node is from {address_of(cluster.client_node)} to {address_of(cluster.worker_node)}."

    cross_node_modes = {result.mode for result in results if result.placement is Placement.CROSS_NODE}
    if Mode.RAY_OBJ_STORE in cross_node_modes and len(cross_node_modes) > 1:
        yield "Across nodes, ray-obj-store moves the batch one way, the others there and back."

    attached = plan.attached
    if attached is not None:
        units = f"{attached.local_units} on this host, {attached.remote_units} on others"
        yield f"Attached to {attached.name!r}. Its units: {units}."
        if attached.local_units and Mode.TQ_REMOTE in cross_node_modes:
            yield "One machine: tq-remote reached these units over TCP, with no shared memory."


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    """Turns the failure of an actor into an error of one line, without the traceback that Ray adds."""
    try:
        yield
    except ray.exceptions.RayError as error:
        cause: BaseException = error
        if isinstance(error, ray.exceptions.RayTaskError):
            cause = error.cause
        if isinstance(cause, TransferQueueError):
            raise cause from error
        first_line = str(cause).strip().partition("\n")[0]
        raise TransferQueueError(f"a measuring process failed: {first_line}") from error
