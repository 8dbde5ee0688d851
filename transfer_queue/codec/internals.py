"""The codec's uses of private parts of torch and tensordict. Look here first when a new release of either breaks us.

Each saves 10–50 µs over the public way, on every field or cell.
"""

import functools
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from torch.nested._internal.nested_tensor import NestedTensor as NestedTensor

from transfer_queue.protocol.cells import Ints, starts
from transfer_queue.runtime.collector import collection_paused


def jagged_parts(tensor: NestedTensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, int]:
    """The tensor's values, its offsets, its lengths if it has any, and the axis of a row that is ragged."""
    return tensor._values, tensor._offsets, tensor._lengths, tensor._ragged_idx - 1


def cached_shape(tensor: NestedTensor) -> list[int | None]:
    """The shape as it was when the tensor was built, with None for the ragged axis."""
    shape: list[int | None] = []
    for size in tensor._size:
        if type(size) is int:
            shape.append(size)
        else:
            shape.append(None)
    return shape


def cached_longest(tensor: NestedTensor) -> int | None:
    """The length to which torch would pad the rows, if it has one at hand."""
    return tensor._maybe_max_seqlen


def make_jagged(values: torch.Tensor, offsets: torch.Tensor, axis: int, shortest: int, longest: int) -> torch.Tensor:
    """A jagged tensor whose rows are ragged on `axis`, and from `shortest` to `longest` in length there."""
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
    """A nested tensor of rows that lie end to end. The public constructor copies them, and refuses several dtypes."""
    # An axis's stride is the product of the lengths of the axes after it.
    strides = np.ones_like(shapes)
    strides[:, :-1] = shapes[:, :0:-1].cumprod(axis=1)[:, ::-1]
    offsets = starts(shapes.prod(axis=1))
    layout = [torch.from_numpy(np.array(part, order="C")) for part in (shapes, strides, offsets)]
    return torch._nested_view_from_buffer(values, *layout)


def make_tensordict(columns: dict[str, Any], rows: int, device: torch.device | None) -> TensorDict:
    """A TensorDict of columns that are known to have this many rows and to be on this device."""
    return TensorDict._new_unsafe(columns, batch_size=torch.Size([rows]), device=device)


def make_stack(values: list[Any]) -> NonTensorStack:
    """A NonTensorStack of plain values.

    The constructor takes 7 µs a row in tensordict 0.10, so it builds only the first member. The others copy that
    member's attributes, with a value and an empty inner TensorDict of their own.
    """
    stack = NonTensorStack(values[0])
    members = stack.tensordicts
    member_attributes = vars(members[0])
    inner_attributes = vars(member_attributes["_tensordict"])
    non_tensors = member_attributes["_non_tensordict"]
    new = object.__new__
    with collection_paused():
        for value in values[1:]:
            inner = new(TensorDict)
            inner.__dict__.update(inner_attributes, _tensordict={})
            member = new(NonTensorData)
            member.__dict__.update(member_attributes, _tensordict=inner, _non_tensordict={**non_tensors, "data": value})
            members.append(member)
    stack._batch_size = torch.Size([len(values)])
    return stack


def stack_values(stack: NonTensorStack) -> list[Any]:
    """The same as `stack.tolist()`, but quicker for a stack of one axis."""
    members = stack.tensordicts
    if len(stack.batch_size) == 1 and all(type(member) is NonTensorData for member in members):
        return [member._non_tensordict["data"] for member in members]
    return stack.tolist()  # type: ignore[no-any-return]
