"""What a column holds in all the files of one put, and so which one type it gets."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from tqctl.formats.common import jagged_axis, list_shapes, tensors
from transfer_queue.codec.columns import Column, numpy_dtype
from transfer_queue.protocol.cells import Ints
from transfer_queue.protocol.limits import MAX_RANK

# The sorts of value that a cell can hold.
TEXT = "text"
NUMBER = "number"
BOOLEAN = "boolean"
STRUCTURE = "structure"  # a list, a dict or anything else

NOT_FINITE = {"NaN", "Infinity", "-Infinity"}  # as exports spell them
EXACT_IN_FLOAT64 = 1 << 53
_SORT_OF_TYPE: dict[type, str] = {str: TEXT, int: NUMBER, float: NUMBER, bool: BOOLEAN}
_DTYPE_OF_TYPE: dict[type, str] = {int: "int64", float: "float64", bool: "bool"}


@dataclass
class Contents:
    """A summary of a column's values. Those of several batches or files add up."""

    sorts: set[str] = field(default_factory=set)
    dtypes: set[str] = field(default_factory=set)  # of the numbers
    ranks: set[int] = field(default_factory=set)  # how many lists lie around a number
    depth: int = 0  # of the deepest list, even an empty one
    largest_integer: int = 0  # by magnitude; only text files tell it
    has_not_finite_text: bool = False
    is_regular: bool = True  # every value is a number, or a rectangular list of numbers
    is_mixed_export: bool = False  # an export recorded a type for each row, which the row keeps

    @classmethod
    def of_tensors(cls, dtype: str, rank: int) -> "Contents":
        if rank:
            sort = STRUCTURE
        elif dtype == "bool":
            sort = BOOLEAN
        else:
            sort = NUMBER
        return cls({sort}, {dtype}, {rank}, depth=rank)

    @classmethod
    def of_plain(cls, sort: str) -> "Contents":
        """For values that stay Python values, whatever they are."""
        return cls({sort}, is_regular=False)

    @classmethod
    def of_values(cls, values: list[Any]) -> "Contents":
        levels, leaves = _open_lists(values)
        leaf_types = set(map(type, leaves))
        contents = cls(depth=len(levels))
        contents.sorts = {_SORT_OF_TYPE.get(kind, STRUCTURE) for kind in set(map(type, values))}
        contents.dtypes = {_DTYPE_OF_TYPE[kind] for kind in leaf_types if kind in _DTYPE_OF_TYPE}
        if leaves:
            contents.ranks = {len(levels)}
        if not leaf_types <= _SORT_OF_TYPE.keys() or list_shapes(len(values), levels) is None:
            contents.is_regular = False
        elif str in leaf_types:
            contents.is_regular = all(leaf in NOT_FINITE for leaf in leaves if type(leaf) is str)
            contents.has_not_finite_text = contents.is_regular
        if int in leaf_types:
            integers = leaves
            if len(leaf_types) > 1:
                integers = [leaf for leaf in leaves if type(leaf) is int]
            contents.largest_integer = max(max(integers), ~min(integers))
        return contents

    def add(self, other: "Contents") -> None:
        self.sorts |= other.sorts
        self.dtypes |= other.dtypes
        self.ranks |= other.ranks
        self.depth = max(self.depth, other.depth)
        self.largest_integer = max(self.largest_integer, other.largest_integer)
        self.has_not_finite_text |= other.has_not_finite_text
        self.is_regular &= other.is_regular
        self.is_mixed_export |= other.is_mixed_export

    @property
    def dtype(self) -> str | None:
        """The dtype that holds every value exactly. With none, they are stored as plain Python values."""
        if not self.is_regular or self.ranks != {self.depth}:
            return None
        dtype = _common_dtype(self.dtypes)
        if dtype is None:
            return None
        if self.has_not_finite_text and not is_in_numpy(dtype):
            return None
        if "float" in dtype or "complex" in dtype:
            if self.largest_integer >= EXACT_IN_FLOAT64:
                return None
        elif self.has_not_finite_text or self.largest_integer >= 1 << 63:
            return None
        return dtype

    def describe(self) -> str:
        """The type, as a put reports it."""
        dtype = self.dtype
        if self.is_mixed_export:
            return "as exported"
        if dtype is not None:
            return "list of " * self.depth + dtype
        if self.sorts == {TEXT}:
            return "text"
        return "json"

    def column(self, values: list[Any]) -> Column:
        """Some of the values that were summed up, in the column's type."""
        dtype = self.dtype
        if dtype is None:
            return Column.objects(values)
        levels, leaves = _open_lists(values)
        unreached_levels = [np.zeros(0, np.int64)] * (self.depth - len(levels))  # below empty lists
        shapes = list_shapes(len(values), levels + unreached_levels)
        assert shapes is not None
        numbers = np.array(leaves, numpy_dtype(dtype))
        return tensors(numbers.view(np.uint8).data, dtype, shapes, jagged_axis(self.depth))


def add_up(tables: Iterable[dict[str, Contents]]) -> dict[str, Contents]:
    total: dict[str, Contents] = {}
    for table in tables:
        for name, contents in table.items():
            total.setdefault(name, Contents()).add(contents)
    return total


def is_in_numpy(dtype: str) -> bool:
    return numpy_dtype(dtype).name == dtype


def _common_dtype(dtypes: set[str]) -> str | None:
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if not dtypes or "bool" in dtypes:
        return None
    widened = {dtype.replace("bfloat16", "float32") for dtype in dtypes}
    if not all(map(is_in_numpy, widened)):
        return None
    common = np.result_type(*widened)
    if common.kind == "f" and not any("float" in dtype for dtype in dtypes):
        return None  # numpy would make floats of uint64 beside signed integers
    return str(common.name)


def _open_lists(values: list[Any]) -> tuple[list[Ints], list[Any]]:
    """The lengths of nested lists at each depth, and what is inside them."""
    levels: list[Ints] = []
    while set(map(type, values)) == {list} and len(levels) < MAX_RANK:
        levels.append(np.fromiter(map(len, values), np.int64))
        values = list(chain.from_iterable(values))
    return levels, values
