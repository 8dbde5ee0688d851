"""What a run found. `-o json` prints these structs and `--save` stores them, so renaming a field needs a new `VERSION`.

A name that ends in `_s` is a time in seconds.
"""

import statistics
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from tqctl.bench.choices import Axis, Mode, Placement
from tqctl.bench.workload import Workload

VERSION = 2

# These decide when a ratio is marked as noisy. The two shares are of both results' spreads, added up.
_FEWEST_REPEATS = 3
_WIDEST_SPREAD = 0.5
_WIDEST_SPREAD_IF_OVERLAPPING = 0.1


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
    copies: int | None = None  # Only a tq mode has this: how many copies of each byte its units held.
    zero_copy: bool | None = None  # Only a Ray mode has this. It is what the actors saw, not what was asked for.
    # A tq mode is `speedup` times as fast as `against`, the Ray mode that makes the same trip.
    speedup: float | None = None
    against: Mode | None = None
    noisy: bool = False  # The repeats vary too much for `speedup` to mean anything.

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
    def total_runs_s(self) -> list[float]:
        return [put + get for put, get in zip(self.put_runs_s, self.get_runs_s)]

    @property
    def spread(self) -> float:
        """Half the range of the repeats' put plus get, as a share of their median."""
        totals = self.total_runs_s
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
    sweep: Axis | None = None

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
    # Version 1 lacks these three.
    date: str | None = None
    host: str | None = None
    cpu: str | None = None
    environment: dict[str, str]
    settings: dict[str, Any] = {}  # These are the store's settings that were not its defaults, by their dotted names.
    notes: list[str]
    changes: list[BaselineChange] = []  # With a baseline, there is one for each result that it has too.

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
    """Sets each tq result against the best Ray result of the same trip, if the run has one."""
    for result in results:
        if result.mode.is_ray:
            continue
        rivals = [other for other in results if other.mode in _rival_modes(result) and _are_comparable(result, other)]
        if rivals:
            best = min(rivals, key=lambda rival: rival.total_s)
            result.speedup = best.total_s / result.total_s
            result.against = best.mode
            result.noisy = _is_noisy(result, best)


def _rival_modes(result: BenchResult) -> list[Mode]:
    if result.placement is Placement.SAME_NODE:
        return [Mode.RAY_OBJ_STORE, Mode.RAY_REMOTE]
    if result.mode is Mode.TQ_NORMAL:
        return [Mode.RAY_OBJ_STORE]  # Both go one way.
    return [Mode.RAY_REMOTE]  # Both go there and back.


def _are_comparable(first: BenchResult, second: BenchResult) -> bool:
    return first.placement is second.placement and first.workload == second.workload and first.sweep is second.sweep


def _is_noisy(first: BenchResult, second: BenchResult) -> bool:
    if len(first.total_runs_s) < _FEWEST_REPEATS:
        return True
    slower_of_the_best = max(min(first.total_runs_s), min(second.total_runs_s))
    faster_of_the_worst = min(max(first.total_runs_s), max(second.total_runs_s))
    widest = _WIDEST_SPREAD
    if slower_of_the_best <= faster_of_the_worst:  # The repeats don't even agree on which mode is faster.
        widest = _WIDEST_SPREAD_IF_OVERLAPPING
    return first.spread + second.spread > widest
