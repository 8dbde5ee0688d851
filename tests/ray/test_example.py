"""A few steps of the tutorial's program, on real Ray with the real model."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "scripts" / "examples" / "grpo.py"


def test_grpo_trains_on_fresh_groups_to_the_end_although_a_reward_worker_is_killed(testnet):
    with tempfile.TemporaryDirectory(prefix="ray-") as short_folder:  # Ray's socket paths have a length limit
        done = subprocess.run(
            [sys.executable, EXAMPLE, "--groups", "18", "--kill-at", "0", "--max-lag", "0"],
            env={**os.environ, "RAY_TMPDIR": short_folder, "HF_HUB_OFFLINE": "1", "RAY_DEDUP_LOGS": "0"},
            capture_output=True,
            text=True,
        )
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert "a reward worker died" in output

    steps = re.findall(r"step \d+: reward [\d.]+, lag (\d+), groups (\[.*?\])", output)
    trained = [group for _, groups in steps for group in json.loads(groups)]
    assert len(steps) >= 2 and {lag for lag, _ in steps} == {"0"}, output
    assert len(set(trained)) == len(trained) < 18, "each group is trained on once, and the stale ones never"
    assert int(re.search(r"killed while holding group (\d+)", output)[1]) in trained, output
