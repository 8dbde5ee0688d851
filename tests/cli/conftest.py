"""Every test runs the real command, in a process of its own."""

import signal
import tempfile

import pytest


@pytest.fixture(autouse=True)
def interruptible():
    """A run in the background ignores Ctrl-C, and the commands that it starts would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def private_ray(monkeypatch, tmp_path):
    """No test sees another's Ray. The folder's path must be short, since Ray's sockets lie in it."""
    with tempfile.TemporaryDirectory(prefix="tq-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.chdir(tmp_path)
        yield
