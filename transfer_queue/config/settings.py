"""The declaration of every setting: its name, type, bounds, default and meaning.

To add a setting, add a field to its group here, and run `python -m transfer_queue.config.defaults_file` to bring
`transfer_queue/config.yaml` up to date. It is then merged, checked, published and compared like the others.

Settings travel between processes as nested dicts, which `Config` names. `checked` gives them their types.
Every client loads this module, so it imports nothing heavy.
"""

import enum
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from transfer_queue.errors import ConfigError

Config = dict[str, Any]

# The seconds that a client waits for a deployment before it has learnt that deployment's `client.timeout`.
CONNECT_TIMEOUT = 60.0
# Stands for `replicas: auto` where the controller keeps that setting as a number.
AUTO = 0


class Kind(enum.Enum):
    """Marks a setting whose value can be written in more than one way."""

    SIZE = enum.auto()  # 1073741824 and "1GiB" are the same
    FOLDER = enum.auto()  # "~/state" and "/home/me/state" are the same


Positive = Annotated[int, Meta(ge=1)]
Size = Annotated[Positive | str | None, Kind.SIZE]
Folder = Annotated[str | None, Kind.FOLDER]


class MetricsGroup(Struct):
    """The `metrics.*` settings."""

    enabled: Annotated[
        bool,
        Meta(description="Whether to serve Prometheus metrics from the controller's host."),
    ] = False
    port: Annotated[
        int,
        Meta(ge=0, le=65535, description="The port that serves them. With 0, the system chooses one."),
    ] = 0


class ControllerGroup(Struct):
    """The `controller.*` settings."""

    sampler: Annotated[
        Any,
        Meta(
            description="The sampler that chooses a task's rows: a built-in's name, a dotted path, a class, an"
            " instance, or a name with arguments, such as {name: GRPOGroupNSampler, n_samples_per_prompt: 8}."
        ),
    ] = "SequentialSampler"
    samplers: Annotated[
        dict[str, Any],
        Meta(description="A sampler for each task that is named here, in place of the one above."),
    ] = field(default_factory=dict)
    polling_mode: Annotated[
        bool,
        Meta(description="Whether get_meta returns an empty BatchMeta instead of waiting for rows."),
    ] = False
    unit_lost_after: Annotated[
        float,
        Meta(
            gt=0,
            description="Seconds before the rows of a unit that is silent, or does not restart, count as lost,"
            " if they have no other copy.",
        ),
    ] = 300
    max_memory: Annotated[
        Size,
        Meta(
            description="The controller's memory for keys, tags, shapes and tasks, in bytes or such as 8GiB."
            " By default it is 20% of its host's memory."
        ),
    ] = None
    standby: Annotated[
        bool,
        Meta(description="Whether a unit on another host keeps a copy of the journal, to take over from a lost host."),
    ] = True
    state_dir: Annotated[
        Folder,
        Meta(description="Where each host keeps the journal and the logs. By default it is the temporary folder."),
    ] = None


class OffloadGroup(Struct):
    """The `backend.SimpleStorage.ssd_offload.*` settings."""

    enabled: Annotated[
        bool,
        Meta(description="Whether a unit whose memory has reached high_water spills its oldest extents to disk."),
    ] = False
    path: Annotated[
        Folder,
        Meta(description="Where it spills them. By default it is the temporary folder."),
    ] = None
    threshold_bytes: Annotated[
        int,
        Meta(ge=0, description="Extents that are smaller than this spill last."),
    ] = 1 << 20


class StorageGroup(Struct):
    """The `backend.SimpleStorage.*` settings."""

    num_data_storage_units: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | Literal["auto"],
        Meta(description="How many units there are. auto keeps at least two, and one on each node that has a client."),
    ] = "auto"
    unit_idle_after: Annotated[
        float,
        Meta(gt=0, description="With auto, the seconds after its node's last client has gone before a unit drains."),
    ] = 30
    total_storage_size: Annotated[
        Positive | None,
        Meta(description="A limit on the number of rows that hold a field. By default there is none."),
    ] = None
    required_node_resource: Annotated[
        str | None,
        Meta(description="If this is set, units go only on the Ray nodes that have this resource."),
    ] = None
    memory_per_host: Annotated[
        Size,
        Meta(
            description="The memory that a host's units share, in bytes or such as 64GiB."
            " By default it is 40% of the host's memory."
        ),
    ] = None
    high_water: Annotated[
        float,
        Meta(gt=0, le=1, description="New rows stop at this share of it. The rest is for added fields and for moves."),
    ] = 0.75
    keep_warm: Annotated[
        float,
        Meta(ge=0, description="Seconds before freed memory goes back to the system."),
    ] = 600
    replicas: Annotated[
        Positive | Literal["auto"],
        Meta(
            description="How many copies each extent has. They go on different hosts where there are several."
            " auto keeps two where the units span two hosts or more, and else one."
        ),
    ] = "auto"
    unit_transport: Annotated[
        Literal["tcp", "nixl"],
        Meta(description="How units copy to each other: tcp, or nixl for RDMA, which needs the extra tqctl[rdma]."),
    ] = "tcp"
    ssd_offload: OffloadGroup = field(default_factory=OffloadGroup)

    @property
    def replicas_as_number(self) -> int:
        if self.replicas == "auto":
            return AUTO
        return self.replicas

    @property
    def least_copies(self) -> int:
        """How many copies each extent has even on one host, and so how few units there may be."""
        return max(1, self.replicas_as_number)

    @property
    def starting_units(self) -> int:
        if self.num_data_storage_units == "auto":
            return max(2, self.least_copies)
        return self.num_data_storage_units


class BackendGroup(Struct):
    """The `backend.*` settings."""

    storage_backend: Annotated[
        str,
        Meta(description="The only backend is SimpleStorage."),
    ] = "SimpleStorage"
    storage: StorageGroup = field(default_factory=StorageGroup, name="SimpleStorage")


class ClientGroup(Struct):
    """The `client.*` settings. These are the only ones that each process may choose for itself."""

    layout: Annotated[
        Literal["jagged", "auto", "padded"],
        Meta(description="How a read returns a field of tensors: jagged, auto or padded."),
    ] = "jagged"
    padding_value: Annotated[
        int | float | dict[str, int | float],
        Meta(
            description="What the padded layout fills with: a number, or a number for each field, such as"
            " {input_ids: 151643}. Fields that are not named then get 0."
        ),
    ] = 0
    ragged_axis: Annotated[
        dict[str, int],
        Meta(description="The ragged axis of a row of each field named here, for when the rows read don't show it."),
    ] = field(default_factory=lambda: {"position_ids": -1})
    timeout: Annotated[
        float,
        Meta(gt=0, description="Seconds without progress before a call gives up."),
    ] = 60
    max_attempts: Annotated[
        Positive,
        Meta(description="How often a leased row is tried before it is set aside."),
    ] = 5
    transport: Annotated[
        Literal["auto", "zmq"],
        Meta(description="auto or zmq. auto uses shared memory on the same host, and plain sockets for small calls."),
    ] = "auto"
    placement: Annotated[
        Literal["local_first", "spread"],
        Meta(description="Which units a put writes to: local_first or spread."),
    ] = "local_first"


class Settings(Struct):
    """All the settings of a deployment."""

    name: Annotated[
        str,
        Meta(
            min_length=1,
            max_length=64,
            description="Deployments with different names can share a Ray cluster. TQCTL_NAME also sets this.",
        ),
    ] = "default"
    ports: Annotated[
        str | None,
        Meta(description="The ports that the servers may listen on, such as 20000-20099. By default, any."),
    ] = None
    listen_on: Annotated[
        str | None,
        Meta(
            description="Which of its host's addresses each server listens on: an interface, such as ib0, or a network,"
            " such as 10.1.0.0/16. By default it is the address that Ray uses."
        ),
    ] = None
    metrics: MetricsGroup = field(default_factory=MetricsGroup)
    controller: ControllerGroup = field(default_factory=ControllerGroup)
    backend: BackendGroup = field(default_factory=BackendGroup)
    client: ClientGroup = field(default_factory=ClientGroup)

    def port_range(self) -> range | None:
        """Returns `ports` as numbers. Raises ConfigError unless it is FIRST-LAST."""
        if self.ports is None:
            return None
        bounds = re.fullmatch(r"\s*([0-9]{1,5})\s*-\s*([0-9]{1,5})\s*", self.ports)
        if bounds is None or not 1 <= int(bounds[1]) <= int(bounds[2]) <= 65535:
            raise ConfigError(f"ports must be FIRST-LAST, such as 20000-20099, not {self.ports!r}")
        return range(int(bounds[1]), int(bounds[2]) + 1)


DEFAULTS = Settings()


def packaged() -> Config:
    """Returns a new copy of the defaults as nested dicts. The packaged `config.yaml` holds the same."""
    defaults: Config = msgspec.to_builtins(DEFAULTS)
    return defaults


def checked(config: Mapping[str, Any]) -> Settings:
    """Gives the settings their types, or raises ConfigError for one that has the wrong type or is out of bounds."""
    try:
        # This is not strict, because a value from `${oc.env:…}` is a string, and YAML's `1e5` is a float.
        return msgspec.convert(config, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"a setting is wrong: {str(error).replace('$.', '')}") from None


class ClientSettings(ClientGroup, kw_only=True):
    """What one client works with: its deployment's `client.*` settings, with its own overrides on top."""

    @classmethod
    def of(cls, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> "ClientSettings":
        try:
            return msgspec.convert({**config["client"], **overrides}, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(str(error).replace("$.", "client.")) from None
