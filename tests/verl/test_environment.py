"""We fit into verl's environment as it is."""

import json
import subprocess
import sys
import tempfile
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


def test_a_program_that_imports_ray_first_joins_the_ray_of_tqctl_up(testnet, monkeypatch):
    """Before 2.61, Ray decides whether to use a token as it is imported."""
    program = (
        "import ray, transfer_queue as tq;"
        "tq.init({'name': 'second', 'backend': {'SimpleStorage': {'num_data_storage_units': 1}}});"
        "print(ray.get_runtime_context().gcs_address);"
        "tq.close()"
    )
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as short_folder:
        monkeypatch.setenv("RAY_TMPDIR", short_folder)
        monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
        try:
            up = run(sys.executable, "-m", "tqctl", "up", "-o", "json")
            assert up.returncode == 0, up.stderr
            address = json.loads(up.stdout)["ray_address"]
            monkeypatch.setenv("RAY_ADDRESS", address)
            done = run(sys.executable, "-c", program)
        finally:
            run(sys.executable, "-m", "tqctl", "down", "--yes")
    assert done.returncode == 0, done.stderr
    assert address in done.stdout.splitlines()
