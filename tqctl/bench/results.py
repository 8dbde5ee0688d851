"""What a run found. `-o json` prints these structs and `--save` stores them, so renaming a field needs a new `VERSION`.

A name that ends in `_s` is a time in seconds.
"""

import statistics
from pathlib import Path

import msgspec
from msgspec import Struct

from tqctl.bench.choices import Axis, Mode, Placement
from tqctl.bench.plan import Workload

VERSION = 1


class BenchResult(Struct):
    """The timings of one case with one workload."""

    mode: Mode
    placement: Placement
    transport: str
    bytes: int
    # These four are medians of the repeats.
    put_s: float
    get_s: float
    put_gbps: float
    get_gbps: float
    verified: bool  # In every round, the readers got the bytes that were written.
    put_runs_s: list[float]
    get_runs_s: list[float]
    warm_up_put_s: list[float]
    warm_up_get_s: list[float]
    workload: Workload
    sweep: Axis | None = None
    units: int | None = None  # Only a tq mode has this.
    zero_copy: bool | None = None  # Only a Ray mode has this. It is what the actors saw, not what was asked for.
    # A tq mode is `speedup` times as fast as `against`, the better Ray mode of the same placement.
    speedup: float | None = None
    against: Mode | None = None

    @property
    def total_s(self) -> float:
        return self.put_s + self.get_s

    @property
    def first_round_s(self) -> float:
        return self.warm_up_put_s[0] + self.warm_up_get_s[0]

    @property
    def total_gbps(self) -> float:
        return gbps(self.bytes, self.total_s)

    @property
    def spread(self) -> float:
        """Half the range of the repeats' put plus get, as a share of their median."""
        totals = [put + get for put, get in zip(self.put_runs_s, self.get_runs_s)]
        half_range = (max(totals) - min(totals)) / 2
        return half_range / statistics.median(totals)


class BaselineChange(Struct):
    """How one result differs from the same measurement in a saved run. A positive percentage means slower."""

    mode: Mode
    placement: Placement
    workload: Workload
    put_percent: float
    get_percent: float
    regressed: bool

    @property
    def worst_percent(self) -> float:
        return max(self.put_percent, self.get_percent)


class BenchReport(Struct, kw_only=True):
    """All the results of a run, and the conditions under which they were measured."""

    version: int = VERSION
    title: str
    results: list[BenchResult]
    repeats: int
    warm_ups: int
    ray_defaults: bool
    attached: bool
    one_machine: bool
    environment: dict[str, str]
    notes: list[str]
    changes: list[BaselineChange] = []  # With a baseline, there is one for each result, in the same order.

    @property
    def is_sweep(self) -> bool:
        return any(result.sweep is not None for result in self.results)

    @property
    def sweeps(self) -> list[Axis | None]:
        """The axes that were swept, in order. For a run without a sweep, this is `[None]`."""
        return list(dict.fromkeys(result.sweep for result in self.results))

    def results_of(self, sweep: Axis | None) -> list[BenchResult]:
        return [result for result in self.results if result.sweep is sweep]

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def gbps(size: int, seconds: float) -> float:
    """Returns the speed in gigabits a second at which `size` bytes were moved."""
    gigabits = size * 8 / 1e9
    return gigabits / seconds


def milliseconds(seconds: float) -> float:
    return seconds * 1000


def set_speedups(results: list[BenchResult]) -> None:
    """Sets each tq result against the better Ray result of its placement and workload, if the run has one."""
    for result in results:
        if result.mode.is_ray:
            continue
        rivals = [other for other in results if other.mode.is_ray and _are_comparable(result, other)]
        if rivals:
            best = min(rivals, key=lambda rival: rival.total_s)
            result.speedup = best.total_s / result.total_s
            result.against = best.mode


def _are_comparable(first: BenchResult, second: BenchResult) -> bool:
    return first.placement is second.placement and first.workload == second.workload and first.sweep is second.sweep
