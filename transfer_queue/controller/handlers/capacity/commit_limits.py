"""The limits that a put meets at its commit. Each raises CapacityError for a put that could never fit."""

import numpy as np

from transfer_queue.controller.handlers.capacity.lines import Lines, WaitingLine
from transfer_queue.controller.handlers.capacity.unit_memory import UnitMemory
from transfer_queue.controller.parked import Caller, Wait
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state.puts import PreparedPut
from transfer_queue.controller.state.state import State
from transfer_queue.errors import CapacityError

# New rows stop at this share of the controller's own memory.
_CONTROLLER_HIGH_WATER = 0.75


class CommitLimits:
    def __init__(self, state: State, settings: ControllerSettings, memory: UnitMemory, lines: Lines) -> None:
        self._state = state
        self._settings = settings
        self._memory = memory
        self._lines = lines
        self._controller_bytes = state.memory()  # the last count, plus what has been let in since

    def admit(self, puts: list[PreparedPut], caller: Caller) -> Wait | None:
        """None if the puts may be applied now."""
        for put in puts:
            wait = self._check_max_bytes(put, caller)
            if wait:
                return wait
        return (
            self._check_row_limit(puts, caller)
            or self._check_large_tags(puts, caller)
            or self._check_controller_memory(puts, caller)
        )

    def _may_go(self, line: WaitingLine, caller: Caller, size: int, room: int) -> bool:
        return size <= room and not self._lines.must_give_way([line], caller, size)

    def _starting_rows(self, put: PreparedPut) -> int:
        """How many rows get their first field. Only these count as new for `max_bytes` and the row limit."""
        if not put.columns:
            return 0
        exists = ~put.is_new
        is_starting = np.ones(len(put.slots), bool)
        is_starting[exists] = ~self._state.partition_or_empty(put.partition).holds_field[put.slots[exists]]
        if put.gets_field is not None:
            is_starting &= put.gets_field
        return int(np.count_nonzero(is_starting))

    # A partition's max_bytes

    def _check_max_bytes(self, put: PreparedPut, caller: Caller) -> Wait | None:
        name = put.partition
        limit = self._state.policy(name).max_bytes
        if limit is None:
            return None
        brings_large_tags = put.new_rows and put.large_tag_bytes
        if not brings_large_tags and not self._starting_rows(put):
            return None
        size = put.nbytes()
        if size > limit:
            raise CapacityError(f"{size:,} bytes can never fit in {name!r}: its max_bytes is {limit:,}")
        partition = self._state.partition_or_empty(name)
        held = partition.nbytes
        line = WaitingLine("max_bytes", name)
        if not put.new_rows and partition.large_tag_bytes:
            # Rows that have only large tags could fill the partition, and then none of them could get a field.
            held -= partition.large_tag_bytes
            line = WaitingLine("max_bytes", name, stage=1)
        if self._may_go(line, caller, size, limit - held):
            return None
        fullness = f"{name!r} holds {held:,} of its max_bytes {limit:,}"
        return self._lines.wait_in(
            line, name, size, f"a put of {size:,} bytes waits: the partition is full; {fullness}"
        )

    # The store's rows

    @property
    def row_limit(self) -> int | None:
        """`total_storage_size`, or else the sum of the sizes of units that were wired by hand."""
        if self._settings.row_limit is not None:
            return self._settings.row_limit
        units = self._state.catalog.units.values()
        if not units:
            return None
        total = 0
        for unit in units:
            if unit.info.row_limit is None:
                return None
            total += unit.info.row_limit
        return total

    def _check_row_limit(self, puts: list[PreparedPut], caller: Caller) -> Wait | None:
        limit = self.row_limit
        if limit is None:
            return None
        starting = sum(map(self._starting_rows, puts))
        if not starting:
            return None
        name = puts[0].partition
        if starting > limit:
            raise CapacityError(f"{starting:,} new rows can never fit in {name!r}: the store's limit is {limit:,} rows")
        held = sum(partition.rows_with_fields for partition in self._state.partitions.values())
        line = WaitingLine("rows")
        if self._may_go(line, caller, starting, limit - held):
            return None
        fullness = f"the store is full, with {held:,} of its limit of {limit:,} rows"
        sentence = f"a put of {starting:,} new rows into {name!r} waits: {fullness}"
        return self._lines.wait_in(line, name, starting, sentence)

    # Large tags

    def _check_large_tags(self, puts: list[PreparedPut], caller: Caller) -> Wait | None:
        """Large tags are data, so the store holds no more of them than its units have memory for fields."""
        size = sum(put.large_tag_bytes for put in puts)
        if not size or not self._state.catalog.units:
            return None
        stage = _stage_of(puts)
        limit = self._memory.total(with_reserve=stage > 0)
        if size > limit:
            raise CapacityError(f"{size:,} bytes of tags can never fit: memory_per_host leaves them {limit:,}")
        held = sum(partition.large_tag_bytes for partition in self._state.partitions.values())
        line = WaitingLine("tags", stage=stage)
        if self._may_go(line, caller, size, limit - held):
            return None
        name = puts[0].partition
        fullness = f"the store is full, with {held:,} of {limit:,} bytes in large tags; keep large values in fields"
        return self._lines.wait_in(line, name, size, f"a put of {size:,} bytes of tags into {name!r} waits: {fullness}")

    # The controller's own memory

    def count_controller_memory(self) -> int:
        """This visits every field and task, so a put only adds its estimate to the last count."""
        self._controller_bytes = self._state.memory()
        return self._controller_bytes

    def _check_controller_memory(self, puts: list[PreparedPut], caller: Caller) -> Wait | None:
        limit = self._settings.max_memory
        if limit is None:
            return None
        size = sum(put.memory() for put in puts)
        stage = _stage_of(puts)
        if stage == 0:
            limit = int(limit * _CONTROLLER_HIGH_WATER)
        name = puts[0].partition
        if size > limit:
            raise CapacityError(
                f"a put into {name!r} can never fit: its keys, tags and shapes need about {size:,} bytes of the"
                f" controller's memory, and controller.max_memory leaves it {limit:,}"
            )
        if self._controller_bytes + size > limit:
            self.count_controller_memory()  # rows may have been cleared since the last count
        held = self._controller_bytes
        line = WaitingLine("controller", stage=stage)
        if self._may_go(line, caller, size, limit - held):
            self._controller_bytes += size
            return None
        fullness = f"the controller is full, with {held:,} of {limit:,} bytes of keys, tags and shapes"
        return self._lines.wait_in(
            line, name, size, f"a put into {name!r} waits: {fullness}; see controller.max_memory"
        )

    def check_new_task(self, partition_name: str, task: str) -> None:
        limit = self._settings.max_memory
        if limit is None or self._controller_bytes <= limit:
            return
        partition = self._state.partitions.get(partition_name)
        if partition is None or task in partition.tasks or self.count_controller_memory() <= limit:
            return
        raise CapacityError(
            f"the controller is too full to start the task {task!r}: it holds {self._controller_bytes:,} bytes, and"
            f" controller.max_memory is {limit:,}; {partition.name!r} has {len(partition.tasks):,} tasks already"
        )


def _stage_of(puts: list[PreparedPut]) -> int:
    """0 if they add any row, and otherwise 1."""
    for put in puts:
        if put.new_rows:
            return 0
    return 1
