"""What a BatchMeta says about one field."""

from collections.abc import Sequence
from typing import Any

# `dtype`, `shape` (of one row), `is_nested`, `is_non_tensor`, and `per_sample_shapes` where rows may differ.
FieldSchema = dict[str, Any]
ROW_SHAPES = "per_sample_shapes"


def describe_column(column: Any) -> FieldSchema:
    import torch

    if not isinstance(column, torch.Tensor):
        return {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": True}
    schema = {"dtype": column.dtype, "shape": None, "is_nested": column.is_nested, "is_non_tensor": False}
    if column.is_nested:
        from transfer_queue.codec.soundness import nested_rows

        return schema | {ROW_SHAPES: [tuple(row.shape) for row in nested_rows(column)]}
    return schema | {"shape": tuple(column.shape[1:]) or (1,)}


def row_shapes(schema: FieldSchema, size: int) -> list[Any]:
    return list(schema.get(ROW_SHAPES) or [schema.get("shape")] * size)


def schema_of_rows(schema: FieldSchema, rows: list[int]) -> FieldSchema:
    shapes = schema.get(ROW_SHAPES)
    return dict(schema) if shapes is None else schema | {ROW_SHAPES: [shapes[row] for row in rows]}


def joined_schema(parts: Sequence[tuple[FieldSchema, int]]) -> FieldSchema:
    """The schema of several runs of rows, each given with its size, one after the other."""
    schemas = [schema for schema, _ in parts]
    joined = dict(next((schema for schema in schemas if schema.get("dtype") is not None), schemas[0]))
    joined["is_non_tensor"] = any(schema.get("is_non_tensor") for schema in schemas)
    shapes = {None if schema.get("shape") is None else tuple(schema["shape"]) for schema in schemas}
    joined["is_nested"] = len(shapes - {None}) > 1 or any(schema.get("is_nested") for schema in schemas)
    if len(shapes) > 1 or any(schema.get(ROW_SHAPES) for schema in schemas):
        joined["shape"] = None
        joined[ROW_SHAPES] = [shape for schema, size in parts for shape in row_shapes(schema, size)]
    return joined
