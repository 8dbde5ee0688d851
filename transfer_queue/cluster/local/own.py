"""Starting and ending a Ray of our own, for `tqctl up` on a host that has none, and for `tqctl bench`."""

import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from transfer_queue.cluster.discovery import LocalRay
from transfer_queue.cluster.local import loopback, processes
from transfer_queue.cluster.local.finding import Cluster, address_in, current_address, current_cluster_file, this_owner
from transfer_queue.cluster.local.joining import connected
from transfer_queue.errors import TimedOut, TransferQueueError

WORKER_RESOURCE = "tq_worker"  # Only a throwaway cluster's second node has this resource.

_FIRST_RELEASE_WITH_TOKENS = (2, 52)
_START_SECONDS = 120.0
_START_POLL_SECONDS = 0.05
_END_SECONDS = 10.0
_END_POLL_SECONDS = 0.02
_MOST_LOG_BYTES = 1 << 20

_RAY = [sys.executable, "-m", "ray.scripts.scripts"]
# Ray has one switch for keeping to 127.0.0.1 and for refusing to add a node. This program keeps only the first effect.
_RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts import scripts

ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_, **__: "127.0.0.1"
scripts.main()
"""


def start() -> Cluster:
    """Starts a one-node cluster that outlives this process. `end` ends it."""
    earlier_address = current_address()
    try:
        return _start_head({**os.environ, processes.OWNER_VARIABLE: this_owner()}, options=[])
    finally:
        if earlier_address:
            # Other programs should go on finding the cluster that they found before.
            current_cluster_file(os.environ).write_text(earlier_address)


@contextlib.contextmanager
def throwaway(
    second_node: bool = False, options: Sequence[str] = (), environment: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Runs a cluster that no other program finds, with this process connected to its head. Yields its address.

    `options` go to each node's `ray start`, and `environment` to its processes.
    """
    with contextlib.ExitStack() as stack:
        # Ray's sockets lie in here, and their paths may have only about 100 characters.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tq-", dir="/tmp", ignore_cleanup_errors=True))
        variables = dict(os.environ)
        variables.update(environment or {})
        variables[processes.OWNER_VARIABLE] = processes.THROWAWAY_OWNER
        variables["RAY_TMPDIR"] = folder

        head = _start_head(variables, options)
        stack.callback(end, head)
        stack.enter_context(connected(head.address))
        if second_node:
            host = head.address.rpartition(":")[0]
            if host == loopback.WITH_TOKEN:
                host = loopback.SECOND_WITH_TOKEN
            resources = json.dumps({WORKER_RESOURCE: 1})
            node = _start_node(host, variables, [f"--address={head.address}", f"--resources={resources}", *options])
            stack.callback(end, node)
        yield head.address


def end(cluster: Cluster) -> None:
    """Kills the processes of a Ray that we started, whatever state they are in, and no others."""
    assert cluster.ours
    cluster_files = {current_cluster_file(os.environ)}
    deadline = time.monotonic() + _END_SECONDS
    members = processes.members_of(cluster.ours)
    while members:
        for process in members:
            with contextlib.suppress(psutil.Error):
                # It may have been started with another temporary folder than ours.
                cluster_files.add(current_cluster_file(process.environ()))
                process.kill()
        if time.monotonic() > deadline:
            raise TimedOut(f"Ray's process {members[0].pid} did not end within {_END_SECONDS:.0f} s")
        time.sleep(_END_POLL_SECONDS)
        members = processes.members_of(cluster.ours)

    # If Ray had died, nobody has told the units' keepers, which would wait a while for a restart.
    for keeper in processes.keepers_on(cluster.address):
        with contextlib.suppress(psutil.Error):
            keeper.kill()
    with contextlib.suppress(ChildProcessError):  # It is our child only if this very process started it.
        os.waitpid(cluster.ours.pid, os.WNOHANG)
    # Otherwise the next `ray.init()` would try to join the dead cluster.
    for cluster_file in cluster_files:
        if cluster.address and address_in(cluster_file) == cluster.address:
            cluster_file.unlink(missing_ok=True)


def _start_head(environment: dict[str, str], options: Sequence[str]) -> Cluster:
    host = loopback.WITHOUT_TOKEN
    if _can_demand_token(environment):
        _ensure_token(environment)
        host = loopback.WITH_TOKEN
    return _start_node(host, environment, ["--head", "--port=0", "--include-dashboard=false", "--no-monitor", *options])


def _can_demand_token(environment: dict[str, str]) -> bool:
    if sys.platform != "linux" or environment.get("RAY_AUTH_MODE") == "disabled":
        return False
    major, minor, *_ = importlib.metadata.version("ray").split(".")
    return (int(major), int(minor)) >= _FIRST_RELEASE_WITH_TOKENS


def _ensure_token(environment: dict[str, str]) -> None:
    """Has Ray generate a token, unless the user has one."""
    is_given = "RAY_AUTH_TOKEN" in environment or "RAY_AUTH_TOKEN_PATH" in environment
    if is_given or Path.home().joinpath(".ray", "auth_token").exists():
        return
    # If this fails, `ray start` says why.
    subprocess.run(
        [*_RAY, "get-auth-token", "--generate"],
        env=environment | loopback.VARIABLES[loopback.WITH_TOKEN],
        capture_output=True,
    )


def _start_node(host: str, environment: dict[str, str], options: Sequence[str]) -> Cluster:
    """Runs `ray start`, and returns once the node is up."""
    program = _RAY
    if host == loopback.WITHOUT_TOKEN and "--head" not in options:
        program = [sys.executable, "-c", _RAY_ON_LOOPBACK]
    command = [*program, "start", "--block", "--disable-usage-stats", f"--node-ip-address={host}", *options]

    environment = environment | loopback.VARIABLES[host]
    environment["PYTHONUNBUFFERED"] = "1"  # `_await_start` reads the output as it comes.
    # Ray's workers would inherit these, which were meant for this process alone.
    environment.pop("RAY_ADDRESS", None)
    environment.pop("TQCTL_NAME", None)

    with tempfile.TemporaryFile() as log:
        # To outlive this process and its terminal, it gets a Unix session, and a folder that nobody will remove.
        process = subprocess.Popen(
            command, env=environment, cwd="/", start_new_session=True, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        ours = processes.led_by(process.pid)
        try:
            _await_start(process, log.fileno())
            return Cluster(_address_of(ours), ours)
        except BaseException:
            end(Cluster(_address_of(ours), ours))
            raise
        finally:
            # This keeps Popen from warning that it still runs. `end` waits for it, or whoever inherits it does.
            process.returncode = 0


def _await_start(process: "subprocess.Popen[bytes]", log_descriptor: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        has_ended = process.poll() is not None  # This is asked first, so that the output below is then complete.
        output = os.pread(log_descriptor, _MOST_LOG_BYTES, 0).decode(errors="replace").strip()
        if has_ended:
            lines = output.splitlines() or ["it gave no reason"]
            raise TransferQueueError(f"Ray did not start: {lines[-1]}")
        if "--block" in output:  # This is the heading of the last thing that `ray start` prints.
            return
        if time.monotonic() > deadline:
            raise TimedOut(f"Ray did not start within {_START_SECONDS:.0f} s")
        time.sleep(_START_POLL_SECONDS)


def _address_of(ours: LocalRay) -> str:
    """Returns the address of its head, or "" if it has no raylet to say so."""
    for process in processes.members_of(ours):
        with contextlib.suppress(psutil.Error):
            if process.name() == "raylet":
                return processes.flags_of(process).get("--gcs-address", "")
    return ""
