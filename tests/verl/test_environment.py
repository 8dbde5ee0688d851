"""We fit into verl's environment as it is."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

pytest.importorskip("verl.protocol", reason="verl is in .venv-verl, which `scripts/setup --tests` makes")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True)


def test_pip_would_change_nothing_that_verl_pins():
    assert version("huggingface_hub") == "1.19.0"
    assert version("tensordict") == "0.10.0"
    # Without an index, pip fails unless what is installed satisfies both.
    done = run(sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", "tqctl", "huggingface_hub")
    assert done.returncode == 0, done.stderr
    assert "Would install" not in done.stdout


def test_the_hf_command_works():
    done = run(Path(sys.executable).with_name("hf"), "--help")
    assert done.returncode == 0, done.stderr
    assert "download" in done.stdout


def test_tqctl_explains_a_mistake_on_the_typer_that_hf_needs():
    done = run(sys.executable, "-m", "tqctl", "statsu")
    assert done.returncode == 2
    assert done.stderr == "Error: No such command 'statsu'. Did you mean 'status'?\nSee `tqctl --help`.\n"
