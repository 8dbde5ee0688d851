"""Second copies: where they go, how they are restored, and what happens when hosts come and go."""

import importlib.util
import itertools
import signal

import numpy as np
import pytest
from support import eventually, intact, numbered

import transfer_queue as tq
from transfer_queue.cluster.standalone import Standalone

MIB = 1 << 20
A, B, C = [(f"127.0.0.{number}", []) for number in (1, 2, 3)]  # The test's own process is on A.
HAS_NIXL = importlib.util.find_spec("nixl_cu12") is not None
SIZES = (64, 100_000, 3 * MIB)  # bytes in a row: inside a message, in one extent, and over several


@pytest.fixture(params=["tcp", "nixl"])
def start_either(request, start_store, monkeypatch):
    """As `start_store`, with each transport between units."""
    if request.param == "nixl":
        if not HAS_NIXL:
            pytest.skip("needs the extra tqctl[rdma]")
        request.getfixturevalue("testnet")  # UCX listens on every interface.
        monkeypatch.setenv("UCX_TLS", "tcp")

    def start(*arguments, **storage):
        store = start_store(*arguments, unit_transport=request.param, **storage)
        assert store.admin.status().unit_transport == request.param
        return store

    return start


def put_all_sizes(store, partition="p"):
    metas = [store.client.put(numbered(4 * n, 4, size), partition_id=partition) for n, size in enumerate(SIZES)]
    return lambda: [row for meta in metas for row in intact(store.client.get_data(meta))] == list(range(12))


def bytes_by_host(store):
    totals = {}
    for unit in store.admin.status().units:
        totals[unit.host] = totals.get(unit.host, 0) + unit.bytes
    return [totals[host] for host in sorted(totals)]


def one_copy(store):
    """The bytes of one copy of everything. A put leaves small gaps, so that its columns start on pages."""
    return pytest.approx(store.admin.status().bytes, rel=0.01)


def add_unit(store: Standalone, name, place):
    store._places[name] = place
    store.start(name)
    store.admin.await_units([name])


def test_one_host_keeps_one_copy_and_a_second_host_gets_another_of_everything(start_either):
    store = start_either(hosts=[A])
    all_are_intact = put_all_sizes(store)
    (total,) = bytes_by_host(store)
    assert total == one_copy(store)

    add_unit(store, "unit-2", B)
    eventually(lambda: bytes_by_host(store) == [total, total])
    assert store.admin.status().healthy
    store.destroy("unit-0")
    store.destroy("unit-1")
    assert all_are_intact()


@pytest.mark.parametrize("transport", ["auto", "zmq"])
def test_a_put_returns_with_a_copy_on_each_of_two_hosts(start_either, transport):
    store = start_either({"client": {"transport": transport}}, hosts=[A, B], num_data_storage_units=3)
    all_are_intact = put_all_sizes(store)
    assert bytes_by_host(store) == [one_copy(store)] * 2
    assert "failed" not in store.folder("unit-1").joinpath("log").read_text()  # or the writer made the copy itself
    store.destroy("unit-0")
    store.destroy("unit-2")
    assert all_are_intact()
    assert put_all_sizes(store, "q")()


def test_puts_go_on_past_a_silent_host_whose_copies_are_made_again_and_later_dropped(start_either):
    store = start_either(hosts=[A, B, C], num_data_storage_units=3)
    before = put_all_sizes(store)
    store.processes["unit-1"].send_signal(signal.SIGSTOP)
    try:
        during = put_all_sizes(store, "q")
        total = one_copy(store)
        assert any("fewer than 2 copies" in problem for problem in store.admin.status().problems)
        eventually(lambda: bytes_by_host(store)[::2] == [total, total], 30)
        assert not any("fewer than" in problem for problem in store.admin.status().problems)
    finally:
        store.processes["unit-1"].send_signal(signal.SIGCONT)
    eventually(lambda: sum(bytes_by_host(store)) / 2 == total and store.admin.status().healthy)
    eventually(lambda: sum(unit.used for unit in store.admin.status().units) < 2 * store.admin.status().bytes + MIB)
    store.destroy("unit-0")
    assert before() and during()


def test_units_drain_down_to_the_last(start_either):
    store = start_either(hosts=[A, B, C], num_data_storage_units=4)
    all_are_intact = put_all_sizes(store)
    total = one_copy(store)
    store.admin.drain("unit-0")  # into unit-3, on its own host
    assert bytes_by_host(store)[0] == total
    store.admin.drain("unit-3")
    assert bytes_by_host(store) == [total, total]
    store.admin.drain("unit-1")
    assert bytes_by_host(store) == [total]
    assert all_are_intact() and store.admin.status().healthy
    with pytest.raises(tq.InvalidRequest, match="too few units"):
        store.admin.drain("unit-2")


def test_a_partition_can_opt_out_of_the_second_copy_and_in_again(start_store, tmp_path):
    store = start_store(hosts=[A, B])
    with pytest.raises(tq.InvalidRequest, match="must be 1"):
        store.client.configure_partition("p", replicas=3)
    store.client.configure_partition("p", replicas=1)
    tq.save_checkpoint(tmp_path)
    store.client.configure_partition("p")
    tq.load_checkpoint(tmp_path)
    eventually(lambda: store.client.connection.session.wanted_for(["p"]).copies == 1)

    all_are_intact = put_all_sizes(store)
    total = one_copy(store)
    assert bytes_by_host(store) == [total, 0] and store.admin.status().healthy
    store.client.configure_partition("p")
    eventually(lambda: bytes_by_host(store) == [total, total])
    store.destroy("unit-0")
    assert all_are_intact()


def test_a_long_import_has_two_copies_if_a_host_joins_part_way(start_either):
    store = start_either(hosts=[A], num_data_storage_units=1)

    def batches():
        yield tq.Batch(2, {"x": tq.Column.dense(np.ones((2, 3 * MIB), np.uint8))})
        yield tq.Batch(2, {"x": tq.Column.dense(np.ones((2, 8), np.uint8))})
        add_unit(store, "unit-1", B)

    store.admin.put_batches(batches(), "p")
    assert bytes_by_host(store) == [one_copy(store)] * 2


def test_two_small_hosts_do_not_fill_up_together_and_strand_a_large_one(start_store):
    store = start_store(hosts=[A, B], memory_per_host="16MiB")
    metas = [store.client.put(numbered(row, 1, MIB), partition_id="p") for row in range(10)]
    store.config["backend"]["SimpleStorage"]["memory_per_host"] = "256MiB"
    add_unit(store, "unit-2", C)
    with pytest.raises(tq.CapacityError, match="too few hosts have room"):
        for row in itertools.count(10):
            metas.append(store.client.put(numbered(row, 1, MIB), partition_id="p", timeout=2))
    assert len(metas) >= 20  # Without moving any of the first ten, only 12 would fit.
    assert intact(store.client.get_data(tq.BatchMeta.concat(metas))) == list(range(len(metas)))


def test_compaction_keeps_both_copies(start_either):
    store = start_either(hosts=[A, B, C], num_data_storage_units=3)
    meta = store.client.put(numbered(0, 40, 300_000), partition_id="p")
    rows = [0, 13, 27, 39]  # Two of these lie across the ends of extents.
    store.client.clear_samples(meta.select_samples([row for row in range(40) if row not in rows]))
    eventually(lambda: sum(bytes_by_host(store)) < 3 * MIB)
    assert sum(bytes_by_host(store)) / 2 == one_copy(store)
    store.destroy("unit-0")
    assert intact(store.client.get_data(meta.select_samples(rows))) == rows


@pytest.mark.skipif(HAS_NIXL, reason="needs the extra tqctl[rdma] to be missing")
def test_asking_for_rdma_says_what_it_needs(start_store):
    with pytest.raises(tq.ConfigError, match=r"install tqctl\[rdma\]"):
        start_store(unit_transport="nixl")
    with pytest.raises(tq.ConfigError, match="unit_transport to nixl"):
        start_store({"backend": {"storage_backend": "MooncakeStore"}})
