"""Running a plan. Every mode goes through the same rounds."""

import contextlib
import itertools
import os
import statistics
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import ray

from tqctl.bench import modes
from tqctl.bench.choices import Mode, Placement
from tqctl.bench.cluster import Site, open_site
from tqctl.bench.plan import Plan, Point
from tqctl.bench.results import Report, Result, gbps, rank
from transfer_queue.errors import TransferQueueError


def measure(plan: Plan, begin_round: Callable[[str], None]) -> Report:
    results: list[Result] = []
    serials = itertools.count()  # no two rounds of a run write the same bytes
    with _explaining_failures(), open_site(plan) as site:
        for case in plan.cases:
            with contextlib.closing(modes.transfers(case, site, plan)) as transfers:
                for transfer, point in zip(transfers, plan.points):
                    results.append(_measure_point(transfer, point, plan, serials, begin_round))
    rank(results)
    return Report(
        title=plan.title,
        results=results,
        repeats=plan.repeats,
        warm_ups=plan.warm_ups,
        ray_defaults=plan.ray_defaults,
        attached=plan.attached is not None,
        one_machine=site.one_machine and not (plan.attached and plan.attached.remote_units),
        environment={"cores": str(os.cpu_count())} | {name: version(name) for name in ("tqctl", "ray", "torch")},
        notes=[*_notes(plan, site, results), *site.notes],
    )


def _measure_point(
    transfer: modes.Transfer, point: Point, plan: Plan, serials: Iterator[int], begin_round: Callable[[str], None]
) -> Result:
    mode, puts, gets, verified = transfer.case.mode, [], [], True
    # Also waits until every process has started, so that none is importing torch while another is timed.
    zero_copy = all(ray.get([actor.shares_tensors.remote() for actor in transfer.actors]))
    for serial in itertools.islice(serials, plan.warm_ups + plan.repeats):
        begin_round(f"{mode.value}, {transfer.case.placement.value}")
        making = [writer.make_batch.remote(point.workload, n, serial) for n, writer in enumerate(transfer.writers)]
        checksums, sizes = zip(*ray.get(making))
        puts.append(_seconds(transfer.put()))
        gets.append(_seconds(transfer.get()))
        verified &= ray.get([reader.checksum_read.remote() for reader in transfer.readers]) == list(checksums)
        placement, transport = transfer.route()
        transfer.release()
    size, warm = sum(sizes), plan.warm_ups
    put, get = statistics.median(puts[warm:]), statistics.median(gets[warm:])
    return Result(
        *(mode, placement, transport, size, put, get, gbps(size, put), gbps(size, get), verified),
        *(puts[warm:], gets[warm:], puts[:warm], gets[:warm]),
        workload=point.workload,
        sweep=point.sweep,
        units=None if mode.is_ray else plan.units,
        zero_copy=zero_copy if mode.is_ray else None,
    )


def _seconds(calls: list[Any]) -> float:
    """From the first client's start to the last one's end. They are on one host, so they share a clock."""
    starts, ends = zip(*ray.get(calls))
    return float(max(ends) - min(starts))


def _notes(plan: Plan, site: Site, results: list[Result]) -> Iterator[str]:
    if plan.uses_object_store:
        if all(result.zero_copy for result in results if result.mode.is_ray):
            yield "Ray ran with RAY_ENABLE_ZERO_COPY_TORCH_TENSORS=1, so its results are read-only."
        elif plan.ray_defaults:
            yield "Ray ran with its defaults, which copy tensors; it is faster without --ray-defaults."
        else:
            yield "This Ray ignores RAY_ENABLE_ZERO_COPY_TORCH_TENSORS, so it copied tensors; a newer one is faster."
    if site.worker and site.one_machine:
        yield "One machine: cross-node is a second Ray node here, with no shared memory."
    elif site.worker:
        yield f"Cross-node is from {site.client['NodeManagerAddress']} to {site.worker['NodeManagerAddress']}."
    crossing = {result.mode for result in results if result.placement is Placement.CROSS_NODE}
    if crossing > {Mode.RAY_OBJ_STORE}:
        yield "Across nodes, ray-obj-store moves the batch one way, the others there and back."
    if attached := plan.attached:
        here, elsewhere = attached.local_units, attached.remote_units
        yield f"Attached to {attached.name!r}. Its units: {here} on this host, {elsewhere} on others."
        if here and Mode.TQ_REMOTE in crossing:
            yield "One machine: tq-remote reached these units over TCP, with no shared memory."


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        if isinstance(cause, TransferQueueError):
            raise cause from error
        raise TransferQueueError(f"a measuring process failed: {str(cause).strip().splitlines()[0]}") from error
