"""What a controller is started with, worked out from the deployment's settings."""

import os

import msgspec
from msgspec import field

from transfer_queue.config import published
from transfer_queue.config.samplers import make_sampler
from transfer_queue.config.settings import DEFAULTS, Config, ControllerGroup, checked
from transfer_queue.config.sizes import parse_bytes
from transfer_queue.sampler import BaseSampler

# Ray kills workers at 95% of a node's memory. Its object store may take 30%, and the units take 40%.
_MEMORY_SHARE = 0.2


class ControllerSettings(ControllerGroup):
    """Every `controller.*` setting, which it inherits, and the little else that a controller needs to know."""

    # These three are the inherited settings in the form that the controller uses.
    sampler: BaseSampler = field(default_factory=lambda: make_sampler(DEFAULTS.controller.sampler))
    samplers: dict[str, BaseSampler] = field(default_factory=dict)  # by task
    max_memory: int | None = None  # in bytes; None sets no limit

    row_limit: int | None = DEFAULTS.backend.storage.total_storage_size
    replicas: int = DEFAULTS.backend.storage.replicas_as_number
    unit_transport: str = DEFAULTS.backend.storage.unit_transport
    starting_units: int = 0  # how many units the deployment starts with
    expected_rows: int = 0  # A partition does not count as consumed before it has had this many rows.
    config: Config = field(default_factory=dict)  # all of the deployment's settings, as clients are told them

    @classmethod
    def of(cls, config: Config, host_memory: int) -> "ControllerSettings":
        """`host_memory` is the size in bytes of the host on which the controller runs."""
        settings = checked(config)
        given = settings.controller
        max_memory = given.max_memory or int(host_memory * _MEMORY_SHARE)
        return msgspec.structs.replace(
            cls(**msgspec.structs.asdict(given)),
            sampler=make_sampler(given.sampler),
            samplers={task: make_sampler(spec) for task, spec in given.samplers.items()},
            max_memory=parse_bytes(max_memory, "controller.max_memory"),
            row_limit=settings.backend.storage.total_storage_size,
            replicas=settings.backend.storage.replicas_as_number,
            unit_transport=settings.backend.storage.unit_transport,
            starting_units=settings.backend.storage.starting_units,
            expected_rows=int(os.environ.get("TQ_PRE_ALLOC_SAMPLE_NUM") or 0),
            config=published(config),
        )
