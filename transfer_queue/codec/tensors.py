"""Builds single tensors from the bytes of cells, and says how a tensor inside an object or a tag is pickled.

Modules that must load without torch import this one only once they meet a tensor.
"""

import itertools
import pickle
from typing import Any

import torch

from transfer_queue.codec.devices import as_tensor, raw_bytes
from transfer_queue.codec.internals import NestedTensor, jagged_parts, make_jagged
from transfer_queue.codec.soundness import check_sparse, jagged_rows
from transfer_queue.errors import FieldError
from transfer_queue.protocol import cells as c
from transfer_queue.runtime.buffers import Buffer, allocate

# The dtypes that can be stored, by name. An older torch lacks some of them.
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name, _ in c.TYPES[c.FIRST_DTYPE :] if hasattr(torch, name)
}
_CODES = {dtype: c.CODES[name] for name, dtype in DTYPES.items()}


# Pickles in checkpoints name `NestedRow`, `build_tensor` and `build_subclass`, so they must stay in this module.
class NestedRow(dict[str, Any]):
    """One row of a field that is itself a TensorDict."""


def build_tensor(data: Any, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor that uses these bytes where they lie."""
    return as_tensor(data, DTYPES[dtype]).view(shape)


def build_subclass(tensor: torch.Tensor, subclass: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    built = tensor.as_subclass(subclass)
    vars(built).update(attributes)
    return built


def build_widened_array(data: memoryview, dtype: str, shape: tuple[int, ...]) -> Any:
    """Converts a tensor of a dtype that numpy lacks to an array of float32 or complex64."""
    tensor = build_tensor(data, dtype, shape)
    if tensor.is_complex():
        return tensor.to(torch.complex64).numpy()
    return tensor.to(torch.float32).numpy()


def tensor_code(tensor: torch.Tensor) -> int:
    """The code of the tensor's dtype."""
    if tensor.dtype not in _CODES:
        raise FieldError(f"tensors of {tensor.dtype} can't be stored")
    return _CODES[tensor.dtype]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's dtype, shape and bytes say all about it. Only a pickle can hold any other tensor."""
    return not tensor.is_nested and tensor.layout is torch.strided and tensor.dtype in _CODES


def bytes_and_code(tensor: torch.Tensor) -> tuple[Buffer, int]:
    """What a cell holds of a tensor that `is_dense`, besides its shape."""
    return raw_bytes(tensor), _CODES[tensor.dtype]


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """Says how to pickle a tensor inside an object or a tag, as `__reduce__` would.

    The pickle holds only the tensor's own values, on the CPU. Torch's way would hold all of the storage that it views.
    """
    if type(tensor) is NestedTensor:
        return _compact_jagged(tensor).__reduce_ex__(5)
    if type(tensor) is not torch.Tensor:
        return _reduce_subclass(tensor)
    if is_dense(tensor):
        data = pickle.PickleBuffer(_host_bytes(tensor))
        dtype = c.TYPES[_CODES[tensor.dtype]].name
        return build_tensor, (data, dtype, tuple(tensor.shape))
    tensor = tensor.detach().cpu()
    if tensor.layout is torch.strided:  # it is nested or quantized
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    else:
        check_sparse(tensor)
    return tensor.__reduce_ex__(5)


def _host_bytes(tensor: torch.Tensor) -> memoryview:
    data = raw_bytes(tensor)
    if isinstance(data, memoryview):
        return data
    on_host = allocate(len(data))
    data.copy_to(on_host)
    return on_host


def _reduce_subclass(tensor: torch.Tensor) -> Any:
    """A subclass that pickles itself, as Parameter does, or that wraps other tensors, is left to do so."""
    for method in ("__reduce_ex__", "__torch_dispatch__", "__getstate__", "__setstate__"):
        if getattr(type(tensor), method, None) is not getattr(torch.Tensor, method, None):
            return NotImplemented
    return build_subclass, (tensor.as_subclass(torch.Tensor), type(tensor), vars(tensor))


def _compact_jagged(tensor: NestedTensor) -> torch.Tensor:
    """The same rows on the CPU, without any values that belong to no row."""
    rows = jagged_rows(tensor)
    lengths = rows.lengths.tolist()
    uses_all_values = rows.adjacent and sum(lengths) == rows.values.shape[rows.axis]
    if uses_all_values:
        # Jagged tensors that share their offsets go on sharing them, so they can still be multiplied.
        values, offsets, _, _ = jagged_parts(tensor)
    else:
        no_rows = rows.values.narrow(rows.axis, 0, 0)  # `cat` needs at least one tensor
        values = torch.cat([no_rows, *rows.unbind()], rows.axis)
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")
    shortest = min(lengths, default=0)
    longest = max(lengths, default=0)
    return make_jagged(values.detach().cpu(), offsets.cpu(), rows.axis, shortest, longest)
