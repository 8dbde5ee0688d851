"""`tqctl bench`: this file checks the options and makes a plan of them, and `tqctl.bench` carries the plan out."""

import importlib.util
import math
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tqctl import target
from tqctl.bench.baseline import compare, read_baseline
from tqctl.bench.choices import MOST_CLIENTS, Axis, Mode, Placement, Preset
from tqctl.bench.plan import Attached, BenchPlan, Case, Workload, cases_of, points_of, read_preset
from tqctl.bench.results import BenchReport
from tqctl.bench.view import view
from tqctl.failures import Code, Failure
from tqctl.options import shared
from tqctl.output import printer
from transfer_queue.admin import ANSWER_SECONDS, Location, recorded_deployment

_DEFAULT_TOLERANCE = 20.0  # percent


def bench(
    mode: Annotated[Mode, Argument(metavar="MODE", help="ray-obj-store, ray-remote, tq-normal, tq-remote or all.")],
    axes: Annotated[
        list[Axis] | None, Argument(metavar="[AXIS]...", help="With --sweep: sizes, fields or clients. Else all.")
    ] = None,
    preset: Annotated[Preset, Option(help="The batch, units and repeats to start from.")] = Preset.MEDIUM,
    batch_size: Annotated[int | None, Option(min=1, metavar="N", help="Rows in the batch.")] = None,
    seq_length: Annotated[int | None, Option(min=1, metavar="N", help="float32 values in a tensor's row.")] = None,
    fields: Annotated[int | None, Option(min=1, max=1024, metavar="N", help="Tensors and strings, in turn.")] = None,
    units: Annotated[int | None, Option(min=1, max=256, metavar="N", help="Storage units.")] = None,
    repeats: Annotated[int | None, Option(min=1, metavar="N", help="Timed rounds.")] = None,
    clients: Annotated[int, Option(min=1, max=MOST_CLIENTS, metavar="N", help="Processes that share the rows.")] = 1,
    ragged: Annotated[bool, Option("--ragged", help="Rows of 1 to --seq-length values, as jagged tensors.")] = False,
    worker_node: Annotated[str | None, Option(metavar="NODE", help="The other node: address, host name or id.")] = None,
    placement: Annotated[Placement | None, Option(help="For a Ray mode (default cross-node), or half of all.")] = None,
    ray_defaults: Annotated[bool, Option("--ray-defaults", help="Leave Ray's zero-copy tensors off.")] = False,
    attach: Annotated[bool, Option("--attach", help="Measure the running deployment, not a new one.")] = False,
    sweep: Annotated[bool, Option("--sweep", help="Vary the workload along each AXIS.")] = False,
    save: Annotated[Path | None, Option(metavar="FILE", help="Write the results as JSON.")] = None,
    baseline: Annotated[Path | None, Option(metavar="FILE", help="Exit 1 if slower than this saved run.")] = None,
    tolerance: Annotated[float | None, Option(min=0, metavar="PCT", help="By more than this. Default 20.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Draw a chart. Needs matplotlib.")] = None,
) -> None:
    """Time a put and a get through Ray and through the store."""
    swept_axes = _swept_axes(axes, sweep)
    tolerance = _checked_tolerance(tolerance, baseline)
    if attach:
        _check_attaching(mode, units)
    _check_files(save, baseline, plot)
    if plot:
        _check_plot(plot)

    chosen = read_preset(
        preset, batch_size=batch_size, seq_length=seq_length, fields=fields, units=units, repeats=repeats
    )
    workload = Workload(chosen.batch_size, chosen.seq_length, chosen.fields, clients, ragged)
    cases = cases_of(mode, placement)
    points = points_of(workload, swept_axes)

    if attach:
        location = target.find()
        attached = _attached(location)
        ray_address = _joinable_ray(location)
        units = attached.local_units + attached.remote_units
        cases = _possible_cases(cases, attached)
    else:
        attached = None
        ray_address = _running_ray()
        units = chosen.units

    title = str(workload)
    if not mode.is_ray:
        title += f", {printer.count(units, 'unit')}"
    plan = BenchPlan(
        title=title,
        cases=cases,
        points=points,
        units=units,
        warm_ups=chosen.warm_ups,
        repeats=chosen.repeats,
        ray_defaults=ray_defaults,
        ray_address=ray_address,
        worker_node=worker_node,
        attached=attached,
    )
    if worker_node and not plan.crosses_nodes:
        raise Failure("this run places nothing on a worker node", "Leave out --worker-node.", Code.USAGE)
    _deliver(_run(plan, baseline, tolerance), save, plot)


# Checking the options. This comes before measuring, so that a minute's work is not lost to a typing mistake.


def _swept_axes(axes: list[Axis] | None, sweep: bool) -> list[Axis]:
    if sweep:
        return axes or list(Axis)
    if axes:
        raise Failure("sizes, fields and clients are what --sweep varies", "Add --sweep.", Code.USAGE)
    return []


def _checked_tolerance(tolerance: float | None, baseline: Path | None) -> float:
    if tolerance is None:
        return _DEFAULT_TOLERANCE
    if not baseline:
        raise Failure("--tolerance needs a baseline", "Add --baseline FILE.", Code.USAGE)
    if math.isnan(tolerance):
        raise Failure("--tolerance is not a number", "Give a percentage, such as 20.", Code.USAGE)
    return tolerance


def _check_attaching(mode: Mode, units: int | None) -> None:
    if mode.is_ray:
        raise Failure(f"{mode.value} uses no deployment", "Leave out --attach.", Code.USAGE)
    if units is not None:
        raise Failure("--attach measures the units that are there", "Leave out --units.", Code.USAGE)


def _check_files(save: Path | None, baseline: Path | None, plot: Path | None) -> None:
    for path in (save, plot):
        if path and not _is_writable(path):
            raise Failure(f"{path} can't be written", "Name a file in a folder that exists and is yours.", Code.USAGE)
    paths = [path.resolve() for path in (save, baseline, plot) if path]
    if len(set(paths)) < len(paths):
        raise Failure("two of --save, --baseline and --plot name one file", "Give each its own.", Code.USAGE)
    if baseline and not baseline.exists():
        raise Failure(f"the baseline {baseline} does not exist", "Make one with --save.", Code.NOT_FOUND)


def _check_plot(plot: Path) -> None:
    if plot.suffix.lower() != ".png":
        raise Failure(f"--plot writes PNG, which {plot} is not named as", "End it in .png.", Code.USAGE)
    if importlib.util.find_spec("matplotlib") is None:
        raise Failure("--plot needs matplotlib, which is not installed", "Run `pip install matplotlib`.")


def _is_writable(path: Path) -> bool:
    if path.is_dir() or not path.parent.is_dir():
        return False
    if path.exists():
        return os.access(path, os.W_OK)
    return os.access(path.parent, os.W_OK)


# Choosing where to run. A run that gets no Ray address starts a cluster of its own.


def _running_ray() -> str | None:
    """The given cluster, else the deployment's, else the newest that has a node here."""
    addresses = shared.ray.candidates()
    recorded = recorded_deployment(shared.name)
    if recorded and recorded.ray_address in addresses:
        return recorded.ray_address
    return next(iter(addresses), None)


def _joinable_ray(location: Location) -> str | None:
    if location.ray_address in shared.ray.candidates():
        return location.ray_address
    return None


def _attached(location: Location) -> Attached:
    with location.connect(timeout=ANSWER_SECONDS, transport="auto") as admin:
        routes = admin.reach().values()
    local_units = sum(route.same_host or route.shared_memory for route in routes)
    return Attached(location.name, location.controller, local_units, len(routes) - local_units)


def _possible_cases(cases: list[Case], attached: Attached) -> list[Case]:
    """A client writes to its own host's units first, so a deployment with some here and some not has no tq-remote."""
    has_units_on_both_sides = attached.local_units and attached.remote_units
    others = [case for case in cases if case.mode is not Mode.TQ_REMOTE]
    if not has_units_on_both_sides or others == cases:
        return cases
    cause = f"tq-remote needs every unit on other hosts, and {attached.name!r} has {attached.local_units} on this one"
    if not others:
        raise Failure(cause, "Run it from a node that has no unit, or without --attach.", Code.USAGE)
    printer.say(f"Left out: {cause}.")
    return others


# Running


def _run(plan: BenchPlan, baseline: Path | None, tolerance: float) -> BenchReport:
    earlier = None
    if baseline:
        earlier = read_baseline(baseline, plan)

    from tqctl.bench.measure import measure  # It imports Ray, which a mistake in the options should not wait for.

    with printer.progress("starting") as update:
        report = measure(plan, lambda doing: update(description=doing, advance=1, total=plan.rounds))
    if earlier:
        compare(report, earlier, tolerance)
    return report


def _deliver(report: BenchReport, save: Path | None, plot: Path | None) -> None:
    """Shows the report, and saves it unless a mode read wrong bytes. A run that is slower than its baseline fails."""
    printer.show(report, view)
    wrong_modes = dict.fromkeys(result.mode.value for result in report.results if not result.verified)
    if wrong_modes:
        cause = f"{', '.join(wrong_modes)} read other bytes than were written"
        raise Failure(cause, "Don't use these timings, and please report this.")

    if save:
        report.save(save)
    if plot:
        from tqctl.bench.chart import draw  # Only this branch needs matplotlib.

        draw(report, plot)

    slower = [change for change in report.changes if change.regressed]
    if slower:
        worst = max(slower, key=lambda change: change.worst_percent)
        cause = f"{worst.mode.value} ({worst.placement.value}) is {worst.worst_percent:,.0f}% slower than the baseline"
        raise Failure(cause, "If the machine was busy, run it again, or with more --repeats.")
