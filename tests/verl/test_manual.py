"""The example on the manual's page about verl runs as it is printed."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytest.importorskip("verl.protocol", reason="verl is in .venv-verl, which `scripts/setup --tests` makes")

PAGE = Path(__file__).parents[2] / "docs" / "verl.md"


def test_the_example_runs_and_prints_what_it_says(testnet):
    (example,) = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    promised = re.findall(r"^print\(.*\)  # (.*)$", example, re.MULTILINE)
    assert promised

    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        environment = os.environ | {"RAY_TMPDIR": folder, "RAY_ADDRESS": "local"}
        done = subprocess.run([sys.executable, "-c", example], env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    for line in promised:
        assert line in done.stdout.splitlines(), done.stdout
