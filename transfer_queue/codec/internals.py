"""The only uses of private parts of torch and tensordict. Each saves 10–50 µs, on every field or cell."""

import functools
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from torch.nested._internal.nested_tensor import NestedTensor as NestedTensor

from transfer_queue.protocol.cells import Ints, starts
from transfer_queue.runtime.collector import collection_paused


def jagged_parts(tensor: NestedTensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, int]:
    """Values, offsets, lengths, and the axis of a row that is ragged."""
    return tensor._values, tensor._offsets, tensor._lengths, tensor._ragged_idx - 1


def cached_shape(tensor: NestedTensor) -> list[int | None]:
    """The shape as it was when the tensor was built, with None for the ragged axis."""
    return [size if type(size) is int else None for size in tensor._size]


def cached_longest(tensor: NestedTensor) -> int | None:
    """The length to which torch would pad the rows, if it has one at hand."""
    return tensor._maybe_max_seqlen


def make_jagged(values: torch.Tensor, offsets: torch.Tensor, axis: int, shortest: int, longest: int) -> torch.Tensor:
    jagged = NestedTensor(values, offsets, _ragged_idx=axis + 1)
    jagged._metadata_cache = {
        "min_seqlen": _length_marker(shortest, "min"),
        "max_seqlen": _length_marker(longest, "max"),
    }
    return jagged


@functools.lru_cache(4096)
def _length_marker(length: int, role: str) -> torch.Tensor:
    """Torch keeps a length as the size of an empty tensor, marked so that compiled code does not depend on it."""
    with torch.inference_mode(False):
        marker = torch.empty(length, 0, device="cpu")
    torch._dynamo.mark_dynamic(marker, 0)
    return marker


def make_strided(values: torch.Tensor, shapes: Ints) -> torch.Tensor:
    """Rows that lie end to end. The public constructor would copy them, and refuses several dtypes."""
    strides = np.ones_like(shapes)
    strides[:, :-1] = shapes[:, :0:-1].cumprod(axis=1)[:, ::-1]
    layout = (torch.from_numpy(np.array(part, order="C")) for part in (shapes, strides, starts(shapes.prod(axis=1))))
    return torch._nested_view_from_buffer(values, *layout)


def make_tensordict(columns: dict[str, Any], rows: int, device: torch.device | None) -> TensorDict:
    return TensorDict._new_unsafe(columns, batch_size=torch.Size([rows]), device=device)


def make_stack(values: list[Any]) -> NonTensorStack:
    """For plain values. Each member is a copy of the first: the constructor takes 7 µs a row in tensordict 0.10."""
    stack = NonTensorStack(values[0])
    members = stack.tensordicts
    outer = vars(members[0])
    inner, labels, new = vars(outer["_tensordict"]), outer["_non_tensordict"], object.__new__
    with collection_paused():
        for value in values[1:]:
            member, empty = new(NonTensorData), new(TensorDict)
            empty.__dict__.update(inner, _tensordict={})
            member.__dict__.update(outer, _tensordict=empty, _non_tensordict={**labels, "data": value})
            members.append(member)
    stack._batch_size = torch.Size([len(values)])
    return stack


def stack_values(stack: NonTensorStack) -> list[Any]:
    members = stack.tensordicts
    if len(stack.batch_size) == 1 and all(type(member) is NonTensorData for member in members):
        return [member._non_tensordict["data"] for member in members]
    return stack.tolist()  # type: ignore[no-any-return]
