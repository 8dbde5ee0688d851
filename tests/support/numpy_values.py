"""Values whose pickles differ between numpy 1 and numpy 2.

The checkpoints in fixtures/ named `checkpoint-v1-numpy1` and `checkpoint-v1-numpy2` were saved after `put_all()`, under
numpy 1.26.0 and 2.4.6.
"""

import numpy as np

import transfer_queue as tq

ALIGNED = np.dtype([("flag", "u1"), ("score", "f8")], align=True)
WORDS = ["a", "漢字"]


def values():
    cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    made = {
        "large": np.arange(600),
        "fortran": np.asfortranarray(cube),
        "permuted": cube.transpose(1, 0, 2),
        "stepped": cube[:, ::2],
        "no axes": np.array(2.5),
        "empty": np.zeros((0, 3), np.int8),
        "big-endian": np.arange(3, dtype=">i4"),
        "text": np.array(WORDS),
        "bytes": np.array([b"a", b"bc"]),
        "objects": np.array([1, "a", None, np.float32(2)], object),
        "dates": np.array(["2020-01-02", "NaT"], "datetime64[ns]"),
        "durations": np.array([1, 2], "timedelta64[s]"),
        "structured": np.array([(1, "a")], [("n", "i4"), ("name", "U3")]),
        "aligned": np.array([(1, 0.5)] * 300, ALIGNED),
        "records": np.array([(1, 0.5)], "i4,f4").view(np.recarray),
        "masked": np.ma.array([1, 2], mask=[False, True]),
        "aligned scalar": np.array([(1, 0.5)], ALIGNED)[0],
        "date": np.datetime64("2020-01-02"),
        "word": np.str_("a"),
        "dtype": np.dtype("f2"),
        "type": np.bool_,
    }
    for kind in np.bool_, np.uint8, np.int64, np.float16, np.float64, np.complex64:
        made[np.dtype(kind).name] = kind(1)
    return made


def put_all():
    """A row for each value, which holds it in a field and in its tag."""
    made = values()
    if hasattr(np.dtypes, "StringDType"):
        made["variable text"] = np.array(WORDS, np.dtypes.StringDType())
    for name, value in made.items():
        tq.kv_put(name, "p", {"x": {"value": value}}, {"value": value})
