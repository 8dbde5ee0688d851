"""Turns Arrow arrays into plain Python values, for the Parquet columns that don't become tensors.

Times, decimals and UUIDs become text, because as Python objects they would need pickling.
"""

import re
import uuid
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tqctl.formats.arrow_types import is_list, is_string

NUMBER_BYTES = 8  # Estimates of decoded size count this much for each number.
_MICROSECOND_DIGITS = re.compile(r"\.[0-9]{6}")
_NANOSECONDS_PER_MICROSECOND = 1000
_INT64_VALUES = 1 << 64

# It returns the values of an array of timestamps.
_TimestampReader = Callable[[Any], list[Any]]


def plain_values(array: Any) -> list[Any]:
    """Returns a value for each item, and None for a null."""
    return _values(array, _as_text)


def plain_values_with_int96(in_microseconds: Any, in_nanoseconds: Any) -> list[Any]:
    """Does what `plain_values` does, for a column that has INT96 timestamps somewhere inside it.

    Such a timestamp fits none of Arrow's units: nanoseconds overflow in 2262, and microseconds drop digits. So the
    caller reads the column in both units, and each timestamp is put together from the two.
    """
    finer_arrays: list[Any] = []

    def collect(timestamps: Any) -> list[Any]:
        finer_arrays.append(timestamps)
        return [None] * len(timestamps)

    def combine(timestamps: Any) -> list[Any]:
        return _with_nanoseconds(timestamps, finer_arrays.pop(0))

    # Both walks meet the column's arrays of timestamps in the same order.
    _values(in_nanoseconds, collect)
    return _values(in_microseconds, combine)


def decoded_size(array: Any) -> int:
    """Estimates the bytes that the values take in Python, where each row has a copy of what a dictionary shares."""
    arrow_type = array.type
    if pa.types.is_primitive(arrow_type):
        return NUMBER_BYTES * len(array)
    if isinstance(arrow_type, pa.BaseExtensionType):
        return decoded_size(array.storage)
    if pa.types.is_map(arrow_type):
        return decoded_size(_map_entries(array))
    if is_list(arrow_type):
        return decoded_size(array.flatten())
    if pa.types.is_struct(arrow_type):
        return sum(map(decoded_size, array.flatten()))
    if _is_dictionary_of_strings(arrow_type):
        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return int(pc.sum(lengths, min_count=0).as_py())
    return max(int(array.nbytes), NUMBER_BYTES * len(array))


def _is_dictionary_of_strings(arrow_type: Any) -> bool:
    if not pa.types.is_dictionary(arrow_type):
        return False
    return is_string(arrow_type.value_type) or bool(pa.types.is_binary(arrow_type.value_type))


def _values(array: Any, read_timestamps: _TimestampReader) -> list[Any]:
    arrow_type = array.type
    if isinstance(arrow_type, pa.BaseExtensionType):
        return _extension_values(array, read_timestamps)
    if pa.types.is_dictionary(arrow_type):
        return _values(array.dictionary_decode(), read_timestamps)
    if pa.types.is_map(arrow_type):
        return _maps(array, read_timestamps)
    if is_list(arrow_type):
        lengths = array.value_lengths().fill_null(0).to_pylist()
        return _split_into_lists(array, lengths, _values(array.flatten(), read_timestamps))
    if pa.types.is_struct(arrow_type):
        return _dicts(array, read_timestamps)
    if pa.types.is_timestamp(arrow_type):
        return read_timestamps(array)
    return _scalars(array)


def _scalars(array: Any) -> list[Any]:
    arrow_type = array.type
    if pa.types.is_duration(arrow_type):
        counts = array.view(pa.int64()).to_pylist()
        return _with_nulls(array, [f"{count} {arrow_type.unit}" for count in counts])
    if pa.types.is_temporal(arrow_type) or pa.types.is_decimal(arrow_type):
        return _as_text(array)
    if pa.types.is_float16(arrow_type):
        array = array.cast(pa.float32())  # Older releases of pyarrow give a float16 as a numpy scalar.
    values: list[Any] = array.to_pylist()
    return values


def _extension_values(array: Any, read_timestamps: _TimestampReader) -> list[Any]:
    stored = _values(array.storage, read_timestamps)
    if array.type.extension_name == "arrow.uuid":
        return _converted(stored, _uuid_text)
    if array.type.extension_name == "arrow.bool8":
        return _converted(stored, bool)
    return stored


def _uuid_text(data: bytes) -> str:
    return str(uuid.UUID(bytes=data))


def _converted(values: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    """Converts the values that are not None, in place."""
    for index, value in enumerate(values):
        if value is not None:
            values[index] = convert(value)
    return values


def _with_nulls(array: Any, values: list[Any]) -> list[Any]:
    """Sets the values to None where the array has a null, in place."""
    if array.null_count:
        for index, is_null in enumerate(array.is_null().to_pylist()):
            if is_null:
                values[index] = None
    return values


def _split_into_lists(array: Any, lengths: list[int], items: list[Any]) -> list[Any]:
    remaining = iter(items)
    return _with_nulls(array, [list(islice(remaining, length)) for length in lengths])


def _map_entries(array: Any) -> Any:
    """Returns the entries of all the maps in one array. Each is a struct of a key and a value."""
    start = array.offsets[0].as_py()
    stop = array.offsets[-1].as_py()
    return array.values[start:stop]


def _maps(array: Any, read_timestamps: _TimestampReader) -> list[Any]:
    """Returns each map as a list of entries, since a map, unlike a dict, may repeat a key or have a list as one."""
    keys, values = _map_entries(array).flatten()
    pairs = zip(_values(keys, read_timestamps), _values(values, read_timestamps))
    entries = [{"key": key, "value": value} for key, value in pairs]
    lengths = np.diff(array.offsets.to_numpy()).tolist()
    return _split_into_lists(array, lengths, entries)


def _dicts(array: Any, read_timestamps: _TimestampReader) -> list[Any]:
    names = [field.name for field in array.type]
    if len(set(names)) < len(names):
        raise ValueError(f"a struct has two members named {max(names, key=names.count)!r}")
    members = [_values(member, read_timestamps) for member in array.flatten()]
    return _with_nulls(array, [dict(zip(names, values)) for values in zip(*members)])


def _as_text(array: Any) -> list[Any]:
    texts: list[Any] = array.cast(pa.string()).to_pylist()
    for text in texts:
        if text is not None and text.startswith("<"):  # Arrow writes "<value out of range: …>" rather than raise.
            raise ValueError(f"a {array.type} lies outside the calendar: {text}")
    return texts


def _with_nanoseconds(timestamps: Any, finer: Any) -> list[Any]:
    """Returns the timestamps as text, with the last three digits taken from the same ones in nanoseconds."""
    texts = _as_text(timestamps)
    is_int96 = timestamps.type.unit != finer.type.unit  # Any other timestamp has its own unit in both readings.
    if not is_int96:
        return texts
    microseconds = timestamps.view(pa.int64()).to_pylist()
    nanoseconds = finer.view(pa.int64()).to_pylist()
    for row, text in enumerate(texts):
        if text is not None:
            difference = nanoseconds[row] - _NANOSECONDS_PER_MICROSECOND * microseconds[row]
            last_digits = difference % _INT64_VALUES  # This undoes any overflow of the nanoseconds.
            texts[row] = _MICROSECOND_DIGITS.sub(rf"\g<0>{last_digits:03}", text)
    return texts
