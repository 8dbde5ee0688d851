"""What a unit's next process would find, had this one been killed at any instruction."""

import contextlib
import os
import random
import sys
from pathlib import Path

import pytest

from transfer_queue.protocol.messages import UnitLimits
from transfer_queue.unit import extents
from transfer_queue.unit.extents import ExtentStore, UnitSettings
from transfer_queue.unit.keeper import Keeper
from transfer_queue.unit.table import ExtentTable

BUDGET = 1 << 20
UNIT_FOLDER = str(Path(extents.__file__).parent)


@pytest.fixture
def keeper(tmp_path):
    with contextlib.closing(Keeper(tmp_path)) as keeper:
        yield keeper


def start(keeper, spill_path=None):
    store = ExtentStore(UnitSettings("unit", BUDGET, 0.8, 0, None, spill_path, 0), keeper)
    store.set_limits(UnitLimits(BUDGET, BUDGET))
    return store


def contents(keeper):
    """The bytes of each extent, as the files alone have them."""
    found = {}
    for allocation in ExtentTable(keeper.memory_file("table")).load():
        assert allocation.extent_key not in found
        descriptor = keeper.memory_file("spill" if allocation.spilled else "arena")
        found[allocation.extent_key] = os.pread(descriptor, allocation.size, allocation.start)
    return found


@contextlib.contextmanager
def before_each_line(check):
    """No line of the unit stores to shared memory twice, so this shows every state that a kill can leave."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(UNIT_FOLDER):
            return None
        check()
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


def test_the_table_is_right_at_every_moment_of_writes_frees_spills_and_repacking(keeper, tmp_path, monkeypatch):
    monkeypatch.setattr("transfer_queue.unit.repack._LEAST_WASTE", 0)
    rng, store, written, kept = random.Random(0), start(keeper, str(tmp_path)), {}, set()
    store.set_limits(UnitLimits(100_000, 100_000))

    def check():
        found = contents(keeper)
        assert kept <= found.keys() and found.items() <= written.items()

    def write(key, size):
        written[key] = rng.randbytes(size)
        assert store.write_inline(key, written[key], 0)
        kept.add(key)

    with before_each_line(check):
        for key in range(12):
            write(key, 40 if key % 2 else 5000)
        kept.difference_update(range(0, 12, 2))
        store.free(range(0, 12, 2))
        store.tidy()
        used_before = store.arena.used
        store.repacker.repack_some()
        assert store.arena.used < used_before
        for key in range(12, 17):
            write(key, 40_000)
        assert store.spiller.disk.used

    again = start(keeper, str(tmp_path))
    assert again.unconfirmed == kept
    assert (again.arena.used, again.spiller.disk.used) == (store.arena.used, store.spiller.disk.used)
    assert os.fstat(again.arena.descriptor).st_blocks * 512 == again.arena.resident == again.arena.used
    assert all(again.read_inline([(key, 0, len(written[key]))])[0] == written[key] for key in kept)


def test_a_write_that_was_cut_short_is_not_taken_for_done(keeper):
    store = start(keeper)
    store.allocate(1, 100, 0)  # The unit is receiving this one.
    store.lend(store.allocate(2, 100, 0))  # A client is copying this one.
    store.write_inline(3, b"whole", 0)
    assert store.pin([1]) is None

    again = start(keeper)
    assert [key in again for key in (1, 2, 3)] == [False, False, True]
    assert again.unconfirmed == {2, 3}  # The client may have finished, and committed it.
    assert again.write_inline(2, b"x" * 100, 0)
    assert contents(keeper) == {2: b"x" * 100, 3: b"whole"}


def test_the_table_grows_and_a_restart_finds_all_of_it(keeper):
    store = start(keeper)
    for key in range(3000):
        store.write_inline(key, key.to_bytes(2, "big"), 0)
    again = start(keeper)
    again.write_inline(3000, (3000).to_bytes(2, "big"), 0)
    assert contents(keeper) == {key: key.to_bytes(2, "big") for key in range(3001)}


def test_spares_give_way_to_writes_and_end_with_the_process(keeper):
    store = start(keeper)
    for key in range(4):
        spare = store.allocate(key, BUDGET // 4, 0, spare=True)
        store.finish(spare)
        store.unpin([spare])
    assert store.allocate(4, 1, 0, spare=True) is None  # The others are too new to make way for a spare.
    assert store.adopt_spare(0) and store.write_inline(5, b"x", 0)
    assert [key in store for key in range(4)] == [True, False, True, True]
    assert store.spare_bytes == BUDGET // 2
    assert contents(keeper).keys() == store.unconfirmed == {0, 5}
