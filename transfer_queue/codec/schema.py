"""Works out a field's dtype and shapes from the description of its cells, without reading their bytes."""

from typing import Any

import numpy as np
import torch

from transfer_queue.codec.tensors import DTYPES
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import KIND, SHAPE, Ints


def schema_of(cells: Ints, varying: int) -> dict[str, Any]:
    """A field's entry in a BatchMeta's `field_schema`. `varying` is as in `Column`."""
    kinds = _distinct_kinds(cells)
    dtypes = [c.dtype_of(kind) for kind in kinds if kind != c.ABSENT]
    if not dtypes or None in dtypes:
        return {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": bool(dtypes)}
    is_nested = bool(varying) or any(c.nested_axis_of(kind) != c.NOT_NESTED for kind in kinds)
    schema: dict[str, Any] = {
        "dtype": DTYPES[str(dtypes[0])],
        "shape": None,
        "is_nested": is_nested,
        "is_non_tensor": False,
    }
    if is_nested:
        schema["per_sample_shapes"] = _row_shapes(cells, kinds)
    else:
        present_cell = cells[cells[:, KIND].argmax()].tolist()
        schema["shape"] = torch.Size(_reported_shape(present_cell))
    return schema


def _distinct_kinds(cells: Ints) -> list[int]:
    if c.uniform(cells[:, KIND]):  # the usual case, which needs no sorting
        return [int(cells[0, KIND])]
    return np.unique(cells[:, KIND]).tolist()  # type: ignore[no-any-return]


def _row_shapes(cells: Ints, kinds: list[int]) -> list[tuple[int, ...] | None]:
    """Each row's shape, or None for a row that lacks the field."""
    rank = c.rank_of(kinds[0])
    if len(kinds) == 1 and rank:  # the usual case, which needs no loop in Python
        lengths_by_axis = cells[:, SHAPE : SHAPE + rank].T.tolist()
        return list(zip(*lengths_by_axis))
    shapes: list[tuple[int, ...] | None] = []
    for cell in cells.tolist():
        if cell[KIND] == c.ABSENT:
            shapes.append(None)
        else:
            shapes.append(_reported_shape(cell))
    return shapes


def _reported_shape(cell: list[int]) -> tuple[int, ...]:
    """A row that is a single number is reported to have the shape (1,)."""
    return c.shape_of(cell) or (1,)
