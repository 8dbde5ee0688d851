"""The store under faults, and the checker under planted bugs. `scripts.chaos --faults 200` is the long form."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def chaos(testnet, tmp_path):
    """Runs the script, and gives the kinds of violation that it found, and its output."""

    def run(arguments):
        done = subprocess.run(
            [sys.executable, "-m", "scripts.chaos", *arguments.split()],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "TMPDIR": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        output = done.stdout + done.stderr
        summary = re.search(r"^violations: (.*)$", output, re.MULTILINE)
        assert summary, output
        found = set(re.findall(r"\d (\w+)", summary[1]))
        assert done.returncode == bool(found), output
        return found, output

    return run


def ended_so(output, call, ending):
    """Whether some calls of this kind ended in this way."""
    return re.search(rf"^  {call}: .*\d {ending}", output, re.MULTILINE)


def test_with_two_copies_no_kind_of_fault_loses_or_changes_a_row(chaos):
    found, output = chaos("--faults 8 --lengths 0 0.1 0.1 0.3 0.8 0.8 3.5 5.5")
    assert not found, output
    assert "8 faults" in output
    assert re.search(r"spilled at most: [1-9]", output), output
    assert ended_so(output, "load", "ok"), output
    for call in ("put", "clear", "take", "lease"):
        assert ended_so(output, call, "Cancelled"), output


def test_with_one_copy_every_lost_row_is_named_by_an_error(chaos):
    found, output = chaos("--replicas 1 --faults 4 --kinds kill-unit --lengths 0.1")
    assert not found, output
    for call in ("get", "audit", "save"):
        assert ended_so(output, call, "RowsLost"), output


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
            "--kinds stop-client --lengths 1 --faults 1",
            {"spoil_the_checkpoint_when_a_save_fails": "checkpoint"},
        ),
        ("--kinds stop-client --lengths 1 --faults 2", {"cache_listings": "stale"}),
        ("--kinds kill-unit --lengths 0 --faults 2 --replicas 1", {"drop_lost_rows_silently": "lost"}),
    ],
    ids=["changes", "reads and takes", "saves", "listings", "losses"],
)
def test_the_checker_finds_planted_bugs(chaos, faults, violation_by_bug):
    found, output = chaos(f"{faults} --plant {' '.join(violation_by_bug)}")
    assert found >= set(violation_by_bug.values()), output
