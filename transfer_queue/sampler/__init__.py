"""Samplers decide which of the ready rows form a batch.

base.py      BaseSampler, which a user's sampler subclasses
builtin.py   the samplers that come with the store
pickers.py   the indexes with which the controller serves those
balance.py   how SeqlenBalancedSampler splits a batch over ranks
"""

from transfer_queue.sampler.base import BaseSampler
from transfer_queue.sampler.builtin import (
    GRPOGroupNSampler,
    PrioritySampler,
    RankAwareSampler,
    SeqlenBalancedSampler,
    SequentialSampler,
    TokenBudgetSampler,
)

__all__ = [
    "BaseSampler",
    "GRPOGroupNSampler",
    "PrioritySampler",
    "RankAwareSampler",
    "SeqlenBalancedSampler",
    "SequentialSampler",
    "TokenBudgetSampler",
]
