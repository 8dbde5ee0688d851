"""put, get, clear and checkpoint."""

import fractions
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support.shell import Terminal, error, result, tqctl, words
from tensordict import NonTensorStack, TensorDict

import transfer_queue as tq


def keys_of(partition):
    return [row["key"] for row in result("get", partition)["rows"]]


def test_standard_input_becomes_rows_that_a_program_reads(store):
    lines = '{"id": "007", "ids": [1, 2], "text": "é"}\n{"id": "8", "ids": [3], "text": "b"}\n'
    assert result("put", "p", "-", "--key-column", "id", stdin=lines)["rows"] == 2
    assert [row.tolist() for row in tq.kv_batch_get(["007", "8"], "p")["ids"]] == [[1, 2], [3]]
    assert result("get", "p", "--key", "007") == {
        "rows": [{"key": "007", "tag": {}, "fields": {"ids": [1, 2], "text": "é"}}]
    }
    assert result("get", "p", "--field", "ids", "--limit", 1)["rows"][0]["fields"] == {"ids": [1, 2]}


@pytest.mark.parametrize("title", ["", "Scores\r\n\r\n", "Scores, by day\r\n"])
def test_a_spreadsheet_with_a_decimal_comma_in_every_row_loads(store, title):
    Path("sheet.CSV").write_bytes(f"\ufeff{title}id;score;note\r\n007;1,5;ok\r\n008;2,25;\r\n".encode())
    tqctl("put", "p", "sheet.CSV")
    rows = [row["fields"] for row in result("get", "p")["rows"]]
    assert rows == [{"id": "007", "score": 1.5, "note": "ok"}, {"id": "008", "score": 2.25}]


def test_a_title_that_could_be_the_header_is_refused(store):
    Path("sheet.csv").write_text("Scores, by day\n\nid,score\na,1.5\n")
    assert "line 1: either this or line 3" in error("put", "p", "sheet.csv", code=1)


def test_a_bad_file_after_a_good_one_stores_nothing(store):
    Path("good.csv").write_text("id,x\na,1\n")
    Path("bad.csv").write_text("id,x\nb,1\na,2\n")
    assert "bad.csv, line 3" in error("put", "p", "good.csv", "bad.csv", "--key-column", "id", code=1)
    assert store.admin.partitions() == []


def test_synthetic_rows_are_groups_and_a_second_load_adds_to_them(store):
    first = result("put", "p", "--synthetic", 20)
    assert first == {"partition": "p", "rows": 20, "bytes": store.admin.partition("p").bytes}
    tqctl("put", "p", "--synthetic", 20)
    rows = result("get", "p")["rows"]
    assert len({row["key"] for row in rows}) == 40 and len({row["tag"]["uid"] for row in rows}) == 6
    assert rows[0]["fields"]["prompts"] == rows[7]["fields"]["prompts"] != rows[8]["fields"]["prompts"]
    assert all(len(row["fields"]["responses"]) == len(row["fields"]["old_log_probs"]) for row in rows)
    glance = tqctl("get", "p")
    assert "10 of 40 rows" in glance.stderr and rows[9]["key"] in glance.stdout and rows[10]["key"] not in glance.stdout


@pytest.mark.parametrize("extension", ["parquet", "safetensors"])
def test_export_then_import_gives_equal_rows(store, extension):
    torch.manual_seed(0)
    keys, dtypes = (
        ["007", "b", "c"],
        [torch.bool, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64],
    )
    fields = {str(dtype): (torch.rand(3, 2, 4) * 9).to(dtype) for dtype in dtypes}
    fields["jagged"] = torch.nested.nested_tensor([torch.arange(n) for n in (3, 0, 5)], layout=torch.jagged)
    fields["scalar"] = torch.tensor([0.5, float("inf"), -0.0])
    fields["chat"] = NonTensorStack(*({"role": "user", "content": key} for key in keys))
    tq.kv_batch_put(keys, "from", TensorDict(fields, batch_size=[3]), tags=[{"v": 1}, {}, {"v": "x"}])
    tq.kv_put("b", "from", {"late": torch.ones(2, dtype=torch.int16)})

    assert result("get", "from", "--out", f"rows.{extension}")["rows"] == 3
    tqctl("put", "to", f"rows.{extension}")

    assert result("get", "to") == result("get", "from")
    assert store.admin.partition("to").fields == store.admin.partition("from").fields
    copy = tq.kv_batch_get(keys, "to", list(fields))
    for name in set(fields) - {"chat"}:
        assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(copy[name].unbind(), fields[name].unbind()))


@pytest.mark.parametrize("extension", ["parquet", "jsonl"])
def test_an_export_in_which_only_some_rows_have_keys_loads_again(store, client, extension):
    client.put(TensorDict({"x": torch.arange(2)}, batch_size=[2]), partition_id="from")
    tq.kv_put("a", "from", {"x": torch.tensor(7)})
    tqctl("get", "from", "--out", f"rows.{extension}")
    tqctl("put", "to", f"rows.{extension}")
    assert keys_of("to") == [None, None, "a"] and result("get", "to") == result("get", "from")


def test_a_task_consumes_only_what_was_written(store):
    tqctl("put", "p", "--synthetic", 10)
    everything = result("get", "p")["rows"]
    Path("rows.jsonl").write_text("mine")
    assert "exists" in error("get", "p", "--task", "t", "--out", "rows.jsonl", code=1)
    assert Path("rows.jsonl").read_text() == "mine" and store.admin.partition("p").tasks["t"].consumed == 0

    tqctl("get", "p", "--task", "t", "--limit", 4, "--out", "rows.jsonl", "--force")
    written = list(map(json.loads, Path("rows.jsonl").read_text().splitlines()))
    assert [row["responses"] for row in written] == [row["fields"]["responses"] for row in everything[:4]]
    assert result("get", "p", "--task", "t")["rows"] == everything[4:]
    assert result("get", "p", "--task", "t")["rows"] == []


def test_a_put_reports_each_columns_type_and_type_sets_it(store):
    Path("a.csv").write_text("id,answer,price,ids\na,3.10,1.50,[1]\nb,1e3,2.25,[]\nc,18,3.00,[2]\n")
    done = tqctl("put", "p", "a.csv", "--key-column", "id")
    assert "answer text price float64 ids list of int64" in words(done.stdout)
    assert "--type answer=float" in done.stderr and "1.50 in 'price' is the number 1.5" in done.stderr
    assert [row["fields"]["answer"] for row in result("get", "p")["rows"]] == ["3.10", "1e3", "18"]

    stored = result("put", "q", "a.csv", "--type", "answer=float", "--type", "price=text")
    assert stored["columns"] == {"id": "text", "answer": "float64", "price": "text", "ids": "list of int64"}
    assert result("get", "q")["rows"][0]["fields"] == {"id": "a", "answer": 3.1, "price": "1.50", "ids": [1]}

    assert "line 2" in error("put", "r", "a.csv", "--type", "answer=int", code=1)
    for wrong in ("answer", "answer=str", "anwser=text"):
        assert "--type" in error("put", "r", "a.csv", "--type", wrong, code=2)


def test_a_forgotten_partition_is_refused(store):
    Path("shards").mkdir()
    for name in ("shards/0.jsonl", "shards/README", "1.jsonl", "train"):
        Path(name).write_text('{"x": 1}')
    for arguments in (["shards/0.jsonl", "1.jsonl"], ["shards/README", "1.jsonl"], ["1.jsonl"], ["-"]):
        assert "the partition is missing" in error("put", *arguments, code=2)
    assert store.admin.partitions() == []
    assert result("put", "train", "1.jsonl")["rows"] == 1


def test_a_task_that_finds_nothing_says_why_and_its_export_has_the_columns(store):
    tq.kv_put("a", "p", {"ids": torch.ones(3, dtype=torch.int32), "text": "x"})
    tq.kv_put("b", "p", {"reward": torch.tensor(0.5)})
    reason = tqctl("get", "p", "--task", "t", "--out", "none.parquet").stderr
    assert "Nothing was ready for 't'" in reason and "'reward' is missing from 1" in reason
    schema = pq.read_schema("none.parquet")
    assert schema.names == ["_tq_key", "ids", "text", "reward"]
    assert (schema.field("ids").type.value_type, schema.field("reward").type) == (pa.int32(), pa.float32())
    assert result("put", "q", "none.parquet")["rows"] == 0

    tqctl("get", "p", "--field", "reward", "--limit", 0, "--out", "none.csv")
    assert Path("none.csv").read_text("utf-8-sig").split() == ["_tq_key,_tq_tag,reward"]

    tqctl("get", "p", "--task", "t", "--field", "reward")
    assert "already consumed 1" in tqctl("get", "p", "--task", "t", "--field", "reward").stderr


def test_a_table_shows_every_row_that_it_consumes(store):
    keys = [f"row-{number:02}" for number in range(25)]
    tq.kv_batch_put(keys, "p", TensorDict({"x": torch.ones(25)}, batch_size=[25]))
    shown = tqctl("get", "p", "--task", "t").stdout
    assert all(key in shown for key in keys) and store.admin.partition("p").tasks["t"].consumed == 25


def test_taking_the_rows_of_another_clients_task_needs_consent(store, client):
    tqctl("put", "p", "--synthetic", 8)
    client.get_meta(data_fields=["reward"], batch_size=2, partition_id="p", task_name="train")

    assert f"pid {os.getpid()}" in error("get", "p", "--task", "train", "--out", "rows.jsonl", code=2)
    with Terminal("get", "p", "--task", "train") as terminal:
        terminal.expect(r"\[y/N\]")
        terminal.type("n\n")
        assert terminal.wait() == 130
    assert store.admin.partition("p").tasks["train"].ready == 6 and not Path("rows.jsonl").exists()

    assert len(result("get", "p", "--task", "export")["rows"]) == 8
    assert len(result("get", "p", "--task", "train", "--yes")["rows"]) == 6


def test_a_pickle_is_loaded_only_when_allowed(store):
    tq.kv_put("k", "p", {"x": fractions.Fraction(1, 3), "y": (1, 2)})
    assert "Fraction" in tqctl("get", "p").stdout
    assert "tuple" in result("get", "p")["rows"][0]["fields"]["y"]
    assert result("get", "p", "--allow-pickle")["rows"][0]["fields"]["y"] == [1, 2]
    assert "pickled" in error("get", "p", "--out", "rows.parquet", code=1)


def test_clear_takes_keys_and_tests_of_tags(store):
    tags = [{"version": n, "status": "done" if n % 2 else "007"} for n in range(6)]
    tq.kv_batch_put(list("abcdef"), "p", TensorDict({"x": torch.ones(6)}, batch_size=[6]), tags=tags)
    assert result("clear", "p", "--dry-run") == {"partition": "p", "rows": 6, "bytes": 24, "dry_run": True}
    assert result("clear", "p", "--where", "status=007", "--dry-run")["rows"] == 3
    three_tests = ["--where", "version >= 2", "--where", "version<5", "--where", "status=done"]
    assert result("clear", "p", *three_tests, "--yes")["rows"] == 1
    assert result("clear", "p", "--where", '{"version": {"in": [0, 5]}}', "--yes")["rows"] == 2
    assert "1 of the keys was not there" in tqctl("clear", "p", "--key", "b", "--key", "z", "--yes").stderr
    for wrong in ("", "{}", "version", "version=>2", "{version: 1}", '{"version": {"~": 1}}'):
        error("clear", "p", "--where", wrong, code=2)
    assert keys_of("p") == ["c", "e"]
    assert "Removed 2 rows (8 B)" in tqctl("clear", "p", "--yes").stdout and store.admin.partitions() == []


def test_on_a_terminal_clear_asks_first(store):
    tqctl("put", "p", "--synthetic", 3)
    for answer, code, left in (("\n", 130, 1), ("y\n", 0, 0)):
        with Terminal("clear", "p") as terminal:
            terminal.expect(r"Remove 3 rows .*\[y/N\]")
            terminal.type(answer)
            assert (terminal.wait(), len(store.admin.partitions())) == (code, left)


def test_a_checkpoint_brings_the_rows_back(start_store):
    start_store()
    tqctl("put", "p", "--synthetic", 30)
    before = result("get", "p")
    assert result("checkpoint", "save", "saved") == result("checkpoint", "show", "saved")
    assert "30 rows" in words(tqctl("checkpoint", "show", "saved").stdout)
    tqctl("put", "p", "--synthetic", 5)
    assert "in place of 35 rows" in words(tqctl("checkpoint", "load", "saved", "--yes").stdout)
    assert result("get", "p") == before
