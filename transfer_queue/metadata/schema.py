"""What a BatchMeta says about one field.

A field's schema is a plain dict, which users read. For a jagged column of two rows, it is:

    {"dtype": torch.int64, "shape": None, "is_nested": True, "is_non_tensor": False, "per_sample_shapes": [(3,), (5,)]}

Where all rows have one shape, `shape` is that of one row, and there is no `per_sample_shapes`.
"""

from collections.abc import Sequence
from typing import Any

FieldSchema = dict[str, Any]
ROW_SHAPES = "per_sample_shapes"


def describe_column(column: Any) -> FieldSchema:
    """Returns the schema of one column of a TensorDict."""
    import torch

    if not isinstance(column, torch.Tensor):
        return {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": True}
    schema: FieldSchema = {"dtype": column.dtype, "shape": None, "is_nested": column.is_nested, "is_non_tensor": False}
    if column.is_nested:
        from transfer_queue.codec.soundness import nested_rows

        schema[ROW_SHAPES] = [tuple(row.shape) for row in nested_rows(column)]
    else:
        schema["shape"] = tuple(column.shape[1:]) or (1,)
    return schema


def row_shapes(schema: FieldSchema, size: int) -> list[Any]:
    """Returns the shape of each of the `size` rows."""
    shapes = schema.get(ROW_SHAPES)
    if shapes:
        return list(shapes)
    return [schema.get("shape")] * size


def schema_of_rows(schema: FieldSchema, rows: list[int]) -> FieldSchema:
    """Returns a new schema for the rows at these positions."""
    selected = dict(schema)
    shapes = schema.get(ROW_SHAPES)
    if shapes is not None:
        selected[ROW_SHAPES] = [shapes[row] for row in rows]
    return selected


def joined_schema(schemas: Sequence[FieldSchema], sizes: Sequence[int]) -> FieldSchema:
    """Returns the schema of several runs of rows, one after the other, given each run's schema and size."""
    joined = dict(_first_with_a_dtype(schemas))
    shapes = set(map(_common_shape, schemas))
    known_shapes_differ = len(shapes - {None}) > 1
    joined["is_non_tensor"] = _any_has(schemas, "is_non_tensor")
    joined["is_nested"] = known_shapes_differ or _any_has(schemas, "is_nested")
    if len(shapes) > 1 or _any_has(schemas, ROW_SHAPES):
        joined["shape"] = None
        joined[ROW_SHAPES] = []
        for schema, size in zip(schemas, sizes):
            joined[ROW_SHAPES] += row_shapes(schema, size)
    return joined


def _first_with_a_dtype(schemas: Sequence[FieldSchema]) -> FieldSchema:
    """Returns the first of all if none has a dtype."""
    for schema in schemas:
        if schema.get("dtype") is not None:
            return schema
    return schemas[0]


def _common_shape(schema: FieldSchema) -> tuple[int, ...] | None:
    shape = schema.get("shape")
    if shape is None:
        return None
    return tuple(shape)


def _any_has(schemas: Sequence[FieldSchema], name: str) -> bool:
    return any(schema.get(name) for schema in schemas)
