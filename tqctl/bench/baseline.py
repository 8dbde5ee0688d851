"""Reads a saved run for `tqctl bench --baseline`, and compares a new report with it."""

import json
from pathlib import Path

import msgspec

from tqctl.bench.choices import Mode, Placement
from tqctl.bench.plan import UNITS_SETTING, BenchPlan, Case
from tqctl.bench.results import VERSION, BaselineChange, BenchReport, BenchResult
from transfer_queue.errors import InvalidRequest

_NEW_IN_VERSION_2 = Case(Mode.TQ_NORMAL, Placement.CROSS_NODE)


class _SavedVersion(msgspec.Struct):
    """The one field that a saved run of any version has."""

    version: int


def read_baseline(path: Path) -> BenchReport:
    """Returns a saved run of this version or an earlier one."""
    try:
        document = json.loads(path.read_bytes())
        version = msgspec.convert(document, _SavedVersion).version
        if not 1 <= version <= VERSION:
            raise InvalidRequest(f"the baseline {path} has version {version}, and this release reads 1 to {VERSION}")
        baseline = msgspec.convert(document, BenchReport)
    except (json.JSONDecodeError, UnicodeDecodeError, msgspec.ValidationError) as error:
        raise InvalidRequest(f"{path} is not a file that `tqctl bench --save` wrote: {error}") from None
    if version == 1:
        _upgrade(baseline)
    return baseline


def _upgrade(baseline: BenchReport) -> None:
    """Gives a version 1 run the meaning that its members have now."""
    for result in baseline.results:
        if result.mode is Mode.TQ_NORMAL:
            result.placement = Placement.SAME_NODE  # It said where the units were. The reader was beside the writer.
        if result.units is not None and not baseline.attached:
            baseline.settings[UNITS_SETTING] = result.units  # Every preset had a number of units.


def check_baseline(path: Path, baseline: BenchReport, plan: BenchPlan) -> None:
    """Refuses a saved run that did not measure what this plan will."""
    mismatch = _mismatch(baseline, plan)
    if mismatch is not None:
        raise InvalidRequest(f"the baseline {path} is of another workload: {mismatch}")


def _mismatch(baseline: BenchReport, plan: BenchPlan) -> str | None:
    """Says why the plan's results could not be compared with the baseline, if they could not."""
    if plan.uses_object_store and baseline.ray_defaults != plan.ray_defaults:
        return _measured_with("--ray-defaults", baseline.ray_defaults)
    if baseline.attached != (plan.attached is not None):
        return _measured_with("--attach", baseline.attached)
    cases = plan.cases
    if baseline.version == 1 and len(cases) > 1:
        cases = [case for case in cases if case != _NEW_IN_VERSION_2]
    for case in cases:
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
    units_then = baseline.settings.get(UNITS_SETTING, "auto")
    units_now = plan.settings.get(UNITS_SETTING, "auto")
    if plan.attached is not None:
        units_then = saved[0].units
        units_now = plan.attached.units
    if not case.mode.is_ray and units_then != units_now:
        return f"it has {units_then} units, and this run has {units_now}"
    if not all(result.put_s > 0 and result.get_s > 0 for result in saved):
        return "its times are not positive"
    return None


def _results_of_case(report: BenchReport, mode: Mode, placement: Placement) -> list[BenchResult]:
    return [result for result in report.results if result.mode is mode and result.placement is placement]


def compare(report: BenchReport, baseline: BenchReport, tolerance: float) -> None:
    """Adds to the report how each result has changed. One that is over `tolerance` percent slower has regressed."""
    for now in report.results:
        saved = _results_of_case(baseline, now.mode, now.placement)
        if not saved:
            report.notes.append(f"The baseline is older than {now.mode.value}, {now.placement.value}.")
            continue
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
            sweep=now.sweep,
        )
        report.changes.append(change)
    _note_other_conditions(report, baseline)
    report.notes = list(dict.fromkeys(report.notes))


def _percent_slower(now_s: float, then_s: float) -> float:
    return 100 * (now_s / then_s - 1)


def _note_other_conditions(report: BenchReport, baseline: BenchReport) -> None:
    if baseline.one_machine and not report.one_machine:
        report.notes.append("The baseline ran on one machine.")
    elif report.one_machine and not baseline.one_machine:
        report.notes.append("The baseline ran on two machines.")

    differences = []
    if baseline.cpu not in (None, report.cpu):
        differences.append(f"the CPU {baseline.cpu}")
    for name in baseline.settings | report.settings:
        if baseline.settings.get(name) != report.settings.get(name):
            differences.append(f"{name} {baseline.settings.get(name, 'at its default')}")
    for name, value in baseline.environment.items():
        if report.environment.get(name) != value:
            differences.append(f"{name} {value}")
    if differences:
        report.notes.append(f"The baseline had {', '.join(differences)}.")
