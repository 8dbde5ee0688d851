"""Columns that were read, into a TensorDict of the caller's own memory."""

import contextlib
import functools
import itertools
import math
import numbers
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, is_tensor_collection

from transfer_queue.codec.batch import Batch
from transfer_queue.codec.columns import Column
from transfer_queue.codec.devices import OnDevice, as_tensor
from transfer_queue.codec.internals import (
    NestedTensor,
    jagged_parts,
    make_jagged,
    make_stack,
    make_strided,
    make_tensordict,
)
from transfer_queue.codec.tensors import DTYPES, NestedRow, build_tensor
from transfer_queue.errors import FieldError, InvalidRequest
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.cells import ADDRESS, KIND, SHAPE, SIZE, Ints
from transfer_queue.runtime.buffers import LARGE, Buffer, allocate, copy_ranges

LAYOUTS = ("jagged", "auto", "padded")
Padding = float | Mapping[str, float]  # for all fields, or by field


class _Form(NamedTuple):
    """How a column of tensors of one rank is returned."""

    style: str  # dense, jagged, strided or padded
    shape: list[int]  # of the first row
    axis: int = 0

    @property
    def in_place(self) -> bool:
        """Whether the rows, end to end, are already the result's values."""
        return self.style == "dense" or (self.style == "jagged" and math.prod(self.shape[: self.axis]) == 1)


def schema_of(cells: Ints, varying: int) -> dict[str, Any]:
    """A field's entry in a BatchMeta."""
    kinds = [int(cells[0, KIND])] if c.uniform(cells[:, KIND]) else np.unique(cells[:, KIND]).tolist()
    dtypes = [c.dtype_of(kind) for kind in kinds if kind]
    if not dtypes or None in dtypes:
        return {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": bool(dtypes)}
    nested = bool(varying) or any(c.nested_axis_of(kind) >= 0 for kind in kinds)
    schema: dict[str, Any] = {
        "dtype": DTYPES[str(dtypes[0])],
        "shape": None,
        "is_nested": nested,
        "is_non_tensor": False,
    }
    if not nested:
        schema["shape"] = torch.Size(c.shape_of(cells[cells[:, KIND].argmax()].tolist()) or (1,))
    elif len(kinds) == 1 and (rank := c.rank_of(kinds[0])):
        schema["per_sample_shapes"] = list(zip(*cells[:, SHAPE : SHAPE + rank].T.tolist()))
    else:
        schema["per_sample_shapes"] = [c.shape_of(cell) or (1,) if cell[KIND] else None for cell in cells.tolist()]
    return schema


def _usable(device: Any) -> torch.device:
    """An empty tensor fails now if there is no such device, and settles which GPU plain "cuda" means."""
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise InvalidRequest(f"device {device!r} can't be used: {str(error).splitlines()[0]}") from error


def _check_padding(padding: Padding) -> None:
    if type(padding) is int:
        return
    if isinstance(padding, Mapping):
        for field, value in padding.items():
            if not isinstance(field, str):
                raise InvalidRequest(f"padding_value's keys must be the names of fields, not {field!r:.80}")
            if not isinstance(value, numbers.Number):
                raise InvalidRequest(f"padding_value for field {field!r} must be a number, not {value!r:.80}")
    elif not isinstance(padding, numbers.Number):
        raise InvalidRequest(f"padding_value must be a number, or a dict of numbers by field, not {padding!r:.80}")


class Decoder:
    """Serves one get."""

    def __init__(self, layout: str, padding_value: Padding, device: Any, ragged_axis: Mapping[str, int]) -> None:
        if layout not in LAYOUTS:
            raise InvalidRequest(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
        _check_padding(padding_value)
        self._layout = layout
        self._padding = padding_value
        self._ragged_axis = ragged_axis
        self._device = None if device is None else _usable(device)
        self._offsets: dict[bytes, tuple[torch.Tensor, int, int]] = {}

    def allocate(self, field: str, cells: Ints, varying: int, size: int) -> Buffer:
        """On the device where that saves a copy: each range then costs a transfer, so they must be few or large."""
        if self._device is not None and self._device.type not in ("cpu", "meta") and size and _one_type(cells):
            ranges = 1 + np.count_nonzero(cells[1:, ADDRESS] != (cells[:, ADDRESS] + cells[:, SIZE])[:-1])
            if (ranges == 1 or size // ranges >= LARGE) and self._form(field, cells, varying).in_place:
                return OnDevice(torch.empty(size, dtype=torch.uint8, device=self._device))
        return allocate(size)

    def decode(self, batch: Batch) -> TensorDict:
        columns = {field: self._column(field, batch.columns[field]) for field in sorted(batch.columns)}
        return make_tensordict(columns, batch.size, self._device)

    def empty(self, columns: Mapping[str, Any]) -> TensorDict:
        """A batch of no rows, from what `empty_column` made."""
        return TensorDict(columns, [0], self._device).clone()

    def _column(self, field: str, column: Column) -> Any:
        cells = column.cells
        if _one_type(cells):
            data, dtype = column.parts[0], DTYPES[str(c.dtype_of(int(cells[0, KIND])))]
        elif (c.code_of(cells[:, KIND]) > c.PICKLE).all() and c.uniform(c.rank_of(cells[:, KIND])):
            data, dtype = _promote(field, column)
        else:
            return self._objects(field, column)
        form = self._form(field, cells, column.varying)
        shapes = cells[:, SHAPE : SHAPE + len(form.shape)]
        if form.style == "dense":
            return self._deliver(as_tensor(data, dtype).view(len(cells), *form.shape))
        if form.style == "jagged":
            return self._jagged(data, dtype, shapes, form)
        assert isinstance(data, memoryview)
        if form.style == "padded":
            return self._deliver(_pad(field, data, dtype, shapes, self._padding_of(field)))
        if self._device is not None and self._device.type == "meta":
            raise FieldError(f"field {field!r} is ragged on several axes, which the meta device can't hold")
        return make_strided(self._deliver(as_tensor(data, dtype)), shapes)

    def _padding_of(self, field: str) -> float:
        if not isinstance(self._padding, Mapping):
            return self._padding
        return self._padding.get(field, 0)

    def _padding_within(self, field: str, members: Iterable[str]) -> Padding:
        """A member of a nested TensorDict, such as `inputs.ids`, takes its own value, or else that of `inputs`."""
        if not isinstance(self._padding, Mapping):
            return self._padding
        inherited = {f"{field}.{member}": self._padding_of(field) for member in members}
        return {**inherited, **self._padding}

    def _form(self, field: str, cells: Ints, varying: int) -> _Form:
        first = cells[0].tolist()
        shape = list(c.shape_of(first))
        if not shape:
            return _Form("dense", shape)
        differing = [
            axis for axis in range(len(shape) if len(cells) > 1 else 0) if not c.uniform(cells[:, SHAPE + axis])
        ]
        if self._layout == "padded":
            return _Form("padded" if differing else "dense", shape)
        if differing:
            return _Form("jagged" if len(differing) == 1 else "strided", shape, differing[0])
        if len(shape) == 1 and self._layout == "jagged":
            return _Form("jagged", shape)
        written = int(c.nested_axis_of(cells[:, KIND]).max())
        if self._layout == "auto" and written < 0:
            return _Form("dense", shape)
        if -len(shape) <= (configured := self._ragged_axis.get(field, len(shape))) < len(shape):
            return _Form("jagged", shape, configured % len(shape))
        in_partition = [axis for axis in range(len(shape)) if varying >> axis & 1]
        axis = in_partition[0] if in_partition and written not in in_partition else max(written, 0)
        return _Form("jagged", shape, axis)

    def _jagged(self, data: Buffer, dtype: torch.dtype, shapes: Ints, form: _Form) -> torch.Tensor:
        axis, shape = form.axis, form.shape
        lengths = shapes[:, axis].tolist()
        if not form.in_place and len(lengths) > 1 and len(data):
            assert isinstance(data, memoryview)
            step = math.prod(shape[axis + 1 :]) * dtype.itemsize
            data = _interleave(data, math.prod(shape[:axis]), shapes[:, axis] * step)
        values = as_tensor(data, dtype)
        if len(shape) > 1:
            values = values.view(*shape[:axis], sum(lengths), *shape[axis + 1 :])
        # Torch lets two jagged tensors be combined only if they have the very same offsets tensor.
        if (key := shapes[:, axis].tobytes()) not in self._offsets:
            offsets = torch.frombuffer(array("q", itertools.accumulate(lengths, initial=0)), dtype=torch.int64)
            self._offsets[key] = self._deliver(offsets), min(lengths), max(lengths)
        offsets, shortest, longest = self._offsets[key]
        return make_jagged(self._deliver(values), offsets, axis, shortest, longest)

    def _deliver(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._device is None else tensor.to(self._device)

    def _deliver_within(self, value: Any, done: dict[int, Any]) -> Any:
        """Also the tensors in dicts, lists and tuples. `done` keeps a value that rows share from being sent twice."""
        if id(value) not in done:
            done[id(value)] = value
            if isinstance(value, torch.Tensor) or type(value) is TensorDict:
                done[id(value)] = value.to(self._device)
            elif type(value) is dict:
                done[id(value)] = {key: self._deliver_within(item, done) for key, item in value.items()}
            elif type(value) in (list, tuple):
                done[id(value)] = type(value)(self._deliver_within(item, done) for item in value)
        return done[id(value)]

    def _objects(self, field: str, column: Column) -> Any:
        values = column.tolist(allow_pickle=True, tensor=lambda *cell: self._deliver(build_tensor(*cell)))
        if self._layout == "auto" and _all_share_a_value(column):
            value = values[0] if self._device is None else self._deliver_within(values[0], {})
            return NonTensorData(value, batch_size=[len(values)])
        if (column.cells[:, KIND] == c.MSGPACK).all():
            return make_stack(values)
        return self._assemble(field, values)

    def _assemble(self, field: str, values: list[Any]) -> Any:
        first = values[0]
        if all(type(value) is NestedRow and value.keys() == first.keys() for value in values):
            layout = "padded" if self._layout == "padded" else "auto"
            inner = Decoder(layout, self._padding_within(field, first), self._device, {})
            columns = {name: inner._leaf(f"{field}.{name}", [value[name] for value in values]) for name in first}
            return make_tensordict(columns, len(values), self._device)
        if all(_is_sparse(value) and (value.shape, value.dtype) == (first.shape, first.dtype) for value in values):
            return self._deliver(torch.stack(values))
        values = list(map(_as_dicts, values))
        if self._device is not None:
            values = self._deliver_within(values, {})
        return NonTensorStack(*(NonTensorData(value) if is_tensor_collection(value) else value for value in values))

    def _leaf(self, field: str, values: list[Any]) -> Any:
        if not all(isinstance(value, torch.Tensor) and value.layout is torch.strided for value in values):
            return self._assemble(field, values)
        return self._column(field, Column.objects(values).gathered())


def split_batch(batch: TensorDict, parts: list[slice]) -> list[TensorDict]:
    """Runs of rows. Torch can't slice a nested tensor's rows; and jagged fields must go on sharing offsets."""
    rebased: dict[tuple[int, int], tuple[torch.Tensor, list[int]]] = {}

    def rows_of(column: Any, rows: range) -> Any:
        if isinstance(column, NestedTensor) and (jagged := jagged_parts(column))[2] is None:
            values, offsets, _, axis = jagged
            if (key := (id(offsets), rows.start)) not in rebased:
                bounds = offsets[rows.start : rows.stop + 1]
                rebased[key] = bounds - bounds[0], bounds.tolist()
            offsets, edges = rebased[key]
            lengths = [end - start for start, end in itertools.pairwise(edges)]
            values = values.narrow(axis, edges[0], edges[-1] - edges[0]).contiguous()
            return make_jagged(values, offsets, axis, min(lengths), max(lengths))
        if isinstance(column, torch.Tensor) and column.is_nested:
            return _nested_like(column, [column[row] for row in rows])
        if type(column) is TensorDict:
            return make_tensordict(
                {name: rows_of(item, rows) for name, item in column.items()}, len(rows), column.device
            )
        return column.narrow_copy(0, rows.start, len(rows)) if _is_sparse(column) else column[rows.start : rows.stop]

    return [rows_of(batch, range(len(batch))[part]) for part in parts]


def _nested_like(column: torch.Tensor, rows: list[torch.Tensor]) -> torch.Tensor:
    if column.layout is torch.jagged:
        return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    return make_strided(torch.cat([row.reshape(-1) for row in rows]), np.array([row.shape for row in rows], np.int64))


def _as_dicts(value: Any) -> Any:
    return {name: _as_dicts(item) for name, item in value.items()} if type(value) is NestedRow else value


def _is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_sparse


def _one_type(cells: Ints) -> bool:
    """Whether all are tensors of one dtype and rank."""
    return c.code_of(int(cells[0, KIND])) > c.PICKLE and (len(cells) == 1 or c.uniform(cells[:, KIND] & 0xFFFF))


def _all_share_a_value(column: Column) -> bool:
    if not c.shared_by(column.cells[:, KIND]).all():
        return False
    first, *others = (column.data[at : at + size] for at, size in zip(*map(list, c.distinct_ranges([column.cells]))))
    return all(other == first for other in others)


def _promote(field: str, column: Column) -> tuple[memoryview, torch.dtype]:
    rows = [row.reshape(-1) for row in column.tolist(tensor=build_tensor)]
    dtypes = list(dict.fromkeys(row.dtype for row in rows))
    clash = f"field {field!r} has rows of {' and '.join(map(str, dtypes))}"
    try:
        common = functools.reduce(_common_dtype, dtypes)
    except RuntimeError as error:
        raise FieldError(f"{clash}, which have no common dtype; get them separately") from error
    data = allocate(sum(map(len, rows)) * common.itemsize)
    for row, converted in zip(rows, as_tensor(data, common).split([len(row) for row in rows])):
        converted.copy_(row)
        if not _is_unchanged(row, converted):
            raise FieldError(f"{clash}, and making them all {common} would change values; get them separately")
    return data, common


def _common_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """Torch promotes neither the wide unsigned types nor the 8-bit floats, so each first becomes one that it does."""

    def ordinary(dtype: torch.dtype) -> torch.dtype:
        if dtype in (torch.uint16, torch.uint32, torch.uint64):
            return torch.int32 if dtype is torch.uint16 else torch.int64
        return torch.float32 if "float8" in str(dtype) else dtype

    return torch.promote_types(ordinary(a), ordinary(b))


def _is_unchanged(row: torch.Tensor, converted: torch.Tensor) -> bool:
    """Floats only ever widen. An integer can be rounded, overflow to infinity, or wrap around."""
    if row.dtype is converted.dtype or row.is_floating_point() or row.is_complex() or row.dtype is torch.bool:
        return True
    real, limits = converted.real if converted.is_complex() else converted, torch.iinfo(row.dtype)
    # Out of range, the way back could saturate or wrap onto the very value that it started from.
    if real.is_floating_point():
        in_range = (real.double() >= float(limits.min)) & (real.double() < float(limits.max + 1))
    else:
        in_range = real >= limits.min
    return bool(in_range.all()) and torch.equal(real.to(row.dtype), row)


def _interleave(data: memoryview, outer: int, widths: Ints) -> memoryview:
    """Rows that are each an `outer` × width block of bytes, side by side."""
    source, joined = np.frombuffer(data, np.uint8), allocate(len(data))
    spans = zip((c.starts(widths) * outer).tolist(), widths.tolist())
    blocks = [source[at : at + outer * width].reshape(outer, width) for at, width in spans]
    np.concatenate(blocks, axis=1, out=np.frombuffer(joined, np.uint8).reshape(outer, -1))
    return joined


def _filler(field: str, dtype: torch.dtype, value: float) -> torch.Tensor:
    if dtype.is_floating_point or dtype.is_complex or value % 1 == 0:
        with contextlib.suppress(RuntimeError, OverflowError):
            return torch.full((1,), value, dtype=dtype, device="cpu")
    raise FieldError(f"padding_value {value!r} does not fit field {field!r}, which is {dtype}")


def _pad(field: str, data: memoryview, dtype: torch.dtype, shapes: Ints, value: float) -> torch.Tensor:
    filler = _filler(field, dtype, value)
    full, item = shapes.max(axis=0).tolist(), f"u{dtype.itemsize}" if dtype.itemsize <= 8 else "c16"
    padded = np.empty((len(shapes), *full), item)
    padded[...] = filler.view(torch.uint8).numpy().view(item)[0]
    target, counts = padded.reshape(-1).view(np.uint8).data, shapes.prod(axis=1)
    if c.uniform(shapes[:, 1:]):
        sizes, used = counts * dtype.itemsize, counts > 0
        to = np.arange(len(shapes)) * (len(target) // len(shapes))
        copy_ranges(target, to[used], data, c.starts(sizes)[used], sizes[used])
    else:
        source = np.frombuffer(data, item)
        for row, at, count, shape in zip(padded, c.starts(counts).tolist(), counts.tolist(), shapes.tolist()):
            row[tuple(map(slice, shape))] = source[at : at + count].reshape(shape)
    return as_tensor(target, dtype).view(padded.shape)
