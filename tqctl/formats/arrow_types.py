"""Answers questions about Arrow's types, and says which type stands for each layout, for Parquet in both directions."""

from typing import Any

import numpy as np
import pyarrow as pa

from tqctl.formats.manifest import COMPLEX_PARTS, FieldLayout
from transfer_queue.admin import numpy_dtype

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def is_list(arrow_type: Any) -> bool:
    # pyarrow's type for maps is a subclass of its type for lists.
    return isinstance(arrow_type, _LIST_TYPES) and not pa.types.is_map(arrow_type)


def is_string(arrow_type: Any) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(arrow_type: Any) -> bool:
    return arrow_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_number(arrow_type: Any) -> bool:
    return bool(pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or pa.types.is_boolean(arrow_type))


def loads_as_text(arrow_type: Any) -> bool:
    """Whether `arrow_values.plain_values` gives the values of this type as text."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return arrow_type.extension_name == "arrow.uuid" or loads_as_text(arrow_type.storage_type)
    if pa.types.is_dictionary(arrow_type):
        return loads_as_text(arrow_type.value_type)
    return bool(is_string(arrow_type) or pa.types.is_temporal(arrow_type) or pa.types.is_decimal(arrow_type))


def has_dictionary(arrow_type: Any) -> bool:
    """Whether this type, or any type inside it, stores its values as indices into a dictionary."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return has_dictionary(arrow_type.storage_type)
    if pa.types.is_dictionary(arrow_type):
        return True
    return any(has_dictionary(arrow_type.field(number).type) for number in range(arrow_type.num_fields))


def inside_lists(arrow_type: Any) -> tuple[Any, int]:
    """Returns the type inside any lists, and their depth. For `list<list<int32>>`, those are int32 and 2."""
    depth = 0
    while is_list(arrow_type):
        arrow_type = arrow_type.value_type
        depth += 1
    return arrow_type, depth


def dtype_in_parquet(dtype: str) -> np.dtype[Any]:
    """Returns the dtype in which an export writes these numbers. Parquet has no bfloat16 and no complex numbers."""
    if dtype == "bfloat16":
        return np.dtype(np.float32)
    return numpy_dtype(COMPLEX_PARTS.get(dtype, dtype))


def type_of_layout(layout: FieldLayout) -> Any:
    """Returns the type in which an export writes a field. It is not for the native form, whose values decide that."""
    if layout.form == "json":
        return pa.large_string()
    if layout.form == "packed":
        return pa.large_binary()
    depth = layout.rank
    if layout.dtype in COMPLEX_PARTS:
        depth += 1
    arrow_type = pa.from_numpy_dtype(dtype_in_parquet(layout.dtype))
    for _ in range(depth):
        arrow_type = pa.large_list(arrow_type)
    return arrow_type
