import contextlib
import csv
import datetime
import decimal
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors
import safetensors.numpy

from tqctl.formats import FileError, json_rows, read, write
from tqctl.formats.chunks import BATCH_ROWS
from transfer_queue import Batch, Column
from transfer_queue.errors import TimedOut
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.reports import FieldStatus
from transfer_queue.protocol.values import Unopened

EXACT = [".parquet", ".safetensors"]
TEXT = [".jsonl", ".json", ".csv", ".tsv"]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def fields(path, key=None):
    return [row["fields"] for batch in read([path], key) for row in json_rows(batch)]


def dtypes(path):
    return {(name, column.dtype) for batch in read([path]) for name, column in batch.columns.items()}


def exact(batches):
    """Each row's key and tag, and each cell's kind, shape and bytes."""
    rows = []
    for batch in batches:
        columns = {name: column.joined() for name, column in batch.columns.items()}
        for row in range(batch.size):
            cells = {name: column.cells[row].tolist() for name, column in columns.items() if column.present[row]}
            for name, cell in cells.items():
                cells[name] = cell[c.KIND], c.shape_of(cell), bytes(columns[name].data[cell[0] : cell[0] + cell[1]])
            rows.append((batch.keys and batch.keys[row], repr(batch.tags[row] if batch.tags else {}), cells))
    return rows


def tensor(rng, dtype, shape):
    size = int(np.prod(shape)) * c.TYPES[c.CODES[dtype]][1]
    data = bytes(rng.randrange(2 if dtype == "bool" else 256) for _ in range(size))
    return Column.of_shape(memoryview(data), c.CODES[dtype], (1, *shape))


def sparse(rng, size, make):
    present = np.array([rng.random() < 0.7 for _ in range(size)])
    return (
        Column.concat([make() for _ in range(present.sum())]).spread(present) if present.any() else Column.absent(size)
    )


@pytest.mark.parametrize("suffix", EXACT)
def test_tensors_of_every_dtype_and_shape_come_back_bit_for_bit(tmp_path, suffix):
    rng, batches = random.Random(1), []
    for number, size in enumerate([5, 1, 0, 7]):
        columns = {}
        for dtype, _ in c.TYPES[c.PICKLE + 1 :]:
            columns[f"{dtype}/dense"] = Column.concat([tensor(rng, dtype, (2, 3))] * size or [Column.absent(0)])
            for rank in (0, 1, 2, 3):
                columns[f"{dtype}/{rank}"] = sparse(
                    rng, size, lambda d=dtype, r=rank: tensor(rng, d, [rng.randrange(4) for _ in range(r)])
                )
        columns["jagged"] = Column.ragged(np.arange(size * 4).reshape(-1, 2), np.full(size, 2))
        columns["deep"] = sparse(rng, size, lambda: tensor(rng, "int8", [1] * 60))
        keys = [f"00{number}{row}" for row in range(size)]
        batches.append(Batch(size, columns, keys, [{"step": row} if row else {} for row in range(size)]))
    assert write(batches, tmp_path / f"a{suffix}") == 13
    assert exact(read([tmp_path / f"a{suffix}"])) == exact(batches)


@pytest.mark.parametrize("suffix", EXACT)
def test_objects_and_batches_that_differ_come_back_equal(tmp_path, suffix):
    first = {
        "chat": [[{"role": "user", "content": "é"}], []],
        "ints": [1, 2],
        "numbers": [1, 2.0],
        "none": [None, "a"],
        "shapes": [{"a": 1}, {"b": {}}],
        "empty": [{}, {}],
        "odd": [{1: b"\xff"}, float("nan")],
        "large": [2**64 - 1, -1],
        "texts": ["a", b"a"],
        "changes": ["a", "b"],
        "": [[], []],
    }
    batches = [
        Batch(2, {name: Column.objects(values) for name, values in first.items()}, tags=[{1: "a"}, {"b": [1.5]}]),
        Batch(2, {"changes": Column.dense(np.ones((2, 2), np.float32)), "late": Column.objects([True, False])}),
        Batch(1, {"changes": Column.dense(np.ones(1, np.int8)), "ints": Column.objects([0.5])}),
        Batch(3, {}),
    ]
    write(batches, tmp_path / f"a{suffix}")
    assert exact(read([tmp_path / f"a{suffix}"])) == exact(batches)


@pytest.mark.parametrize("suffix", EXACT + TEXT)
def test_an_export_of_no_rows_imports_as_none(tmp_path, suffix):
    assert write([], tmp_path / f"a{suffix}") == 0
    assert fields(tmp_path / f"a{suffix}") == []


@pytest.mark.parametrize("suffix", [*EXACT, ".csv"])
def test_an_export_of_no_rows_has_the_columns(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    columns = {
        "ids": FieldStatus(1, 8, "int32", [None, 2], None, []),
        "z": FieldStatus(1, 8, "complex128", [], None, []),
        "chat": FieldStatus(1, 8, "object", None, None, []),
    }
    write([], path, fields=columns)
    if suffix == ".parquet":
        names = pq.read_table(path).column_names
    elif suffix == ".safetensors":
        names = safetensors.numpy.load_file(path)
    else:
        names = path.read_text("utf-8-sig").strip().split(",")
    assert set(names) >= {"_tq_key", *columns} and fields(path) == []


AWKWARD_TEXT = ["", " ", "a", "é\u2028", "3.10", "1e3", "007", "NA", "null", "NaN", "true", "[1", "[1]", "=1", "'=1"]
AWKWARD_TEXT += ['"', "a,b;c\t", "\r\n", "#REF!", "(1)", "Total", "[18446744073709551616]", '["\\ud800"]', "\ufeffa"]
AWKWARD_NUMBERS = [0, -1, 2**53 + 1, 2**64 - 1, 0.5, -0.0, 1e300, float("nan"), float("inf")]


def value_maker(rng, depth=3):
    """Makes values of one random structure, as the rows of a real column have, with nulls and strays among them."""
    form = rng.choice(["leaf", "leaf", "list", "dict"]) if depth else "leaf"
    leaves = rng.sample([None, True, b"\xff", *AWKWARD_TEXT, *AWKWARD_NUMBERS], rng.choice([1, 1, 2]))
    members = {name: value_maker(rng, depth - 1) for name in rng.sample(["a", "", "b.c", 1], 2) if form != "leaf"}
    stray_share = rng.choice([0, 0, 0.2])

    def make():
        if rng.random() < stray_share:
            return rng.choice([None, [], {}, 1, "a"])
        if form == "list":
            return [next(iter(members.values()))() for _ in range(rng.randrange(3))]
        if form == "dict":
            return {name: member() for name, member in members.items()}
        return rng.choice(leaves)

    return make


def cell_maker(rng):
    make_value = value_maker(rng)
    dtype = rng.choice(["bool", "uint64", "int32", "bfloat16", "float64", "complex64"])
    rank = rng.randrange(3)
    tensor_share = rng.choice([0, 0, 0, 0.5, 1])

    def make():
        if rng.random() < tensor_share:
            return tensor(rng, dtype, [rng.randrange(3) for _ in range(rank)])
        return Column.objects([make_value()])

    return make


def random_batches(rng):
    makers = {name: cell_maker(rng) for name in rng.sample(["x", "a.b", " y", "2024", "", "=z", "a,b"], 3)}
    make_tag = value_maker(rng)
    unused_keys = rng.sample(AWKWARD_TEXT[1:], 12)
    keyed_share = rng.choice([0, 0.5, 1])
    batches = []
    for size in rng.choices([1, 2, 4], k=rng.randrange(1, 4)):
        columns = {name: sparse(rng, size, make) for name, make in makers.items()}
        keys = [unused_keys.pop() if rng.random() < keyed_share else None for _ in range(size)]
        tags = [{"t": make_tag()} if rng.random() < 0.3 else {} for _ in range(size)]
        batches.append(Batch(size, columns, keys, tags))
    return batches


def without_nulls(row):
    """Text has one spelling for a field whose value is None and a field that is absent."""
    return row | {"fields": {name: value for name, value in row["fields"].items() if value is not None}}


@pytest.mark.parametrize("suffix", EXACT + TEXT)
def test_every_export_of_random_rows_loads_again(tmp_path, suffix):
    for seed in range(150):
        batches = random_batches(random.Random(seed))
        path = tmp_path / f"{seed}{suffix}"
        write(batches, path)
        again = list(read([path]))
        before = [without_nulls(row) for batch in batches for row in json_rows(batch)]
        after = [row for batch in again for row in json_rows(batch)]
        if suffix in EXACT:
            assert exact(again) == exact(batches), seed
        elif "json" in suffix:
            assert after == before, seed
        else:
            assert list(map(as_cells, after)) == list(map(as_cells, before)), seed


def as_cells(row):
    """CSV doesn't tell the text 12 from the number, nor empty text from none."""

    def read_as_json(value):
        with contextlib.suppress(TypeError, ValueError):
            return json.loads(value, parse_constant=str)
        return value

    return row | {"fields": {name: read_as_json(value) for name, value in row["fields"].items() if value != ""}}


def test_text_that_csv_cannot_hold_is_refused_when_it_is_exported(tmp_path):
    with pytest.raises(FileError, match="'x' holds a NUL"):
        write([Batch(1, {"x": Column.objects(["a\0"])})], tmp_path / "a.csv")


def sample():
    columns = {
        "ids": Column.ragged(np.arange(3), np.array([3, 0])),
        "reward": Column.dense(np.array([-0.5, -np.inf])),
        "chat": Column.objects([[{"role": "user"}], [{"role": "tool"}]]),
        "=text": Column.objects(['=1+1,\t"é"\r\nb', "'@x"]),
        "rare": Column.objects([" -x"]).spread(np.array([False, True])),
    }
    return Batch(2, columns, ["007", "+1"], [{"step": 1}, {}])


@pytest.mark.parametrize("suffix", TEXT)
def test_text_exports_import_again(tmp_path, suffix):
    write([sample()], tmp_path / f"a{suffix}")
    assert exact(read([tmp_path / f"a{suffix}"])) == exact([sample()])


@pytest.mark.parametrize("suffix", EXACT + TEXT)
def test_exports_of_the_first_release_load(suffix):
    path = Path(__file__).parents[1] / "fixtures" / "exports-v1" / f"sample{suffix}"
    assert exact(read([path])) == exact([sample()])


def test_ordinary_tools_read_exports(tmp_path):
    bfloat16 = Column.dense(np.array([[0x3FC0], [0x4000]], np.uint16), "bfloat16")
    for suffix in EXACT:
        write([Batch(2, {**sample().columns, "half": bfloat16}, ["a", "b"])], tmp_path / f"a{suffix}")
    row = pq.read_table(tmp_path / "a.parquet").to_pylist()[0]
    assert (row["_tq_key"], row["ids"], row["chat"], row["half"]) == ("a", [0, 1, 2], [{"role": "user"}], [1.5])
    with safetensors.safe_open(tmp_path / "a.safetensors", "numpy") as file:
        assert file.get_tensor("reward").tolist() == [-0.5, -np.inf]
        assert (file.get_slice("half").get_dtype(), file.get_slice("half").get_shape()) == ("BF16", [2, 1])


def test_exported_cells_are_not_formulas(tmp_path):
    write([sample()], tmp_path / "a.csv")
    with open(tmp_path / "a.csv", encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))] == ["-0.5"]


def test_an_export_does_not_overwrite_even_a_file_that_appears_meanwhile(tmp_path):
    path = tmp_path / "a.jsonl"

    def batches():
        path.write_text("mine")
        yield sample()

    for _ in range(2):
        with pytest.raises(FileError, match="exists"):
            write(batches(), path)
        assert path.read_text() == "mine"
    path.chmod(0o600)
    assert write([sample()], path, force=True) == len(fields(path)) == 2
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimedOut])
def test_a_failed_export_leaves_what_was_there(tmp_path, save, error):
    def batches():
        yield sample()
        raise error

    path = save("a.parquet", "old")
    with pytest.raises(error):
        write(batches(), path, force=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("suffix", EXACT + TEXT)
def test_pickles_are_refused_or_exported_as_plain_data(tmp_path, suffix):
    path, batch = tmp_path / f"a{suffix}", Batch(2, {"extra": Column.objects([{"a": (1, 2)}, np.arange(2)])})
    with pytest.raises(FileError, match="'extra' holds a pickled dict"):
        write([batch], path)
    with pytest.raises(FileError, match="a tag holds a pickled set"):
        write([Batch(1, {}, tags=[{"a": Unopened("set", 9)}])], path)
    with pytest.raises(FileError, match="'f' holds a builtin_function"):
        write([Batch(1, {"f": Column.objects([len])})], path, allow_pickle=True)
    assert not list(tmp_path.iterdir())
    write([batch], path, allow_pickle=True)
    assert fields(path) == [{"extra": {"a": [1, 2]}}, {"extra": [0, 1]}]


def test_json_rows_are_strict_json():
    columns = {"x": Column.objects([float("nan"), b"\xff", {1}]), "z": Column.dense(np.array([1j, 2, 3]))}
    rows = json.loads(json.dumps(json_rows(Batch(3, columns, ["a", None, None])), allow_nan=False))
    assert rows[0] == {"key": "a", "tag": {}, "fields": {"x": "NaN", "z": [0, 1]}}
    assert rows[1]["fields"]["x"] == {"base64": "/w=="}
    assert rows[2]["fields"]["x"].startswith("<pickled set, ")


def test_a_parquet_prompt_set_loads_without_pickles(save):
    table = {
        "id": ["007", "8"],
        "prompt": [[{"role": "user", "content": "hi"}], []],
        "info": [{"day": datetime.date(2024, 1, 2), "cost": decimal.Decimal("1.10")}, None],
        "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "kind": pa.array(["a", "a"]).dictionary_encode(),
        "ids": pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2)),
        "grid": [[[1, 2], [3, 4]], [[5], [6]]],
        "uneven": [[[1]], [[1], [2, 3]]],
        "log.probs": [[0.5], [None, 0.5]],
    }
    path = save("a.PARQUET", pa.table(table))
    first, second = fields(path, "id")
    assert next(read([path], "id")).keys == ["007", "8"]
    assert first["info"] == {"day": "2024-01-02", "cost": "1.10"} and first["map"] == [{"key": "a", "value": 1}]
    assert second == {name: table[name][1] for name in ("prompt", "grid", "uneven", "log.probs")} | {
        "ids": [3, 4],
        "map": [],
        "kind": "a",
    }
    assert {pair for pair in dtypes(path) if pair[1]} == {("ids", "int32"), ("grid", "int64")}


@pytest.mark.parametrize("group_rows", [7, 5000, 13_000])
def test_parquet_rows_keep_their_order_and_progress_adds_up(tmp_path, group_rows):
    path, steps = tmp_path / "a.parquet", []
    ids = pa.FixedSizeListArray.from_arrays(np.arange(13_000, dtype=np.int16).repeat(1000), 1000)
    pq.write_table(pa.table({"ids": ids}), path, row_group_size=group_rows)
    batches = list(read([path], None, steps.append))
    assert np.array_equal(np.concatenate([batch.columns["ids"].flat() for batch in batches]), ids.values)
    assert max(batch.size for batch in batches) < 2000
    assert sum(steps) == path.stat().st_size and min(steps) >= 0


def test_a_newer_format_is_refused(save):
    with pytest.raises(FileError, match="format 2"):
        fields(save("a.parquet", pa.table({"a": [1]}, metadata={"tqctl": '{"version": 2}'})))


def test_the_first_axis_of_safetensors_counts_rows(save):
    tensors = {"id": np.array([7, 8]), "x": np.eye(2, dtype=np.float16)}
    (batch,) = read([save("a.safetensors", safetensors.numpy.save(tensors))], "id")
    assert (batch.keys, batch.columns["x"].dtype, json_rows(batch)[1]["fields"]) == (
        ["7", "8"],
        "float16",
        {"x": [0, 1]},
    )
    with pytest.raises(FileError, match=r"has shape \[3\]"):
        fields(save("b.safetensors", safetensors.numpy.save(tensors | {"z": np.zeros(3, np.int8)})))


@pytest.mark.parametrize("suffix", EXACT)
def test_damaged_binary_files_give_only_file_errors(tmp_path, save, suffix):
    write([sample()], tmp_path / f"a{suffix}")
    whole, rng = (tmp_path / f"a{suffix}").read_bytes(), random.Random(2)
    with pytest.raises(FileError, match="can't be read"):
        fields(save(f"cut{suffix}", whole[:-9]))
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        try:
            fields(save(f"b{suffix}", damaged))
        except FileError as error:
            assert "\n" not in str(error)


def test_a_column_has_one_type_in_a_whole_file(save):
    early = {"reward": 1, "answer": 1, "grid": [], "big": 2**53 + 1, "huge": 1, "flag": True, "ids": [1]}
    late = {"reward": 0.5, "answer": "x", "grid": [[1]], "big": 0.5, "huge": 2**63, "flag": 2, "ids": []}
    path = save("a.jsonl", (json.dumps(early) + "\n") * BATCH_ROWS + json.dumps(late))
    assert dtypes(path) == {*(dict.fromkeys(early) | {"reward": "float64", "grid": "int64", "ids": "int64"}).items()}
    assert fields(path)[-2:] == [early, late]


def test_standard_input_is_json_lines(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'{"id": 1, "a": null}\r\n\n{"id": "x", "a": 2}')))
    (batch,) = read(["-"], "id")
    assert [(row["key"], row["fields"]) for row in json_rows(batch)] == [("1", {}), ("x", {"a": 2})]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.CSV", "\ufeffid,text,score\r\n007,é,0.5\r\n,,\r\n\r\n8,b,2\r\n"),
        ("a.csv", "id;text;score\n007;é;0,5\n8;b;2\n"),
        ("a.csv", "Scores of May\n\nid,text,score\n007,é,0.5\n8,b,2\n"),
        ("a.csv", "Scores, May;;\n;;\nid;text;score;\n007;é;0,5;\n8;b;2;\n"),
        ("a.csv", 'id, text, score\n007, "é", 0.5\n8, b, 2\n'),
        ("a.csv", "id,text,score\r007,é,0.5\r8,b,2"),
        ("a.tsv", "id\ttext\tscore\n007\té\t0.5\n8\tb\t2\n".encode("utf-16")),
        ("a.json", '\ufeff[{"id": "007", "text": "é", "score": 0.5},\r\n {"id": 8, "text": "b", "score": 2}]'),
        ("a.json", '{"id": "007", "text": "é", "score": 0.5}\n{"id": 8, "text": "b", "score": 2}\n'),
    ],
)
def test_files_as_people_save_them_load_like_clean_ones(save, name, content):
    clean = save("clean.csv", "id,text,score\n007,é,0.5\n8,b,2\n")
    assert fields(clean) == [{"id": "007", "text": "é", "score": 0.5}, {"id": "8", "text": "b", "score": 2}]
    assert exact(read([save(name, content)], "id")) == exact(read([clean], "id"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,a\n1,"x\ny"\n\n1,z\n', "line 5: the key '1' repeats that of .*a.csv, line 2"),
        ("a.csv", "id,a\n1,x\n ,y\n", "line 3: the key in 'id' is missing or empty"),
        ("a.csv", "key,a\n1,x\n", "no key column 'id'"),
        ("a.csv", "id,a\n1,x,y\n2,x,y\n3,x,y\n", "line 2: the row has 3 cells"),
        ("a.csv", "id,a,b\n1,x,y\n2,x\n", "line 3: the row has 2 cells"),
        ("a.csv", 'id,a\n1,"x\n2,y\n', "line 2: the quotes don't match"),
        ("a.csv", "id,a,a\n1,2,3\n", "line 1: two columns are named 'a'"),
        ("a.csv", "1,0.5\n2,0.5\n", "line 1: the header has the number"),
        ("a.csv", "id;a\n1;5\n2;1,234\n", "line 3: 1,234 in 'a' could be"),
        ("a.csv", 'id,a,b\n1,"1,2",1.234\n', "line 2: 1.234 in 'b' could be"),
        ("a.csv", "id;a\n1;1.234\n", "line 2: 1.234 in 'a' could be"),
        ("a.csv", "id,a\n1,2\n2,#DIV/0!\n", "line 3: 'a' holds the spreadsheet error"),
        ("a.csv", "id,a\n1,2\n2,(1.25)\n", r"line 3: \(1.25\) among the numbers in 'a' could be negative"),
        ("a.csv", "id;a\n1;1,25-\n2;2\n", "line 2: 1,25- among the numbers in 'a' could be negative"),
        ("a.csv", "id,a,b\n1,2,x\n2,0.5,y\nTotal,2.5,\n", "line 4: this row holds the total of 'a'"),
        ("a.csv", "id,a,b\n,kg,m\n1,2,3\n2,3,4\n", "line 2: this looks like a second line of the header"),
        ("a.csv", "Row,,Score\nid,a,b\nx,y,3\nz,y,4\n", "line 2: this looks like a second line of the header"),
        ("a.csv", "id,a\n1,2\nid,a\n2,3\n", "line 3: the header appears again"),
        ("a.csv", "id\nHello, world\nBye, now\n", "line 2: the row has 2 cells"),
        ("a.csv", "id,a\n1,é\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", "id,a\n1,x\0\n", "line 2: .* a NUL byte"),
        ("a.jsonl", '{"id": 1}\n\n{"id": 2\n', "line 3: invalid JSON"),
        ("a.jsonl", '{"id": 1}\n[1]\n', "line 2: a row must be an object"),
        ("a.jsonl", '{"id": 1, "id": 2}', "line 1: .*'id' twice"),
        ("a.jsonl", '{"id": 1.5}', "line 1: the key 1.5 is neither"),
        ("a.jsonl", '{"id": 1, "a": [18446744073709551616]}', "line 1: 'a' holds an integer beyond 64 bits"),
        pytest.param("a.jsonl", '{"a":' + "[" * 100_000, "line 1: invalid JSON", id="deep"),
        ("a.json", '[{"id": 1},\n{"id": 2}\n', "line 3: invalid JSON"),
        ("a.json", '{"id": [1, 2]}', "line 1: one object could be"),
        ("a.xlsx", "", "doesn't tell the format"),
    ],
)
def test_broken_and_ambiguous_files_are_refused_with_the_line_and_cause(save, name, content, message):
    with pytest.raises(FileError, match=message) as caught:
        fields(save(name, content), "id")
    assert name in str(caught.value) and caught.value.hint


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'a,b\n"1,500",−2.5\n', {"a": 1500, "b": -2.5}),
        ("a.csv", "a;b;c\n1.500;1 234,5;1,500\n", {"a": 1500, "b": 1234.5, "c": 1.5}),
        ("a.csv", 'a,b,c\n"1,2",007,123456789012345678901\n', {"a": "1,2", "b": "007", "c": "123456789012345678901"}),
        ("a.tsv", "my a\tmy b\n[1, 2, 3, 4]\tTRUE\n[5, 6, 7, 8]\tfalse\n", {"my a": [1, 2, 3, 4], "my b": True}),
        ("a.csv", "my a,my b\nw|x|y|z,1\nw|x|y|z,2\n", {"my a": "w|x|y|z", "my b": 1}),
        ("a.csv", "my a;my b\n[1,2,3];x\n[4,5,6];y\n", {"my a": [1, 2, 3], "my b": "x"}),
        ("a.csv", "a,b,c\n(1),(1),－１．５\n(2),x,2\n", {"a": "(1)", "b": "(1)", "c": -1.5}),
        ("a.csv", "a,b\nsome,4\ntotal,7\n", {"a": "some", "b": 4}),
        ("a.csv", "a,b\nx,pi\ny,2\nz,3\n", {"a": "x", "b": "pi"}),
        ("a.csv", "a,b,c,d\n3.10,1e3,3.10,1e+999\n18,2,3.9,1\n", {"a": "3.10", "b": "1e3", "c": "3.10", "d": "1e+999"}),
        ("a.csv", "a,b,c,d\n1.50,1e-05,2.0,1.0E10\n2.25,3,0.25,1\n", {"a": 1.5, "b": 1e-5, "c": 2.0, "d": 1e10}),
        ("a.csv", "a;b\n3,10;1,50\n18;2,25\n", {"a": "3,10", "b": 1.5}),
        ("a.csv", "a\n3.14159265358979323846\n2.5\n", {"a": "3.14159265358979323846"}),
        ("a.csv", "a,b,c\nNA,NA,'=x\n1,b,\n", {"b": "NA", "c": "'=x"}),
    ],
)
def test_delimited_cells_are_numbers_only_where_that_is_certain(save, name, content, expected):
    assert fields(save(name, content))[0] == expected


def test_keys_are_checked_across_files(save):
    keyed, keyless = save("a.jsonl", '{"_tq_key": "k"}'), save("b.jsonl", '{"a": 1}')
    for paths, message in [([keyed, keyed], "repeats"), ([keyed, keyless], "no key"), ([keyless, keyed], "has none")]:
        with pytest.raises(FileError, match=message):
            list(read(paths))


def test_only_the_libraries_of_the_format_are_imported(save):
    script = (
        "import sys, tqctl.formats as f; f.write(f.read([sys.argv[1]]), sys.argv[1] + '.safetensors');"
        "print([name for name in ('torch', 'ray', 'pyarrow', 'duckdb') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, save("a.jsonl", '{"a": [1]}')], text=True) == "[]\n"
