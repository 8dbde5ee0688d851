"""Which ready rows form a batch."""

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
