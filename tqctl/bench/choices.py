"""The values that the options of `tqctl bench` take. `--help` imports this module, so it imports nothing slow."""

from enum import Enum

MOST_CLIENTS = 32


class Mode(str, Enum):
    """A way of moving the rows. `ray_modes.py` and `store_modes.py` describe each one."""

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


class Trip(str, Enum):
    """What `--workload` chooses: who writes the rows, and who reads them."""

    BATCH = "batch"  # Each writer's rows go to one reader.
    SHARED = "shared"  # One batch goes to several readers, which all need the whole of it.
    STEP = "step"  # Rollouts arrive in chunks, a scorer adds a field, and a trainer reads shuffled minibatches.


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
