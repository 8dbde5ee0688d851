"""Ray's memory monitor, set off by a user's actor."""

import os
import subprocess
import sys
import tempfile

import pytest

# The threshold is put a little above what the machine uses now, so the actor needs little to pass it.
JOB = """
import sys, time, psutil, ray, torch, transfer_queue as tq
from ray._private.utils import get_used_memory

try:
    from ray._common.utils import get_system_memory
except ImportError:
    from ray._private.utils import get_system_memory

HEADROOM = 1536 << 20  # for Ray and the store
STEP = 128 << 20
MOST = HEADROOM + (1 << 30)

if psutil.virtual_memory().available < 2 * MOST:
    sys.exit("too little memory is free")
settings = {
    "memory_usage_threshold": (get_used_memory() + HEADROOM) / get_system_memory(),
    "memory_monitor_refresh_ms": 100,
}
ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20, _system_config=settings)

@ray.remote(num_cpus=0)
class Grower:
    held = []

    def grow(self):
        self.held.append(b"x" * STEP)

try:
    tq.init()
    keys = [f"k{n}" for n in range(64)]
    for n, key in enumerate(keys):
        tq.kv_put(key, "p", {"x": torch.full((1024,), n)})
except tq.TransferQueueError as error:
    sys.exit(f"the monitor fired before the actor grew: {error}")

grower = Grower.remote()
try:
    for _ in range(MOST // STEP):
        ray.get(grower.grow.remote())
    for _ in range(100):
        time.sleep(0.2)
        ray.get(grower.__ray_ready__.remote())
    assert get_used_memory() / get_system_memory() < settings["memory_usage_threshold"], "restarts shield the actor"
    sys.exit("the monitor did not end the actor")
except (ray.exceptions.OutOfMemoryError, ray.exceptions.RayActorError):
    pass

rows = tq.kv_batch_get(keys, "p")["x"]
assert [row.tolist() for row in rows] == [[n] * 1024 for n in range(64)]
"""


def test_no_row_is_lost_when_a_users_actor_sets_off_rays_memory_monitor(testnet):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = os.environ | {"RAY_TMPDIR": folder, "RAY_ADDRESS": "local"}
        job = subprocess.run([sys.executable, "-c", JOB], env=environment, capture_output=True, text=True, timeout=180)
    # Other programs' memory counts too, so the monitor can't always be made to fire at the right time.
    for line in job.stderr.splitlines():
        if line.startswith(("too little memory", "the monitor ")):
            pytest.skip(line)
    assert job.returncode == 0, job.stderr
