"""Turns the columns that a get has read into a TensorDict, in the layout and on the device that the caller asked for.

The result is in the caller's own memory. Where it can, it uses the bytes that were read without copying them again.
"""

import itertools
import math
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, is_tensor_collection

from transfer_queue.codec.batch import Batch
from transfer_queue.codec.column import Column
from transfer_queue.codec.devices import OnDevice, as_tensor, usable_device
from transfer_queue.codec.internals import (
    make_jagged,
    make_stack,
    make_strided,
    make_tensordict,
)
from transfer_queue.codec.padding import check_padding, pad
from transfer_queue.codec.promotion import promote
from transfer_queue.codec.tensors import DTYPES, NestedRow, build_tensor
from transfer_queue.errors import FieldError, InvalidRequest
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import ADDRESS, KIND, SHAPE, SIZE, Ints
from transfer_queue.runtime.buffers import LARGE, Buffer, allocate

LAYOUTS = ("jagged", "auto", "padded")
Padding = float | Mapping[str, float]  # one value for all fields, or a value for each field


class _Form(NamedTuple):
    """How a column of tensors of one rank is returned.

    A "dense" tensor has rows of one shape, and a "padded" one has rows that were padded to one shape. The other two
    are torch's nested tensors: "jagged" rows differ on one axis at most, and "strided" rows differ on several.
    """

    style: Literal["dense", "padded", "jagged", "strided"]
    shape: list[int]  # of the first row
    axis: int = 0  # the ragged axis of a jagged tensor

    @property
    def in_place(self) -> bool:
        """Whether the rows, end to end, are already the result's values."""
        if self.style == "jagged":
            return math.prod(self.shape[: self.axis]) == 1
        return self.style == "dense"


class Decoder:
    """Decodes the result of one get.

    The client calls `allocate` for a buffer for each field, reads the cells into those, and then calls `decode`.
    """

    def __init__(self, layout: str, padding_value: Padding, device: Any, ragged_axis: Mapping[str, int]) -> None:
        if layout not in LAYOUTS:
            raise InvalidRequest(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
        check_padding(padding_value)
        self._layout = layout
        self._padding = padding_value
        self._ragged_axis = ragged_axis
        self._device: torch.device | None = None
        if device is not None:
            self._device = usable_device(device)
        self._offsets_by_lengths: dict[bytes, tuple[torch.Tensor, int, int]] = {}

    def allocate(self, field: str, cells: Ints, varying: int, size: int) -> Buffer:
        """A buffer of `size` bytes to read a field into. It is on the caller's accelerator if that saves a copy."""
        on_accelerator = self._device is not None and self._device.type not in ("cpu", "meta")
        if on_accelerator and self._can_read_onto_device(field, cells, varying, size):
            return OnDevice(torch.empty(size, dtype=torch.uint8, device=self._device))
        return allocate(size)

    def _can_read_onto_device(self, field: str, cells: Ints, varying: int, size: int) -> bool:
        if not size or not _are_tensors_of_one_type(cells):
            return False
        # Each range of adjacent cells costs a transfer to the device, so there must be one range or large ones.
        ends = cells[:, ADDRESS] + cells[:, SIZE]
        ranges = 1 + np.count_nonzero(cells[1:, ADDRESS] != ends[:-1])
        if ranges > 1 and size // ranges < LARGE:
            return False
        return self._choose_form(field, cells, varying).in_place

    def decode(self, batch: Batch) -> TensorDict:
        columns = {field: self._decode_column(field, batch.columns[field]) for field in sorted(batch.columns)}
        return make_tensordict(columns, batch.size, self._device)

    def empty(self, columns: Mapping[str, Any]) -> TensorDict:
        """A batch of no rows, from what `empty_column` made."""
        return TensorDict(columns, [0], self._device).clone()

    def _decode_column(self, field: str, column: Column) -> Any:
        cells = column.cells
        if _are_tensors_of_one_type(cells):
            dtype = DTYPES[str(c.dtype_of(int(cells[0, KIND])))]
            return self._decode_tensors(field, column, column.parts[0], dtype)
        if _are_tensors_of_one_rank(cells):
            data, dtype = promote(field, column)
            return self._decode_tensors(field, column, data, dtype)
        return self._decode_objects(field, column)

    # Columns of tensors.

    def _decode_tensors(self, field: str, column: Column, data: Buffer, dtype: torch.dtype) -> torch.Tensor:
        """Makes one tensor of the column's rows, whose values lie end to end in `data`."""
        cells = column.cells
        form = self._choose_form(field, cells, column.varying)
        if form.style == "dense":
            return self._to_device(as_tensor(data, dtype).view(len(cells), *form.shape))
        shapes = cells[:, SHAPE : SHAPE + len(form.shape)]
        if form.style == "jagged":
            return self._decode_jagged(data, dtype, shapes, form)
        assert isinstance(data, memoryview)
        if form.style == "padded":
            return self._to_device(pad(field, data, dtype, shapes, self._padding_of(field)))
        if self._device is not None and self._device.type == "meta":
            raise FieldError(f"field {field!r} is ragged on several axes, which the meta device can't hold")
        return make_strided(self._to_device(as_tensor(data, dtype)), shapes)

    def _choose_form(self, field: str, cells: Ints, varying: int) -> _Form:
        shape = list(c.shape_of(cells[0].tolist()))
        if not shape:
            return _Form("dense", shape)
        differing = _differing_axes(cells, len(shape))
        if not differing:
            return self._form_of_equal_rows(field, cells, varying, shape)
        if self._layout == "padded":
            return _Form("padded", shape)
        if len(differing) == 1:
            return _Form("jagged", shape, differing[0])
        return _Form("strided", shape)

    def _form_of_equal_rows(self, field: str, cells: Ints, varying: int, shape: list[int]) -> _Form:
        """Rows that all have one shape may still be returned jagged, but they don't show which axis is ragged."""
        rank = len(shape)
        if self._layout == "padded":
            return _Form("dense", shape)
        if self._layout == "jagged" and rank == 1:
            return _Form("jagged", shape)
        written_axis = int(c.nested_axis_of(cells[:, KIND]).max())
        if self._layout == "auto" and written_axis == c.NOT_NESTED:
            return _Form("dense", shape)
        configured_axis = self._ragged_axis.get(field)
        if configured_axis is not None and -rank <= configured_axis < rank:
            return _Form("jagged", shape, configured_axis % rank)
        return _Form("jagged", shape, _likely_ragged_axis(rank, varying, written_axis))

    def _decode_jagged(self, data: Buffer, dtype: torch.dtype, shapes: Ints, form: _Form) -> torch.Tensor:
        axis = form.axis
        shape = form.shape
        lengths = shapes[:, axis].tolist()
        if not form.in_place and len(lengths) > 1 and len(data):
            assert isinstance(data, memoryview)
            bytes_per_step = math.prod(shape[axis + 1 :]) * dtype.itemsize
            data = _side_by_side(data, math.prod(shape[:axis]), shapes[:, axis] * bytes_per_step)
        values = as_tensor(data, dtype)
        if len(shape) > 1:
            values = values.view(*shape[:axis], sum(lengths), *shape[axis + 1 :])

        # Torch lets two jagged tensors be combined only if they have the very same offsets tensor, so the fields whose
        # rows have the same lengths share one.
        packed_lengths = shapes[:, axis].tobytes()
        if packed_lengths not in self._offsets_by_lengths:
            offsets = torch.frombuffer(array("q", itertools.accumulate(lengths, initial=0)), dtype=torch.int64)
            self._offsets_by_lengths[packed_lengths] = (self._to_device(offsets), min(lengths), max(lengths))
        offsets, shortest, longest = self._offsets_by_lengths[packed_lengths]
        return make_jagged(self._to_device(values), offsets, axis, shortest, longest)

    def _padding_of(self, field: str) -> float:
        if not isinstance(self._padding, Mapping):
            return self._padding
        return self._padding.get(field, 0)

    # Columns of anything else.

    def _decode_objects(self, field: str, column: Column) -> Any:
        values = column.tolist(allow_pickle=True, tensor=self._build_tensor)
        if self._layout == "auto" and _all_share_a_value(column):
            return NonTensorData(self._contents_to_device(values[0], {}), batch_size=[len(values)])
        if (column.cells[:, KIND] == c.MSGPACK).all():
            return make_stack(values)
        return self._stack_objects(field, values)

    def _build_tensor(self, data: memoryview, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self._to_device(build_tensor(data, dtype, shape))

    def _stack_objects(self, field: str, values: list[Any]) -> Any:
        """Makes one entry of a TensorDict from each row's value."""
        if _are_nested_rows_alike(values):
            return self._stack_nested_rows(field, values)
        if _are_sparse_tensors_alike(values):
            return self._to_device(torch.stack(values))
        values = self._contents_to_device(list(map(_as_plain_dicts, values)), {})
        return NonTensorStack(*map(_as_stack_member, values))

    def _stack_nested_rows(self, field: str, rows: list[NestedRow]) -> TensorDict:
        """Rebuilds a field that was written as a TensorDict."""
        layout = "auto"
        if self._layout == "padded":
            layout = "padded"
        names = rows[0].keys()
        decoder = Decoder(layout, self._padding_of_members(field, names), self._device, {})
        columns = {}
        for name in names:
            columns[name] = decoder._stack_member(f"{field}.{name}", [row[name] for row in rows])
        return make_tensordict(columns, len(rows), self._device)

    def _stack_member(self, field: str, values: list[Any]) -> Any:
        if all(isinstance(value, torch.Tensor) and value.layout is torch.strided for value in values):
            return self._decode_column(field, Column.objects(values).gathered())
        return self._stack_objects(field, values)

    def _padding_of_members(self, field: str, members: Iterable[str]) -> Padding:
        """A member of a nested TensorDict, such as `inputs.ids`, takes its own value, or else that of `inputs`."""
        if not isinstance(self._padding, Mapping):
            return self._padding
        inherited = {f"{field}.{member}": self._padding_of(field) for member in members}
        return {**inherited, **self._padding}

    # Moving results to the caller's device.

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device is None:
            return tensor
        return tensor.to(self._device)

    def _contents_to_device(self, value: Any, moved: dict[int, Any]) -> Any:
        """Moves the tensors in a value, also those inside dicts, lists and tuples.

        `moved` has the results so far, by the id of the original, so a value that rows share is moved only once.
        """
        if self._device is None:
            return value
        if id(value) in moved:
            return moved[id(value)]
        moved[id(value)] = value  # ends the recursion if the value contains itself
        if isinstance(value, torch.Tensor) or type(value) is TensorDict:
            moved[id(value)] = value.to(self._device)
        elif type(value) is dict:
            moved[id(value)] = {name: self._contents_to_device(item, moved) for name, item in value.items()}
        elif type(value) in (list, tuple):
            moved[id(value)] = type(value)(self._contents_to_device(item, moved) for item in value)
        return moved[id(value)]


def _are_tensors_of_one_type(cells: Ints) -> bool:
    """Whether the cells are all tensors of one dtype and rank."""
    if c.code_of(int(cells[0, KIND])) < c.FIRST_DTYPE:
        return False
    return len(cells) == 1 or c.uniform(c.code_and_rank_of(cells[:, KIND]))


def _are_tensors_of_one_rank(cells: Ints) -> bool:
    kinds = cells[:, KIND]
    return bool((c.code_of(kinds) >= c.FIRST_DTYPE).all()) and c.uniform(c.rank_of(kinds))


def _differing_axes(cells: Ints, rank: int) -> list[int]:
    if len(cells) == 1:
        return []
    return [axis for axis in range(rank) if not c.uniform(cells[:, SHAPE + axis])]


def _likely_ragged_axis(rank: int, varying: int, written_axis: int) -> int:
    """Prefers an axis on which the partition's rows differ, then the axis that was ragged when written, then 0."""
    varying_axes = [axis for axis in range(rank) if varying & (1 << axis)]
    if varying_axes and written_axis not in varying_axes:
        return varying_axes[0]
    if written_axis == c.NOT_NESTED:
        return 0
    return written_axis


def _side_by_side(data: memoryview, lines: int, widths: Ints) -> memoryview:
    """Joins rows on an axis other than their first. Row `i` is a block of `lines` × `widths[i]` bytes in `data`."""
    source = np.frombuffer(data, np.uint8)
    spans = zip((c.starts(widths) * lines).tolist(), widths.tolist())
    blocks = [source[start : start + lines * width].reshape(lines, width) for start, width in spans]
    joined = allocate(len(data))
    np.concatenate(blocks, axis=1, out=np.frombuffer(joined, np.uint8).reshape(lines, -1))
    return joined


def _all_share_a_value(column: Column) -> bool:
    """Whether every row was written with a shared value, and those values are equal even if several puts wrote them."""
    if not c.shared_by(column.cells[:, KIND]).all():
        return False
    addresses, sizes = c.distinct_ranges([column.cells])
    first, *others = [column.data[address : address + size] for address, size in zip(addresses, sizes)]
    return all(other == first for other in others)


def _are_nested_rows_alike(values: list[Any]) -> bool:
    first = values[0]
    return all(type(value) is NestedRow and value.keys() == first.keys() for value in values)


def _are_sparse_tensors_alike(values: list[Any]) -> bool:
    if not all(isinstance(value, torch.Tensor) and value.is_sparse for value in values):
        return False
    first = values[0]
    return all(value.shape == first.shape and value.dtype == first.dtype for value in values)


def _as_plain_dicts(value: Any) -> Any:
    if type(value) is NestedRow:
        return {name: _as_plain_dicts(item) for name, item in value.items()}
    return value


def _as_stack_member(value: Any) -> Any:
    """A NonTensorStack wraps each value itself, except for a TensorDict or the like."""
    if is_tensor_collection(value):
        return NonTensorData(value)
    return value
