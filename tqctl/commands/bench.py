"""`tqctl bench`: one batch through Ray and through the store."""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tqctl import target
from tqctl.bench.choices import MOST_CLIENTS, Axis, Mode, Placement, Preset
from tqctl.failures import Code, Failure
from tqctl.options import shared
from tqctl.output import printer

if TYPE_CHECKING:
    from tqctl.bench.plan import Attached, Case, Plan
    from tqctl.bench.results import Report

_TOLERANCE = 20.0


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
    from tqctl.bench import results
    from tqctl.bench.plan import Plan, Workload, cases_of, points_of, read_preset

    _refuse(bool(axes) and not sweep, "sizes, fields and clients are what --sweep varies", "Add --sweep.")
    _refuse(tolerance is not None and not baseline, "--tolerance needs a baseline", "Add --baseline FILE.")
    _refuse(not (tolerance or 0) >= 0, "--tolerance is not a number", "Give a percentage, such as 20.")
    _refuse(attach and mode.is_ray, f"{mode.value} uses no deployment", "Leave out --attach.")
    _refuse(attach and units is not None, "--attach measures the units that are there", "Leave out --units.")
    _check_files(save, baseline, plot)
    chosen = read_preset(
        preset, batch_size=batch_size, seq_length=seq_length, fields=fields, units=units, repeats=repeats
    )
    workload = Workload(chosen.batch_size, chosen.seq_length, chosen.fields, clients, ragged)
    cases, points = cases_of(mode, placement), points_of(workload, (axes or list(Axis)) if sweep else [])
    attached, address = _attach() if attach else (None, _running_ray())
    units = attached.local_units + attached.remote_units if attached else chosen.units
    title = str(workload) + f", {printer.count(units, 'unit')}" * (not mode.is_ray)
    cases = _possible(cases, attached)
    plan = Plan(
        title, cases, points, units, chosen.warm_ups, chosen.repeats, ray_defaults, address, worker_node, attached
    )
    _refuse(
        bool(worker_node) and not plan.crosses_nodes,
        "this run places nothing on a worker node",
        "Leave out --worker-node.",
    )
    earlier = results.read_baseline(baseline, plan) if baseline else None
    report = _run(plan)
    if earlier:
        results.compare(report, earlier, _TOLERANCE if tolerance is None else tolerance)
    _deliver(report, save, plot)


def _refuse(wrong: bool, cause: str, hint: str) -> None:
    if wrong:
        raise Failure(cause, hint, Code.USAGE)


def _check_files(save: Path | None, baseline: Path | None, plot: Path | None) -> None:
    """Before measuring, so that a minute's work is not lost to a typing mistake."""
    for path in filter(None, (save, plot)):
        writable = (
            not path.is_dir() and path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)
        )
        _refuse(not writable, f"{path} can't be written", "Name a file in a folder that exists and is yours.")
    paths = [path.resolve() for path in (save, baseline, plot) if path]
    _refuse(len(set(paths)) < len(paths), "two of --save, --baseline and --plot name one file", "Give each its own.")
    if baseline and not baseline.exists():
        raise Failure(f"the baseline {baseline} does not exist", "Make one with --save.", Code.NOT_FOUND)
    if plot:
        _refuse(plot.suffix.lower() != ".png", f"--plot writes PNG, which {plot} is not named as", "End it in .png.")
        if importlib.util.find_spec("matplotlib") is None:
            raise Failure(
                "--plot needs matplotlib, which is not installed", "Run `pip install matplotlib`.", Code.FAILED
            )


def _running_ray() -> str | None:
    """The given cluster, else the deployment's, else the newest that has a node here."""
    from transfer_queue.cluster import discovery

    addresses, record = target.ray_addresses(), discovery.read_record(shared.deployment)
    return record.ray_address if record and record.ray_address in addresses else next(iter(addresses), None)


def _attach() -> "tuple[Attached, str | None]":
    from tqctl.bench.plan import Attached

    found = target.find()
    with target.admin(found, transport="auto") as admin:
        near = [reach.same_host or reach.shared_memory for reach in admin.reach().values()]
    address = found.ray_address if found.ray_address in target.ray_addresses() else None
    return Attached(found.name, found.controller, near.count(True), near.count(False)), address


def _possible(cases: "list[Case]", attached: "Attached | None") -> "list[Case]":
    """A client writes to its own host's units first, so a deployment with some here and some not has no tq-remote."""
    possible = [case for case in cases if case.mode is not Mode.TQ_REMOTE]
    if not (attached and attached.local_units and attached.remote_units) or possible == cases:
        return cases
    cause = f"tq-remote needs every unit on other hosts, and {attached.name!r} has {attached.local_units} on this one"
    _refuse(not possible, cause, "Run it from a node that has no unit, or without --attach.")
    printer.say(f"Left out: {cause}.")
    return possible


def _run(plan: "Plan") -> "Report":
    from tqctl.bench.measure import measure

    with printer.progress("starting") as update:
        return measure(plan, lambda doing: update(description=doing, advance=1, total=plan.rounds))


def _deliver(report: "Report", save: Path | None, plot: Path | None) -> None:
    from tqctl.bench.view import view

    printer.show(report, view)
    if wrong := [result.mode.value for result in report.results if not result.verified]:
        cause = f"{', '.join(dict.fromkeys(wrong))} read other bytes than were written"
        raise Failure(cause, "Don't use these timings, and please report this.", Code.FAILED)
    if save:
        report.save(save)
    if plot:
        from tqctl.bench.chart import draw

        draw(report, plot)
    if slower := [change for change in report.changes if change.regressed]:
        worst = max(slower, key=lambda change: change.worst_percent)
        cause = f"{worst.mode.value} ({worst.placement.value}) is {worst.worst_percent:,.0f}% slower than the baseline"
        raise Failure(cause, "If the machine was busy, run it again, or with more --repeats.", Code.FAILED)
