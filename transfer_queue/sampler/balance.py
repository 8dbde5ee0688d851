"""Splits weighted items over ranks, so that each rank gets as many items and about the same total weight.

SeqlenBalancedSampler uses it, with a group of rows as an item and the group's tokens as its weight.
"""

import heapq
import math

import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float64]

_SWAPS_PER_RANK = 2
_LARGEST_SHARE_TO_SWAP = 1024  # finding a swap compares every item of one share with every item of another


def balanced_shares(weights: Weights, ranks: int) -> list[list[int]]:
    """Returns, for each rank, the positions of its items in `weights`."""
    if (weights == weights[0]).all():
        return [share.tolist() for share in np.array_split(np.arange(len(weights)), ranks)]
    share_size = math.ceil(len(weights) / ranks)
    shares = _deal_heaviest_first(weights, ranks, share_size)
    if share_size <= _LARGEST_SHARE_TO_SWAP:
        _swap_to_even_out(weights, shares)
    return shares


def _deal_heaviest_first(weights: Weights, ranks: int, share_size: int) -> list[list[int]]:
    """Gives each item in turn to the lightest rank that still has room."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    unfilled = [(0.0, rank) for rank in range(ranks)]  # a heap, by each rank's total so far
    for item in np.argsort(-weights, kind="stable").tolist():
        total, rank = heapq.heappop(unfilled)
        shares[rank].append(item)
        if len(shares[rank]) < share_size:
            heapq.heappush(unfilled, (total + weights[item], rank))
    return shares


def _swap_to_even_out(weights: Weights, shares: list[list[int]]) -> None:
    """Swaps items between the heaviest rank and the lightest, for as long as that narrows the gap between them."""
    totals = np.array([weights[share].sum() for share in shares])
    for _ in range(_SWAPS_PER_RANK * len(shares)):
        heavy = int(totals.argmax())
        light = int(totals.argmin())
        gap = totals[heavy] - totals[light]
        # To swap the heavy rank's item i for the light rank's item j would move the weight `moved[i, j]`.
        moved = weights[shares[heavy]][:, None] - weights[shares[light]]
        if not moved.size:
            return
        gaps_after = np.abs(gap - 2 * moved)
        if gaps_after.min() >= gap:
            return
        i, j = divmod(int(gaps_after.argmin()), moved.shape[1])
        heavy_item = shares[heavy][i]
        shares[heavy][i] = shares[light][j]
        shares[light][j] = heavy_item
        totals[heavy] -= moved[i, j]
        totals[light] += moved[i, j]
