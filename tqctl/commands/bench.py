"""`tqctl bench`: this file checks the options and makes a plan of them, and `tqctl.bench` carries the plan out."""

import importlib.util
import math
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tqctl import target
from tqctl.arguments import parse_units
from tqctl.bench.baseline import check_baseline, compare, read_baseline
from tqctl.bench.choices import MOST_CLIENTS, Axis, Mode, Placement, Preset, Trip
from tqctl.bench.markdown import as_markdown
from tqctl.bench.plan import (
    AXES_OF_TRIP,
    UNITS_SETTING,
    Attached,
    BenchPlan,
    Case,
    cases_of,
    points_of,
    read_preset,
)
from tqctl.bench.results import BenchReport
from tqctl.bench.view import view
from tqctl.bench.workload import STEP_FIELDS, Workload
from tqctl.failures import Code, Failure
from tqctl.options import OutputFormat, shared
from tqctl.output import printer
from tqctl.output.settings import flattened
from transfer_queue import admin  # as a module, so that `--help` doesn't load OmegaConf
from transfer_queue.admin import ANSWER_SECONDS, Location, recorded_deployment

_DEFAULT_TOLERANCE = 20.0  # percent


def bench(
    mode: Annotated[Mode, Argument(metavar="MODE", help="ray-obj-store, ray-remote, tq-normal, tq-remote or all.")],
    axes: Annotated[
        list[Axis] | None, Argument(metavar="[AXIS]...", help="With --sweep: sizes, fields or clients. Else all.")
    ] = None,
    trip: Annotated[
        Trip, Option("--workload", help="A batch to one reader, the same to four, or an RL step.")
    ] = Trip.BATCH,
    preset: Annotated[Preset, Option(help="The batch and repeats to start from.")] = Preset.MEDIUM,
    batch_size: Annotated[int | None, Option(min=1, metavar="N", help="Rows in the batch.")] = None,
    seq_length: Annotated[int | None, Option(min=1, metavar="N", help="Values or tokens in a row.")] = None,
    fields: Annotated[int | None, Option(min=1, max=1024, metavar="N", help="Tensors and strings, in turn.")] = None,
    units: Annotated[str | None, Option(metavar="N", help="Storage units; by default auto.")] = None,
    pairs: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting of the store. Can be repeated.")
    ] = None,
    repeats: Annotated[int | None, Option(min=1, metavar="N", help="Timed rounds.")] = None,
    clients: Annotated[int, Option(min=1, max=MOST_CLIENTS, metavar="N", help="Processes that share the rows.")] = 1,
    ragged: Annotated[bool, Option("--ragged", help="Rows of 1 to --seq-length values, as jagged tensors.")] = False,
    worker_node: Annotated[str | None, Option(metavar="NODE", help="The other node: address, host name or id.")] = None,
    placement: Annotated[Placement | None, Option(help="Where the reader or keeper is, or half of all.")] = None,
    ray_defaults: Annotated[bool, Option("--ray-defaults", help="Leave Ray's zero-copy tensors off.")] = False,
    attach: Annotated[bool, Option("--attach", help="Measure the running deployment, not a new one.")] = False,
    sweep: Annotated[bool, Option("--sweep", help="Vary the workload along each AXIS.")] = False,
    save: Annotated[Path | None, Option(metavar="FILE", help="Write the results as JSON.")] = None,
    force: Annotated[bool, Option("--force", help="Let --save replace a file.")] = False,
    baseline: Annotated[Path | None, Option(metavar="FILE", help="Exit 1 if slower than this saved run.")] = None,
    tolerance: Annotated[float | None, Option(min=0, metavar="PCT", help="By more than this. Default 20.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Draw a chart. Needs matplotlib.")] = None,
) -> None:
    """Time a put and a get through Ray and through the store."""
    swept_axes = _swept_axes(axes, sweep, trip)
    tolerance = _checked_tolerance(tolerance, baseline)
    _check_trip(trip, clients, {"--fields": fields is not None, "--ragged": ragged, "--ray-defaults": ray_defaults})
    _check_store_options(mode, attach, units, pairs)
    _check_files(save, baseline, plot)
    _check_replacing(save, force)
    if plot:
        _check_plot(plot)

    chosen = read_preset(
        preset, batch_size=batch_size, seq_length=seq_length, step_tokens=seq_length, fields=fields, repeats=repeats
    )
    if trip is Trip.STEP:
        workload = Workload(chosen.batch_size, chosen.step_tokens, len(STEP_FIELDS), ragged=True, trip=trip)
    else:
        workload = Workload(chosen.batch_size, chosen.seq_length, chosen.fields, clients, ragged, trip)
    cases = cases_of(mode, placement)
    points = points_of(workload, swept_axes)
    earlier = None
    if baseline:
        earlier = read_baseline(baseline)

    attached = None
    settings = {}
    if attach:
        location = target.find()
        attached = _attached(location)
        ray_address = _joinable_ray(location)
        cases = _possible_cases(cases, attached)
    else:
        ray_address = _running_ray()
        if not mode.is_ray:
            settings = _store_settings(pairs or [], units, earlier)

    plan = BenchPlan(
        title=str(workload),
        cases=cases,
        points=points,
        settings=settings,
        warm_ups=chosen.warm_ups,
        repeats=chosen.repeats,
        ray_defaults=ray_defaults,
        ray_address=ray_address,
        worker_node=worker_node,
        attached=attached,
    )
    if worker_node and not plan.crosses_nodes:
        raise Failure("this run places nothing on a worker node", "Leave out --worker-node.", Code.USAGE)
    if baseline and earlier:
        check_baseline(baseline, earlier, plan)
    _deliver(_run(plan, earlier, tolerance), save, plot)


# Checking the options. This comes before measuring, so that a minute's work is not lost to a typing mistake.


def _swept_axes(axes: list[Axis] | None, sweep: bool, trip: Trip) -> list[Axis]:
    if axes and not sweep:
        raise Failure("sizes, fields and clients are what --sweep varies", "Add --sweep.", Code.USAGE)
    if not sweep:
        return []
    for axis in axes or []:
        if axis not in AXES_OF_TRIP[trip]:
            raise Failure(f"--workload {trip.value} can't vary its {axis.value}", "Sweep its sizes.", Code.USAGE)
    return axes or AXES_OF_TRIP[trip]


def _check_trip(trip: Trip, clients: int, batch_options: dict[str, bool]) -> None:
    """`batch_options` says which of the options that mean nothing to a step were given."""
    if trip is not Trip.BATCH and clients > 1:
        raise Failure(f"--workload {trip.value} has one writer", "Leave out --clients.", Code.USAGE)
    for option, was_given in batch_options.items():
        if trip is Trip.STEP and was_given:
            raise Failure(f"{option} does not apply to --workload step", f"Leave out {option}.", Code.USAGE)


def _checked_tolerance(tolerance: float | None, baseline: Path | None) -> float:
    if tolerance is None:
        return _DEFAULT_TOLERANCE
    if not baseline:
        raise Failure("--tolerance needs a baseline", "Add --baseline FILE.", Code.USAGE)
    if math.isnan(tolerance):
        raise Failure("--tolerance is not a number", "Give a percentage, such as 20.", Code.USAGE)
    return tolerance


def _check_store_options(mode: Mode, attach: bool, units: str | None, pairs: list[str] | None) -> None:
    if mode.is_ray and attach:
        raise Failure(f"{mode.value} uses no deployment", "Leave out --attach.", Code.USAGE)
    if mode.is_ray and pairs:
        raise Failure(f"{mode.value} uses no deployment", "Leave out --set.", Code.USAGE)
    if attach and units is not None:
        raise Failure("--attach measures the units that are there", "Leave out --units.", Code.USAGE)
    if attach and pairs:
        raise Failure("--attach measures the deployment with its own settings", "Leave out --set.", Code.USAGE)
    for pair in pairs or []:
        name, equals, _ = pair.partition("=")
        if not (name and equals):
            raise Failure(f"{pair!r} is not a setting", "Write it as KEY=VALUE, as for `tqctl up`.", Code.USAGE)


def _store_settings(pairs: list[str], units: str | None, earlier: BenchReport | None) -> dict[str, Any]:
    """Checks the settings, and returns those that differ from the defaults."""
    if earlier and earlier.version == 1 and UNITS_SETTING in earlier.settings:
        # Its preset chose the units. Doing the same keeps a script working that has such a baseline.
        pairs = [f"{UNITS_SETTING}={earlier.settings[UNITS_SETTING]}", *pairs]
    if units is not None:
        pairs = [*pairs, f"{UNITS_SETTING}={parse_units(units)}"]
    if not pairs:
        return {}
    defaults = flattened(admin.read_settings())
    asked = flattened(admin.read_settings(pairs=pairs))
    return {name: value for name, value in asked.items() if value != defaults.get(name)}


def _check_files(save: Path | None, baseline: Path | None, plot: Path | None) -> None:
    for path in (save, plot):
        if path and not _is_writable(path):
            raise Failure(f"{path} can't be written", "Name a file in a folder that exists and is yours.", Code.USAGE)
    paths = [path.resolve() for path in (save, baseline, plot) if path]
    if len(set(paths)) < len(paths):
        raise Failure("two of --save, --baseline and --plot name one file", "Give each its own.", Code.USAGE)
    if baseline and not baseline.exists():
        raise Failure(f"the baseline {baseline} does not exist", "Make one with --save.", Code.NOT_FOUND)


def _check_replacing(save: Path | None, force: bool) -> None:
    if force and not save:
        raise Failure("--force is for --save", "Add --save FILE, or leave out --force.", Code.USAGE)
    if save and save.exists() and not force:
        raise Failure(f"{save} exists already", "Add --force to replace it.", Code.USAGE)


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
    with location.connect(timeout=ANSWER_SECONDS, transport="auto") as deployment:
        routes = deployment.reach().values()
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


def _run(plan: BenchPlan, earlier: BenchReport | None, tolerance: float) -> BenchReport:
    from tqctl.bench.measure import measure  # It imports Ray, which a mistake in the options should not wait for.

    with printer.progress("starting") as update:
        report = measure(plan, lambda doing: update(description=doing, advance=1, total=plan.rounds))
    if earlier:
        compare(report, earlier, tolerance)
    return report


def _deliver(report: BenchReport, save: Path | None, plot: Path | None) -> None:
    """Shows the report, and saves it unless a mode read wrong bytes. A run that is slower than its baseline fails."""
    if shared.output is OutputFormat.markdown:
        printer.write(as_markdown(report))
    else:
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
