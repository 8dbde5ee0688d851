"""What a controller is started with."""

from dataclasses import dataclass, field
from typing import Any

from transfer_queue.sampler import BaseSampler, SequentialSampler


@dataclass
class ControllerSettings:
    sampler: BaseSampler = field(default_factory=SequentialSampler)
    samplers: dict[str, BaseSampler] = field(default_factory=dict)  # by task
    polling_mode: bool = False
    row_limit: int | None = None
    max_memory: int | None = None  # bytes, for the controller's own process
    replicas: int = 1
    expected_rows: int = 0  # a partition does not count as consumed before it has had this many
    unit_lost_after: float = 300.0
    config: dict[str, Any] = field(default_factory=dict)  # the deployment's, as clients are told it
