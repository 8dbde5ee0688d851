"""BaseSampler, which a user's sampler subclasses. `controller/handlers/samplers.py` runs such samplers."""

from abc import ABC, abstractmethod
from typing import Any


class BaseSampler(ABC):
    """Chooses a batch from the ready rows. It runs in the controller, and keeps its state in `_states`.

    `has_cached_result` and `clear_cache` take it that `_states[partition_id][task_name][dp_rank][batch_index]` is a
    batch that a rank may ask for again. A sampler that lays its state out otherwise overrides them.
    """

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
        batches_by_rank = self._states.get(partition_id, {}).get(task_name, {})
        return config["batch_index"] in batches_by_rank.get(config["dp_rank"], {})

    def clear_cache(self, partition_id: str) -> None:
        """Forgets a partition that has been cleared."""
        self._states.pop(partition_id, None)

    def save_checkpoint(self) -> dict[str, Any]:
        """Returns the state that a checkpoint, or a restart of the controller, must keep."""
        return {"_states": self._states}

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self._states = state["_states"]
