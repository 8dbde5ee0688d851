"""Percentiles from the controller's histograms."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tqctl.output import printer


@dataclass
class Percentiles:
    """In seconds: the upper bound of the bucket that each falls in. None with no calls, or past the last bound."""

    calls: int
    p50: float | None
    p99: float | None

    def cells(self) -> list[str | None]:
        if not self.calls:
            return [None, None]
        return ["longer" if bound is None else f"≤ {printer.duration(bound)}" for bound in (self.p50, self.p99)]


def percentiles(counts: Sequence[int]) -> Percentiles:
    from transfer_queue.protocol.reports import LATENCY_BUCKETS

    so_far, calls = list(itertools.accumulate(counts)), sum(counts)
    bounds = [*LATENCY_BUCKETS, None]
    return Percentiles(calls, *(bounds[bisect.bisect_left(so_far, calls * q)] if calls else None for q in (0.5, 0.99)))
