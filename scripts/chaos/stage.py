"""What lasts from one deployment to the next: the three hosts, their Ray cluster, and a spare store."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from scripts.chaos.history import Order, Stuck
from tests.support.hosts import Host, RayCluster
from transfer_queue.cluster.standalone import Standalone

_ROOT = Path(__file__).resolve().parents[2]
_COMMAND_SECONDS = 120
_LIVING_NODES = "print(*(node['NodeID'] for node in ray.nodes() if node['Alive']))"


class Stage:
    def __init__(self, cluster: RayCluster, spare: Standalone, head_cpus: int) -> None:
        self.spare = spare
        self.hosts = {"a": cluster.a, "b": cluster.b, "c": cluster.c}
        self.hosts_with_cpus = [cluster.b, cluster.c]
        if head_cpus:
            self.hosts_with_cpus.append(cluster.a)
        self.cluster = cluster
        self._launchers = {name: _start_launcher(host) for name, host in self.hosts.items()}
        cluster.start(head_cpus)

    def name_of(self, address: str) -> str:
        return self.cluster.host_at(address).letter.lower()

    def start_client(self, order: Order) -> int:
        """Returns its process id."""
        launcher = self._launchers[order.name[-1]]
        assert launcher.stdin and launcher.stdout
        print(msgspec.json.encode(order).decode(), file=launcher.stdin, flush=True)
        return int(launcher.stdout.readline())

    def tqctl(self, host: str, home: Path, *arguments: str) -> None:
        command = [*self.hosts[host].prefix, f"TQCTL_HOME={home}", sys.executable, "-m", "tqctl", *arguments]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True, timeout=_COMMAND_SECONDS)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            raise Stuck(f"tqctl {' '.join(arguments)} failed on host {host}: {error.stderr!r}") from None

    def revive(self, name: str) -> None:
        self._launchers[name] = _start_launcher(self.hosts[name])
        self.hosts[name].revive()

    def replace_node_if_dead(self, name: str) -> None:
        """Ray gives up a node that is cut off for long, and that node then ends itself. An operator starts another."""
        host = self.hosts[name]
        living = self.cluster.a.run_python(_LIVING_NODES).split()
        for process in host.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == "raylet" and any(f"--node_id={node}" in process.cmdline() for node in living):
                    return
        host.revive()


@contextlib.contextmanager
def staged(head_cpus: int = 1) -> Iterator[Stage]:
    # Checkpoints are loaded into the spare store. It is on host A and not on Ray, so no fault reaches it.
    spare_settings = {"name": "spare", "backend": {"SimpleStorage": {"num_data_storage_units": 1}}}
    with Standalone(spare_settings) as spare, RayCluster() as cluster:
        yield Stage(cluster, spare, head_cpus)


def _start_launcher(host: Host) -> "subprocess.Popen[str]":
    command = [sys.executable, "-m", "scripts.chaos.clients"]
    return host.spawn(command, cwd=_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
