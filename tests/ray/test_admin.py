"""`transfer_queue.admin` in a program of its own. tests/cli covers what it does for `tqctl`."""

import os
import subprocess
import sys
import tempfile

IN_A_RAY_JOB = """
import ray
from transfer_queue import admin

address = ray.init(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20).address_info["address"]
startup = admin.start_deployment({"name": "mine"}, admin.RayChoice(address))
assert startup.is_new and not startup.on_local_ray
assert admin.list_deployments() == [startup.location]
assert admin.scale_deployment(startup.location, 1).removed == ["unit-1"]
assert admin.stop_deployment("mine").ended
assert ray.is_initialized()
"""


def test_a_program_that_has_joined_ray_can_run_a_deployment_there(testnet):
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        command = [sys.executable, "-c", IN_A_RAY_JOB]
        done = subprocess.run(command, env=os.environ | {"RAY_TMPDIR": folder}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
