"""Any Parquet file that pyarrow reads loads with the same values, or is refused with its true cause."""

import datetime
import decimal
import random
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tqctl.formats import FileError, read
from tqctl.formats.chunks import BATCH_BYTES


@pytest.fixture
def save(tmp_path):
    def save(values, **options):
        pq.write_table(pa.table({"x": values}), tmp_path / "a.parquet", **options)
        return tmp_path / "a.parquet"

    return save


def loaded(path):
    values = []
    for batch in read([path]):
        if "x" in batch.columns:
            values += batch.columns["x"].joined().tolist()
        else:
            values += [None] * batch.size
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values]


@pytest.mark.parametrize(
    "values",
    [
        [[{"role": "user", "name": None}, {"role": "assistant", "name": None}]],
        [[1, None, 3], None, [4]],
        [[None, None], [], None],
        [[[1], None], [[2, 3]]],
        [{"a": None, "b": [{"c": None}, {"c": None}]}, None],
    ],
)
@pytest.mark.parametrize("write_statistics", [True, False])
def test_nulls_inside_values_load(save, values, write_statistics):
    assert loaded(save(values, write_statistics=write_statistics)) == values


def test_null_rows_leave_token_ids_as_tensors(save):
    (batch,) = read([save(pa.array([[1, 2], None, []], pa.list_(pa.int32())))])
    assert batch.columns["x"].dtype == "int32" and batch.columns["x"].present.tolist() == [True, False, True]


def random_type(rng, depth):
    """An Arrow type, and a function that makes one of its values, both as pyarrow takes it and as it should load."""
    day = datetime.date(2024, 2, 29)
    leaves = [
        (pa.null(), None, None),
        (pa.bool_(), True, True),
        (pa.int8(), -3, -3),
        (pa.uint64(), 2**64 - 1, 2**64 - 1),
        (pa.float32(), 0.5, 0.5),
        (pa.float16(), np.float16(1.5), 1.5),
        (pa.string(), "é", "é"),
        (pa.large_binary(), b"\xff", b"\xff"),
        (pa.binary(2), b"ab", b"ab"),
        (pa.dictionary(pa.int8(), pa.string()), "kind", "kind"),
        (pa.date32(), day, "2024-02-29"),
        (pa.timestamp("ms"), datetime.datetime(9999, 1, 2), "9999-01-02 00:00:00.000"),
        (pa.time64("us"), datetime.time(1, 2), "01:02:00.000000"),
        (pa.decimal128(5, 2), decimal.Decimal("1.10"), "1.10"),
    ]
    form = rng.choice(["leaf", "list", "large list", "struct", "map"]) if depth else "leaf"
    if form == "leaf":
        kind, given, expected = rng.choice(leaves)
        return kind, lambda: (given, expected)
    inner, make_inner = random_type(rng, depth - 1)
    other, make_other = random_type(rng, depth - 1)

    def items():
        return [or_null(rng, make_inner) for _ in range(rng.randrange(3))]

    def make_list():
        made = items()
        return [given for given, _ in made], [expected for _, expected in made]

    def make_struct():
        first = or_null(rng, make_inner)
        second = or_null(rng, make_other)
        return {"a": first[0], "b.c": second[0]}, {"a": first[1], "b.c": second[1]}

    def make_map():
        made = list(enumerate(items()))
        return [(key, item[0]) for key, item in made], [{"key": key, "value": item[1]} for key, item in made]

    return {
        "list": (pa.list_(inner), make_list),
        "large list": (pa.large_list(inner), make_list),
        "struct": (pa.struct({"a": inner, "b.c": other}), make_struct),
        "map": (pa.map_(pa.int32(), inner), make_map),
    }[form]


def or_null(rng, make):
    return (None, None) if rng.random() < 0.2 else make()


def test_random_nested_columns_load_with_the_same_values(save):
    for seed in range(300):
        rng = random.Random(seed)
        kind, make = random_type(rng, 3)
        rows = [or_null(rng, make) for _ in range(rng.choice([1, 5, 150]))]
        path = save(pa.array([given for given, _ in rows], kind), row_group_size=rng.choice([40, 1000]))
        assert loaded(path) == [expected for _, expected in rows], (seed, kind)


def test_extension_types_load_at_any_depth(save):
    identifier = uuid.UUID(int=7)
    identifiers = pa.array([identifier.bytes], pa.uuid())
    flags = pa.array([1], pa.int8()).cast(pa.bool8())
    assert loaded(save(identifiers)) == [str(identifier)]
    both = pa.StructArray.from_arrays([identifiers, flags], ["id", "flag"])
    assert loaded(save(both)) == [{"id": str(identifier), "flag": True}]


def test_a_duration_keeps_its_unit(save):
    assert loaded(save(pa.array([2000, None], pa.duration("ms")))) == ["2000 ms", None]


def test_int96_timestamps_keep_their_year_and_their_nanoseconds(save):
    late = [{"at": [datetime.datetime(9999, 12, 31, 1, 2, 3, 4), None, datetime.datetime(1, 1, 1)]}]
    assert loaded(save(late, use_deprecated_int96_timestamps=True)) == [
        {"at": ["9999-12-31 01:02:03.000004000", None, "0001-01-01 00:00:00.000000000"]}
    ]
    fine = pa.array([1, None, 999], pa.timestamp("ns"))
    assert loaded(save(fine, use_deprecated_int96_timestamps=True)) == fine.cast(pa.string()).to_pylist()


@pytest.mark.parametrize("claimed", [0, 2, 60])
def test_a_footer_with_a_wrong_total_loads_the_rows_of_its_row_groups(save, claimed):
    path = save(list(range(37)), row_group_size=20)
    total = bytes([0x16, 2 * 37])  # a Thrift field of 64 bits
    before, _, after = path.read_bytes().rpartition(total + b"\x19")
    path.write_bytes(before + bytes([0x16, 2 * claimed]) + b"\x19" + after)
    assert pq.read_metadata(path).num_rows == claimed
    steps = []
    assert sum(batch.size for batch in read([path], None, steps.append)) == 37
    assert sum(steps) == path.stat().st_size and min(steps) >= 0


def nested(depth):
    value = "x"
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([nested(40)], "nested more than 32 deep"),
        (pa.StructArray.from_arrays([[1], [2]], ["a", "a"]), "two members named 'a'"),
        (pa.array([b"\xff"]).view(pa.string()), "(?i)utf-?8"),
        (pa.array([2**62], pa.timestamp("ms")), "outside the calendar"),
    ],
)
def test_a_value_that_cannot_be_stored_is_refused_with_its_column_and_cause(save, values, cause):
    with pytest.raises(FileError, match=cause) as caught:
        loaded(save(values))
    assert "column 'x'" in str(caught.value) and "complete" not in caught.value.hint


PROMPT = "p" * 30_000


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: [PROMPT] * 1500, {}),
        (lambda: [[{"content": PROMPT}]] * 1500, {}),
        (lambda: pa.array([PROMPT] * 1500).dictionary_encode(), {}),
        (lambda: [PROMPT] * 1500, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        (lambda: [PROMPT * 30] * 50, {}),
        (lambda: [[]] * 50_000 + [np.zeros(50_000, np.int64)] * 100, {}),
    ],
    ids=["shared", "in a chat", "categorical", "shared prefix", "huge", "skewed"],
)
def test_batches_follow_the_decoded_size(save, make, options):
    values = make()
    batches = [(batch.size, batch.nbytes) for batch in read([save(values, **options)])]
    assert sum(rows for rows, _ in batches) == len(values)
    assert max(size for _, size in batches) < 1.5 * BATCH_BYTES
