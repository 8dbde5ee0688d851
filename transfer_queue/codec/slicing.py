"""Cuts a decoded batch into runs of rows, for a loader that hands out a batch in parts.

Slicing the TensorDict won't do, because torch can't slice the rows of a nested tensor.
"""

import itertools
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from transfer_queue.codec.internals import (
    NestedTensor,
    jagged_parts,
    make_jagged,
    make_strided,
    make_tensordict,
)


def split_batch(batch: TensorDict, parts: list[slice]) -> list[TensorDict]:
    """A TensorDict for each of these slices of the batch's rows."""
    all_rows = range(len(batch))
    return [_Slicer(all_rows[part]).slice(batch) for part in parts]


class _Slicer:
    """Cuts the same run of rows out of each column of a batch."""

    def __init__(self, rows: range) -> None:
        self._rows = rows
        # Jagged fields that shared their offsets must go on sharing them, or torch would refuse to combine them. For
        # the id of each old offsets tensor, this has the new one, and the old offsets of these rows as a list.
        self._offsets: dict[int, tuple[torch.Tensor, list[int]]] = {}

    def slice(self, column: Any) -> Any:
        rows = self._rows
        if type(column) is TensorDict:
            members = {name: self.slice(member) for name, member in column.items()}
            return make_tensordict(members, len(rows), column.device)
        if isinstance(column, NestedTensor):
            return self._slice_jagged(column)
        if isinstance(column, torch.Tensor) and column.is_nested:
            return self._slice_strided_nested(column)
        if isinstance(column, torch.Tensor) and column.is_sparse:
            return column.narrow_copy(0, rows.start, len(rows))
        return column[rows.start : rows.stop]

    def _slice_jagged(self, column: NestedTensor) -> torch.Tensor:
        rows = self._rows
        values, old_offsets, old_lengths, axis = jagged_parts(column)
        if old_lengths is not None:  # there may be gaps between the rows
            return torch.nested.as_nested_tensor([column[row] for row in rows], layout=torch.jagged)
        if id(old_offsets) not in self._offsets:
            bounds = old_offsets[rows.start : rows.stop + 1]
            self._offsets[id(old_offsets)] = (bounds - bounds[0], bounds.tolist())
        offsets, edges = self._offsets[id(old_offsets)]
        lengths = [end - start for start, end in itertools.pairwise(edges)]
        values = values.narrow(axis, edges[0], edges[-1] - edges[0]).contiguous()
        return make_jagged(values, offsets, axis, min(lengths), max(lengths))

    def _slice_strided_nested(self, column: torch.Tensor) -> torch.Tensor:
        tensors = [column[row] for row in self._rows]
        values = torch.cat([tensor.reshape(-1) for tensor in tensors])
        shapes = np.array([tensor.shape for tensor in tensors], np.int64)
        return make_strided(values, shapes)
