"""What the command line chooses among. `--help` imports this, so it imports nothing slow."""

from enum import Enum

MOST_CLIENTS = 32


class Mode(str, Enum):
    RAY_OBJ_STORE = "ray-obj-store"
    RAY_REMOTE = "ray-remote"
    TQ_NORMAL = "tq-normal"
    TQ_REMOTE = "tq-remote"
    ALL = "all"

    @property
    def is_ray(self) -> bool:
        return self in (Mode.RAY_OBJ_STORE, Mode.RAY_REMOTE)


class Placement(str, Enum):
    SAME_NODE = "same-node"
    CROSS_NODE = "cross-node"


class Preset(str, Enum):
    SMOKE = "smoke"
    SMALL = "small"
    MEDIUM = "medium"
    LARGE = "large"


class Axis(str, Enum):
    SIZES = "sizes"
    FIELDS = "fields"
    CLIENTS = "clients"
