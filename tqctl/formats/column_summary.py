"""Sums up what a column holds in all the files of one put, and from that chooses the column's one type."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from tqctl.formats.arrays import EXACT_IN_FLOAT64, INT64_LIMIT, Ints, list_shapes, nested_axis_of_lists
from transfer_queue.admin import MAX_RANK, Column, numpy_dtype, tensor_column

# These are the sorts of value that a cell can hold.
TEXT = "text"
NUMBER = "number"
BOOLEAN = "boolean"
STRUCTURE = "structure"  # A list, a dict or anything else.

NOT_FINITE = {"NaN", "Infinity", "-Infinity"}  # An export to a text format writes such floats as this text.
_SORT_OF_TYPE: dict[type, str] = {str: TEXT, int: NUMBER, float: NUMBER, bool: BOOLEAN}
_DTYPE_OF_TYPE: dict[type, str] = {int: "int64", float: "float64", bool: "bool"}


@dataclass
class ColumnSummary:
    """What is known of a column's values. The summaries of several batches or files add up.

    A leaf is what lies inside all of a value's lists: `[[1, 2]]` has the leaves 1 and 2, and `3` is its own leaf.
    """

    sorts: set[str] = field(default_factory=set)  # It is empty if the column has no values.
    dtypes: set[str] = field(default_factory=set)  # The dtypes of the leaves that are numbers.
    ranks: set[int] = field(default_factory=set)  # How many lists lie around a leaf.
    depth: int = 0  # The depth of the deepest list, even an empty one.
    largest_integer: int = 0  # By magnitude. It stays 0 where a file declares its dtype.
    has_not_finite_text: bool = False  # Some leaf is one of `NOT_FINITE`.
    is_regular: bool = True  # Every value is a number, or a rectangular list of numbers.
    is_mixed_export: bool = False  # An export recorded a type for each row, which the row keeps.

    @classmethod
    def of_tensors(cls, dtype: str, rank: int) -> "ColumnSummary":
        if rank > 0:
            sort = STRUCTURE
        elif dtype == "bool":
            sort = BOOLEAN
        else:
            sort = NUMBER
        return cls(sorts={sort}, dtypes={dtype}, ranks={rank}, depth=rank)

    @classmethod
    def of_plain(cls, sort: str) -> "ColumnSummary":
        """Describes values that never become tensors."""
        return cls(sorts={sort}, is_regular=False)

    @classmethod
    def of_values(cls, values: list[Any]) -> "ColumnSummary":
        levels, leaves = _open_lists(values)
        value_types = set(map(type, values))
        leaf_types = set(map(type, leaves))

        summary = cls(depth=len(levels))
        summary.sorts = {_SORT_OF_TYPE.get(kind, STRUCTURE) for kind in value_types}
        summary.dtypes = {_DTYPE_OF_TYPE[kind] for kind in leaf_types & _DTYPE_OF_TYPE.keys()}
        if leaves:
            summary.ranks = {len(levels)}
        if int in leaf_types:
            summary.largest_integer = _largest_integer(leaves, leaf_types)

        leaves_are_scalars = leaf_types <= _SORT_OF_TYPE.keys()
        if not leaves_are_scalars or list_shapes(len(values), levels) is None:
            summary.is_regular = False
        elif str in leaf_types:
            texts_are_floats = all(leaf in NOT_FINITE for leaf in leaves if type(leaf) is str)
            summary.is_regular = texts_are_floats
            summary.has_not_finite_text = texts_are_floats
        return summary

    def add(self, other: "ColumnSummary") -> None:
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
        """The dtype that holds every value exactly. If there is none, they are stored as plain Python values."""
        if not self.is_regular or self.ranks != {self.depth}:
            return None
        dtype = _common_dtype(self.dtypes)
        if dtype is None or not self._fits_in(dtype):
            return None
        return dtype

    def _fits_in(self, dtype: str) -> bool:
        """Whether this dtype holds the largest integer exactly, and text such as "NaN" if there is some."""
        is_floating = "float" in dtype or "complex" in dtype
        if self.has_not_finite_text and not (is_floating and _is_in_numpy(dtype)):
            return False
        if is_floating:
            return self.largest_integer < EXACT_IN_FLOAT64
        return self.largest_integer < INT64_LIMIT

    def describe(self) -> str:
        """Names the column's type as `tqctl put` reports it: for example, "list of int64"."""
        dtype = self.dtype
        if self.is_mixed_export:
            return "as exported"
        if dtype is not None:
            return "list of " * self.depth + dtype
        if self.sorts == {TEXT}:
            return "text"
        return "json"

    def build_column(self, values: list[Any]) -> Column:
        """Returns a column of this type, made from some of the values that were summed up."""
        dtype = self.dtype
        if dtype is None:
            return Column.objects(values)
        levels, leaves = _open_lists(values)
        # If these values are all empty lists, they don't reach the column's full depth.
        while len(levels) < self.depth:
            levels.append(np.zeros(0, np.int64))
        shapes = list_shapes(len(values), levels)
        assert shapes is not None
        numbers = np.array(leaves, numpy_dtype(dtype))
        return tensor_column(numbers.view(np.uint8).data, dtype, shapes, nested_axis_of_lists(self.depth))


Summaries = dict[str, ColumnSummary]  # By the name of the column.


def add_up(files: Iterable[Summaries]) -> Summaries:
    total: Summaries = {}
    for summaries in files:
        for name, summary in summaries.items():
            total.setdefault(name, ColumnSummary()).add(summary)
    return total


def _largest_integer(leaves: list[Any], leaf_types: set[type]) -> int:
    integers: list[int] = leaves
    if leaf_types != {int}:
        integers = [leaf for leaf in leaves if type(leaf) is int]
    # An int64 reaches one further below zero than above it.
    return max(max(integers), -min(integers) - 1)


def _is_in_numpy(dtype: str) -> bool:
    return numpy_dtype(dtype).name == dtype


def _common_dtype(dtypes: set[str]) -> str | None:
    """Returns the dtype to which all of these widen, if there is one. Booleans never become numbers."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if not dtypes or "bool" in dtypes:
        return None
    widened = {dtype.replace("bfloat16", "float32") for dtype in dtypes}
    if not all(map(_is_in_numpy, widened)):
        return None
    common = np.result_type(*widened)
    has_floats = any("float" in dtype for dtype in dtypes)
    if common.kind == "f" and not has_floats:
        return None  # numpy would make floats of uint64 beside signed integers, which loses digits.
    return str(common.name)


def _open_lists(values: list[Any]) -> tuple[list[Ints], list[Any]]:
    """Returns the lengths of the lists at each depth, and the leaves. It stops where some item is not a list."""
    levels: list[Ints] = []
    while set(map(type, values)) == {list} and len(levels) < MAX_RANK:
        levels.append(np.fromiter(map(len, values), np.int64))
        values = list(chain.from_iterable(values))
    return levels, values
