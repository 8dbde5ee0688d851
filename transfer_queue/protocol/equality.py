"""Decides whether two of a user's values are the same, where `==` would give the wrong answer or raise.

The client uses this to find which tags have changed, and to compare the rows of a key that a put repeats.
"""

from typing import Any

IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})


def same_value(a: Any, b: Any) -> bool:
    """Equality that tells 1 from True, takes NaN for NaN, and looks into arrays, tensors and plain objects."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is complex:
        return same_value(a.real, b.real) and same_value(a.imag, b.imag)
    if type(a) in IMMUTABLE:
        return _same_scalar(a, b)
    return _same_contents(a, b)


def _same_scalar(a: Any, b: Any) -> bool:
    if a == b:
        return True
    return bool(a != a and b != b)  # only NaN differs from itself


def _same_contents(a: Any, b: Any) -> bool:
    """Compares two containers or other objects of one type."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same_value(item, b[key]) for key, item in a.items())
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    if _is_dense_array(a) and _is_dense_array(b):
        return _same_array(a, b)
    return _same_object(a, b)


def _is_dense_array(value: Any) -> bool:
    """True for numpy's arrays and scalars, and for tensors that are neither nested nor sparse."""
    if not (hasattr(value, "dtype") and hasattr(value, "tolist")):
        return False
    is_nested = getattr(value, "is_nested", False)
    is_sparse = "sparse" in str(getattr(value, "layout", ""))
    return not is_nested and not is_sparse


def _same_array(a: Any, b: Any) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    items = a.tolist()
    if type(items) is type(a):  # a long double, which Python has no type for
        return _same_scalar(a, b)
    return same_value(items, b.tolist())


def _same_object(a: Any, b: Any) -> bool:
    from transfer_queue.protocol import pickles  # imported late, because it loads numpy and cloudpickle

    # `==` is identity for most classes, and raises for a dataclass that holds an array.
    if pickles.dumps(a) == pickles.dumps(b):
        return True
    try:
        return (a == b) is True
    except (ValueError, RuntimeError):
        return False
