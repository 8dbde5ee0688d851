"""put, get, clear and checkpoint."""

import fractions
import json
from pathlib import Path

import pytest
import torch
from shell import Terminal, error, result, tqctl, words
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
    assert (
        result("clear", "p", "--where", "version >= 2", "--where", "version<5", "--where", "status=done")["rows"] == 1
    )
    assert result("clear", "p", "--where", '{"version": {"in": [0, 5]}}')["rows"] == 2
    assert "1 of the keys was not there" in tqctl("clear", "p", "--key", "b", "--key", "z").stderr
    for wrong in ("", "{}", "version", "version=>2", "{version: 1}", '{"version": {"~": 1}}'):
        error("clear", "p", "--where", wrong, code=2)
    assert keys_of("p") == ["c", "e"]
    assert "Removed 2 rows (8 B)" in tqctl("clear", "p").stdout and store.admin.partitions() == []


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
    assert "in place of 35 rows" in words(tqctl("checkpoint", "load", "saved").stdout)
    assert result("get", "p") == before
