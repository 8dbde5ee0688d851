"""The codec's uses of private parts of torch and tensordict. Look here first when a new release of either breaks us.

Each saves 10–50 µs over the public way, on every field or cell.
"""

import functools
import threading
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from tensordict.utils import LinkedList
from torch.nested._internal.nested_tensor import NestedTensor as NestedTensor

from transfer_queue.protocol.cells import Ints, starts
from transfer_queue.runtime.collector import collection_paused

_SMALLEST_DEFERRED_STACK = 128
_NEEDING_NO_MEMBERS = {
    "tolist",
    "batch_size",
    "_batch_size",
    "shape",
    "ndim",
    "batch_dims",
    "_is_non_tensor",
    "__class__",
}
_members_lock = threading.Lock()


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
    """A NonTensorStack of values that are no TensorDicts or the like. It keeps the list."""
    stack = NonTensorStack(values[0])
    stack._batch_size = torch.Size([len(values)])
    if len(values) < _SMALLEST_DEFERRED_STACK:
        stack.tensordicts = _members_like(stack.tensordicts[0], values)
    else:
        stack._values = values
        stack.__class__ = DeferredStack
    return stack


def _members_like(first: NonTensorData, values: list[Any]) -> list[NonTensorData]:
    """A member for each value, given that of the first.

    The constructor takes 7 µs a row in tensordict 0.10, so the others copy the first one's attributes, with a value
    and an empty inner TensorDict of their own.
    """
    members = [first]
    member_attributes = vars(first)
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
    return members


class DeferredStack(NonTensorStack):  # type: ignore[misc]
    """A NonTensorStack that has its values in a list, and no members yet. Only `make_stack` makes one.

    A member is six objects, and making them would be most of a get of many strings. Most readers only ask for the list.
    On any other use, this makes its members and turns into a plain NonTensorStack.
    """

    def __new__(cls, *args: Any, **options: Any) -> Any:
        """tensordict calls `type(stack)(...)`, or `__new__` alone, to make another like it."""
        if args or options:
            return NonTensorStack(*args, **options)
        return object.__new__(NonTensorStack)

    def __getattribute__(self, name: str) -> Any:
        if name not in _NEEDING_NO_MEMBERS:
            _make_members(self)
        return object.__getattribute__(self, name)

    def tolist(self, **options: Any) -> Any:
        values = _deferred_values(self)
        if values is None or options.keys() - {"as_linked_list"}:
            _make_members(self)
            return NonTensorStack.tolist(self, **options)
        if options.get("as_linked_list"):
            return LinkedList(values, td=self)
        return list(values)


DeferredStack.__name__ = NonTensorStack.__name__  # A TensorDict prints this.


def _deferred_values(stack: NonTensorStack) -> list[Any] | None:
    values: list[Any] | None = object.__getattribute__(stack, "__dict__").get("_values")
    return values


def _make_members(stack: NonTensorStack) -> None:
    """Several threads may do this at once. The members that are finished first are kept."""
    attributes = object.__getattribute__(stack, "__dict__")
    members = attributes["tensordicts"]
    values = attributes.get("_values")
    if values is not None:
        made = _members_like(members[0], values)
        with _members_lock:
            if "_values" in attributes:
                members[:] = made
                del attributes["_values"]
    stack.__class__ = NonTensorStack


def stack_values(stack: NonTensorStack) -> list[Any]:
    """The same as `stack.tolist()`, but quicker for a stack of one axis."""
    if type(stack) is not DeferredStack and len(stack.batch_size) == 1:
        members = stack.tensordicts
        if set(map(type, members)) == {NonTensorData}:
            return [member._non_tensordict["data"] for member in members]
    return stack.tolist()  # type: ignore[no-any-return]
