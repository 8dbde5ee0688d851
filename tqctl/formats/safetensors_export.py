"""Exports safetensors files, with a tensor for each field.

If a field's rows all have one shape, they are stacked, as other programs expect. Otherwise they lie end to end, and a
second tensor has their shapes.
"""

from pathlib import Path

import numpy as np

from tqctl.formats.arrays import Bools, Bytes, Ints
from tqctl.formats.manifest import COMPLEX_PARTS, SHAPES_PREFIX, VERSION, ExportManifest, FieldLayout
from tqctl.formats.packed_cells import pack
from tqctl.formats.safetensors_file import PRESENT_PREFIX, WRITABLE_DTYPES, FileTensor, save_tensors
from tqctl.formats.spool import Spool
from transfer_queue.admin import Column


def write_safetensors(spool: Spool, path: Path) -> None:
    layouts = {name: FieldLayout.for_cells(types) for name, types in spool.cell_types.items()}
    fields = {}
    for number, (name, layout) in enumerate(layouts.items()):
        fields[name] = _GatheredField(name, layout, path.with_name(str(number)))
    for batch in spool:
        for name, column in batch.columns.items():
            fields[name].append(column)

    tensors: dict[str, FileTensor] = {}
    for field in fields.values():
        tensors.update(field.tensors())
    save_tensors(tensors, ExportManifest(VERSION, spool.rows, layouts).as_metadata(), path)


class _GatheredField:
    """Gathers one field from all the batches. Its bytes go to a scratch file, since a tensor is stored in one piece."""

    def __init__(self, name: str, layout: FieldLayout, scratch: Path) -> None:
        self._name = name
        self._layout = layout
        self._scratch = scratch
        scratch.touch()
        # These get an array for each batch. The empty ones give an export of no rows something to concatenate.
        self._shapes: list[Ints] = [np.zeros((0, layout.rank), np.int64)]
        self._present: list[Bools] = [np.zeros(0, bool)]

    def append(self, column: Column) -> None:
        shapes = np.zeros((len(column), self._layout.rank), np.int64)
        with self._scratch.open("ab") as file:
            if self._layout.form == "packed":
                packed = pack(column)
                file.writelines(packed)
                shapes[column.present, 0] = list(map(len, packed))
            elif column.present.any():
                file.write(column.data)
                shapes[:] = column.shapes
        self._shapes.append(shapes)
        self._present.append(column.present)

    def tensors(self) -> dict[str, FileTensor]:
        """Returns the field's tensor, and where they are needed, those that say which rows have it in which shape."""
        present = np.concatenate(self._present)
        shapes = np.concatenate(self._shapes)
        present_shapes = shapes[present]
        shapes_vary = (present_shapes != present_shapes[:1]).any()

        if shapes_vary:
            shape = [int(present_shapes.prod(axis=1).sum())]
        elif present.any():
            shape = [len(present_shapes), *present_shapes[0].tolist()]
        else:
            shape = [0] * (1 + self._layout.rank)

        tensors = {self._name: self._values(shape)}
        if not present.all():
            tensors[PRESENT_PREFIX + self._name] = FileTensor("bool", [len(present)], present.view(np.uint8))
        if shapes_vary:
            data = shapes.reshape(-1).view(np.uint8)
            tensors[SHAPES_PREFIX + self._name] = FileTensor("int64", list(shapes.shape), data)
        return tensors

    def _values(self, shape: list[int]) -> FileTensor:
        """Returns the values in a dtype that safetensors has. The manifest records the true one."""
        dtype = self._layout.dtype
        if dtype in WRITABLE_DTYPES:
            return FileTensor(dtype, shape, self._mapped_bytes())
        if dtype in COMPLEX_PARTS:
            return FileTensor(COMPLEX_PARTS[dtype], [*shape, 2], self._mapped_bytes())
        return FileTensor("uint8", shape, self._mapped_bytes())

    def _mapped_bytes(self) -> Bytes:
        if self._scratch.stat().st_size == 0:
            return np.zeros(0, np.uint8)  # An empty file can't be mapped.
        return np.memmap(self._scratch, np.uint8, "r")
