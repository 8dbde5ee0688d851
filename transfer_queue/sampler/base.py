"""What a user's sampler subclasses."""

from abc import ABC, abstractmethod
from typing import Any


class BaseSampler(ABC):
    """Chooses a batch from the ready rows. It runs in the controller, and keeps its state in `_states`."""

    def __init__(self) -> None:
        self._states: dict[Any, Any] = {}

    @abstractmethod
    def sample(
        self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any
    ) -> tuple[list[int], list[int]]:
        """Returns the rows to hand out and the rows to mark consumed.

        The keywords are the take's `sampling_config`, and `partition`, which has `get_custom_meta(ids)`.
        """

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[list[int], list[int]]:
        return self.sample(*args, **kwargs)

    def has_cached_result(
        self, partition_id: str, task_name: str, sampling_config: dict[str, Any] | None = None
    ) -> bool:
        """Whether `sample` can answer although too few rows are ready."""
        config = sampling_config or {}
        if "dp_rank" not in config or "batch_index" not in config:
            return False
        return config["batch_index"] in self._states.get(partition_id, {}).get(task_name, {}).get(config["dp_rank"], {})

    def clear_cache(self, partition_id: str) -> None:
        self._states.pop(partition_id, None)

    def save_checkpoint(self) -> dict[str, Any]:
        return {"_states": self._states}

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self._states = state["_states"]
