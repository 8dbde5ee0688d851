"""What a run found, as it is printed, saved, and compared with an earlier run."""

import json
import statistics
from pathlib import Path

import msgspec
from msgspec import Struct

from tqctl.bench.choices import Axis, Mode, Placement
from tqctl.bench.plan import Plan, Workload
from transfer_queue.errors import InvalidRequest

VERSION = 1


class Result(Struct):
    mode: Mode
    placement: Placement
    transport: str
    bytes: int
    put_s: float  # this and the next three are medians
    get_s: float
    put_gbps: float
    get_gbps: float
    verified: bool
    put_runs_s: list[float]
    get_runs_s: list[float]
    warm_up_put_s: list[float]
    warm_up_get_s: list[float]
    workload: Workload
    sweep: Axis | None = None
    units: int | None = None  # for a tq mode
    zero_copy: bool | None = None  # for a Ray mode, as seen in its processes
    speedup: float | None = None  # over the better Ray mode of this placement
    against: Mode | None = None

    @property
    def total_s(self) -> float:
        return self.put_s + self.get_s

    @property
    def first_s(self) -> float:
        return self.warm_up_put_s[0] + self.warm_up_get_s[0]

    @property
    def total_gbps(self) -> float:
        return gbps(self.bytes, self.total_s)

    @property
    def spread(self) -> float:
        """Half the range of the repeats' put plus get, as a share of their median."""
        totals = [put + get for put, get in zip(self.put_runs_s, self.get_runs_s)]
        return (max(totals) - min(totals)) / 2 / statistics.median(totals)


class Change(Struct):
    mode: Mode
    placement: Placement
    workload: Workload
    put_percent: float  # positive is slower
    get_percent: float
    regressed: bool

    @property
    def worst_percent(self) -> float:
        return max(self.put_percent, self.get_percent)


class Report(Struct, kw_only=True):
    version: int = VERSION
    title: str
    results: list[Result]
    repeats: int
    warm_ups: int
    ray_defaults: bool
    attached: bool
    one_machine: bool
    environment: dict[str, str]
    notes: list[str]
    changes: list[Change] = []  # against a baseline

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def gbps(size: int, seconds: float) -> float:
    return size * 8 / 1e9 / seconds


def rank(results: list[Result]) -> None:
    """Sets each tq result against the better Ray result of its placement and workload."""
    for ours in (result for result in results if not result.mode.is_ray):
        like = (ours.placement, ours.workload, ours.sweep)
        if rivals := [ray for ray in results if ray.mode.is_ray and (ray.placement, ray.workload, ray.sweep) == like]:
            best = min(rivals, key=lambda rival: rival.total_s)
            ours.speedup, ours.against = best.total_s / ours.total_s, best.mode


def read_baseline(path: Path, plan: Plan) -> Report:
    """Refuses one that did not measure what this plan will."""
    try:
        document = json.loads(path.read_bytes())
        if (version := msgspec.convert(document, _Versioned).version) != VERSION:
            raise InvalidRequest(f"the baseline {path} has version {version}, and this release reads {VERSION}")
        baseline = msgspec.convert(document, Report)
    except (json.JSONDecodeError, UnicodeDecodeError, msgspec.ValidationError) as error:
        raise InvalidRequest(f"{path} is not a file that `tqctl bench --save` wrote: {error}") from None
    if difference := _difference(baseline, plan):
        raise InvalidRequest(f"the baseline {path} is of another workload: {difference}")
    return baseline


class _Versioned(Struct):
    version: int


def _difference(baseline: Report, plan: Plan) -> str | None:
    if plan.uses_object_store and baseline.ray_defaults != plan.ray_defaults:
        return f"it was measured {'with' if baseline.ray_defaults else 'without'} --ray-defaults"
    if baseline.attached != (plan.attached is not None):
        return f"it was measured {'with' if baseline.attached else 'without'} --attach"
    for case in plan.cases:
        if not (earlier := _of_case(baseline, case.mode, case.placement)):
            return f"it has no result for {case.mode.value}, {case.placement.value}"
        if missing := [p.workload for p in plan.points if p.workload not in [result.workload for result in earlier]]:
            return f"it has {earlier[-1].workload}, and this run has {missing[0]}"
        if not case.mode.is_ray and earlier[0].units != plan.units:
            return f"it has {earlier[0].units} units, and this run has {plan.units}"
        if not all(result.put_s > 0 and result.get_s > 0 for result in earlier):
            return "its times are not positive"
    return None


def _of_case(report: Report, mode: Mode, placement: Placement) -> list[Result]:
    """A tq mode's placement is observed, not chosen, so it does not identify a result."""
    return [each for each in report.results if each.mode is mode and (not mode.is_ray or each.placement is placement)]


def compare(report: Report, baseline: Report, tolerance: float) -> None:
    for now in report.results:
        then = next(each for each in _of_case(baseline, now.mode, now.placement) if each.workload == now.workload)
        put, get = 100 * (now.put_s / then.put_s - 1), 100 * (now.get_s / then.get_s - 1)
        report.changes.append(Change(now.mode, now.placement, now.workload, put, get, max(put, get) > tolerance))
    if baseline.one_machine != report.one_machine:
        report.notes.append(f"The baseline ran on {'one machine' if baseline.one_machine else 'two machines'}.")
    if other := [f"{name} {was}" for name, was in baseline.environment.items() if report.environment.get(name) != was]:
        report.notes.append(f"The baseline had {', '.join(other)}.")
