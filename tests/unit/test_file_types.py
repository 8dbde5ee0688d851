"""A column has one type in all the files of a put, and the user can choose it."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from tqctl.formats import FileError, json_rows, read


def save(folder, number, content):
    """A file with the column x: CSV from text, JSON Lines from bytes or a list, Parquet or safetensors from arrays."""
    if isinstance(content, str):
        path = folder / f"{number}.csv"
        path.write_text("id,x\n" + "".join(f"a,{cell}\n" for cell in content.split("|")))
    elif isinstance(content, bytes):
        path = folder / f"{number}.jsonl"
        path.write_bytes(b'{"x": ' + content + b"}")
    elif isinstance(content, list):
        path = folder / f"{number}.jsonl"
        path.write_text("".join(json.dumps({"x": value}) + "\n" for value in content))
    elif isinstance(content, np.ndarray):
        path = folder / f"{number}.safetensors"
        safetensors.numpy.save_file({"x": content}, path)
    else:
        path = folder / f"{number}.parquet"
        pq.write_table(pa.table({"x": content}), path)
    return path


def stored(batches):
    """The values as JSON, in which 1 and 1.0 differ, and the dtypes of their batches."""
    batches = list(batches)
    values = [row["fields"].get("x") for batch in batches for row in json_rows(batch)]
    return json.dumps(values), {batch.columns["x"].dtype for batch in batches if "x" in batch.columns}


@pytest.mark.parametrize(
    ("first", "second", "values", "dtype"),
    [
        ("4|7", "1/2|9", ["4", "7", "1/2", "9"], None),
        ("4", "0.5", [4.0, 0.5], "float64"),
        ("4", "true", ["4", "true"], None),
        ("1.50|2.25", "0.5", [1.5, 2.25, 0.5], "float64"),
        ("NA", "4", [None, 4], "int64"),
        ("NA|4", "word", ["NA", "4", "word"], None),
        ("4", pa.array(["word"]), ["4", "word"], None),
        ([1], [0.5], [1.0, 0.5], "float64"),
        ([1, 0.5], ["word"], [1, 0.5, "word"], None),
        ([[]], [[1]], [[], [1]], "int64"),
        ([[1]], [[[2]]], [[1], [[2]]], None),
        ([1], pa.array([0.5], pa.float32()), [1.0, 0.5], "float64"),
        (pa.array([[1], None], pa.list_(pa.int32())), pa.array([[2]]), [[1], None, [2]], "int64"),
        (pa.array([[1]]), pa.array([[2, None]]), [[1], [2, None]], None),
        (pa.array([[]]), pa.array([[2]], pa.list_(pa.int8())), [[], [2]], "int8"),
        (pa.array([None]), pa.array([2]), [None, 2], "int64"),
        (pa.array([1]), pa.array(["word"]), [1, "word"], None),
        (pa.array([-1]), pa.array([2**64 - 1], pa.uint64()), [-1, 2**64 - 1], None),
        (np.ones((1, 2), np.float16), pa.array([[0.5]], pa.list_(pa.float32())), [[1.0, 1.0], [0.5]], "float32"),
    ],
)
def test_a_column_has_one_type_across_files(tmp_path, first, second, values, dtype):
    paths = [save(tmp_path, 0, first), save(tmp_path, 1, second)]
    assert stored(read(paths)) == (json.dumps(values), {dtype})
    assert stored(read(paths[::-1]))[1] == {dtype}


def test_integers_are_not_rounded_to_suit_the_floats_of_another_file(tmp_path):
    paths = [save(tmp_path, 0, pa.array([2**53 + 1])), save(tmp_path, 1, pa.array([0.5]))]
    with pytest.raises(FileError, match="integers that a float can't hold"):
        list(read(paths))
    assert stored(read(paths, types={"x": "json"})) == (json.dumps([2**53 + 1, 0.5]), {None})


@pytest.mark.parametrize(
    ("content", "chosen", "values", "reported"),
    [
        ("1.50|NA|#REF!", "text", ["1.50", "NA", "#REF!"], "text"),
        ("007|1e3|NA|4.0", "int", [7, 1000, None, 4], "int64"),
        ('3.10|1e3|"1,000"|18', "float", [3.1, 1000.0, 1000.0, 18.0], "float64"),
        ("[1]|[]", "float", [[1.0], []], "list of float64"),
        ('[1]|2|"""a"""', "json", [[1], 2, "a"], "json"),
        (b"3.10", "text", ["3.10"], "text"),
        (b"123456789012345678901234567890", "text", ["123456789012345678901234567890"], "text"),
        ([{"a": 1}, True, "NaN"], "text", ['{"a": 1}', "true", "NaN"], "text"),
        (["12", 3, 4.0], "int", [12, 3, 4], "int64"),
        (pa.array([1, None]), "text", ["1", None], "text"),
        (pa.array(["0.5"]), "float", [0.5], "float64"),
        (pa.array(['{"a": [1]}']), "json", [{"a": [1]}], "json"),
        (np.ones((1, 2), np.float32), "int", [[1, 1]], "list of int64"),
    ],
)
def test_a_chosen_type_holds_in_every_format(tmp_path, content, chosen, values, reported):
    load = read([save(tmp_path, 0, content)], types={"x": chosen})
    assert stored(load)[0] == json.dumps(values)
    assert load.types["x"] == reported and not load.notes


@pytest.mark.parametrize(
    ("content", "chosen", "place"),
    [
        ("1|0.5", "int", "line 3"),
        ("1|1/2", "float", "line 3"),
        ("1|word", "json", "line 3"),
        ([1, 2**53 + 1], "float", "line 2"),
        (pa.array([1.0, float("nan")]), "int", "row 2"),
        (pa.array([b"a", b"\xff"]), "text", "row 2"),
    ],
)
def test_a_value_that_a_chosen_type_cannot_hold_is_refused(tmp_path, content, chosen, place):
    with pytest.raises(FileError, match=f"{place}: .* in 'x' can't be read as {chosen}"):
        list(read([save(tmp_path, 0, content)], types={"x": chosen}))
