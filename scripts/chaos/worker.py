"""What every client process has: a history, a source of chance, and a client of the store."""

import random
from pathlib import Path

import transfer_queue as tq
from scripts.chaos.history import Order, Recorder, pulse, timeout_of
from scripts.chaos.rows import LARGE_LENGTH, SHARED_ROWS


class Worker:
    def __init__(self, order: Order) -> None:
        self.folder = Path(order.folder)
        self.name = order.name
        self.host = order.name[-1]
        self.history = Recorder(self.folder, order.name, order.life)
        self.random = random.Random(f"{order.seed} {order.life}")
        self._pause = order.pause
        self.attach()
        self.client = tq.get_client()
        pulse(self.folder, self.name).touch()

    def attach(self) -> None:
        tq.init({"client": {"timeout": timeout_of(self.name)}})

    def run(self) -> None:
        raise NotImplementedError

    def is_wanted(self) -> bool:
        return not (self.folder / f"{self.name}.finish").exists()

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def rest_seconds(self) -> float:
        return self.random.uniform(0, 2 * self._pause)

    def some_rows(self) -> list[int]:
        """A few keys are fought over, and most keep a value through several faults."""
        count = self.random.randint(1, 4)
        return list({int(len(SHARED_ROWS) * self.random.random() ** 4) for _ in range(count)})

    def some_length(self) -> int:
        if self.chance(0.06):
            return LARGE_LENGTH
        return self.random.randint(2, 4000)
