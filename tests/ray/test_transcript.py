"""Seeded random calls give the results that they gave before.

After a deliberate change, check the difference that this test shows, and record the new results:

    scripts/testnet .venv/bin/python scripts/transcript.py --seed 1 --steps 30 > tests/fixtures/transcript.txt
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "transcript.py"
RECORDED = Path(__file__).parents[1] / "fixtures" / "transcript.txt"


def test_the_transcript_is_the_recorded_one(testnet):
    with tempfile.TemporaryDirectory(prefix="ray-") as short_folder:  # Ray's socket paths have a length limit
        done = subprocess.run(
            [sys.executable, SCRIPT, "--seed", "1", "--steps", "30"],
            env=os.environ | {"RAY_TMPDIR": short_folder},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == RECORDED.read_text().splitlines()
