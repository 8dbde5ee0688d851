"""Commands that would take rows from a job ask first. The test's own process is the job."""

import os
import subprocess
import sys

import pytest
from support import eventually
from support.shell import Terminal, error, result, tqctl

import transfer_queue as tq
from transfer_queue.cluster import discovery

JOB = f"pid {os.getpid()} on 127.0.0.1"


@pytest.mark.parametrize("command", ["down", "clear p", "clear p --key absent", "checkpoint load saved"])
def test_a_script_changes_nothing_while_a_job_is_attached(store, command):
    tq.save_checkpoint("saved")
    tq.kv_put("k", "p", {"x": 1})
    assert JOB in error(*command.split(), code=2, stdin="y\n")
    assert tq.kv_list() == {"p": {"k": {}}}
    assert discovery.read_record("default")


@pytest.mark.parametrize("command", ["down", "checkpoint load saved"])
def test_a_job_counts_although_it_has_no_rows_yet(store, command):
    tq.save_checkpoint("saved")
    assert JOB in error(*command.split(), code=2)


def test_yes_goes_ahead_and_names_the_job(store):
    tq.kv_put("k", "p", {"x": 1})
    assert result("clear", "p", "--dry-run")["rows"] == 1
    assert JOB in tqctl("clear", "p", "--yes").stderr
    assert tq.kv_list() == {}


@pytest.mark.parametrize(("answer", "code", "partitions"), [("n", 130, ["p"]), ("y", 0, [])])
def test_a_person_is_told_of_the_job_and_asked(store, answer, code, partitions):
    tq.kv_put("k", "p", {"x": 1})
    with Terminal("clear", "p", columns=200) as terminal:
        terminal.expect(f"(?s){JOB}.*Remove 1 row")
        terminal.type(f"{answer}\n")
        assert terminal.wait() == code
    assert list(tq.kv_list()) == partitions


def test_a_script_goes_ahead_once_the_jobs_have_gone(start_store):
    store = start_store()
    store.admin.close()
    tq.close()
    job = "import transfer_queue as tq; tq.init(); tq.kv_put('k', 'p', {'x': 1})"
    subprocess.run([sys.executable, "-c", job], check=True)
    assert result("clear", "p")["rows"] == 1


def test_lost_rows_are_left_out_of_a_checkpoint_only_on_request(start_store):
    store = start_store(num_data_storage_units=1)
    tq.kv_put("lost", "p", {"x": 1})
    store.destroy("unit-0")
    store.start("unit-0")
    eventually(lambda: store.admin.status().lost_rows)
    tq.kv_put("kept", "p", {"x": 2})

    assert "lost" in error("checkpoint", "save", "saved", code=6)
    with pytest.raises(tq.RowsLost):
        tq.save_checkpoint("saved")

    tqctl("checkpoint", "save", "by-command", "--skip-lost")
    tq.save_checkpoint("by-call", skip_lost=True)
    for folder in ("by-command", "by-call"):
        tq.load_checkpoint(folder)
        assert tq.kv_batch_get("kept", "p")["x"][0] == 2
