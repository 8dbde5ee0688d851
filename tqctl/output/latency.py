"""Percentiles from the controller's histograms."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tqctl.output import printer
from transfer_queue.admin import LATENCY_BUCKETS


@dataclass
class Percentiles:
    """Each is the upper bound, in seconds, of the bucket that it falls in. It is None past the last bound."""

    calls: int
    p50: float | None = None
    p99: float | None = None

    def for_table(self) -> list[str | None]:
        if not self.calls:
            return [None, None]
        return [_bound_in_words(self.p50), _bound_in_words(self.p99)]


def percentiles(counts: Sequence[int]) -> Percentiles:
    """`counts` has the number of calls in each of `LATENCY_BUCKETS`, and then the number that took longer."""
    calls = sum(counts)
    if not calls:
        return Percentiles(calls)
    running_totals = list(itertools.accumulate(counts))
    bounds = [*LATENCY_BUCKETS, None]
    p50 = bounds[bisect.bisect_left(running_totals, calls * 0.5)]
    p99 = bounds[bisect.bisect_left(running_totals, calls * 0.99)]
    return Percentiles(calls, p50, p99)


def _bound_in_words(bound: float | None) -> str:
    if bound is None:
        return "longer"
    return f"≤ {printer.duration(bound)}"
