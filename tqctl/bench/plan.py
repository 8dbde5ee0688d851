"""What a run measures: the workloads, and the ways of moving them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tqctl.bench.choices import Axis, Mode, Placement, Preset
from transfer_queue.errors import InvalidRequest
from transfer_queue.protocol.endpoint import Endpoint

STRING_BYTES = 1024
_SWEPT_CLIENTS = 8


class Workload(msgspec.Struct, frozen=True):
    batch_size: int
    seq_length: int
    fields: int
    clients: int = 1
    ragged: bool = False

    @property
    def tensor_fields(self) -> int:
        return (self.fields + 1) // 2

    @property
    def most_bytes(self) -> int:
        """Exact, unless the rows are ragged."""
        return self.batch_size * (self.tensor_fields * self.seq_length * 4 + self.fields // 2 * STRING_BYTES)

    @property
    def field_names(self) -> list[str]:
        return [f"field_{index}" for index in range(self.fields)]

    def along(self, axis: Axis) -> int:
        return {Axis.SIZES: self.batch_size, Axis.FIELDS: self.fields, Axis.CLIENTS: self.clients}[axis]

    def rows_of(self, client: int) -> int:
        return len(range(client, self.batch_size, self.clients))

    def __str__(self) -> str:
        values = f"float32[{'≤' * self.ragged}{self.seq_length}]" + " and 1 KiB strings" * (self.fields > 1)
        clients = f", {self.clients} clients" * (self.clients > 1)
        return f"{self.batch_size} rows × {self.fields} field{'s' * (self.fields > 1)} of {values}{clients}"


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    """What a preset's file holds."""

    batch_size: int
    seq_length: int
    fields: int
    units: int
    warm_ups: int
    repeats: int


@dataclass(frozen=True)
class Case:
    mode: Mode
    placement: Placement


@dataclass(frozen=True)
class Point:
    workload: Workload
    sweep: Axis | None = None


@dataclass(frozen=True)
class Attached:
    """A running deployment, measured as it is."""

    name: str
    controller: Endpoint
    local_units: int
    remote_units: int


@dataclass(frozen=True)
class Plan:
    title: str
    cases: list[Case]
    points: list[Point]
    units: int
    warm_ups: int
    repeats: int
    ray_defaults: bool
    ray_address: str | None
    worker_node: str | None
    attached: Attached | None

    @property
    def crosses_nodes(self) -> bool:
        """Whether the run itself must place something on a worker node."""
        placed = (case for case in self.cases if case.mode.is_ray or self.attached is None)
        return any(case.placement is Placement.CROSS_NODE for case in placed)

    @property
    def rounds(self) -> int:
        return len(self.cases) * len(self.points) * (self.warm_ups + self.repeats)

    @property
    def uses_object_store(self) -> bool:
        return any(case.mode.is_ray for case in self.cases)

    @property
    def most_bytes(self) -> int:
        return max(point.workload.most_bytes for point in self.points)

    @property
    def most_clients(self) -> int:
        return max(point.workload.clients for point in self.points)


def read_preset(preset: Preset, **overrides: int | None) -> Settings:
    checkout = Path(__file__).parents[2] / "configs" / "bench"
    packaged = Path(__file__).with_name("presets")  # a wheel's copy of that folder
    path = (packaged if packaged.is_dir() else checkout) / f"{preset.value}.yaml"
    settings = msgspec.yaml.decode(path.read_bytes(), type=Settings)
    return replace(settings, **{name: value for name, value in overrides.items() if value is not None})


def cases_of(mode: Mode, placement: Placement | None) -> list[Case]:
    every = [
        Case(each, where)
        for where, store in ((Placement.SAME_NODE, Mode.TQ_NORMAL), (Placement.CROSS_NODE, Mode.TQ_REMOTE))
        for each in (Mode.RAY_OBJ_STORE, Mode.RAY_REMOTE, store)
    ]
    placement = placement or (Placement.CROSS_NODE if mode.is_ray else None)
    chosen = [case for case in every if mode in (case.mode, Mode.ALL) and placement in (case.placement, None)]
    if placement and not chosen:
        raise InvalidRequest(f"{mode.value} is never {placement.value}; tq-normal is same-node, tq-remote cross-node")
    return chosen


def points_of(workload: Workload, sweep: Sequence[Axis]) -> list[Point]:
    if workload.batch_size < workload.clients:
        raise InvalidRequest(f"{workload.clients} clients need at least as many rows, not {workload.batch_size}")
    swept = [Point(varied, axis) for axis in dict.fromkeys(sweep) for varied in _vary(workload, axis)]
    return swept or [Point(workload)]


def _vary(base: Workload, axis: Axis) -> list[Workload]:
    if axis is Axis.SIZES:
        varied = [replace(base, batch_size=base.batch_size // divisor) for divisor in (64, 16, 4, 1)]
    elif axis is Axis.FIELDS:
        values = base.seq_length * base.tensor_fields  # of a row, kept as the fields multiply
        shapes = (replace(base, fields=fields) for fields in (1, 8, 64))
        varied = [replace(shape, seq_length=max(1, values // shape.tensor_fields)) for shape in shapes]
    else:
        most = base.clients if base.clients > 1 else _SWEPT_CLIENTS
        varied = [replace(base, clients=clients) for clients in [*(n for n in (1, 2, 4, 8, 16) if n < most), most]]
    return [workload for workload in varied if workload.batch_size >= workload.clients]
