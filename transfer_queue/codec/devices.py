"""Gives access to a tensor's bytes, whether they are on the host or on an accelerator such as a GPU."""

import contextlib
import copy
from typing import Any

import torch

from transfer_queue.codec.streams import StreamScope, has_streams
from transfer_queue.errors import FieldError, InvalidRequest
from transfer_queue.runtime.buffers import Buffer, view_at


class OnDevice:
    """Bytes on an accelerator, which the client uses in place of a memoryview.

    Copies go straight between the device and a unit's arena, on the stream that was current when this was made.
    """

    def __init__(self, data: torch.Tensor, scope: contextlib.AbstractContextManager[Any] | None = None) -> None:
        self.data = data
        if scope is None:
            scope = _current_stream_scope(data.device)
        self._scope = scope

    def __len__(self) -> int:
        return self.data.numel()

    def __getitem__(self, where: slice) -> "OnDevice":
        return OnDevice(self.data[where], self._scope)

    def copy_to(self, target: memoryview) -> None:
        self._copy(torch.frombuffer(target, dtype=torch.uint8), self.data)

    def copy_from(self, source: memoryview) -> None:
        self._copy(self.data, torch.frombuffer(source, dtype=torch.uint8))

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        # The copy may run on another thread than the caller's, whose modes and stream are its own.
        with torch.inference_mode(), self._scope:
            target.copy_(source)


def usable_device(device: Any) -> torch.device:
    """Checks a user's `device` by making an empty tensor there. That also settles which GPU a plain "cuda" means."""
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise InvalidRequest(f"device {device!r} can't be used: {reason}") from error


def _current_stream_scope(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    accelerator: Any = getattr(torch, device.type, None)
    if not has_streams(accelerator):
        return contextlib.nullcontext()
    return StreamScope(accelerator, accelerator.current_stream(device))


def raw_bytes(tensor: torch.Tensor) -> Buffer:
    """A dense tensor's values in row-major order, copied only if they don't lie that way."""
    check_storage(tensor)
    if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    size = tensor.nbytes
    if not size:
        return memoryview(bytearray())
    if tensor.is_meta or not tensor.data_ptr():
        raise FieldError(f"a {type(tensor).__name__} on {tensor.device} has no values of its own to store")
    if tensor.is_cpu:
        # `Tensor.numpy` would forbid resizing the caller's storage ever after.
        return view_at(tensor.data_ptr(), size, owner=tensor)
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    return OnDevice(flat.view(torch.uint8))


def check_storage(tensor: torch.Tensor) -> None:
    """Raises if the tensor's storage was shrunk under it, as FSDP does. Reading it would read other memory."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.numel():  # a subclass may have no storage
        return
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        # The span reaches from the first item to the last, with any gaps between them.
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    needed = (tensor.storage_offset() + span) * tensor.itemsize
    held = tensor.untyped_storage().nbytes()
    if held < needed:
        raise FieldError(f"a tensor needs {needed:,} bytes of its storage, which has been resized to {held:,}")


def as_tensor(data: Buffer, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor that uses these bytes where they lie."""
    if isinstance(data, OnDevice):
        return data.data.view(dtype)
    if not len(data):  # `frombuffer` refuses an empty buffer
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype)


class CopyOwnValues(torch.overrides.TorchFunctionMode):
    """Within this, `deepcopy` of a tensor gives its own values, detached.

    Torch's way copies all of the storage that the tensor views, and refuses a result that needs grad.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__deepcopy__:
            return function(*args, **(kwargs or {}))
        tensor, memo = args
        copied = tensor.detach().clone()
        # A jagged tensor's attributes are its parts, which `clone` has copied already.
        if tensor.layout is not torch.jagged:
            vars(copied).update(copy.deepcopy(vars(tensor), memo))
        return copied
