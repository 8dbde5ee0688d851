"""What Parquet and safetensors exports record in their metadata, so that an import gives the same rows.

The names of the structs' fields are stored in files. Changing one needs a new `VERSION`.
"""

from typing import Literal

import msgspec

from tqctl.formats.chunks import RESERVED
from tqctl.formats.column_summary import STRUCTURE, ColumnSummary
from tqctl.formats.file_error import FileError
from transfer_queue.admin import DTYPE_SIZES, CellType

VERSION = 1
METADATA_KEY = "tqctl"

# Where a field's values don't tell the shape of each row, the shapes are stored under this prefix and its name.
SHAPES_PREFIX = RESERVED + "shape:"

# A format that lacks a complex dtype gets the real and the imaginary part in this dtype, on one more axis.
COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class FieldLayout(msgspec.Struct, omit_defaults=True):
    """How a field is written in a file. Its form is one of these:

    - "tensor": every row is a tensor of one `dtype` and `rank`.
    - "native": the rows are the format's own values, such as Parquet's strings and structs.
    - "json": every row is JSON text.
    - "packed": every row is the bytes that `packed_cells.pack` gives. The default dtype and rank describe those.
    """

    form: Literal["tensor", "native", "json", "packed"]
    dtype: str = "uint8"
    rank: int = 1
    nested_axis: int | None = None

    def __post_init__(self) -> None:
        axis = self.nested_axis or 0
        axis_exists = 0 <= axis < max(self.rank, 1)
        if self.dtype not in DTYPE_SIZES or not axis_exists:
            raise ValueError(f"no tensor has dtype {self.dtype!r} and ragged axis {self.nested_axis}")

    @classmethod
    def for_cells(cls, cell_types: set[CellType]) -> "FieldLayout":
        """Returns the tensor form if it can hold cells of all these types, and otherwise the packed form."""
        first = next(iter(cell_types))
        are_alike = all(other.dtype == first.dtype and other.rank == first.rank for other in cell_types)
        if first.dtype is None or not are_alike:
            return cls("packed")
        if any(other.nested_axis != first.nested_axis for other in cell_types):
            return cls("tensor", first.dtype, first.rank)
        return cls("tensor", first.dtype, first.rank, first.nested_axis)

    def summary(self) -> ColumnSummary:
        if self.form == "tensor":
            return ColumnSummary.of_tensors(self.dtype, self.rank)
        summary = ColumnSummary.of_plain(STRUCTURE)
        summary.is_mixed_export = self.form == "packed"
        return summary


class ExportManifest(msgspec.Struct):
    """An export keeps this as JSON in the file's metadata, under `METADATA_KEY`."""

    version: int
    rows: int
    fields: dict[str, FieldLayout]

    @classmethod
    def parse(cls, text: str | bytes) -> "ExportManifest":
        try:
            version = msgspec.json.decode(text, type=dict).get("version")
            if version != VERSION:
                raise FileError(f"it has tqctl's format {version!r}; this release reads {VERSION}", "Upgrade tqctl.")
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            cause = f"its metadata entry {METADATA_KEY!r} is not what an export writes: {error}"
            raise FileError(cause, "Save the file without that entry.") from error

    def as_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: msgspec.json.encode(self).decode()}
