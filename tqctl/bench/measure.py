"""Runs a plan and makes its report. Every mode goes through the same rounds, each of one put and one get."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from datetime import datetime

import ray

from tqctl.bench import machine
from tqctl.bench.choices import Mode
from tqctl.bench.cluster import BenchCluster, open_cluster
from tqctl.bench.deployment import open_deployment
from tqctl.bench.notes import notes_on
from tqctl.bench.plan import BenchPlan, Case, SweepPoint
from tqctl.bench.ray_modes import ObjectStoreTransfer, RemoteCallTransfer
from tqctl.bench.results import BenchReport, BenchResult, gbps, set_speedups
from tqctl.bench.routes import Route
from tqctl.bench.store_modes import StoreTransfer
from tqctl.bench.transfer import FEWEST_ACTORS, Transfer
from transfer_queue.errors import TransferQueueError


@dataclass
class _Round:
    """What one put and one get of the batch showed."""

    bytes: int
    put_s: float
    get_s: float
    verified: bool  # The readers got the bytes that the writers wrote.
    route: Route


def measure(plan: BenchPlan, begin_round: Callable[[str], None]) -> BenchReport:
    """Measures every case at every point. Before each round, it calls `begin_round` with the name of the case."""
    results: list[BenchResult] = []
    round_numbers = itertools.count()  # They seed the batches, so that no two rounds of a run write the same bytes.
    with _explaining_failures(), open_cluster(plan) as cluster:
        for case in plan.cases:
            with contextlib.closing(_transfers(case, cluster, plan)) as transfers:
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
        date=datetime.now().astimezone().isoformat(timespec="seconds"),
        host=machine.host(),
        cpu=machine.cpu(),
        environment=machine.environment(),
        settings=plan.settings,
        notes=notes_on(plan, cluster, results),
    )


def _transfers(case: Case, cluster: BenchCluster, plan: BenchPlan) -> Generator[Transfer, None, None]:
    """Yields a transfer for each of the plan's points. Closing this generator removes whatever they needed."""
    if case.mode is Mode.RAY_OBJ_STORE:
        for point in plan.points:
            yield ObjectStoreTransfer(case, cluster, point.workload)
    elif case.mode is Mode.RAY_REMOTE:
        for point in plan.points:
            yield RemoteCallTransfer(case, cluster, point.workload)
    else:
        # Starting the actors now lets them import torch while the deployment starts.
        cluster.actors(cluster.client_node, FEWEST_ACTORS)
        with open_deployment(case, cluster, plan) as controller:
            for point in plan.points:
                transfer = StoreTransfer(case, cluster, point.workload, controller, plan)
                with transfer.connected():
                    yield transfer


def _measure_point(
    transfer: Transfer,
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

    result = _result_of(transfer.case, point, warm_ups=rounds[: plan.warm_ups], repeats=rounds[plan.warm_ups :])
    if mode.is_ray:
        result.zero_copy = zero_copy
    return result


def _result_of(case: Case, point: SweepPoint, warm_ups: list[_Round], repeats: list[_Round]) -> BenchResult:
    last = repeats[-1]
    put_s = statistics.median(repeat.put_s for repeat in repeats)
    get_s = statistics.median(repeat.get_s for repeat in repeats)
    return BenchResult(
        mode=case.mode,
        placement=case.placement,
        transport=last.route.transport,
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
        units=last.route.units,
        copies=last.route.copies,
    )


def _run_round(transfer: Transfer, round_number: int) -> _Round:
    made = transfer.make(round_number)
    put_s = transfer.put()
    get_s = transfer.get()

    read_checksums = ray.get([reader.checksum_read.remote() for reader in transfer.readers])
    route = transfer.route()
    transfer.release()
    return _Round(made.bytes, put_s, get_s, verified=read_checksums == made.checksums, route=route)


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
