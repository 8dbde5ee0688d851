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
            cwd=Path(__file__).parents[1],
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


def test_with_two_copies_no_kind_of_fault_loses_or_changes_a_row(chaos):
    found, output = chaos("--faults 7 --lengths 0 0.1 0.3 0.8 3.5 5.5")
    assert not found, output
    assert "7 faults" in output


def test_with_one_copy_every_lost_row_is_named_by_an_error(chaos):
    found, output = chaos("--replicas 1 --faults 3 --kinds kill-unit --lengths 0.1")
    assert not found, output
    assert re.search(r"get: .* RowsLost", output) and re.search(r"audit: .* RowsLost", output), output


@pytest.mark.parametrize(
    ("bug", "faults", "violation"),
    [
        ("put_field_by_field", "--kinds stop-client --lengths 0.3 --faults 3 --pause 0.002", "torn"),
        ("read_from_the_wrong_place", "--kinds stop-client --lengths 1 --faults 1", "wrong"),
        ("cache_listings", "--kinds stop-client --lengths 1 --faults 1", "stale"),
        ("forget_acknowledgements", "--kinds kill-controller --lengths 0 --faults 1", "twice"),
        ("drop_lost_rows_silently", "--kinds kill-unit --lengths 0 --faults 3 --replicas 1", "lost"),
        ("ignore_timeouts", "--kinds stop-controller --lengths 7.5 --faults 1", "hang"),
    ],
)
def test_the_checker_finds_a_planted_bug(chaos, bug, faults, violation):
    found, output = chaos(f"--plant {bug} {faults}")
    assert violation in found, output
