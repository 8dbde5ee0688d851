"""Arrow arrays as plain Python values. Times, decimals and UUIDs become text, since as objects they need pickling."""

import re
import uuid
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_MICROSECONDS = re.compile(r"\.[0-9]{6}")

Timestamps = Callable[[Any], list[Any]]  # gives the values of an array of timestamps


def is_text(kind: Any) -> bool:
    """Whether the values of this type come as text."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.extension_name == "arrow.uuid" or is_text(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return is_text(kind.value_type)
    return _is_string(kind) or bool(pa.types.is_temporal(kind) or pa.types.is_decimal(kind))


def plain_values(array: Any, in_nanoseconds: Any = None) -> list[Any]:
    """A value for each item, None for a null.

    An INT96 timestamp fits none of Arrow's units: nanoseconds overflow in 2262, and microseconds drop digits. So a
    column that has some is read in both, and `array` is the one in microseconds.
    """
    if in_nanoseconds is None:
        return _values(array, _as_text)
    finer_arrays: list[Any] = []

    def collect(timestamps: Any) -> list[Any]:
        finer_arrays.append(timestamps)
        return [None] * len(timestamps)

    _values(in_nanoseconds, collect)
    return _values(array, lambda timestamps: _with_nanoseconds(timestamps, finer_arrays.pop(0)))


def decoded_size(array: Any) -> int:
    """About the bytes that the values take in Python, where each row has its own copy of what a dictionary shares."""
    kind = array.type
    if pa.types.is_primitive(kind):
        return 8 * len(array)
    if isinstance(kind, pa.BaseExtensionType):
        return decoded_size(array.storage)
    if pa.types.is_map(kind):
        return decoded_size(_map_entries(array))
    if isinstance(kind, LISTS):
        return decoded_size(array.flatten())
    if pa.types.is_struct(kind):
        return sum(map(decoded_size, array.flatten()))
    if pa.types.is_dictionary(kind) and (_is_string(kind.value_type) or pa.types.is_binary(kind.value_type)):
        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return int(pc.sum(lengths, min_count=0).as_py())
    return max(int(array.nbytes), 8 * len(array))


def has_dictionary(kind: Any) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return has_dictionary(kind.storage_type)
    return bool(pa.types.is_dictionary(kind)) or any(map(has_dictionary, _inner_types(kind)))


def _inner_types(kind: Any) -> Iterator[Any]:
    return (kind.field(number).type for number in range(kind.num_fields))


def _is_string(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _values(array: Any, timestamps: Timestamps) -> list[Any]:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _extension_values(array, timestamps)
    if pa.types.is_dictionary(kind):
        return _values(array.dictionary_decode(), timestamps)
    if pa.types.is_map(kind):
        return _lists(array, np.diff(array.offsets.to_numpy()).tolist(), _entries(array, timestamps))
    if isinstance(kind, LISTS):
        lengths = array.value_lengths().fill_null(0).to_pylist()
        return _lists(array, lengths, _values(array.flatten(), timestamps))
    if pa.types.is_struct(kind):
        return _dicts(array, timestamps)
    if pa.types.is_timestamp(kind):
        return timestamps(array)
    if pa.types.is_duration(kind):
        return [None if count is None else f"{count} {kind.unit}" for count in array.view(pa.int64()).to_pylist()]
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        return _as_text(array)
    if pa.types.is_float16(kind):  # older releases of pyarrow give these as numpy's
        array = array.cast(pa.float32())
    values: list[Any] = array.to_pylist()
    return values


def _extension_values(array: Any, timestamps: Timestamps) -> list[Any]:
    stored = _values(array.storage, timestamps)
    if array.type.extension_name == "arrow.uuid":
        return [None if value is None else str(uuid.UUID(bytes=value)) for value in stored]
    if array.type.extension_name == "arrow.bool8":
        return [None if value is None else bool(value) for value in stored]
    return stored


def _with_nulls(array: Any, values: list[Any]) -> list[Any]:
    if not array.null_count:
        return values
    return [value if is_valid else None for value, is_valid in zip(values, array.is_valid().to_pylist())]


def _lists(array: Any, lengths: list[int], items: list[Any]) -> list[Any]:
    remaining = iter(items)
    return _with_nulls(array, [list(islice(remaining, length)) for length in lengths])


def _map_entries(array: Any) -> Any:
    """The structs of a key and a value, for all of the maps."""
    return array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()]


def _entries(array: Any, timestamps: Timestamps) -> list[Any]:
    keys, values = _map_entries(array).flatten()
    pairs = zip(_values(keys, timestamps), _values(values, timestamps))
    return [{"key": key, "value": value} for key, value in pairs]


def _dicts(array: Any, timestamps: Timestamps) -> list[Any]:
    names = [field.name for field in array.type]
    if len(set(names)) < len(names):
        raise ValueError(f"a struct has two members named {max(names, key=names.count)!r}")
    members = [_values(member, timestamps) for member in array.flatten()]
    return _with_nulls(array, [dict(zip(names, values)) for values in zip(*members)])


def _as_text(array: Any) -> list[Any]:
    texts: list[Any] = array.cast(pa.string()).to_pylist()
    for text in texts:
        if text is not None and text.startswith("<"):  # Arrow writes "<value out of range: …>"
            raise ValueError(f"a {array.type} lies outside the calendar: {text}")
    return texts


def _with_nanoseconds(timestamps: Any, finer: Any) -> list[Any]:
    texts = _as_text(timestamps)
    if timestamps.type.unit == finer.type.unit:  # these are not INT96
        return texts
    microseconds = timestamps.view(pa.int64()).to_pylist()
    nanoseconds = finer.view(pa.int64()).to_pylist()
    for row, text in enumerate(texts):
        if text is not None:
            last_digits = (nanoseconds[row] - 1000 * microseconds[row]) % (1 << 64)  # undoes the overflow
            texts[row] = _MICROSECONDS.sub(rf"\g<0>{last_digits:03}", text)
    return texts
