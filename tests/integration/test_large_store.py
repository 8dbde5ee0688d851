"""A store that is large enough for its snapshots to be forked, and for its messages to travel in pieces."""

import time

import pytest
import torch
from conftest import attach
from tensordict import TensorDict

import transfer_queue as tq

ROWS = 30_000


@pytest.fixture
def large_store(start_store):
    store = start_store()
    attach(store)
    yield store
    tq.close()


def test_a_snapshot_from_a_child_and_the_entries_after_it_restore_every_row(large_store, tmp_path):
    folder = large_store.folder("controller")
    tags = {f"{number:064}": {"n": number, "text": "x" * 600} for number in range(ROWS)}
    fields = TensorDict({"n": torch.arange(ROWS)}, [ROWS])
    tq.kv_batch_put(list(tags), "p", fields, list(tags.values()))  # Its entry alone makes a snapshot due.
    give_up_at = time.monotonic() + 60
    while (folder / "journal-1").exists():
        assert time.monotonic() < give_up_at
        key = f"meanwhile-{len(tags)}"
        tags[key] = tq.kv_put(key, "p", {"n": torch.tensor(0)}, {"late": True}).tags[0]

    large_store.kill("controller")
    large_store.start("controller")
    assert tq.kv_list("p") == {"p": tags}

    tq.save_checkpoint(tmp_path / "saved")
    kept, *cleared = tags
    tq.kv_clear(cleared, "p")
    assert large_store.admin.status().bytes == 8
    assert tq.kv_list() == {"p": {kept: tags[kept]}}

    tq.load_checkpoint(tmp_path / "saved")
    assert tq.kv_list("p") == {"p": tags}
    assert tq.kv_batch_get(list(tags)[:ROWS], "p")["n"].tolist() == list(range(ROWS))
