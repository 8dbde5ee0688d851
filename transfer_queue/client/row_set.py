"""The rows that a put or a get is about."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import Ints


@dataclass(slots=True)
class RowSet:
    """Some rows in the caller's order, grouped by partition as the controller wants them.

    Rows from the partitions a, b, a have two selections, and the positions [0, 2] and [1].
    """

    selections: list[m.Selection]  # One for each partition.
    positions: list[Ints] | None = None  # Where each partition's rows stand among them all. None for one partition.
    epoch: int | None = None
    leases: Sequence[int] = ()  # The leases that the rows were handed out under.

    @classmethod
    def of_ids(cls, ids: Sequence[int], partitions: Sequence[str], epoch: int | None) -> "RowSet":
        """`partitions` names the partition of each row."""
        id_array = np.array(ids, np.int64)
        names = dict.fromkeys(partitions)
        if len(names) == 1:
            return cls([m.Selection(partitions[0], ids=id_array.tobytes())], epoch=epoch)

        number_of = {name: number for number, name in enumerate(names)}
        numbers = np.fromiter(map(number_of.__getitem__, partitions), np.int64)
        ends = np.bincount(numbers).cumsum()
        positions = np.split(numbers.argsort(kind="stable"), ends[:-1])
        selections = [m.Selection(name, ids=id_array[its].tobytes()) for name, its in zip(names, positions)]
        return cls(selections, positions, epoch)
