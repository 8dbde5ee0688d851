"""Says what a run measures: the workloads, and the ways of moving them. Nothing here needs Ray."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tqctl.bench.choices import Axis, Mode, Placement, Preset, Trip
from tqctl.bench.workload import Workload
from transfer_queue.admin import Endpoint
from transfer_queue.errors import InvalidRequest

UNITS_SETTING = "backend.SimpleStorage.num_data_storage_units"
AXES_OF_TRIP = {Trip.BATCH: list(Axis), Trip.SHARED: [Axis.SIZES, Axis.FIELDS], Trip.STEP: [Axis.SIZES]}

# A sweep tries these values along its axis.
_BATCH_SIZE_DIVISORS = (64, 16, 4, 1)
_FIELD_COUNTS = (1, 8, 64)
_CLIENT_COUNTS = (1, 2, 4, 8, 16)
_MOST_CLIENTS_BY_DEFAULT = 8


class PresetSettings(msgspec.Struct, forbid_unknown_fields=True):
    """What a preset's file holds."""

    batch_size: int
    seq_length: int
    fields: int
    step_tokens: int
    warm_ups: int
    repeats: int


@dataclass(frozen=True)
class Case:
    """One way of moving a batch."""

    mode: Mode
    placement: Placement


_ALL_CASES = [
    Case(Mode.RAY_OBJ_STORE, Placement.SAME_NODE),
    Case(Mode.RAY_REMOTE, Placement.SAME_NODE),
    Case(Mode.TQ_NORMAL, Placement.SAME_NODE),
    Case(Mode.RAY_OBJ_STORE, Placement.CROSS_NODE),
    Case(Mode.TQ_NORMAL, Placement.CROSS_NODE),
    Case(Mode.RAY_REMOTE, Placement.CROSS_NODE),
    Case(Mode.TQ_REMOTE, Placement.CROSS_NODE),
]


@dataclass(frozen=True)
class SweepPoint:
    """A workload, and the axis of the sweep that it belongs to. A run without a sweep has one point, with no axis."""

    workload: Workload
    sweep: Axis | None = None


@dataclass(frozen=True)
class Attached:
    """The running deployment that `--attach` measures as it is."""

    name: str
    controller: Endpoint
    local_units: int
    remote_units: int

    @property
    def units(self) -> int:
        return self.local_units + self.remote_units


@dataclass(frozen=True)
class BenchPlan:
    """A run measures each of the cases at each of the points, first in warm-up rounds and then in repeats."""

    title: str
    cases: list[Case]
    points: list[SweepPoint]
    settings: dict[str, Any]  # These are the store's settings that are not its defaults, by their dotted names.
    warm_ups: int
    repeats: int
    ray_defaults: bool  # Ray's zero-copy tensors are left off.
    ray_address: str | None  # This is the running Ray cluster to try first.
    worker_node: str | None  # This is what the user gave as --worker-node.
    attached: Attached | None

    @property
    def crosses_nodes(self) -> bool:
        """Whether the run itself must place something on a worker node."""
        for case in self.cases:
            is_placed_by_run = case.mode is not Mode.TQ_REMOTE or self.attached is None
            if is_placed_by_run and case.placement is Placement.CROSS_NODE:
                return True
        return False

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
    def most_readers(self) -> int:
        return max(point.workload.readers for point in self.points)

    @property
    def trip(self) -> Trip:
        return self.points[0].workload.trip


def read_preset(preset: Preset, **overrides: int | None) -> PresetSettings:
    """Returns a preset's settings, with each of the overrides that is not None in place of the preset's value."""
    # A wheel carries a copy of the repository's folder of presets.
    folder = Path(__file__).with_name("presets")
    if not folder.is_dir():
        folder = Path(__file__).parents[2] / "configs" / "bench"
    path = folder / f"{preset.value}.yaml"
    settings = msgspec.yaml.decode(path.read_bytes(), type=PresetSettings)
    given = {name: value for name, value in overrides.items() if value is not None}
    return replace(settings, **given)


def cases_of(mode: Mode, placement: Placement | None) -> list[Case]:
    """Returns the cases that the user asked for. By default a Ray mode crosses nodes, and tq-normal does not."""
    cases = [case for case in _ALL_CASES if mode in (case.mode, Mode.ALL)]
    if placement is None and mode.is_ray:
        placement = Placement.CROSS_NODE
    if placement is None and mode is Mode.TQ_NORMAL:
        placement = Placement.SAME_NODE
    if placement is None:
        return cases
    cases = [case for case in cases if case.placement is placement]
    if not cases:
        raise InvalidRequest(f"{mode.value} is never {placement.value}; tq-normal can be")
    return cases


def points_of(workload: Workload, sweep: Sequence[Axis]) -> list[SweepPoint]:
    """Returns the workload as it varies along each of these axes, or just the workload if there are none."""
    if workload.batch_size < workload.clients:
        raise InvalidRequest(f"{workload.clients} clients need at least as many rows, not {workload.batch_size}")
    if not sweep:
        return [SweepPoint(workload)]
    points = []
    for axis in dict.fromkeys(sweep):
        for varied in _VARIATIONS[axis](workload):
            every_client_has_a_row = varied.batch_size >= varied.clients
            if every_client_has_a_row:
                points.append(SweepPoint(varied, axis))
    return points


def _vary_size(base: Workload) -> list[Workload]:
    return [replace(base, batch_size=base.batch_size // divisor) for divisor in _BATCH_SIZE_DIVISORS]


def _vary_fields(base: Workload) -> list[Workload]:
    """Shortens the tensors as the fields multiply, so that a row keeps about the same tensor bytes."""
    values_per_row = base.seq_length * base.tensor_fields
    workloads = []
    for fields in _FIELD_COUNTS:
        workload = replace(base, fields=fields)
        seq_length = max(1, values_per_row // workload.tensor_fields)
        workloads.append(replace(workload, seq_length=seq_length))
    return workloads


def _vary_clients(base: Workload) -> list[Workload]:
    """Doubles the clients up to the number that the user gave, if they gave more than one."""
    most = _MOST_CLIENTS_BY_DEFAULT
    if base.clients > 1:
        most = base.clients
    fewer = [clients for clients in _CLIENT_COUNTS if clients < most]
    return [replace(base, clients=clients) for clients in [*fewer, most]]


_VARIATIONS = {Axis.SIZES: _vary_size, Axis.FIELDS: _vary_fields, Axis.CLIENTS: _vary_clients}
