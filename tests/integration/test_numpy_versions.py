"""Stored values load under any numpy. Run this under numpy 1 and under numpy 2 to try both directions."""

from pathlib import Path

import numpy as np
import pytest
from support import numpy_values

import transfer_queue as tq

FIXTURES = Path(__file__).parents[1] / "fixtures"

pytestmark = pytest.mark.filterwarnings("error:.*numpy")


def stored(name):
    """The row's value as its field holds it, and as its tag does."""
    (cell,) = tq.kv_batch_get(name, "p").get("x").tolist()
    return cell["value"], tq.kv_list("p")["p"][name]["value"]


def assert_all_are_stored():
    for name, wanted in numpy_values.values().items():
        for got in stored(name):
            assert type(got) is type(wanted), name
            if isinstance(wanted, np.ndarray):
                assert got.dtype == wanted.dtype, name
                assert got.shape == wanted.shape, name
                assert got.tolist() == wanted.tolist(), name
                assert got.flags.f_contiguous == wanted.flags.f_contiguous, name
                assert got.flags.writeable, name
            else:
                assert got == wanted, name


def test_arrays_and_scalars_keep_their_values_in_objects_and_tags(store):
    numpy_values.put_all()
    assert_all_are_stored()


@pytest.mark.parametrize("writer", ["numpy1", "numpy2"])
def test_a_checkpoint_loads_whichever_numpy_wrote_it(start_store, writer):
    start_store()
    tq.load_checkpoint(FIXTURES / f"checkpoint-v1-{writer}")
    assert_all_are_stored()
    if writer == "numpy2":
        assert [got.tolist() for got in stored("variable text")] == [numpy_values.WORDS] * 2


def test_a_large_array_in_an_object_is_read_where_it_lies(store):
    blob = bytes(range(256)) * 1000
    tq.kv_put("a", "p", {"x": {"array": np.arange(100_000), "blob": blob}})
    (cell,) = tq.kv_batch_get("a", "p").get("x").tolist()
    assert cell["blob"] == blob
    assert cell["array"].tolist() == list(range(100_000))
    # An array that had been inside the pickle would lie in a bytearray of just its own size.
    assert len(buffer_under(cell["array"])) > cell["array"].nbytes + len(blob)


def buffer_under(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return memoryview(memoryview(array).obj).cast("B")
