"""The values that the options of `tqctl bench` take. `--help` imports this module, so it imports nothing slow."""

from enum import Enum

MOST_CLIENTS = 32


class Mode(str, Enum):
    """A way of moving a batch. `modes.py` describes each one."""

    RAY_OBJ_STORE = "ray-obj-store"
    RAY_REMOTE = "ray-remote"
    TQ_NORMAL = "tq-normal"
    TQ_REMOTE = "tq-remote"
    ALL = "all"

    @property
    def is_ray(self) -> bool:
        return self in (Mode.RAY_OBJ_STORE, Mode.RAY_REMOTE)


class Placement(str, Enum):
    """Whether the batch stays on the writer's Ray node."""

    SAME_NODE = "same-node"
    CROSS_NODE = "cross-node"


class Preset(str, Enum):
    """The name of a file in configs/bench."""

    SMOKE = "smoke"
    SMALL = "small"
    MEDIUM = "medium"
    LARGE = "large"


class Axis(str, Enum):
    """What a sweep varies."""

    SIZES = "sizes"
    FIELDS = "fields"
    CLIENTS = "clients"
