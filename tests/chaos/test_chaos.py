"""The store under faults, and the checker under planted bugs. `scripts.chaos --faults 200` is the long form."""

import tempfile

import pytest

from scripts.chaos.options import parse_options
from scripts.chaos.plan import KINDS
from scripts.chaos.run import Run
from scripts.chaos.stage import staged

ONE_COPY = "backend.SimpleStorage.replicas=1 controller.unit_lost_after=2 --faults 1 --kinds kill-host --lengths 0"


@pytest.fixture(scope="module")
def stage(three_hosts):
    """The head has no CPUs and so no unit. The controller is therefore always on a host that may die."""
    with staged(head_cpus=0) as stage:
        yield stage


@pytest.fixture
def chaos(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def play(arguments):
        run = Run(stage, parse_options(arguments.split()))
        run.play()
        run.report()
        return run

    return play


def kinds_found(run):
    return {violation.kind for violation in run.violations}


def test_no_fault_of_a_process_loses_or_changes_a_row_of_a_store_that_spills(chaos):
    kinds = [kind for kind in KINDS if not kind.endswith("-host") and kind != "cut-controller"]
    run = chaos(f"--spill --faults {len(kinds)} --kinds {' '.join(kinds)} --lengths 0 0.1 0.1 0.3 0.3 0.8 0.8 3.5 5.5")
    assert not run.violations
    assert {fault.kind for fault in run.faults} == set(kinds)
    assert run.most_spilled
    assert run.endings["load"]["ok"]
    for call in ("put", "clear", "take", "lease"):
        assert run.endings[call]["Cancelled"]


def test_by_default_nothing_is_lost_when_the_controller_is_cut_off_or_its_host_dies(chaos):
    run = chaos("--faults 2 --kinds cut-controller kill-host --lengths 0")
    assert not run.violations
    assert {fault.kind for fault in run.faults if fault.hit_controller} == {"cut-controller", "kill-host"}


def test_with_one_copy_every_lost_row_is_named_by_an_error(chaos):
    run = chaos(ONE_COPY)
    assert not run.violations
    for call in ("get", "audit", "save"):
        assert run.endings[call]["RowsLost"]


# Bugs share a run only if none of them can cause another's kind of violation.
@pytest.mark.parametrize(
    ("faults", "violation_by_bug"),
    [
        (
            "--kinds stop-client --lengths 1 --faults 3 --pause 0.005",
            {"put_field_by_field": "torn", "forget_acknowledgements": "twice", "land_cancelled_clears_late": "undone"},
        ),
        (
            "--kinds stop-controller --lengths 7.5 --faults 1",
            {"ignore_timeouts": "hang", "read_a_wrong_byte": "wrong", "keep_the_rows_of_cancelled_takes": "stranded"},
        ),
        (
            "--kinds stop-client --lengths 1 --faults 2",
            {"spoil_the_checkpoint_when_a_save_fails": "checkpoint", "cache_listings": "stale"},
        ),
        (ONE_COPY, {"drop_lost_rows_silently": "lost"}),
    ],
    ids=["changes", "reads and takes", "saves and listings", "losses"],
)
def test_the_checker_finds_planted_bugs(chaos, faults, violation_by_bug):
    run = chaos(f"{faults} --plant {' '.join(violation_by_bug)}")
    assert kinds_found(run) >= set(violation_by_bug.values())
