"""Reads a saved run for `tqctl bench --baseline`, and compares a new report with it."""

import json
from pathlib import Path

import msgspec

from tqctl.bench.choices import Mode, Placement
from tqctl.bench.plan import BenchPlan, Case
from tqctl.bench.results import VERSION, BaselineChange, BenchReport, BenchResult
from transfer_queue.errors import InvalidRequest


class _SavedVersion(msgspec.Struct):
    """The one field that a saved run of any version has."""

    version: int


def read_baseline(path: Path, plan: BenchPlan) -> BenchReport:
    """Returns the saved run. It refuses one that did not measure what this plan will."""
    try:
        document = json.loads(path.read_bytes())
        version = msgspec.convert(document, _SavedVersion).version
        if version != VERSION:
            raise InvalidRequest(f"the baseline {path} has version {version}, and this release reads {VERSION}")
        baseline = msgspec.convert(document, BenchReport)
    except (json.JSONDecodeError, UnicodeDecodeError, msgspec.ValidationError) as error:
        raise InvalidRequest(f"{path} is not a file that `tqctl bench --save` wrote: {error}") from None
    mismatch = _mismatch(baseline, plan)
    if mismatch is not None:
        raise InvalidRequest(f"the baseline {path} is of another workload: {mismatch}")
    return baseline


def _mismatch(baseline: BenchReport, plan: BenchPlan) -> str | None:
    """Says why the plan's results could not be compared with the baseline, if they could not."""
    if plan.uses_object_store and baseline.ray_defaults != plan.ray_defaults:
        return _measured_with("--ray-defaults", baseline.ray_defaults)
    if baseline.attached != (plan.attached is not None):
        return _measured_with("--attach", baseline.attached)
    for case in plan.cases:
        mismatch = _mismatch_in_case(baseline, plan, case)
        if mismatch is not None:
            return mismatch
    return None


def _measured_with(option: str, was_given: bool) -> str:
    if was_given:
        return f"it was measured with {option}"
    return f"it was measured without {option}"


def _mismatch_in_case(baseline: BenchReport, plan: BenchPlan, case: Case) -> str | None:
    saved = _results_of_case(baseline, case.mode, case.placement)
    if not saved:
        return f"it has no result for {case.mode.value}, {case.placement.value}"
    saved_workloads = [result.workload for result in saved]
    for point in plan.points:
        if point.workload not in saved_workloads:
            return f"it has {saved_workloads[-1]}, and this run has {point.workload}"
    if not case.mode.is_ray and saved[0].units != plan.units:
        return f"it has {saved[0].units} units, and this run has {plan.units}"
    if not all(result.put_s > 0 and result.get_s > 0 for result in saved):
        return "its times are not positive"
    return None


def _results_of_case(report: BenchReport, mode: Mode, placement: Placement) -> list[BenchResult]:
    results = [result for result in report.results if result.mode is mode]
    if not mode.is_ray:
        return results  # A tq mode's placement is observed rather than chosen, so it does not identify a result.
    return [result for result in results if result.placement is placement]


def compare(report: BenchReport, baseline: BenchReport, tolerance: float) -> None:
    """Adds to the report how each result has changed. One that is over `tolerance` percent slower has regressed."""
    for now in report.results:
        saved = _results_of_case(baseline, now.mode, now.placement)
        then = next(result for result in saved if result.workload == now.workload)
        put_percent = _percent_slower(now.put_s, then.put_s)
        get_percent = _percent_slower(now.get_s, then.get_s)
        change = BaselineChange(
            mode=now.mode,
            placement=now.placement,
            workload=now.workload,
            put_percent=put_percent,
            get_percent=get_percent,
            regressed=max(put_percent, get_percent) > tolerance,
        )
        report.changes.append(change)
    _note_other_conditions(report, baseline)


def _percent_slower(now_s: float, then_s: float) -> float:
    return 100 * (now_s / then_s - 1)


def _note_other_conditions(report: BenchReport, baseline: BenchReport) -> None:
    if baseline.one_machine and not report.one_machine:
        report.notes.append("The baseline ran on one machine.")
    elif report.one_machine and not baseline.one_machine:
        report.notes.append("The baseline ran on two machines.")

    differences = []
    for name, value in baseline.environment.items():
        if report.environment.get(name) != value:
            differences.append(f"{name} {value}")
    if differences:
        report.notes.append(f"The baseline had {', '.join(differences)}.")
